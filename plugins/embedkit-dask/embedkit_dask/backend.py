"""The backend that runs a sharding plan on a Dask cluster."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import embedkit as ek
from embedkit.sharding import Plan, ShardedBackend

from .cluster import Connection, describe_workers


class _ClusterShards(ShardedBackend):
    def __init__(self, plan: Plan, client: Any, timeout: float) -> None:
        super().__init__(plan)
        self.client, self.timeout = client, timeout

    def connect(self, loaders: Mapping[str, Any]) -> Connection:
        return Connection(self.client, loaders, self.plan, self.timeout)


class DaskBackend:
    """Keeps an engine's tables on the workers of a `distributed.Client`.

    With no `plan`, it plans from the workers' memory limits. Workers read a loaded model's shards
    from its file, which they must see at the same path; other tables are sent to them. Shards that
    would make Dask pause a worker raise `MemoryError`. A lookup waits `timeout` seconds for lost workers
    to return and reload, and then raises `TimeoutError`.
    """

    formats = ShardedBackend.formats

    def __init__(self, client: Any, plan: Plan | None = None, *, timeout: float = 60.0) -> None:
        if not 0 < timeout < float("inf"):
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r:.120}")
        self._client, self._plan, self._timeout = client, plan, timeout
        self._shards: _ClusterShards | None = None

    def compile(
        self, features: Sequence[ek.Feature], *, bad_ids: str, threads: int | None
    ) -> Callable[[ek.Batch, Any], int]:
        """Load the shards and return the lookup function. `Engine` calls this."""
        specs = dict.fromkeys(feature.table.spec for feature in features)
        plan = self._plan or ek.sharding.plan(specs, describe_workers(self._client, self._timeout))
        self._shards = shards = _ClusterShards(plan, self._client, self._timeout)
        return shards.compile(features, bad_ids=bad_ids, threads=threads)

    def grown(self, spec: ek.TableSpec) -> "DaskBackend":
        """A backend for a table that has gained rows. `Engine.updated` calls this."""
        plan = self._plan and ShardedBackend(self._plan).grown(spec).plan
        return DaskBackend(self._client, plan, timeout=self._timeout)

    @property
    def plan(self) -> Plan | None:
        """The plan that was given, or else the one made for the latest engine."""
        return self._shards.plan if self._shards else self._plan

    @property
    def hit_rates(self) -> dict[str, float]:
        """As `ShardedBackend.hit_rates`, for the latest engine."""
        return self._shards.hit_rates if self._shards else {}

    def __repr__(self) -> str:
        return f"DaskBackend({self._client!r})"
