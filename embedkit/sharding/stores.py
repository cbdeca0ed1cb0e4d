"""A worker's side of a sharded lookup: holding shards, and pooling from them."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.drivers import lookup
from .._native.drivers.descriptors import PooledFeature
from .._native.runtime.arrays import aligned_empty, check_out
from .._native.runtime.forks import PerProcess
from ..batch import id_map
from ..tables import formats
from ..tables.table import Table, TableSpec, file_place, storage_of
from . import row_cache, sizes
from .messages import Reply, Task
from .placement import Shard


class Fetched(NamedTuple):
    """A table with the rows that a task needs, and the task's ids within it."""

    table: Table
    ids: Array
    hits: int = 0
    misses: int = 0


def read_shard(spec: TableSpec, rows: range, columns: range, read: Callable[[range], Array]) -> Table:
    """A private copy of one rectangle of a table. `read` gives a few whole rows at a time."""
    layout = formats.LAYOUTS[spec.format]
    narrow = formats.layout_of_columns(layout, spec.dim, columns)
    data = aligned_empty((len(rows), narrow.row_items(len(columns))), narrow.dtype)
    for part in formats.row_ranges(len(rows), formats.FLOAT32.row_bytes(spec.dim)):
        data[part] = formats.slice_columns(read(rows[part]), layout, spec.dim, columns)
    return Table(spec.name, data, narrow.name)


class ShardSource:
    """Where a shard's rows come from: the table's own array, or after pickling its model file."""

    def __init__(self, table: Table, shard: Shard) -> None:
        self.spec, self.shard, self.place = table.spec, shard, file_place(table)
        self.rows: Any = table.data[shard.rows.start : shard.rows.stop]  # None once only the file has them
        self.narrowed = False  # whether `rows` has only the shard's columns

    def __getstate__(self) -> dict[str, Any]:
        if self.place is not None:
            return vars(self) | {"rows": None}
        # Only the shard's own columns travel, as contiguous bytes: pickle can hand those out of band, so
        # that a backend may send them in pieces. It would copy bfloat16 or strided rows into the stream.
        return vars(self) | {"rows": np.ascontiguousarray(self.read_all()).view(np.uint8), "narrowed": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.rows is not None:
            self.rows = self.rows.view(formats.LAYOUTS[self.spec.format].dtype)

    def layout_at(self, dim: int) -> formats.Layout:
        """The layout of rows that have `dim` of the table's columns."""
        return formats.layout_of_columns(formats.LAYOUTS[self.spec.format], self.spec.dim, range(dim))

    def as_table(self, rows: Array) -> Table:
        return Table(self.spec.name, rows, self.layout_at(len(self.shard.columns)).name)

    def empty_rows(self, count: int, dim: int) -> Array:
        layout = self.layout_at(dim)
        return aligned_empty((count, layout.row_items(dim)), layout.dtype)

    def _columns(self, rows: Array) -> Array:
        if self.narrowed:
            return rows
        return formats.slice_columns(rows, formats.LAYOUTS[self.spec.format], self.spec.dim, self.shard.columns)

    def read_all(self) -> Array:
        if self.rows is not None or self.place is None:
            return self._columns(self.rows)
        return read_shard(self.spec, self.shard.rows, self.shard.columns, partial(self.place.read, self.spec)).data

    def read_some(self, ids: Array) -> Array:
        if self.place is None:
            return self._columns(self.rows[ids])
        # Not through the mapping, whose pages would stay in this process.
        (file, offset), whole = self.place, self.empty_rows(len(ids), self.spec.dim)
        row_cache.read_rows(file.descriptor, offset, ids + self.shard.rows.start, whole, file.path)
        file.require_unchanged()
        return self._columns(whole)


class ResidentShard:
    def __init__(self, source: ShardSource) -> None:
        self.table = source.as_table(source.read_all())

    def rows_for(self, ids: Array) -> Fetched:
        return Fetched(self.table, ids)


class LockedCache(NamedTuple):
    lock: "threading.Lock"  # a function, not a class, before Python 3.13
    cache: row_cache.RowCache


class CachedShard:
    """Each batch gets its own copy of the rows it uses, so it may use more than the cache holds."""

    def __init__(self, source: ShardSource) -> None:
        spec, columns = source.spec, source.shard.columns
        capacity = source.shard.nbytes // sizes.cache_bytes(spec, columns, 1)
        row_bytes = sizes.shard_bytes(spec, range(1), columns)

        def empty() -> LockedCache:
            return LockedCache(threading.Lock(), row_cache.RowCache(capacity, row_bytes))

        def inherit(parent: LockedCache) -> LockedCache:
            # A cache that was in use at the fork may hold one id's row under another id.
            return empty() if parent.lock.locked() else LockedCache(threading.Lock(), parent.cache)

        self.source, self.locked_cache = source, PerProcess(empty, inherit)

    def rows_for(self, ids: Array) -> Fetched:
        distinct, places = id_map.distinct(ids)
        rows = self.source.empty_rows(len(distinct), len(self.source.shard.columns))
        lock, cache = self.locked_cache.get()
        with lock:
            missing = np.flatnonzero(~cache.get(distinct, rows))
        if len(missing):
            missing = missing[np.argsort(distinct[missing])]  # in file order
            rows[missing] = self.source.read_some(distinct[missing])
            with lock:
                cache.put(distinct, rows, missing)
        return Fetched(self.source.as_table(rows), places, hits=len(distinct) - len(missing), misses=len(missing))


Serve = Callable[[Iterable[Task]], Iterator[Reply]]


def open_shards(sources: Mapping[int, ShardSource], threads: int | None) -> Serve:
    shards = {i: (CachedShard if source.shard.cached else ResidentShard)(source) for i, source in sources.items()}

    def run(task: Task) -> Reply:
        table, ids, hits, misses = shards[task.shard].rows_for(task.ids)
        out = check_out(None, (len(task.offsets) - 1, table.dim), None) if task.out is None else task.out
        # Not ops.embedding_bag: routing made these arrays, and checking them again is a cost for each shard.
        feature = PooledFeature(storage_of(table).block, task.pooling)
        if not lookup.pool(feature, ids, task.offsets, task.weights, out, threads):
            raise ValueError(f"a shard of table {shown(table.name)} was sent an id that it does not hold")
        return Reply(out, hits, misses)

    # Lazily, so that in one process each partial result is merged while it is still in cache.
    return lambda tasks: map(run, tasks)
