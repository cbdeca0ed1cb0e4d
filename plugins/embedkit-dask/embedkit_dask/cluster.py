"""Talking to the cluster: one task for each worker and batch, retried until a deadline."""

import pickle
import threading
import time
import uuid
import weakref
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from distributed import KilledWorker, fire_and_forget

from embedkit.sharding import Worker

from . import worker

FIRST_WAIT = 0.25  # seconds before asking whether a silent worker is still alive
MEMORY_SHARE = 0.7  # of a worker's limit; Dask pauses a worker at 0.8


def live_workers(client: Any, timeout: float) -> dict[str, Any]:
    if client.status != "running":
        raise ConnectionError(f"the Dask client is {client.status}")
    identity = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=timeout)
    return dict(sorted(identity["workers"].items(), key=lambda item: str(item[1]["name"])))


def describe_workers(client: Any, timeout: float) -> list[Worker]:
    """Each live worker, with the memory that it can still take on safely."""
    live = live_workers(client, timeout)
    used = client.run(worker.resident_bytes, workers=list(live), callback_timeout=timeout) if live else {}
    workers = []
    for address, info in live.items():
        if not info["memory_limit"]:
            raise ValueError(f"Dask worker {info['name']} has no memory limit to plan from; set one, or pass a plan")
        free = int(MEMORY_SHARE * info["memory_limit"]) - used[address]
        workers.append(Worker(str(info["name"]), max(0, free), host=info["host"]))
    return workers


def _release(client: Any, engine: str, addresses: dict[str, str]) -> None:
    for role, address in addresses.items():
        with suppress(Exception):  # a closed cluster has nothing to release
            options = {"workers": [address], "allow_other_workers": True, "pure": False}
            fire_and_forget(client.submit(worker.release, engine, role, **options))


class Connection:
    """One engine's shards on the cluster. Each worker of the plan is a role that one Dask worker plays."""

    def __init__(self, client: Any, loaders: Mapping[str, Any], needs: Mapping[str, int], timeout: float) -> None:
        self.client, self.loaders, self.needs, self.timeout = client, loaders, needs, timeout
        self.engine = uuid.uuid4().hex
        self.addresses: dict[str, str] = {}
        self.casting = threading.Lock()
        weakref.finalize(self, _release, client, self.engine, self.addresses).atexit = False
        self._recast(timeout)
        self({role: [] for role in loaders})  # load now, so that a missing file is reported now

    def _recast(self, timeout: float) -> None:
        """Give each role without a live worker to the worker of its name, or else to a spare one with room."""
        with self.casting:
            live = live_workers(self.client, timeout)
            for role in [role for role, address in self.addresses.items() if address not in live]:
                del self.addresses[role]
            for role in sorted(self.loaders.keys() - self.addresses.keys(), key=lambda role: (-self.needs[role], role)):
                candidates = [
                    (str(info["name"]) != role, address)
                    for address, info in live.items()
                    if address not in self.addresses.values()
                    and (str(info["name"]) == role or str(info["name"]) not in self.loaders)
                    and self.needs[role] <= (info["memory_limit"] or self.needs[role])
                ]
                if candidates:
                    self.addresses[role] = min(candidates)[1]

    def _submit(self, role: str, address: str, request: bytes, load: bool) -> Any:
        loader = pickle.dumps(self.loaders[role]) if load else None
        return self.client.submit(worker.serve, self.engine, role, request, loader, workers=[address], pure=False)

    def __call__(self, requests: Mapping[str, Any]) -> dict[str, list[Any]]:
        deadline, wait = time.monotonic() + self.timeout, FIRST_WAIT
        waiting = {role: pickle.dumps(request, pickle.HIGHEST_PROTOCOL) for role, request in requests.items()}
        running: dict[str, tuple[str, Any]] = {}  # a future that is dropped cancels its task
        unloaded: set[str] = set()
        replies = {}
        while waiting:
            if (left := deadline - time.monotonic()) <= 0:
                running.clear()
                raise TimeoutError(self._explain(waiting))
            for role, request in waiting.items():
                address = self.addresses.get(role)
                if address is None:
                    running.pop(role, None)
                elif role not in running or running[role][0] != address:
                    running[role] = address, self._submit(role, address, request, role in unloaded)
            silent = len(running) < len(waiting)
            for role in list(running):
                try:
                    result = running[role][1].result(timeout=max(0.01, min(wait, deadline - time.monotonic())))
                except TimeoutError:
                    silent = True
                    continue
                except (CancelledError, KilledWorker):
                    result, silent = None, True
                del running[role]
                if result is None:
                    unloaded.add(role)
                else:
                    replies[role] = result
                    del waiting[role]
            if silent:
                time.sleep(0 if running else min(FIRST_WAIT, left))
                wait *= 1.5  # so that a large reply has time to arrive
                with suppress(TimeoutError):
                    self._recast(max(0.01, deadline - time.monotonic()))
        return replies

    def _explain(self, roles: Mapping[str, object]) -> str:
        causes = [
            f"worker {role!r} at {self.addresses[role]} did not answer"
            if role in self.addresses
            else f"no live Dask worker can take the {self.needs[role]} bytes of worker {role!r}"
            for role in roles
        ]
        return f"after {self.timeout:g} s, {'; '.join(causes)}"
