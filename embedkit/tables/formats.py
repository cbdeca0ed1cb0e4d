"""Row layouts: their sizes, and conversion between them. No other module knows them.

A float row is its values. A quantized row is its codes, the first in a byte's lowest bits, and then a trailer with a
scale and a bias; that is PyTorch's prepack layout. An int8_compact row has no trailer: its scale is in its codes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from .._checks import coerce, require
from .._checks.brevity import shown_type
from .._checks.coerce import Array
from .._checks.errors import RowError
from .._native.drivers.rowwise import transform
from .._native.runtime.arrays import RowBlock, aligned_empty
from .._native.runtime.forks import cached_property
from .._native.runtime.traits import format_traits

ALIGNMENT = 64
SMALLEST_TABLE_VALUE = 1e-6  # about 16 of the finest steps of float16, and of the formats with such a scale
CHUNK_BYTES = 1 << 22  # of rows that have to be copied on their way to a kernel
HELD_BY_EVERY_FORMAT = 30_000  # no row whose magnitudes stay within this is refused
TBE_ROW_ALIGNMENT = 16  # TorchRec pads rows to this many bytes; FBGEMM alone does not pad

Allocator = Callable[[tuple[int, ...], np.dtype[Any]], Array]


@dataclass(frozen=True)
class Layout:
    """One format's entry in traits.h, and the sizes that follow from it."""

    number: int
    name: str
    bits: int
    quantized: bool
    trailer_bytes: int
    least_dim: int

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the arrays that hold such rows."""
        return coerce.bfloat16() if self.name == "bfloat16" else np.dtype(self.dtype_name)

    @property
    def dtype_name(self) -> str:
        return "uint8" if self.quantized else self.name

    @property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    @property
    def column_multiple(self) -> int:
        """How many columns make a whole byte."""
        return max(1, 8 // self.bits)

    @property
    def scale_dtype(self) -> np.dtype[Any]:
        """The dtype of the scale and the bias in the trailer."""
        return np.dtype(f"f{self.trailer_bytes // 2}")

    def code_bytes(self, dim: int) -> int:
        if dim % self.column_multiple:
            raise ValueError(f"{self.name} needs a width that is a multiple of {self.column_multiple}, not {dim}")
        if 0 < dim < self.least_dim:
            raise ValueError(f"{self.name} needs a width of at least {self.least_dim}, not {dim}")
        return dim * self.bits // 8

    def row_bytes(self, dim: int) -> int:
        return self.code_bytes(dim) + self.trailer_bytes

    def row_items(self, dim: int) -> int:
        """The length of the last axis of an array of such rows."""
        return self.row_bytes(dim) // self.itemsize

    def dim_of(self, row_items: int) -> int:
        """Infer the width of rows that a user passed without stating it. All later code is given the width."""
        dim = (row_items * self.itemsize - self.trailer_bytes) * 8 // self.bits
        if dim < self.least_dim:
            raise ValueError(
                f"{self.name} rows need at least {self.row_items(self.least_dim)} entries, not {row_items}"
            )
        return dim

    def block(self, rows: Array, dim: int) -> RowBlock:
        if rows.shape[1] != self.row_items(dim):
            raise ValueError(f"{self.name} rows of width {dim} have {self.row_items(dim)} entries, not {rows.shape[1]}")
        return RowBlock(rows, self.number, dim)


LAYOUTS = {traits["name"]: Layout(**traits) for traits in format_traits()}
FORMATS = tuple(LAYOUTS)
FLOAT32, INT8, COMPACT = LAYOUTS["float32"], LAYOUTS["int8"], LAYOUTS["int8_compact"]


def layout_of(format: object) -> Layout:
    return LAYOUTS[require.choice(format, FORMATS, "format")]


def quantized_layout(format: object) -> Layout:
    return LAYOUTS[require.choice(format, [name for name in FORMATS if LAYOUTS[name].quantized], "format")]


def float_values(value: Any, what: str) -> tuple[Array, Layout]:
    """`value` as a float array, not copied, and the layout that kernels will read it in."""
    values = coerce.array(value, what)
    if isinstance(value, list | tuple) and values.dtype.kind in "iu":
        values = values.astype(np.float64)
    if not coerce.is_float(values.dtype):
        hints = {
            np.uint8: "; packed rows need their format, as in Table(name, data, 'int8')",
            np.uint16: "; for bfloat16 bits, pass data.view(ml_dtypes.bfloat16)",
        }
        raise TypeError(f"{what} must hold floats, not {shown_type(values.dtype)}{hints.get(values.dtype.type, '')}")
    return values, LAYOUTS.get(values.dtype.type.__name__, FLOAT32)


def is_native(rows: Array, layout: Layout) -> bool:
    """Whether a kernel can read this 2-D array where it lies."""
    contiguous_rows = rows.strides[1] == rows.itemsize or rows.shape[1] == 1
    return rows.dtype == layout.dtype and contiguous_rows and rows.strides[0] >= 0


def row_ranges(rows: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, CHUNK_BYTES // row_bytes)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def as_matrix(array: Array) -> Array | None:
    """A view with all leading axes merged, if their strides allow one."""
    axes = [(length, stride) for length, stride in zip(array.shape[:-1], array.strides, strict=False) if length > 1]
    if all(outer == length * inner for (_, outer), (length, inner) in pairwise(axes)):
        return array.reshape(-1, array.shape[-1])
    return None


def _unfit(values: Array, target: Layout) -> str:
    values = values.astype(np.float64)
    if target.quantized and not np.isfinite(values).all():
        column = np.argmin(np.isfinite(values))
        return f"holds {values[column]} in column {column}, which cannot be quantized"
    finite = values[np.isfinite(values)]
    holder = f"the {target.scale_dtype} scale and bias of {target.name}" if target.trailer_bytes else target.name
    return f"ranges from {finite.min():g} to {finite.max():g}, which {holder} cannot hold"


def require_large_enough(rows: Array, source: Layout, target: Layout) -> None:
    """Refuse a whole table that the target would round to little but zeros. A few such rows among others do no harm."""
    if source.quantized or target.name in (source.name, "float32", "bfloat16"):
        return
    largest, step = 0.0, 1
    while step < 2 * len(rows) and largest < SMALLEST_TABLE_VALUE:  # the first row nearly always decides
        part = rows[step // 2 : step]
        for piece in row_ranges(len(part), max(1, part[:1].nbytes)):
            largest = np.abs(part[piece].astype(np.float64)).max(initial=largest)
        step *= 2
    if 0 < largest < SMALLEST_TABLE_VALUE:
        raise ValueError(
            f"its largest value is {largest:g}, which is too small for {target.name}; scale it, or use bfloat16"
        )


def cast_rows(rows: Array, out: Array, first_row: int = 0) -> None:
    """Copy between float types with NumPy, refusing to turn a finite value into infinity."""
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(out, rows, casting="unsafe")
        if rows.dtype.type is not out.dtype.type:
            _check_overflow(rows, out, first_row)


def _check_overflow(rows: Array, narrowed: Array, first_row: int) -> None:
    infinite = np.isinf(narrowed)
    if not infinite.any():
        return
    if (row := coerce.first_true(np.asarray((infinite & np.isfinite(rows)).any(axis=1)))) is not None:
        raise RowError(first_row + row, _unfit(rows[row], LAYOUTS[narrowed.dtype.name]))


def convert(
    rows: Array,
    source: Layout,
    out: Array,
    target: Layout,
    dim: int,
    *,
    optimize: bool = False,
    threads: int | None = None,
    first_row: int = 0,
) -> None:
    """Fill `out` from `rows`, of any rank and strides, a chunk at a time where a copy is needed."""
    if not rows.size:
        return
    matrix, out_matrix = as_matrix(rows), as_matrix(out)
    if matrix is None or out_matrix is None:
        for index in range(len(rows)):
            first = first_row + index * math.prod(rows.shape[1:-1])
            convert(rows[index], source, out[index], target, dim, optimize=optimize, threads=threads, first_row=first)
        return
    direct = (target.quantized and not source.quantized) or target is FLOAT32
    if (source, target) == (COMPACT, INT8):  # this loses nothing, so it does not pass through floats
        direct, matrix = True, matrix if is_native(matrix, source) else np.ascontiguousarray(matrix)
    if direct and is_native(matrix, source):
        bad = transform(source.block(matrix, dim), target.block(out_matrix, dim), optimize, threads)
        if bad is not None:
            raise RowError(first_row + bad, _unfit(matrix[bad], target))
        return
    for part in row_ranges(len(matrix), FLOAT32.row_bytes(dim)):
        chunk, first = matrix[part], first_row + part.start
        if source.quantized:
            floats: Array = np.empty((len(chunk), dim), np.float32)
            convert(np.array(chunk, order="C"), source, floats, FLOAT32, dim, threads=threads)
            chunk = floats
        if target.quantized:
            floats = np.empty(chunk.shape, np.float32)
            cast_rows(chunk, floats, first)
            convert(floats, FLOAT32, out_matrix[part], target, dim, optimize=optimize, threads=threads, first_row=first)
        else:
            cast_rows(chunk, out_matrix[part], first)


def native_copy(rows: Array, layout: Layout, allocate: Allocator = aligned_empty) -> Array:
    """An aligned, contiguous copy of a 2-D array, in the layout's own dtype."""
    out = allocate(rows.shape, layout.dtype)
    for part in row_ranges(len(rows), rows.shape[1] * rows.itemsize):
        cast_rows(rows[part], out[part], part.start)
    return out


def join_rows(
    codes: Array, scales: Array, biases: Array, layout: Layout, out: Array | None = None, first_row: int = 0
) -> Array:
    """Quantized rows from their parts. The codes are not touched."""
    trailers = np.stack([scales, biases], axis=1).astype(layout.scale_dtype)
    if (row := coerce.first_true(~np.isfinite(trailers).all(axis=1))) is not None:
        raise RowError(first_row + row, f"has the scale {scales[row]} and the bias {biases[row]}")
    if out is None:
        out = aligned_empty((len(codes), codes.shape[1] + layout.trailer_bytes), layout.dtype)
    return np.concatenate([codes, trailers.view(np.uint8)], axis=1, out=out)


def from_tbe(
    rows: Array, layout: Layout, dim: int, allocate: Allocator = aligned_empty, row_alignment: int = TBE_ROW_ALIGNMENT
) -> Array:
    """Re-lay the uint8 rows of FBGEMM's inference tables: a float16 scale and bias, the codes, padding."""
    if layout is COMPACT:
        raise ValueError(f'TorchRec has no {layout.name} rows; for the output of prepack, set layout = "torch"')
    head = 4 if layout.quantized else 0
    used = head + layout.code_bytes(require.whole_number(dim, "dim", 1))
    padded = used + -used % row_alignment
    if rows.shape[1] not in (used, padded):
        raise ValueError(
            f"TorchRec's {layout.name} rows of width {dim} take {used} bytes, or {padded} when padded, "
            f"but these take {rows.shape[1]}"
        )
    out = allocate((len(rows), layout.row_items(dim)), layout.dtype)
    for part in row_ranges(len(rows), used):
        if layout.quantized:
            halves = rows[part, :head].copy().view(np.float16)
            join_rows(rows[part, head:used], halves[:, 0], halves[:, 1], layout, out[part], part.start)
        else:
            out[part].view(np.uint8)[:] = rows[part, :used]
    return out


def layout_of_columns(layout: Layout, dim: int, columns: range) -> Layout:
    """The layout of `slice_columns`. Only a whole int8_compact row has its scale, so parts of one are int8."""
    return INT8 if layout is COMPACT and len(columns) < dim else layout


def slice_columns(rows: Array, layout: Layout, dim: int, columns: range) -> Array:
    """Rows with only these columns. Packed ones are copied, and each keeps its scale and bias."""
    if len(columns) == dim:
        return rows
    if (wider := layout_of_columns(layout, dim, columns)) is not layout:
        out = aligned_empty((len(rows), wider.row_items(len(columns))), wider.dtype)
        for part in row_ranges(len(rows), wider.row_bytes(dim)):
            widened = np.empty((part.stop - part.start, wider.row_items(dim)), wider.dtype)
            convert(rows[part], layout, widened, wider, dim)
            out[part] = slice_columns(widened, wider, dim, columns)
        return out
    if not layout.quantized:
        return rows[:, columns.start : columns.stop]
    codes = rows[:, layout.code_bytes(columns.start) : layout.code_bytes(columns.stop)]
    out = aligned_empty((len(rows), layout.row_bytes(len(columns))), layout.dtype)
    return np.concatenate([codes, rows[:, -layout.trailer_bytes :]], axis=1, out=out)


def converted(rows: Array, source: Layout, target: Layout, dim: int) -> Array:
    """`rows` in the target layout: a new array, or `rows` itself if that is already their layout."""
    if target is source:
        return rows
    result = np.empty((len(rows), target.row_items(dim)), target.dtype)
    convert(rows, source, result, target, dim)
    return result
