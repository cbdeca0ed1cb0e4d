"""What runs on the Dask scheduler, which cannot otherwise tell that an idle worker holds shards."""

import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from distributed import SchedulerPlugin

from . import worker


class _Holding(NamedTuple):
    client: str
    addresses: dict[str, str]  # by role


class ShardKeeper(SchedulerPlugin):  # type: ignore[misc]
    """Keeps an adaptive cluster from retiring workers with shards, until their engine or its client is gone."""

    name = "embedkit-shards"

    def __init__(self) -> None:
        self.engines: dict[str, _Holding] = {}

    def valid_workers_downscaling(self, scheduler: Any, workers: Iterable[Any]) -> list[Any]:
        held = {address for holding in self.engines.values() for address in holding.addresses.values()}
        return [state for state in workers if state.address not in held]

    def remove_client(self, scheduler: Any, client: str) -> None:
        for engine in [engine for engine, holding in self.engines.items() if holding.client == client]:
            release(engine, scheduler)


def _keeper(scheduler: Any) -> ShardKeeper:
    scheduler.add_plugin(ShardKeeper(), idempotent=True)
    keeper: ShardKeeper = scheduler.plugins[ShardKeeper.name]
    return keeper


def hold(engine: str, client: str, role: str, address: str, dask_scheduler: Any) -> None:
    _keeper(dask_scheduler).engines.setdefault(engine, _Holding(client, {})).addresses[role] = address


def release(engine: str, dask_scheduler: Any) -> None:
    """Free an engine's shards, with the message that `Client.run` sends: a task would wait for a busy worker."""
    if holding := _keeper(dask_scheduler).engines.pop(engine, None):
        message = {"op": "run", "function": pickle.dumps(worker.release), "args": pickle.dumps((engine,))}
        live = [address for address in holding.addresses.values() if address in dask_scheduler.workers]
        dask_scheduler.loop.add_callback(dask_scheduler.broadcast, msg=message, workers=live, on_error="ignore")
