"""Embedding tables, and their shapes without the data."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._checks.errors import blaming, warn
from .._checks.loans import Loan
from .._native.runtime.arrays import RowBlock, aligned_empty, lender_of, loan_of
from .._system.files import OpenFile
from . import formats

MOST_IDS_PER_SAMPLE = 1e12  # far above any real traffic, and low enough that the planner's products stay finite


def _ids_per_sample(value: Any) -> float:
    try:
        count = float(value)
    except OverflowError:  # an integer beyond the largest float
        count = float("inf")
    if not 0 <= count <= MOST_IDS_PER_SAMPLE:
        raise ValueError(f"ids_per_sample must be from 0 to {MOST_IDS_PER_SAMPLE:g}, not {count}")
    return count


@dataclass(frozen=True)
class TableSpec:
    """A table's shape, without its data. `ids_per_sample` is its expected traffic, for the planner."""

    name: str
    rows: int
    dim: int
    format: str
    ids_per_sample: float = 1.0

    def __post_init__(self) -> None:
        require.name(self.name, "a table's name")
        with blaming(f"table {self.name!r}"):
            object.__setattr__(self, "rows", require.whole_number(self.rows, "rows"))
            object.__setattr__(self, "dim", require.whole_number(self.dim, "dim", 1))
            formats.layout_of(self.format).row_bytes(self.dim)
            object.__setattr__(self, "ids_per_sample", _ids_per_sample(self.ids_per_sample))

    @property
    def row_bytes(self) -> int:
        """Bytes in one row, scale and bias included."""
        return formats.LAYOUTS[self.format].row_bytes(self.dim)

    @property
    def code_bytes(self) -> int:
        """Bytes in one row's values, before its scale and bias."""
        return formats.LAYOUTS[self.format].code_bytes(self.dim)

    @property
    def nbytes(self) -> int:
        """Bytes in the whole table."""
        return self.rows * self.row_bytes


def stored_rows(data: Any, format: str | None, what: str) -> tuple[Array, formats.Layout]:
    """A user's table as a 2-D array, not copied, and its layout."""
    layout = None if format is None else formats.layout_of(format)
    rows = coerce.array(data, what)
    loan_of(rows, what)  # refuses a view of memory that is gone
    if layout is not None and layout.quantized:
        if rows.dtype != layout.dtype:
            raise TypeError(
                f"{format} data must be packed uint8 rows, not {rows.dtype}; "
                f"to quantize, use Table(name, data).astype({format!r})"
            )
    elif layout is not None and layout.bits == 16 and rows.dtype == np.uint16:
        rows = rows.view(layout.dtype)
    else:
        rows, found = formats.float_values(data, what)
        if layout not in (None, found):
            raise TypeError(
                f"{what} is {rows.dtype}, not {format}; to convert, use Table(name, data).astype({format!r})"
            )
        layout = found
    if rows.ndim != 2:
        raise ValueError(f"{what} must be 2-D (rows, width), not of shape {rows.shape}")
    layout.dim_of(rows.shape[1])
    return rows, layout


class FilePlace(NamedTuple):
    """Where in a model file a table's rows begin."""

    file: OpenFile
    offset: int


class Storage(NamedTuple):
    """What the layers above may know of how a table is held. Get it from `storage_of`."""

    block: RowBlock
    mapped_from: FilePlace | None = None
    loan: Loan | None = None  # if the rows are a PyTorch tensor's


class Table:
    """A named matrix with one row for each id.

    Args:
        name: Unique within an engine.
        data: A 2-D float array, or packed uint8 rows. It is wrapped without a copy unless it is float64,
            column-major or byte-swapped.
        format: That of packed rows.

    Raises:
        TypeError: `data` is neither floats nor packed rows with their format.
        ValueError: It is not 2-D. Using a table also raises this once PyTorch has moved its tensor's
            memory, as `share_memory()` does.

    Example:
        >>> ek.Table("items", np.ones((1000, 64))).astype("int8_compact")
        Table('items', rows=1000, dim=64, format='int8_compact', nbytes=64000)
    """

    __slots__ = ("_spec", "_storage")

    def __init__(self, name: str, data: ArrayLike, format: str | None = None) -> None:
        require.name(name, "a table's name")
        with blaming(f"table {name!r}"):
            rows, layout = stored_rows(data, format, "data")
            if not formats.is_native(rows, layout):
                rows = formats.native_copy(rows, layout)
        loan = loan_of(rows, f"table {name!r}")
        if loan is None and lender_of(rows) is not None:
            warn(
                f"table {name!r} came through DLPack, which hides its owner. If that is a PyTorch tensor, pass the "
                "tensor itself, or a lookup after share_memory() would read freed memory"
            )
        self._spec = TableSpec(name, len(rows), layout.dim_of(rows.shape[1]), layout.name)
        self._storage = Storage(layout.block(rows, self.dim), loan=loan)

    @property
    def spec(self) -> TableSpec:
        """The table's shape, without its data."""
        return self._spec

    @property
    def name(self) -> str:
        """The name, unique within an engine."""
        return self._spec.name

    @property
    def rows(self) -> int:
        """The number of rows; ids run from 0 to `rows - 1`."""
        return self._spec.rows

    @property
    def dim(self) -> int:
        """The number of columns that a lookup returns."""
        return self._spec.dim

    @property
    def format(self) -> str:
        """One of float32, float16, bfloat16, int8, int8_compact, int4 and int2."""
        return self._spec.format

    @property
    def nbytes(self) -> int:
        """Bytes in `data`."""
        return self._spec.nbytes

    @property
    def data(self) -> Array:
        """The stored rows: floats, or packed bytes."""
        return storage_of(self).block.array

    def astype(self, format: str, *, optimize: bool = False) -> "Table":
        """A copy in another format, or the same, aligned to cache lines.

        Args:
            format: Any of those of `Table.format`.
            optimize: As in `prepack`.

        Raises:
            ValueError: The format cannot hold a row, which is named, or the width.
        """
        source = formats.LAYOUTS[self.format]
        with blaming(f"table {self.name!r}"):
            target = formats.layout_of(format)
            if target is source:
                return Table(self.name, formats.native_copy(self.data, source), format)
            out = aligned_empty((self.rows, target.row_items(self.dim)), target.dtype)
            formats.convert(self.data, source, out, target, self.dim, optimize=optimize)
        return Table(self.name, out, format)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, rows={self.rows}, dim={self.dim}, format={self.format!r}, nbytes={self.nbytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.name, self.data, self.format)


def storage_of(table: Table) -> Storage:
    storage = table._storage
    if storage.loan is not None:
        storage.loan.check()
    return storage


def mapped_table(spec: TableSpec, rows: Array, place: FilePlace) -> Table:
    """A table that remembers its file, so that other processes can read its rows from there."""
    table = Table(spec.name, rows, spec.format)
    table._storage = table._storage._replace(mapped_from=place)
    return table


def _unpickle(name: str, data: Array, format: str) -> Table:
    table = Table(name, data, format)
    return table.astype(format) if data.ctypes.data % formats.ALIGNMENT else table
