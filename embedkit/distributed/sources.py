"""Reading part of a table without making or mapping the rest."""

import zlib
from collections.abc import Iterator

import numpy as np

from .._checks.coerce import Array
from .._native.runtime.arrays import aligned_empty
from ..tables import formats
from ..tables.table import Table, read_rows, recipe_of, storage_of


def _chunks(table: Table, rows: range) -> Iterator[tuple[slice, Array]]:
    for part in formats.row_ranges(len(rows), formats.FLOAT32.row_bytes(table.dim)):
        yield part, read_rows(table, rows[part])


def read_shard(table: Table, rows: range, columns: range) -> Table:
    """A private copy of one rectangle of a table."""
    layout = formats.LAYOUTS[table.format]
    narrow = formats.layout_of_columns(layout, table.dim, columns)
    data = aligned_empty((len(rows), narrow.row_items(len(columns))), narrow.dtype)
    for part, chunk in _chunks(table, rows):
        data[part] = formats.slice_columns(chunk, layout, table.dim, columns)
    return Table(table.name, data, narrow.name)


def fingerprint(table: Table) -> str:
    """Text that is equal on two ranks if they have the same table."""
    if (recipe := recipe_of(table)) is not None:
        return f"{table!r}, random with seed {recipe[0]} and std {recipe[1]}"
    if (place := storage_of(table).mapped_from) is not None:  # the file's header has its tables' checksums
        return f"{table!r}, from a file whose header has the checksum {zlib.crc32(place.file.signature):08x}"
    checksum = 0
    for _, chunk in _chunks(table, range(table.rows)):
        checksum = zlib.crc32(np.ascontiguousarray(chunk).view(np.uint8).data, checksum)
    return f"{table!r}, whose rows have the checksum {checksum:08x}"
