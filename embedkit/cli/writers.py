"""Output files that are written a batch at a time, without knowing how many rows will come."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from .._checks.coerce import Array
from ..batch.arrow import pyarrow, require_columns

FOOTER_BYTES = 1024  # that pyarrow holds until the file is closed, for each column of each row group
USUAL_GROUP_ROWS = 512  # the fewest in a row group, unless they would take more than USUAL_GROUP_BYTES
USUAL_GROUP_BYTES = 1 << 27


@contextmanager
def npy_writer(file: BinaryIO, width: int) -> Iterator[Callable[[Array], object]]:
    """Yields `write(rows)` for a float32 matrix. NumPy pads a header so that the row count can be filled in later."""

    def write_header(rows: int) -> None:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    write_header(0)
    start = file.tell()
    yield lambda rows: file.write(rows.data)
    count = (file.tell() - start) // (4 * width)
    file.seek(0)
    write_header(count)


def group_rows(row_bytes: int, columns: int, rows_written: int) -> int:
    """The fewest rows that the next row group should have.

    A row group is held in memory until it is written, and its entry in the footer is held for good. So a wide
    model's small batches are gathered, and in a long file the groups grow until the two costs are about equal.
    """
    balanced = math.isqrt(2 * rows_written * columns * FOOTER_BYTES // row_bytes)
    return max(1, min(USUAL_GROUP_ROWS, USUAL_GROUP_BYTES // row_bytes), balanced)


class _RowGroups:
    """Gathers batches into row groups. A group has at least `batch_size` rows, unless its rows are large."""

    def __init__(self, writer: Any, batch_size: int) -> None:
        self._writer, self._batch_size = writer, batch_size
        self._held: list[Any] = []
        self._rows = self._bytes = self._written = 0

    def add(self, kept: Any, results: Any) -> None:
        table = pyarrow().table([*kept.columns, *results.columns], schema=self._writer.schema)
        self._held.append(table)
        self._rows, self._bytes = self._rows + len(table), self._bytes + table.nbytes
        row_bytes = max(1, self._bytes // self._rows)
        usual = min(self._batch_size, USUAL_GROUP_BYTES // row_bytes)
        size = max(usual, group_rows(row_bytes, table.num_columns, self._written))
        while self._rows >= size:
            self._write(size)
        self._bytes = self._rows * row_bytes

    def _write(self, count: int) -> None:
        table = pyarrow().concat_tables(self._held)
        self._writer.write_table(table.slice(0, count), row_group_size=count)
        self._rows, self._written = self._rows - count, self._written + count
        self._held = [table.slice(count)] if self._rows else []

    def flush(self) -> None:
        if self._rows:
            self._write(self._rows)


@contextmanager
def parquet_writer(file: BinaryIO, kept: Any, results: Any, batch_size: int) -> Iterator[Callable[[Any, Any], object]]:
    """Yields `write(kept columns, result columns)`, for Arrow tables with the schemas `kept` and `results`."""
    schema = pyarrow().schema([*kept, *results])
    require_columns(schema.names, schema.names)
    # Dictionaries and statistics cost time on vectors and scores, and gain nothing.
    with pyarrow(".parquet").ParquetWriter(
        file, schema, use_dictionary=kept.names, write_statistics=kept.names
    ) as writer:
        groups = _RowGroups(writer, batch_size)
        yield groups.add
        groups.flush()


def protect_other_data(
    path: str, input_names: list[str], output_names: list[str], is_result: Callable[[Any], bool]
) -> None:
    """Refuse to replace a file unless it is empty or an earlier output, whose last field passes `is_result`.

    With two parts and no output, `embedkit lookup model parts/*.parquet` names the second part as the output.
    """
    if not os.path.isfile(path) or not os.path.getsize(path):
        return
    pa = pyarrow()
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            fields = list(pyarrow(".parquet").read_schema(file))
    except (pa.ArrowException, OSError):
        fields = []
    names = [field.name for field in fields]
    ends_in_result = bool(fields) and is_result(fields[-1])
    if not ends_in_result or names == input_names or (names[-1] in input_names and names != output_names):
        raise ValueError(
            f"{path} exists and is not an earlier output; pass --force to replace it, "
            "or to read several parts, pass their folder"
        )
