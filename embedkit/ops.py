"""The kernels as functions on arrays."""

from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from . import formats
from ._checks import coerce, faults, require
from ._checks.coerce import Array
from ._checks.errors import RowError, warn
from ._native.drivers import lookup, unary
from ._native.drivers.descriptors import PooledFeature
from ._native.drivers.rowwise import transform
from ._native.runtime.arrays import RowBlock, aligned_empty, as_integers, check_apart, check_offsets, check_out
from ._native.runtime.threads import check_threads
from .format_guess import looks_like_int8
from .formats import FLOAT32, Layout
from .table import Table, storage_of, stored_rows

_BFLOAT16 = formats.LAYOUTS["bfloat16"]
_FLAT_ROW = 4096  # elementwise kernels see a contiguous array as rows of this many values


def checked_output(out: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | None, *inputs: object) -> Array:
    result = check_out(out, shape, dtype)
    check_apart(result, inputs)
    return result


def _convert_rows(rows: Array, source: Layout, target: Layout, out: Any, optimize: bool, threads: int | None) -> Array:
    check_threads(threads)
    if rows.ndim == 0:
        raise ValueError("expected an array whose last axis is the row, not a scalar")
    dim = source.dim_of(rows.shape[-1])
    shape = (*rows.shape[:-1], target.row_items(dim))
    result = aligned_empty(shape, target.dtype) if out is None else checked_output(out, shape, target.dtype, rows)
    try:
        formats.convert(rows, source, np.asarray(result), target, dim, optimize=optimize, threads=threads)
    except RowError as error:
        index = tuple(map(int, np.unravel_index(error.row, shape[:-1]))) if rows.ndim > 2 else error.row
        raise ValueError(f"row {index} {error.cause}") from None
    return result


def prepack(
    weights: ArrayLike,
    format: str = "int8",
    *,
    optimize: bool = False,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Quantize each row, which is the last axis.

    Args:
        weights: Floats, of any rank.
        format: "int8", "int4" or "int2", which give PyTorch's bytes, or "int8_compact".
        optimize: Search for the scale and bias with the least L2 error, instead of spanning the row's
            whole range. The layout is the same.
        out: An array of the result's shape and dtype, to fill.
        threads: The most threads to use; by default, the CPUs that the process is allowed.

    Returns:
        uint8 rows.

    Raises:
        ValueError: A row is not finite or is too large for the format, or the width does not suit it.

    Example:
        >>> ek.prepack(np.ones((1000, 64)), "int4").shape
        (1000, 36)
    """
    target = formats.quantized_layout(format)
    return _convert_rows(*formats.float_values(weights, "weights"), target, out, optimize, threads)


class _Unstated(str):
    """A default that can be told from the same text given by the caller."""


_UNSTATED_INT8 = _Unstated("int8")


def unpack(
    packed: ArrayLike, format: str = _UNSTATED_INT8, *, out: Array | None = None, threads: int | None = None
) -> Array:
    """The values of rows that `prepack` or PyTorch packed.

    Args:
        packed: uint8 rows.
        format: Theirs, since the bytes do not say. With none given, it warns if they may not be int8.
        out: An array of the result's shape and dtype, to fill.
        threads: The most threads to use; by default, the CPUs that the process is allowed.

    Returns:
        float32 rows.

    Raises:
        TypeError: `packed` is not uint8.

    Example:
        >>> ek.unpack(ek.prepack([[0, 1, 2, 3]], "int2"), "int2").tolist()
        [[0.0, 1.0, 2.0, 3.0]]
    """
    source = formats.quantized_layout(format)
    rows = coerce.array(packed, "packed")
    if rows.dtype != source.dtype:
        raise TypeError(f"packed must be uint8 rows from prepack, not {rows.dtype}")
    if format is _UNSTATED_INT8 and not looks_like_int8(rows):
        warn("unpack was given no format and reads these bytes as 'int8', but they may be another's; pass format=")
    return _convert_rows(rows, source, FLOAT32, out, False, threads)


def _convert_values(values: Array, source: Layout, target: Layout, out: Any, threads: int | None) -> Array:
    check_threads(threads)
    result = checked_output(out, values.shape, target.dtype, values)
    if values.dtype == source.dtype and values.flags.c_contiguous and result.flags.c_contiguous:
        flat, flat_out = values.reshape(-1), np.asarray(result).reshape(-1)
        whole = flat.size - flat.size % _FLAT_ROW
        for part, width in [(slice(whole), _FLAT_ROW), (slice(whole, None), flat.size - whole)]:
            if flat[part].size:
                rows, out_rows = flat[part].reshape(-1, width), flat_out[part].reshape(-1, width)
                transform(source.block(rows, width), target.block(out_rows, width), False, threads)
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(result, values, casting="unsafe")
    return result


def to_bfloat16(values: ArrayLike, *, out: Array | None = None, threads: int | None = None) -> Array:
    """Round floats to `ml_dtypes.bfloat16`, ties to even. NaN stays NaN.

    Args:
        values: Floats, of any shape.
        out: An array of the result's shape and dtype, to fill.
        threads: The most threads to use; by default, the CPUs that the process is allowed.

    Returns:
        An array of that dtype and shape.

    Example:
        >>> ek.from_bfloat16(ek.to_bfloat16([3.14159])).tolist()
        [3.140625]
    """
    return _convert_values(formats.float_values(values, "values")[0], FLOAT32, _BFLOAT16, out, threads)


def from_bfloat16(values: ArrayLike, *, out: Array | None = None, threads: int | None = None) -> Array:
    """Widen `ml_dtypes.bfloat16` values to float32, exactly.

    Args:
        values: Of any shape.
        out: An array of the result's shape and dtype, to fill.
        threads: The most threads to use; by default, the CPUs that the process is allowed.

    Returns:
        A float32 array of that shape.

    Raises:
        TypeError: `values` has another dtype.
    """
    array, layout = formats.float_values(values, "values")
    if layout is not _BFLOAT16:
        raise TypeError(f"values must be ml_dtypes.bfloat16, not {array.dtype}")
    return _convert_values(array, _BFLOAT16, FLOAT32, out, threads)


class TableArgument:
    """A kernel's `table` argument. Its `block` is None if kernels cannot read it where it lies."""

    __slots__ = ("block", "data", "dim", "label", "layout")

    def __init__(self, table: Table | ArrayLike) -> None:
        self.block: RowBlock | None
        if isinstance(table, Table):
            self.block, self.data = storage_of(table).block, table.data
            self.dim, self.label = table.dim, f"table {table.name!r}"
            return
        self.data, self.layout = stored_rows(table, None, "table")
        self.dim, self.label = self.data.shape[1], "the table"
        self.block = self.layout.block(self.data, self.dim) if formats.is_native(self.data, self.layout) else None

    def readable(self, rows: slice | Array) -> RowBlock:
        """A copy of some rows of an array that has no `block`, such as a float64 one."""
        try:
            return self.layout.block(formats.native_copy(self.data[rows], self.layout), self.dim)
        except RowError as error:
            row = rows.start + error.row if isinstance(rows, slice) else rows[error.row]
            raise ValueError(f"row {row} {error.cause}") from None

    def pool(
        self,
        ids: Array,
        offsets: Array | None,
        weights: Array | None,
        pooling: str,
        padding_id: int | None,
        out: Array,
        threads: int | None,
    ) -> bool:
        if self.block is not None:
            return lookup.pool(PooledFeature(self.block, pooling, padding_id), ids, offsets, weights, out, threads)
        # Convert only the rows in use, so that the cost follows the ids and not the table.
        if faults.outside(ids, len(self.data), padding_id).any():
            return False
        real = np.ones(ids.shape, bool) if padding_id is None else ids.astype(np.int64) != padding_id
        used, places = np.unique(ids[real], return_inverse=True)
        local_ids = np.full(ids.shape, -1)
        local_ids[real] = places
        return lookup.pool(PooledFeature(self.readable(used), pooling, -1), local_ids, offsets, weights, out, threads)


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
        ValueError: The offsets do not rise from 0 to the number of ids, or a weight is not finite.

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
    return out


class UnaryCall(NamedTuple):
    """The checked arguments that a unary lookup and its backward pass share."""

    values: Array  # (tasks, rows)
    layout: Layout
    shape: tuple[int, ...]  # of the weights as they were given
    table_offsets: Array
    ids: Array
    offsets: Array
    samples: int
    inputs: tuple[object, ...]  # which `out` must not overlap

    @classmethod
    def checked(cls, weights: ArrayLike, table_offsets: ArrayLike, ids: ArrayLike, offsets: ArrayLike | None) -> Self:
        given, layout = formats.float_values(weights, "weights")
        if given.ndim < 2 or given.shape[2:] not in ((), (1,)):
            raise ValueError(f"weights must have shape (tasks, rows) or (tasks, rows, 1), not {given.shape}")
        inputs = given, table_offsets, ids, offsets
        values = given[..., 0] if given.ndim == 3 else given
        table_offsets = check_offsets(table_offsets, values.shape[1], "table_offsets", "rows")
        ids, offsets, _, bags = lookup.check_bags(ids, offsets, None)
        if offsets is None:
            ids, offsets = ids.reshape(-1), np.arange(bags + 1) * ids.shape[1]
        tables = len(table_offsets) - 1
        if tables == 0 or bags % tables:
            faults.reject_bag_count(bags, tables, "tables")
        arrays = table_offsets, ids, offsets
        return cls(values, layout, given.shape, *arrays, bags // tables, (*inputs, *arrays))

    def reject_ids(self) -> NoReturn:
        for table, rows in enumerate(np.diff(self.table_offsets)):
            starts = self.offsets[table * self.samples : (table + 1) * self.samples + 1]
            faults.check_ids(self.ids[starts[0] : starts[-1]], starts - starts[0], rows, None, "", f"table {table}")
        faults.reject_changed()


def unary_embedding_bag(
    weights: ArrayLike,
    table_offsets: ArrayLike,
    ids: ArrayLike,
    offsets: ArrayLike | None,
    *,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """Sum scalar weights, for many tasks and tables at once.

    Args:
        weights: Floats of shape (tasks, rows) or (tasks, rows, 1).
        table_offsets: Table `t` owns rows `table_offsets[t]` to `table_offsets[t + 1]`.
        ids: Each counts from 0 in its own table.
        offsets: As in `embedding_bag`. Bag `t * samples + s` belongs to table `t` and sample `s`.
        out: An array of the result's shape and dtype, to fill.
        threads: The most threads to use; by default, the CPUs that the process is allowed.

    Returns:
        An array of shape (tasks, samples, tables) with the dtype of `weights` (float32 for float64).

    Raises:
        IndexError: An id is outside its table.

    Example:
        >>> ek.unary_embedding_bag([[1.0, 2.0, 4.0]], [0, 2, 3], [0, 1, 0], [0, 2, 3]).tolist()
        [[[3.0, 4.0]]]
    """
    call = UnaryCall.checked(weights, table_offsets, ids, offsets)
    values, layout = call.values, call.layout
    out = checked_output(out, (len(values), call.samples, len(call.table_offsets) - 1), layout.dtype, *call.inputs)
    if values.dtype != layout.dtype:
        values = formats.native_copy(values, layout)
    if not unary.pool(values, call.table_offsets, call.ids, call.offsets, out, threads):
        call.reject_ids()
    return out
