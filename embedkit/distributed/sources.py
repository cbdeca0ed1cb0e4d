"""Reading part of a table without making or mapping the rest."""

import zlib
from collections.abc import Iterator

import numpy as np

from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.runtime.arrays import aligned_empty
from ..tables import formats
from ..tables.random_rows import random_rows
from ..tables.table import Table, _RandomRows, storage_of


def _chunks(table: Table, rows: range) -> Iterator[Array]:
    layout, recipe = formats.LAYOUTS[table.format], table._storage  # noqa: SLF001
    for part in formats.row_ranges(len(rows), formats.FLOAT32.row_bytes(table.dim)):
        numbers = rows[part]
        chunk = np.empty((len(numbers), layout.row_items(table.dim)), layout.dtype)
        if isinstance(recipe, _RandomRows):
            values = random_rows(recipe.seed, table.name, numbers, table.dim, recipe.std)
            with blaming(f"table {table.name!r}"):
                formats.convert(values, formats.FLOAT32, chunk, layout, table.dim, first_row=numbers.start)
        elif (place := storage_of(table).mapped_from) is not None:
            place.file.read_into(chunk, place.offset + numbers.start * table.spec.row_bytes)
        else:
            chunk[...] = table.data[numbers.start : numbers.stop]
        yield chunk


def read_shard(table: Table, rows: range, columns: range) -> Table:
    """A private copy of one rectangle of a table."""
    layout = formats.LAYOUTS[table.format]
    narrow = formats.layout_of_columns(layout, table.dim, columns)
    data, filled = aligned_empty((len(rows), narrow.row_items(len(columns))), narrow.dtype), 0
    for chunk in _chunks(table, rows):
        data[filled : filled + len(chunk)] = formats.slice_columns(chunk, layout, table.dim, columns)
        filled += len(chunk)
    return Table(table.name, data, narrow.name)


def fingerprint(table: Table) -> str:
    """Text that is equal on two ranks if they have the same table."""
    if isinstance(recipe := table._storage, _RandomRows):  # noqa: SLF001
        return f"{table!r}, random with seed {recipe.seed} and std {recipe.std}"
    if (place := storage_of(table).mapped_from) is not None:  # the file's header has its tables' checksums
        return f"{table!r}, from a file whose header has the checksum {zlib.crc32(place.file.signature):08x}"
    checksum = 0
    for chunk in _chunks(table, range(table.rows)):
        checksum = zlib.crc32(chunk.view(np.uint8).data, checksum)
    return f"{table!r}, whose rows have the checksum {checksum:08x}"
