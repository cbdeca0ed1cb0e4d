"""Exact byte counts for tables, shards, their buffers and their caches."""

import math
from typing import Any

from ..plugins.optimizing import initial_state
from ..tables.formats import FLOAT32, LAYOUTS, layout_of, layout_of_columns
from ..tables.table import TableSpec

__all__ = [
    "buffer_bytes",
    "cache_bytes",
    "input_bytes",
    "is_cached",
    "optimizer_bytes",
    "output_bytes",
    "resident_bytes",
    "shard_bytes",
    "tensor_bytes",
]

ID_BYTES = 8
FETCH_INDEX_BYTES = 112  # at most, for each id: the hash table that deduplicates them, and the index arrays
CACHE_INDEX_BYTES = 12  # for each cached row: its id, and when it was last used


def tensor_bytes(rows: int, dim: int, format: str) -> int:
    """Bytes in `rows` rows of width `dim`, each with its scale and bias."""
    return rows * layout_of(format).row_bytes(dim)


def shard_bytes(spec: TableSpec, rows: range, columns: range) -> int:
    """Bytes in a shard. Every column shard has its own copy of the scales and biases, and so is never compact."""
    return len(rows) * layout_of_columns(LAYOUTS[spec.format], spec.dim, columns).row_bytes(len(columns))


def optimizer_bytes(spec: TableSpec, optimizer: Any) -> int:
    """Bytes in the state that an optimizer keeps for a table. It is always float32."""
    return spec.rows * sum(array.nbytes for array in initial_state(optimizer, 1, spec.dim).values())


def _ids(spec: TableSpec, rows: range, batch_size: int) -> int:
    return math.ceil(spec.ids_per_sample * batch_size * len(rows) / max(spec.rows, 1))


def input_bytes(spec: TableSpec, rows: range, batch_size: int) -> int:
    """Bytes in the ids and offsets that a shard is sent for a batch, if ids are spread evenly over rows."""
    return ID_BYTES * (_ids(spec, rows, batch_size) + batch_size + 1)


def output_bytes(columns: range, batch_size: int) -> int:
    """Bytes in what a shard returns for a batch."""
    return batch_size * FLOAT32.row_bytes(len(columns))


def cache_bytes(spec: TableSpec, columns: range, cache_rows: int) -> int:
    """Bytes in a cache of this many rows, with its index."""
    return shard_bytes(spec, range(cache_rows), columns) + cache_rows * CACHE_INDEX_BYTES


def is_cached(spec: TableSpec, rows: range, columns: range, memory: int) -> bool:
    """Whether a shard that is given `memory` bytes has to stay on disk, behind a cache."""
    return shard_bytes(spec, rows, columns) > memory


def resident_bytes(spec: TableSpec, rows: range, columns: range, memory: int) -> int:
    """What such a shard keeps in memory: all of itself, or the largest cache that fits."""
    if is_cached(spec, rows, columns, memory):
        return memory - memory % cache_bytes(spec, columns, 1)
    return shard_bytes(spec, rows, columns)


def fetch_bytes(spec: TableSpec) -> int:
    """What a cached shard needs for each id that it is sent."""
    return 2 * spec.row_bytes + FETCH_INDEX_BYTES


def buffer_bytes(spec: TableSpec, rows: range, columns: range, batch_size: int, cached: bool = False) -> int:
    """What a shard needs for a batch: input, output and, if it is cached, room to fetch a row for every id."""
    fetching = _ids(spec, rows, batch_size) * fetch_bytes(spec) if cached else 0
    return input_bytes(spec, rows, batch_size) + output_bytes(columns, batch_size) + fetching
