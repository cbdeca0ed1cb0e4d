"""The `exclude` and `allow` arguments, as the kernels take them."""

import sys
from collections.abc import Collection, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, faults
from .._checks.brevity import shown_type
from .._checks.coerce import Array
from .._native.runtime.arrays import check_offsets
from ..batch import Batch
from ..batch.flags import refuse_flags
from ..ops.arguments import TableArgument

Exclusions = Batch | Collection[ArrayLike | Set[int]] | ArrayLike
NO_ROW = -1  # what `top_k` puts in the places left over


class Filters(NamedTuple):
    excluded: tuple[Array, Array] | None  # each query's rows in rising order, and their offsets
    allowed: Array | None  # contiguous booleans of shape (rows,) or (queries, rows)
    listed: Array | None = None  # in place of `allowed`: the only rows to search, as distinct uint32


def own_offsets(offsets: Array, count: int) -> Array:
    """A checked int64 copy, which the kernels can trust while other threads run."""
    return check_offsets(offsets.astype(np.int64), count)


def _mask(value: Any, what: str, count: int, source: TableArgument) -> Array:
    flags, rows = coerce.array(value, what), len(source.data)
    if flags.shape not in ((rows,), (count, rows)) or (flags.dtype != bool and flags.size):
        raise ValueError(
            f"{what} must be {rows} booleans, one for each row of {source.label}, or {count} such rows, "
            f"one for each query, not {shown_type(flags.dtype)} of shape {flags.shape}"
        )
    return np.ascontiguousarray(flags, bool)


def _is_mask(exclude: Any) -> bool:
    """Whether it holds booleans, judging a list by its first item."""
    for _ in range(2):
        if isinstance(exclude, list | tuple) and exclude:
            exclude = exclude[0]
    if hasattr(exclude, "__array__"):
        return bool(coerce.array(exclude, "exclude").dtype == bool)
    return isinstance(exclude, bool)


def _sparse_bags(matrix: Any, count: int, source: TableArgument) -> Batch:
    """The columns of the nonzero entries in each row of a SciPy matrix."""
    shape = count, len(source.data)
    if matrix.shape != shape and (1, *matrix.shape) != shape:
        raise ValueError(
            f"a sparse exclude must have shape {shape}, with a row for each query and a column for each row of "
            f"{source.label}, not {matrix.shape}"
        )
    matrix = matrix.reshape(shape).tocsr()
    return Batch(["exclude"], matrix.indices, matrix.indptr).keep(matrix.data != 0)


def _listed_bags(exclude: Any, single: bool) -> Batch:
    if isinstance(exclude, Set):
        if exclude and not single:
            raise TypeError("exclude is one set, but queries is 2-D; pass a list with a set for each query")
        exclude = list(exclude)
    if single and isinstance(exclude, Collection) and not isinstance(next(iter(exclude), 0), Collection):
        exclude = [exclude]
    if isinstance(exclude, Sequence) or getattr(exclude, "dtype", None) == np.dtype(object):
        exclude = [list(bag) if isinstance(bag, Set) else bag for bag in exclude]
    return Batch.from_lists({"exclude": exclude})


def _sorted_rows(bags: Batch, count: int, source: TableArgument) -> tuple[Array, Array]:
    if len(bags.keys) != 1:
        raise ValueError(f"exclude must be a batch with one key, not {len(bags.keys)}; pass batch[key]")
    kind = bags.kinds[bags.keys[0]]
    if kind != "id" and len(bags.ids):
        raise TypeError(
            f"exclude holds {'text' if kind == 'text' else 'numbers'}, but must hold rows of {source.label}; "
            "to search in raw ids, use Engine.top_k"
        )
    if bags.size != count:
        raise ValueError(f"exclude has {bags.size} bags, but there are {count} queries")
    rows = bags.ids.copy()
    offsets = own_offsets(bags.offsets, len(rows))
    if rows.dtype.kind == "i":
        kept = np.flatnonzero(rows != NO_ROW)
        rows, offsets = rows[kept], np.searchsorted(kept, offsets).astype(np.int64)
    faults.check_ids(rows, offsets, len(source.data), None, "exclude, ", source.label)
    return in_rising_order([(rows, offsets)], len(source.data))


def in_rising_order(parts: Sequence[tuple[Array, Array]], table_rows: int) -> tuple[Array, Array]:
    """Each query's rows in all these (rows, offsets), as `Filters.excluded`."""
    offsets = sum((its for _, its in parts), np.zeros(len(parts[0][1]), np.int64))
    if len(offsets) == 2:
        return np.sort(np.concatenate([rows for rows, _ in parts], dtype=np.int64, casting="unsafe")), offsets
    # Setting the bags a table's length apart lets one sort order them all.
    starts = np.arange(len(offsets) - 1) * table_rows
    keys = np.concatenate([rows.astype(np.int64) + np.repeat(starts, np.diff(its)) for rows, its in parts])
    return np.sort(keys) - np.repeat(starts, np.diff(offsets)), offsets


def read_filters(exclude: Any, allow: ArrayLike | None, count: int, single: bool, source: TableArgument) -> Filters:
    """The filters for `count` queries. `single` says that the one query was given as a 1-D array."""
    allowed = None if allow is None else _mask(allow, "allow", count, source)
    if exclude is None:
        return Filters(None, allowed)
    sparse = sys.modules.get("scipy.sparse")  # without it, there are no sparse matrices
    if isinstance(exclude, Batch):
        bags = exclude
    elif sparse is not None and sparse.issparse(exclude):
        bags = _sparse_bags(exclude, count, source)
    elif _is_mask(exclude):
        kept = ~_mask(exclude, "exclude", count, source)
        return Filters(None, kept if allowed is None else kept & allowed)
    else:
        bags = _listed_bags(exclude, single)
        refuse_flags(bags.ids, bags.lengths, "exclude", "pass booleans, with astype(bool)", len(source.data))
    return Filters(_sorted_rows(bags, count, source), allowed)
