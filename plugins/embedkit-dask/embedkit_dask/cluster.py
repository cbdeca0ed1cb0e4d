"""Talking to the cluster: one task for each worker and batch, retried until a deadline."""

import os
import pickle
import threading
import time
import uuid
import weakref
from collections import Counter
from collections.abc import Callable, Container, Generator, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from distributed import KilledWorker

from embedkit.sharding import Plan, Worker

from . import memory, scheduler, worker
from .parcel import Parcel

FIRST_WAIT = 0.25  # seconds before asking whether a silent worker is still alive

# Submits one task at a time: it yields the task's future, is sent its result, and in the end returns the replies.
Steps = Generator[Any, Any, list[Any]]


def live_workers(client: Any, timeout: float) -> dict[str, Any]:
    """The scheduler's record of each worker that is not being retired, by address."""
    if client.status != "running":
        raise ConnectionError(f"the Dask client is {client.status}")
    identity = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=timeout)
    staying = [item for item in identity["workers"].items() if not item[1]["status"].startswith("clos")]
    return dict(sorted(staying, key=lambda item: str(item[1]["name"])))


def describe_workers(client: Any, timeout: float) -> list[Worker]:
    """Each live worker, with the memory that it can still take on safely."""
    live = live_workers(client, timeout)
    if not live:
        raise ValueError("the Dask cluster has no workers to plan for; wait for some, and if it adapts set a minimum")
    for info in live.values():
        if not info["memory_limit"]:
            raise ValueError(f"Dask worker {info['name']} has no memory limit to plan from; set one, or pass a plan")
    free = client.run(memory.plannable_bytes, workers=list(live), callback_timeout=timeout)
    return [Worker(str(info["name"]), free[address], host=info["host"]) for address, info in live.items()]


def _release(client: Any, engine: str) -> None:
    async def tell_scheduler() -> None:
        if client.status == "running":  # the scheduler releases a closed client's shards by itself
            with suppress(OSError):
                await client.run_on_scheduler(scheduler.release, engine)

    # The garbage collector may call this on any thread, the client's own included, so it must not wait.
    if client.status == "running":
        client.loop.add_callback(tell_scheduler)


class _NoRoom(Exception):
    """A worker declined a role."""


class _Deadline:
    """Starts again when a transfer gets further than before, so only a stalled or repeated one runs out of time."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.end = timeout, time.monotonic() + timeout
        self.furthest: dict[str, int] = {}

    def note_shipment(self, role: str, number: int) -> None:
        if number > self.furthest.get(role, -1):
            self.furthest[role], self.end = number, time.monotonic() + self.timeout

    def has_passed(self) -> bool:
        return time.monotonic() >= self.end

    def left(self) -> float:
        return max(0.01, self.end - time.monotonic())


@dataclass
class _Attempt:
    """One try at getting a role's replies from one worker."""

    address: str
    steps: Steps
    future: Any  # a future that is dropped cancels its task


class Connection:
    """One engine's shards on the cluster. Each worker of the plan is a role that one Dask worker plays."""

    def __init__(self, client: Any, loaders: Mapping[str, Any], plan: Plan, timeout: float) -> None:
        self.client, self.loaders, self.needs, self.timeout = client, loaders, plan.memory_used, timeout
        self.resident_bytes: Counter[str] = Counter()
        for shard in plan.shards:
            self.resident_bytes[shard.worker] += 0 if shard.cached else shard.nbytes
        self.engine, self.process = uuid.uuid4().hex, os.getpid()
        self.addresses: dict[str, str] = {}
        self.parcels: weakref.WeakValueDictionary[str, Parcel] = weakref.WeakValueDictionary()
        self.casting, self.packing = threading.Lock(), threading.Lock()
        release = weakref.finalize(self, _release, client, self.engine)
        release.atexit = False
        try:
            self._recast(timeout, refused=())
            self._exchange({role: [] for role in loaders}, first=True)  # so that a missing file is reported now
        except BaseException:
            release()  # the traceback keeps this object alive
            raise

    def __call__(self, requests: Mapping[str, Any]) -> dict[str, list[Any]]:
        if os.getpid() != self.process:  # the client's thread is not here, so a call would wait for ever
            raise RuntimeError("a Dask client does not survive a fork; build the client and the engine in the child")
        return self._exchange(requests, first=False)

    def _recast(self, timeout: float, refused: Container[tuple[str, str]]) -> None:
        """Give each role without a live worker to the worker of its name, or else to the roomiest spare one."""
        with self.casting:
            live = live_workers(self.client, timeout)
            for role, address in list(self.addresses.items()):
                if address not in live or (role, address) in refused:
                    del self.addresses[role]
            for role in sorted(self.loaders.keys() - self.addresses.keys(), key=lambda role: (-self.needs[role], role)):
                candidates = [
                    (str(info["name"]) != role, -_unused_bytes(info), address)
                    for address, info in live.items()
                    if address not in self.addresses.values()
                    and (str(info["name"]) == role or str(info["name"]) not in self.loaders)
                    and (role, address) not in refused
                ]
                if candidates:
                    self.addresses[role] = min(candidates)[-1]

    def _parcel(self, role: str) -> Parcel:
        """Threads that load a role at the same time share its parcel, which may hold copies of some columns."""
        with self.packing:
            parcel = self.parcels[role] = self.parcels.get(role) or Parcel(self.loaders[role])
        return parcel

    def _steps(self, role: str, address: str, request: bytes, deadline: _Deadline) -> Steps:
        """Ask a worker for its replies, loading its shards if it lacks them."""

        def submit(function: Callable[..., Any], *arguments: Any) -> Any:
            return self.client.submit(function, self.engine, role, *arguments, workers=[address], pure=False)

        while (replies := (yield submit(worker.serve, request))) is None:
            self.client.run_on_scheduler(
                scheduler.hold, self.engine, self.client.id, role, address, callback_timeout=deadline.left()
            )
            parcel = self._parcel(role)
            # The plan counts only the cache of a cached shard, but one with no file behind it is sent whole.
            unplanned = max(0, sum(parcel.sizes) - self.resident_bytes[role])
            if shortage := (
                yield submit(worker.begin, parcel.sizes, self.needs[role] + unplanned + parcel.transit_bytes)
            ):
                raise _NoRoom(f"the shards of worker {role!r:.120} do not fit: {shortage}")
            for number, pieces in enumerate(parcel.shipments()):
                if not (yield submit(worker.receive, pickle.dumps(pieces))):
                    break
                deadline.note_shipment(role, number)
            yield submit(worker.finish, parcel.pickled)
            del parcel
        return list(replies)

    def _exchange(self, requests: Mapping[str, Any], *, first: bool) -> dict[str, list[Any]]:
        """Each role's replies. A lack of room fails the `first` load at once; later, a larger worker may return."""
        deadline, wait = _Deadline(self.timeout), FIRST_WAIT
        waiting = {role: pickle.dumps(request, pickle.HIGHEST_PROTOCOL) for role, request in requests.items()}
        running: dict[str, _Attempt] = {}
        refused: dict[tuple[str, str], str] = {}
        replies = {}
        while waiting:
            if deadline.has_passed():
                running.clear()
                raise TimeoutError(self._explain(waiting, refused))
            for role, request in waiting.items():
                address = self.addresses.get(role)
                if address is None or (role, address) in refused:
                    running.pop(role, None)
                elif role not in running or running[role].address != address:
                    steps = self._steps(role, address, request, deadline)
                    running[role] = _Attempt(address, steps, next(steps))
            silent = len(running) < len(waiting)
            for role in list(running):
                try:
                    _advance(running[role], min(wait, deadline.left()))
                except StopIteration as finished:
                    replies[role] = finished.value
                    del running[role], waiting[role]
                except TimeoutError:
                    silent = True
                except (CancelledError, KilledWorker):
                    del running[role]
                    silent = True
                except _NoRoom as error:
                    if first:
                        raise MemoryError(f"{error}; plan for less memory, or leave the plan out") from None
                    refused[role, running.pop(role).address] = str(error)
            if silent:
                time.sleep(0 if running else min(FIRST_WAIT, deadline.left()))
                wait *= 1.5  # so that a large reply has time to arrive
                with suppress(TimeoutError):
                    self._recast(deadline.left(), refused)
        return replies

    def _explain(self, roles: Mapping[str, object], refused: Mapping[tuple[str, str], str]) -> str:
        causes = [
            f"worker {role!r:.120} at {self.addresses[role]} did not answer"
            if role in self.addresses
            else f"no live Dask worker can take the {self.needs[role]} bytes of worker {role!r:.120}"
            for role in roles
        ]
        causes += {role: cause for (role, _), cause in refused.items() if role in roles}.values()
        return f"after {self.timeout:g} s, {'; '.join(causes)}"


def _advance(attempt: _Attempt, timeout: float) -> None:
    """Wait for the attempt's task, and submit its next one."""
    try:
        result = attempt.future.result(timeout=timeout)
    finally:
        # The client keeps a task's error, whose traceback would keep this future, and with it the engine, for good.
        if attempt.future.status in ("error", "cancelled"):
            attempt.future.release()
    try:
        attempt.future = attempt.steps.send(result)
    except TimeoutError:  # the scheduler was slow, and steps that have raised cannot go on
        raise CancelledError from None


def _unused_bytes(info: Mapping[str, Any]) -> float:
    return float(info["memory_limit"] or "inf") - float(info["metrics"].get("memory", 0))
