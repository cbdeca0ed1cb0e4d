"""Scoring a table's rows against queries, and finding the best."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, faults, require
from .._checks.coerce import Array
from .._native.drivers import lookup, scoring
from .._native.runtime.arrays import RowBlock, check_offsets
from ..batch import Batch
from ..ops.arguments import TableArgument, checked_output
from ..tables import formats
from ..tables.table import Table

METRICS = ("dot", "cosine")


def _unit_length(queries: Array) -> Array:
    """Each row of a float64 matrix at length 1, or 0. Dividing by its largest value keeps the squares in range."""
    largest = np.abs(queries).max(axis=1, keepdims=True)
    scaled = queries / np.where(largest, largest, 1)
    lengths: Array = np.maximum(np.sqrt(np.square(scaled).sum(axis=1, keepdims=True)), 1)
    return (scaled / lengths).astype(np.float32)


def _queries(given: Array, source: TableArgument, cosine: bool = False) -> Array:
    """A float32 matrix of finite queries."""
    if given.ndim not in (1, 2) or given.shape[-1] != source.dim:
        raise ValueError(
            f"queries must have shape (queries, {source.dim}) or ({source.dim},), "
            f"the width of {source.label}, not {given.shape}"
        )
    values = coerce.floats(given, "queries")
    faults.check_finite(values, "queries", "queries")
    if cosine:  # from the values as given, which may be too small for float32
        return _unit_length(np.ascontiguousarray(given, np.float64).reshape(-1, source.dim))
    return values.reshape(-1, source.dim)


def _own_offsets(offsets: Array, count: int) -> Array:
    """A checked int64 copy, which the kernels can trust while other threads run."""
    return check_offsets(offsets.astype(np.int64), count)


def _excluded(exclude: Any, count: int, single: bool, source: TableArgument) -> tuple[Array, Array]:
    """Each query's rows in rising order, and their offsets."""
    if not isinstance(exclude, Batch):
        flat = single and isinstance(exclude, Collection) and not isinstance(next(iter(exclude), 0), Collection)
        exclude = Batch.from_lists({"exclude": [exclude] if flat else exclude})
    if len(exclude.keys) != 1:
        raise ValueError(f"exclude must be a batch with one key, not {len(exclude.keys)}; pass batch[key]")
    if exclude.size != count:
        raise ValueError(f"exclude has {exclude.size} bags, but there are {count} queries")
    rows = exclude.ids.copy()
    offsets = _own_offsets(exclude.offsets, len(rows))
    faults.check_ids(rows, offsets, len(source.data), None, "exclude, ", source.label)
    # Setting the bags a table's length apart lets one sort order them all.
    apart = np.repeat(np.arange(count) * len(source.data), np.diff(offsets))
    return np.sort(rows.astype(np.int64) + apart) - apart, offsets


def _allowed(allow: ArrayLike, source: TableArgument) -> Array:
    flags = coerce.array(allow, "allow")
    if flags.shape != (len(source.data),) or (flags.dtype != bool and flags.size):
        raise ValueError(
            f"allow must be {len(source.data)} booleans, one for each row of {source.label}, "
            f"not {flags.dtype} of shape {flags.shape}"
        )
    return np.ascontiguousarray(flags, bool)


def _stretches(source: TableArgument) -> Iterator[tuple[slice, RowBlock]]:
    if source.block is not None:
        yield slice(0, None), source.block
    else:
        for rows in formats.row_ranges(len(source.data), source.layout.row_bytes(source.dim)):
            yield rows, source.readable(rows)


def top_k(
    table: Table | ArrayLike,
    queries: ArrayLike,
    k: int,
    *,
    metric: str = "dot",
    exclude: Batch | Collection[ArrayLike] | ArrayLike | None = None,
    allow: ArrayLike | None = None,
    threads: int | None = None,
) -> tuple[Array, Array]:
    """The `k` rows that score highest against each query, by an exact search of the stored values.

    Args:
        table: A `Table` in any format, or a float array, with at most 2**32 rows. It is never unpacked whole.
        queries: Finite numbers of shape (queries, width), or one query of shape (width,).
        k: How many rows to return for each query. It may be more than the table has.
        metric: "dot", or "cosine", for which a zero row or a zero query scores 0.
        exclude: A bag of rows to leave out for each query, as lists or a one-key `Batch`. One 1-D query may
            have a flat list.
        allow: A boolean for each row of the table. Rows where it is false are left out for every query.
        threads: The most threads to use. The results do not depend on it.

    Returns:
        int64 rows and their float32 scores, best first, each of shape (queries, k), or (k,) for a 1-D query. Ties go
        to the lower row, and a row that scores NaN is left out. Places left over hold row -1 and score -inf.

    Raises:
        ValueError: A query is not finite, or `queries`, `exclude` or `allow` has the wrong shape.
        IndexError: `exclude` names a row outside the table.

    Example:
        >>> items = np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 3.0]])
        >>> rows, scores = ek.top_k(items, [1.0, 1.0], 3, exclude=[2])
        >>> rows.tolist(), scores.tolist()
        ([1, 0, -1], [2.0, 1.0, -inf])
    """
    source = TableArgument(table)
    if len(source.data) > scoring.MOST_ROWS:
        raise ValueError(f"top_k searches at most {scoring.MOST_ROWS} rows, but {source.label} has {len(source.data)}")
    k = require.whole_number(k, "k", 1)
    cosine = require.choice(metric, METRICS, "metric") == "cosine"
    given = coerce.array(queries, "queries")
    matrix, single = _queries(given, source, cosine), given.ndim == 1
    excluded = None if exclude is None else _excluded(exclude, len(matrix), single, source)
    allowed = None if allow is None else _allowed(allow, source)
    best = scoring.BestRows(matrix, min(k, len(source.data)), cosine, excluded, threads)
    for stretch, block in _stretches(source):
        best.search(block, stretch.start, None if allowed is None else allowed[stretch])
    rows, scores = best.results(k)
    return (rows[0], scores[0]) if single else (rows, scores)


def score(
    table: Table | ArrayLike,
    queries: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None,
    *,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """For each id of bag `b`, the dot product of its row with query `b`: the very score that `top_k` gives it.

    Args:
        table: A `Table` in any format, or a float array.
        queries: Finite numbers of shape (bags, width), or (width,) for one bag.
        ids: The rows to score. Bag `b` is `ids[offsets[b]:offsets[b + 1]]`, or `ids[b]` when `ids` is 2-D.
        offsets: One more than there are bags, or None for 2-D `ids`.
        out: A contiguous float32 array with the shape of `ids`, to fill.
        threads: The most threads to use. The results do not depend on it.

    Returns:
        float32 scores with the shape of `ids`.

    Raises:
        ValueError: A query is not finite or has the wrong width, or there is not one for each bag.
        IndexError: An id is outside the table.

    Example:
        >>> items = np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 3.0]])
        >>> ek.score(items, [[1.0, 1.0], [0.0, -1.0]], [2, 0, 1], [0, 2, 3]).tolist()
        [6.0, 1.0, -2.0]
    """
    source = TableArgument(table)
    inputs = source.data, queries, ids, offsets
    matrix = _queries(coerce.array(queries, "queries"), source)
    ids, offsets, _, bags = lookup.check_bags(ids, offsets, None)
    if bags != len(matrix):
        raise ValueError(f"there are {bags} bags, but {len(matrix)} queries")
    out = checked_output(out, ids.shape, np.dtype(np.float32), *inputs, ids)
    if not out.flags.c_contiguous:
        raise ValueError(f"out must be contiguous, but has strides {out.strides}")
    starts = np.arange(bags + 1) * ids.shape[1] if offsets is None else _own_offsets(offsets, ids.size)
    block, rows = source.block, ids.reshape(-1)
    if block is None:  # convert only the rows in use, so that the cost follows the ids and not the table
        faults.check_ids(rows, starts, len(source.data), None, "", source.label)
        used, rows = np.unique(rows, return_inverse=True)
        block = source.readable(used)
    if not scoring.score(block, matrix, rows, starts, out, threads):
        faults.check_ids(rows, starts, len(source.data), None, "", source.label)
        faults.reject_changed()
    return out
