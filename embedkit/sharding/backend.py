"""The caller's side of a sharded lookup: routing ids to shards, and merging what comes back."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import numpy as np

from .._checks import faults
from .._checks.coerce import Array
from .._native.runtime.forks import PerProcess
from ..backends import check_batch, output_columns
from ..batch import Batch
from ..engine.feature import Feature, row_padding, tables_of
from ..tables.formats import FORMATS
from ..tables.table import TableSpec
from . import routing
from .bands import ALL_COLUMNS, Band, Held, bands_of, shards_by_table
from .messages import Reply, Task
from .placement import Plan, require_planned, with_more_rows
from .stores import Serve, ShardSource, open_shards

Exchange = Callable[[Mapping[str, Any]], Mapping[str, Iterable[Any]]]


class _FeatureBand(NamedTuple):
    key: int
    feature: Feature
    band: Band
    shard_pooling: str
    in_result: tuple[slice, slice]


def _feature_bands(features: Sequence[Feature], bands: Mapping[str, Sequence[Band]]) -> Iterator[_FeatureBand]:
    for key, (feature, columns) in enumerate(zip(features, output_columns(features).values(), strict=True)):
        for band in bands[feature.table.name]:
            in_result = np.s_[:, columns.start + band.columns.start : columns.start + band.columns.stop]
            yield _FeatureBand(key, feature, band, band.shard_pooling(str(feature.pooling)), in_result)


class _Awaited(NamedTuple):
    """The replies that make up one band of one feature, and where they go."""

    feature: Feature
    asked: list[tuple[Held, Array | None]]  # each with the samples that it was sent
    counts: Array | None
    out: Array


class _ShardedLookup:
    def __init__(
        self,
        backend: "ShardedBackend",
        count_hits: Callable[[str, int, int], None],
        features: Sequence[Feature],
        bad_ids: str,
        threads: int | None,
    ) -> None:
        self.count_hits, self.features, self.bad_ids, plan = count_hits, features, bad_ids, backend.plan
        tables = tables_of(features)
        require_planned(plan, tables.values())
        sources: dict[str, dict[int, ShardSource]] = defaultdict(dict)
        for index, shard in enumerate(plan.shards):
            if shard.table in tables:
                sources[shard.worker][index] = ShardSource(tables[shard.table], shard)
        shards, self.workers = shards_by_table(plan), [worker.name for worker in plan.workers]
        bands = {name: bands_of(shards[name], table.dim) for name, table in tables.items()}
        self.feature_bands = list(_feature_bands(features, bands))
        self.calls = count()
        self.exchange = backend.connect({name: partial(open_shards, own, threads) for name, own in sources.items()})

    def _route(self, batch: Batch, result: Array) -> tuple[dict[str, list[Task]], list[_Awaited], int]:
        """Each worker's tasks, the replies to expect, and the number of ids skipped."""
        tasks: dict[str, list[Task]] = defaultdict(list)
        turn, skipped, pending, starts = next(self.calls), 0, [], None
        for key, feature, band, pooling, in_result in self.feature_bands:
            if band.columns.start == 0 or band.starts is not starts:
                starts = band.starts
                parts, counts, bad = routing.route(batch, key, starts, feature.table.rows, row_padding(feature))
                if bad and self.bad_ids == "raise":
                    check_batch(self.features, batch)
                    faults.reject_changed()
                if band.columns.start == 0:  # each band finds the same bad ids
                    skipped += bad
            out, asked = result[in_result], []
            for replicas, (ids, offsets, weights, samples) in zip(band.blocks, parts, strict=True):
                if samples is None or len(ids):
                    holder = replicas[turn % len(replicas)]
                    target = out if samples is None and holder.within is ALL_COLUMNS else None
                    tasks[self.workers[holder.rank]].append(Task(holder.number, pooling, ids, offsets, weights, target))
                    asked.append((holder, samples))
            pending.append(_Awaited(feature, asked, counts, out))
        return tasks, pending, skipped

    def _merge(self, pending: Iterable[_Awaited], replies: Mapping[str, Iterator[Reply]]) -> None:
        for feature, asked, counts, out in pending:
            partials = []
            for holder, samples in asked:
                pooled, hits, misses = next(replies[self.workers[holder.rank]])
                if hits or misses:
                    self.count_hits(feature.table.name, hits, misses)
                if samples is not None:
                    partials.append((pooled[:, holder.within], samples))
                elif pooled is not out:
                    out[:] = pooled[:, holder.within]
            if counts is not None:
                routing.merge(partials, counts, str(feature.pooling), out)

    def __call__(self, batch: Batch, out: Array) -> int:
        result = out if out.dtype == np.float32 else np.empty(out.shape, np.float32)
        tasks, pending, skipped = self._route(batch, result)
        self._merge(pending, {worker: iter(replies) for worker, replies in self.exchange(tasks).items()})
        if result is not out:
            with np.errstate(over="ignore"):  # the engine looks for infinities in a 16-bit out
                np.copyto(out, result, casting="unsafe")
        return skipped


class ShardedBackend:
    """Runs a plan in this process, giving the unsharded answer. Override `connect` to run it elsewhere."""

    formats = FORMATS

    def __init__(self, plan: Plan) -> None:
        if not isinstance(plan, Plan):
            raise TypeError(f"expected a Plan from sharding.plan, not {type(plan).__name__}")
        self.plan = plan
        self._cache_counts: dict[str, tuple[int, int]] = {}
        self._lock = PerProcess(threading.Lock)

    def compile(self, features: Sequence[Feature], *, bad_ids: str, threads: int | None) -> Callable[[Batch, Any], int]:
        """Load the shards and return the lookup function. `Engine` calls this."""
        return _ShardedLookup(self, self._count, features, bad_ids, threads)

    def grown(self, spec: TableSpec) -> Self:
        """A backend for a table that has gained rows, which go to its last shards. `Engine.updated` calls this."""
        backend = object.__new__(type(self))  # a subclass may take other arguments
        vars(backend).update(vars(self))
        ShardedBackend.__init__(backend, with_more_rows(self.plan, spec.name, spec.rows))
        return backend

    def connect(self, loaders: Mapping[str, Callable[[], Serve]]) -> Exchange:
        """Start the workers, and return a function from `{worker: request}` to `{worker: replies}`.

        Calling a worker's loader reads its shards and gives `serve(request) -> iterable of replies`.
        Loaders, requests and replies can be pickled, and are otherwise opaque.
        """
        servers = {worker: load() for worker, load in loaders.items()}
        return lambda requests: {worker: servers[worker](request) for worker, request in requests.items()}

    def _count(self, table: str, hits: int, misses: int) -> None:
        with self._lock.get():
            before = self._cache_counts.get(table, (0, 0))
            self._cache_counts[table] = before[0] + hits, before[1] + misses

    @property
    def hit_rates(self) -> dict[str, float]:
        """For each cached table used so far, the share of each batch's distinct rows that were in the cache."""
        with self._lock.get():
            return {table: hits / (hits + misses) for table, (hits, misses) in self._cache_counts.items()}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(<{len(self.plan.shards)} shards on {len(self.plan.workers)} workers>)"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.plan,)
