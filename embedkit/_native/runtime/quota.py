"""The limits on CPUs and memory of the cgroup that this process runs in."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from itertools import product

ROOT, MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"


def _text(*path: str) -> str:
    with open(os.path.join(*path), encoding="utf-8", errors="surrogateescape") as file:
        return file.read()


def _directories(controller: str, root: str, membership: str) -> set[str]:
    """The folders of our cgroup and its ancestors, in version 1 and in version 2, which names no controllers."""
    directories = {root}
    with suppress(OSError):
        entries = [line.split(":", 2) for line in _text(membership).splitlines() if line.count(":") >= 2]
        # A folder need not list its controllers in the order that /proc does.
        mounts = [os.path.join(root, name) for name in os.listdir(root) if controller in name.split(",")]
        for _, controllers, path in entries:
            steps = [step for step in path.split("/") if step]
            for mount in [root] if not controllers else mounts if controller in controllers.split(",") else []:
                directories.update(os.path.join(mount, *steps[:depth]) for depth in range(len(steps) + 1))
    return directories


def _limits(controller: str, forms: list[list[str]], root: str, membership: str) -> Iterator[list[int]]:
    """The positive numbers that each of those folders holds, in any of these lists of files."""
    for directory, names in product(_directories(controller, root, membership), forms):
        with suppress(OSError, ValueError):  # absent, or "max"
            if min(numbers := [int(word) for name in names for word in _text(directory, name).split()]) > 0:
                yield numbers


def cpu_quota(root: str = ROOT, membership: str = MEMBERSHIP) -> int | None:
    """The tightest quota, rounded up to whole CPUs."""
    limits = _limits("cpu", [["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]], root, membership)
    return min((math.ceil(numbers[0] / numbers[-1]) for numbers in limits), default=None)


def memory_limit(root: str = ROOT, membership: str = MEMBERSHIP) -> int | None:
    """The tightest limit, in bytes."""
    limits = _limits("memory", [["memory.max"], ["memory.high"], ["memory.limit_in_bytes"]], root, membership)
    return min((numbers[0] for numbers in limits), default=None)


def usable_memory(sharers: int = 1) -> int:
    """The bytes that this process may use, if so many processes share the machine or the container."""
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    own = [resource.getrlimit(which)[0] for which in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min(
        [min(machine, memory_limit() or machine) // sharers, *(its for its in own if its != resource.RLIM_INFINITY)]
    )
