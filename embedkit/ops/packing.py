"""Quantizing rows and rounding to bfloat16, and the way back."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce
from .._checks.brevity import shown_type
from .._checks.coerce import Array
from .._checks.errors import RowError, blaming
from .._native.drivers.rowwise import transform
from .._native.runtime.arrays import aligned_empty
from .._native.runtime.threads import check_threads
from ..tables import formats
from ..tables.formats import FLOAT32, Layout
from .arguments import checked_output

_BFLOAT16 = formats.LAYOUTS["bfloat16"]
_FLAT_ROW = 4096  # elementwise kernels see a contiguous array as rows of this many values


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
    values, source = formats.float_values(weights, "weights")
    with blaming("weights"):
        formats.require_large_enough(np.atleast_2d(values), source, target)
    return _convert_rows(values, source, target, out, optimize, threads)


def unpack(packed: ArrayLike, format: str, *, out: Array | None = None, threads: int | None = None) -> Array:
    """The values of rows that `prepack` or PyTorch packed.

    Args:
        packed: uint8 rows.
        format: Theirs, since the bytes do not say.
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
        raise TypeError(f"packed must be uint8 rows from prepack, not {shown_type(rows.dtype)}")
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
        raise TypeError(f"values must be ml_dtypes.bfloat16, not {shown_type(array.dtype)}")
    return _convert_values(array, _BFLOAT16, FLOAT32, out, threads)
