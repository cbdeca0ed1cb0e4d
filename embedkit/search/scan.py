"""Scoring a table's rows against queries, and finding the best."""

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, faults
from .._checks.coerce import Array
from .._native.drivers import lookup, scoring
from ..ops.arguments import TableArgument, checked_output
from ..tables.table import Table
from .filters import Exclusions, own_offsets
from .queries import query_matrix
from .request import find_best, searchable


def top_k(
    table: Table | ArrayLike,
    queries: ArrayLike,
    k: int,
    *,
    metric: str = "dot",
    exclude: Exclusions | None = None,
    allow: ArrayLike | None = None,
    threads: int | None = None,
) -> tuple[Array, Array]:
    """The `k` rows that score highest against each query, by an exact search of the stored values.

    Args:
        table: A `Table` in any format, or a float array, with at most 2**32 rows. It is never unpacked whole.
        queries: Finite numbers of shape (queries, width), or one query of shape (width,).
        k: How many rows to return for each query. It may exceed the table's rows by 1,024, or by more while at most
            2**24 places are left over in all.
        metric: "dot"; "cosine", from -1 to 1, for which a zero row or a zero query scores 0; or "l2", which scores
            minus the squared distance.
        exclude: The rows to leave out. Either a bag of rows for each query, as lists, sets, a 2-D array or a one-key
            `Batch`, in which -1 is ignored; or booleans shaped like `allow`; or a SciPy sparse matrix of shape
            (queries, rows), whose nonzero entries count. One 1-D query may have a flat list or a set.
        allow: Booleans of shape (rows,) for all queries, or (queries, rows). Rows where it is false are left out.
        threads: The most threads to use. The results do not depend on it.

    Returns:
        int64 rows and their float32 scores, best first, each of shape (queries, k), or (k,) for a 1-D query. Ties go
        to the lower row, and a row that scores NaN is left out. Places left over hold row -1 and score -inf.

    Raises:
        ValueError: A query is not finite, `k` is too large, or `queries`, `exclude` or `allow` has the wrong shape.
        TypeError: `exclude` holds text. `Engine.top_k` takes raw ids.
        IndexError: `exclude` names a row outside the table.

    Example:
        >>> items = np.array([[1.0, 0.0], [0.0, 2.0], [3.0, 3.0]])
        >>> rows, scores = ek.top_k(items, [1.0, 1.0], 3, exclude=[2])
        >>> rows.tolist(), scores.tolist()
        ([1, 0, -1], [2.0, 1.0, -inf])
    """
    return find_best(searchable(table), None, queries, k, metric, exclude, allow, threads)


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
    matrix = query_matrix(coerce.array(queries, "queries"), source)
    ids, offsets, _, bags = lookup.check_bags(ids, offsets, None)
    if bags != len(matrix):
        raise ValueError(f"there are {bags} bags, but {len(matrix)} queries")
    out = checked_output(out, ids.shape, np.dtype(np.float32), *inputs, ids)
    if not out.flags.c_contiguous:
        raise ValueError(f"out must be contiguous, but has strides {out.strides}")
    starts = np.arange(bags + 1) * ids.shape[1] if offsets is None else own_offsets(offsets, ids.size)
    block, rows = source.block, ids.reshape(-1)
    if block is None:  # convert only the rows in use, so that the cost follows the ids and not the table
        faults.check_ids(rows, starts, len(source.data), None, "", source.label)
        used, rows = np.unique(rows, return_inverse=True)
        block = source.readable(used)
    if not scoring.score(block, matrix, rows, starts, out, threads):
        faults.check_ids(rows, starts, len(source.data), None, "", source.label)
        faults.reject_changed()
    return out
