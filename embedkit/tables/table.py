"""Embedding tables, and their shapes without the data."""

import math
import threading
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shown, shown_type
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.loans import Loan
from .._native.runtime.arrays import RowBlock, aligned_empty, lender_of, loan_of
from .._native.runtime.forks import PerProcess
from .._system.files import OpenFile, file_under, require_intact
from . import formats
from .held import AllRows, HeldRows
from .random_rows import check_std, random_rows

MOST_IDS_PER_SAMPLE = 1e12  # far above any real traffic, and low enough that the planner's products stay finite
_BITS = np.dtype(np.uint16)


def _ids_per_sample(value: Any) -> float:
    count = require.as_float(value)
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
                f"{format} data must be packed uint8 rows, not {shown_type(rows.dtype)}; "
                f"to quantize, use Table(name, data).astype({shown(format)})"
            )
    elif layout is not None and layout.bits == 16 and rows.dtype == np.uint16:
        rows = rows.view(layout.dtype)
    else:
        rows, found = formats.float_values(data, what)
        if layout not in (None, found):
            raise TypeError(
                f"{what} is {shown_type(rows.dtype)}, not {format}; "
                f"to convert, use Table(name, data).astype({shown(format)})"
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

    def read(self, spec: TableSpec, rows: range) -> Array:
        """Without touching the mapping, whose pages would stay in this process."""
        layout = formats.LAYOUTS[spec.format]
        out = np.empty((len(rows), layout.row_items(spec.dim)), layout.dtype)
        return self.file.read_into(out, self.offset + rows.start * spec.row_bytes)


class TrainingHints(NamedTuple):
    """How the module that a table was imported from would have trained it. They travel with every copy of the table."""

    fixed_rows: tuple[int, ...] = ()  # PyTorch's padding_idx
    frozen: bool = False
    scales_by_frequency: bool = False


class Storage(NamedTuple):
    """What the layers above may know of how a table is held. Get it from `storage_of`."""

    block: RowBlock  # over a view of its own, which stays writable while the table is locked
    data: Array  # the array that users get
    locked: bool = False  # whether `data` has been made read-only, because changes are tracked
    room: Array | None = None  # an array that starts with the rows, and has zeros to grow into
    mapped_from: FilePlace | None = None
    loan: Loan | None = None  # if the rows belong to a PyTorch tensor
    file: OpenFile | None = None  # if they are mapped from one, even with private changes
    hints: TrainingHints = TrainingHints()


class _RandomRows(NamedTuple):
    """Stands in for the storage of `Table.random` until its rows are needed."""

    seed: int
    std: float

    def made(self, spec: TableSpec, rows: range) -> Array:
        layout = formats.LAYOUTS[spec.format]
        out = aligned_empty((len(rows), layout.row_items(spec.dim)), layout.dtype)
        for part in formats.row_ranges(len(rows), formats.FLOAT32.row_bytes(spec.dim)):
            numbers, in_place = rows[part], layout is formats.FLOAT32
            values = random_rows(self.seed, spec.name, numbers, spec.dim, self.std, out=out[part] if in_place else None)
            if not in_place:
                with blaming(f"table {spec.name!r}"):
                    formats.convert(values, formats.FLOAT32, out[part], layout, spec.dim, first_row=numbers.start)
        return out


class Spread(NamedTuple):
    """Stands in for the storage of a table that no one process has."""

    rows: HeldRows
    hints: TrainingHints


_making_rows = PerProcess(threading.Lock)


class Table:
    """A named matrix with one row for each id.

    Args:
        name: Unique within an engine.
        data: A 2-D float array, or packed uint8 rows. A float32, float16, bfloat16 or uint8 array is wrapped, so
            training changes it, until the table has to grow. A list, or a float64, column-major or byte-swapped array,
            is copied.
        format: That of packed rows.

    Raises:
        TypeError: `data` is neither floats nor packed rows with their format.
        ValueError: It is not 2-D. Using a table also raises this once PyTorch has moved its tensor's
            memory, as `share_memory()` does.

    Example:
        >>> ek.Table("items", np.ones((1000, 64))).astype("int8_compact")
        Table('items', rows=1000, dim=64, format='int8_compact', nbytes=64000)
    """

    __slots__ = ("_handovers", "_limit", "_spec", "_storage")

    def __init__(self, name: str, data: ArrayLike, format: str | None = None) -> None:
        require.name(name, "a table's name")
        with blaming(f"table {name!r}"):
            rows, layout = stored_rows(data, format, "data")
            if not formats.is_native(rows, layout):
                rows = formats.native_copy(rows, layout)
        loan = loan_of(rows, f"table {shown(name)}")
        if loan is None and lender_of(rows) is not None:
            raise ValueError(
                f"table {shown(name)} came through DLPack, which hides whether PyTorch can move its memory; "
                "pass the tensor itself, or array.copy()"
            )
        spec = TableSpec(name, len(rows), layout.dim_of(rows.shape[1]), layout.name)
        self._hold(spec, Storage(layout.block(rows.view(), spec.dim), rows, loan=loan, file=file_under(rows)))

    @classmethod
    def random(
        cls, name: str, rows: int, dim: int, *, std: float = 0.01, seed: int = 0, format: str = "float32"
    ) -> Self:
        """A table of normal values with mean 0, to start training from. They are made when they are first needed.

        A row depends only on the seed, the table's name and its own number, so it is the same on every machine.

        Args:
            name: Unique within an engine.
            rows: How many. A processor's `table_rows` says what it needs.
            dim: The width of a row.
            std: The values' standard deviation.
            seed: From 0 to 2**64 - 1.
            format: Any of those of `Table.format`.

        Example:
            >>> ek.Table.random("items", 1000, 64)
            Table('items', rows=1000, dim=64, format='float32', nbytes=256000)
        """
        spec = TableSpec(name, rows, dim, format)
        with blaming(f"table {name!r}"):
            recipe = _RandomRows(require.whole_number(seed, "seed", high=2**64 - 1), check_std(std))
        return cls.__new__(cls)._hold(spec, recipe)  # noqa: SLF001

    def _hold(self, spec: TableSpec, storage: "Storage | _RandomRows | Spread") -> Self:
        self._spec, self._storage, self._limit, self._handovers = spec, storage, math.inf, [0]
        return self

    def _stored(self) -> Storage:
        if isinstance(self._storage, _RandomRows):
            with _making_rows.get():  # two threads must not each keep an array of their own
                if isinstance(self._storage, _RandomRows):
                    data = self._storage.made(self._spec, range(self.rows))
                    self._storage = Storage(formats.LAYOUTS[self.format].block(data.view(), self.dim), data)
        if isinstance(self._storage, Spread):
            raise ValueError(
                f"the rows of table {shown(self.name)} are spread over the ranks of a DistributedBackend, and no "
                "process has them all; save the model, and load that file without the backend"
            )
        return self._storage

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
        """The stored rows: floats, or packed bytes. They are read-only while a trainer tracks changes."""
        return storage_of(self).data

    def astype(self, format: str, *, optimize: bool = False) -> "Table":
        """A copy in another format, or the same, aligned to cache lines.

        Args:
            format: Any of those of `Table.format`.
            optimize: As in `prepack`.

        Raises:
            ValueError: The format cannot hold a row, which is named, or the width. Or the table's file is damaged.
        """
        source = formats.LAYOUTS[self.format]
        require_intact(self.data)
        with blaming(f"table {self.name!r}"):
            target = formats.layout_of(format)
            if target is source:
                return with_rows(self, formats.native_copy(self.data, source), format)
            formats.require_large_enough(self.data, source, target)
            out = aligned_empty((self.rows, target.row_items(self.dim)), target.dtype)
            formats.convert(self.data, source, out, target, self.dim, optimize=optimize)
        return with_rows(self, out, format)

    def __repr__(self) -> str:
        return f"Table({self.name!r}, rows={self.rows}, dim={self.dim}, format={self.format!r}, nbytes={self.nbytes})"

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(storage := self._storage, _RandomRows):
            return partial(Table.random, **storage._asdict(), format=self.format), (self.name, self.rows, self.dim)
        require_intact(self.data)
        return _unpickle, (self.name, storage_of(self).block.array, self.format, tuple(storage.hints), self._limit)


def of_bfloat16_bits(name: str, bits: Array, **fields: Any) -> Table:
    """A table over a file's uint16 rows, with these fields of its `Storage`.

    Importing ml_dtypes takes most of a second, and lookups need only the bits. So the rows get their dtype later.
    """
    spec = TableSpec(name, len(bits), bits.shape[1], "bfloat16")
    block = formats.LAYOUTS["bfloat16"].block(bits.view(), spec.dim)
    return Table.__new__(Table)._hold(spec, Storage(block, bits, file=file_under(bits), **fields))  # noqa: SLF001


def storage_of(table: Table) -> Storage:
    if (storage := untyped_storage_of(table)).data.dtype is not _BITS:
        return storage
    data, layout = storage.data.view(coerce.bfloat16()), formats.LAYOUTS["bfloat16"]
    with _making_rows.get():
        if table._storage is storage:  # noqa: SLF001  another thread may have been quicker
            table._storage = storage._replace(data=data, block=layout.block(data.view(), table.dim))  # noqa: SLF001
    return storage_of(table)


def untyped_storage_of(table: Table) -> Storage:
    """For kernels that only read. The arrays of a bfloat16 table may be uint16."""
    storage = table._stored()  # noqa: SLF001
    if storage.loan is not None:
        storage.loan.check()
    if storage.file is not None:
        storage.file.check()
    return storage


def source_of(table: Table) -> Storage | _RandomRows | Spread:
    """What holds the table's rows. It is another object once the table has moved to other memory."""
    return table._storage  # noqa: SLF001


def hints_of(table: Table) -> TrainingHints:
    storage = source_of(table)
    return TrainingHints() if isinstance(storage, _RandomRows) else storage.hints


def limit_of(table: Table) -> float:
    """The magnitude from which a value shows that the table's training has diverged. Copies of the table keep it."""
    return table._limit  # noqa: SLF001


def limited(table: Table, limit: float) -> Table:
    table._limit = limit  # noqa: SLF001
    return table


def handovers_of(table: Table) -> list[int]:
    """A list of one count: the commits in which an id has lost its row of this table."""
    return table._handovers  # noqa: SLF001


def succeeding(table: Table, earlier: Table) -> Table:
    """Mark a stand-in that `earlier` will become, so that the count of handovers goes on."""
    table._handovers = handovers_of(earlier)  # noqa: SLF001
    return table


def recipe_of(table: Table) -> tuple[int, float] | None:
    """The seed and deviation of a `Table.random` whose rows have not been made."""
    return storage if isinstance(storage := source_of(table), _RandomRows) else None


def file_place(table: Table) -> FilePlace | None:
    return storage.mapped_from if isinstance(storage := source_of(table), Storage) else None


def held_rows(table: Table) -> HeldRows:
    if isinstance(storage := source_of(table), Spread):
        return storage.rows
    return AllRows(storage_of(table).block.array, table.dim)


def as_spread(table: Table, rows: HeldRows) -> Table:
    """A table with the same shape and training hints, whose rows are spread over ranks."""
    return Table.__new__(Table)._hold(table.spec, Spread(rows, hints_of(table)))  # noqa: SLF001


def read_rows(table: Table, rows: range) -> Array:
    """Some stored rows, without making the rest of a random table or touching a mapped file's pages."""
    if isinstance(storage := source_of(table), _RandomRows):
        return storage.made(table.spec, rows)
    return place.read(table.spec, rows) if (place := file_place(table)) else table.data[rows.start : rows.stop]


def checked_rows(table: Table, rows: Any, what: str) -> Array:
    """A user's row numbers of this table, distinct and in rising order."""
    numbers = coerce.integers(list(rows) if isinstance(rows, set | frozenset) else rows, what).reshape(-1)
    if (place := coerce.first_true((numbers < 0) | (numbers >= table.rows))) is not None:
        raise IndexError(
            f"{what}: row {numbers[place]} is outside table {shown(table.name)}, which has {table.rows} rows"
        )
    return np.unique(numbers).astype(np.int64)


def described(table: Table, **fields: Any) -> Table:
    """Set fields of a table's `Storage`."""
    table._storage = storage_of(table)._replace(**fields)  # noqa: SLF001
    return table


def with_rows(table: Table, rows: Array, format: str) -> Table:
    """A table with the same name and training hints, over other rows."""
    return limited(described(Table(table.name, rows, format), hints=storage_of(table).hints), limit_of(table))


def _unpickle(name: str, data: Array, format: str, hints: tuple[Any, ...] = (), limit: float = math.inf) -> Table:
    table = limited(described(Table(name, data, format), hints=TrainingHints(*hints)), limit)
    return table.astype(format) if data.ctypes.data % formats.ALIGNMENT else table
