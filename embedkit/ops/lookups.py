"""Lookups in one table."""

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, faults, require
from .._checks.coerce import Array
from .._native.drivers import lookup
from .._native.runtime.arrays import as_integers, has_infinite_half
from ..tables import formats
from ..tables.table import Table
from .arguments import TableArgument, checked_output


def embedding_bag(
    table: Table | ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None,
    *,
    pooling: str = "sum",
    weights: ArrayLike | None = None,
    padding_id: int | None = None,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Pool each bag's rows of one table.

    Args:
        table: A 2-D float array, or a `Table`.
        ids: Row numbers: 1-D, or 2-D with a bag in each row.
        offsets: Bag `b` is `ids[offsets[b]:offsets[b + 1]]`. None for 2-D ids.
        pooling: "sum", "mean" or "max". An empty bag gives zeros.
        weights: One for each id, which scales its row before pooling.
        padding_id: Ids equal to this are left out.
        out: A float32, float16 or bfloat16 array to fill.
        threads: The most threads to use.

    Returns:
        `out`, or a new float32 array, of shape (bags, width).

    Raises:
        IndexError: An id is outside the table.
        ValueError: The offsets do not rise from 0 to the number of ids, a weight is not finite, or a float16
            `out` cannot hold a result.

    Example:
        >>> ek.embedding_bag([[1.0], [2.0], [4.0]], [0, 2, 1], [0, 2, 3], pooling="mean").tolist()
        [[2.5], [2.0]]
    """
    source = TableArgument(table)
    require.choice(pooling, require.POOLINGS, "pooling")
    padding_id = require.padding(padding_id)
    inputs = source.data, ids, offsets, weights
    ids, offsets, weights, bags = lookup.check_bags(ids, offsets, weights)
    out = checked_output(out, (bags, source.dim), None, *inputs, ids, offsets, weights)
    if not source.pool(ids, offsets, weights, pooling, padding_id, out, threads):
        starts = np.arange(bags + 1) * ids.shape[1] if offsets is None else offsets
        faults.check_ids(ids.reshape(-1), starts, len(source.data), padding_id, "", source.label)
        faults.reject_changed()
    if has_infinite_half(out):
        options = {"pooling": pooling, "weights": weights, "padding_id": padding_id, "threads": threads}
        faults.check_half_result(out, embedding_bag(table, ids, offsets, **options))  # type: ignore[arg-type]
    return out


def embedding(
    table: Table | ArrayLike, ids: ArrayLike, *, out: Array | None = None, threads: int | None = None
) -> Array:
    """Each id's row, unpooled.

    Args:
        table: A 2-D float array, or a `Table`.
        ids: Row numbers, in any shape.
        out: A float32, float16 or bfloat16 array to fill.
        threads: The most threads to use.

    Returns:
        `out`, or a new float32 array, of shape `ids.shape + (width,)`.

    Raises:
        IndexError: An id is outside the table.

    Example:
        >>> ek.embedding([[1.0], [2.0]], [1, 1, 0]).tolist()
        [[2.0], [2.0], [1.0]]
    """
    source = TableArgument(table)
    clean_ids = as_integers(ids, "ids")
    out = checked_output(out, (*clean_ids.shape, source.dim), None, source.data, ids, clean_ids)

    def fill(part: Array, target: Array) -> bool:
        matrix = formats.as_matrix(target)
        if matrix is None:
            return all(fill(part[i], target[i]) for i in range(len(part)))
        return source.pool(part.reshape(-1, 1), None, None, "sum", None, matrix, threads)

    if not fill(clean_ids, np.asarray(out)):
        bad = faults.outside(clean_ids, len(source.data))
        if not bad.any():
            faults.reject_changed()
        place, index = coerce.first(bad, "ids")
        raise IndexError(f"{place}: id {clean_ids[index]} is outside {source.label}, which has {len(source.data)} rows")
    if has_infinite_half(out):
        faults.check_half_result(out, embedding(table, clean_ids, threads=threads))
    return out
