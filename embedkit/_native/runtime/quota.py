"""The CPU quota of the container that this process runs in."""

import math
import os


def _words(*path: str) -> list[str]:
    with open(os.path.join(*path), encoding="utf-8", errors="replace") as file:
        return file.read().split()


def _quota_in(directory: str) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in _words(directory, name))
        except (OSError, ValueError):  # absent, or "max"
            continue
        if quota > 0 and period > 0:
            return quota / period
    return math.inf


def _mounts(root: str, controllers: str) -> list[str]:
    """Where a line of /proc/self/cgroup may have a CPU quota. Version 2 names no controllers."""
    if not controllers:
        return [root]
    if "cpu" not in controllers.split(","):
        return []
    # The folder need not list the controllers in the order that /proc does.
    try:
        return [os.path.join(root, name) for name in os.listdir(root) if "cpu" in name.split(",")]
    except OSError:
        return []


def cpu_quota(root: str = "/sys/fs/cgroup", membership: str = "/proc/self/cgroup") -> int | None:
    """The tightest quota on our cgroup (v1 or v2) and its ancestors, rounded up to whole CPUs."""
    try:
        entries = [line.split(":", 2) for line in _words(membership) if line.count(":") >= 2]
    except OSError:
        entries = []
    directories = {root}
    for _, controllers, path in entries:
        steps = [step for step in path.split("/") if step]
        for mount in _mounts(root, controllers):
            directories.update(os.path.join(mount, *steps[:depth]) for depth in range(len(steps) + 1))
    tightest = min(map(_quota_in, directories))
    return None if math.isinf(tightest) else math.ceil(tightest)
