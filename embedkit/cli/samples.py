"""The input of `embedkit lookup`: a file or a folder of parts, as one stream of batches."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from .._checks.errors import RowError, blaming
from ..batch.arrow import pyarrow
from . import csv_file
from .cells import Cells
from .csv_file import CsvFile, CsvOptions
from .parquet_file import ParquetFile

Partition = dict[str, str | None]
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class Chunk(NamedTuple):
    place: str  # for errors
    columns: Any  # a table of what the model reads
    kept: Any  # a table of the columns that are copied


def is_hidden(name: str) -> bool:
    """Such as _SUCCESS, _temporary and .part-0.crc. A partition's column may start with an underscore, though."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name) or name.endswith("_$folder$")


def _find_parts(path: str, partition: Partition) -> Iterator[tuple[str, Partition]]:
    """Each file in name order, with the values that the folders above it give."""
    if not os.path.isdir(path):
        yield path, partition
        return
    names = sorted(os.listdir(path))
    for log in TABLE_LOGS.keys() & names:
        raise ValueError(f"{path} is a {TABLE_LOGS[log]} table, whose files include deleted rows; export it as Parquet")
    for name in names:
        child, (column, equals, value) = os.path.join(path, name), name.partition("=")
        own = {unquote(column): None if value == HIVE_NULL else unquote(value)} if equals else {}
        if not is_hidden(name):
            yield from _find_parts(child, partition | own if os.path.isdir(child) else partition)


@contextmanager
def _reading(path: str) -> Iterator[None]:
    """pyarrow's errors do not name the file, and those about damage are OSErrors."""
    with blaming(path):
        try:
            yield
        except (pyarrow().ArrowException, OSError) as error:
            raise ValueError(str(error)) from error


class _Part:
    """One file, and the wanted columns that come from its folders' names instead."""

    def __init__(self, path: str, partition: Partition, wanted: Sequence[str], options: CsvOptions) -> None:
        with open(path, "rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        own, optional = [n for n in wanted if n not in partition], [n for n in wanted if n in partition]
        self.file: CsvFile | ParquetFile
        with _reading(path):
            if is_parquet:
                self.file = ParquetFile(path, own, optional)
            elif csv_file.NAME.search(path):
                self.file = CsvFile(path, own, options)
            else:
                raise ValueError("it is not a Parquet file, and its name does not end in .csv, .tsv or .txt")
        pa, schema = pyarrow(), self.file.schema
        self.partition = {name: partition[name] for name in optional if name not in schema.names}
        self.text_columns = {*self.partition, *(own if self.file.is_text else ())}
        self.schema = pa.schema([*schema, *((name, pa.string()) for name in self.partition)])

    def batches(self, size: int) -> Iterator[tuple[int, dict[str, Any]]]:
        """The first row of each batch, and its columns."""
        pa, done = pyarrow(), 0
        for batch in self.file.batches(size):
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            for name, value in self.partition.items():
                columns[name] = pa.array([value], pa.string()).take(np.zeros(len(batch), np.int32))
            yield done, columns
            done += len(batch)
        if done != self.file.rows:
            raise ValueError(f"it is damaged, or changed while it was read: {done} rows came, not {self.file.rows}")


class Samples:
    """Every part is checked at the start, so that a long run does not fail at its last file's header."""

    def __init__(self, path: str, read: Sequence[str], keep: Sequence[str], cells: Cells, options: CsvOptions) -> None:
        self._read, self._cells = dict.fromkeys(read), cells
        wanted = list(dict.fromkeys([*read, *keep]))
        self._parts = [_Part(file, partition, wanted, options) for file, partition in _find_parts(path, {})]
        if not self._parts:
            raise ValueError(f"{path} has no Parquet or CSV files")
        text_columns = set[str]().union(*(part.text_columns for part in self._parts))
        cells.check([name for name in self._read if name in text_columns])
        self.files = [part.file for part in self._parts]
        self.rows = sum(file.rows for file in self.files)
        self.kept_schema = pyarrow().schema([self._common_field(name) for name in dict.fromkeys(keep)])

    def _common_field(self, name: str) -> Any:
        """Parts may differ, as when one has only nulls in a column, or narrower integers."""
        pa = pyarrow()
        common = pa.schema([self._parts[0].schema.field(name)])
        for part in self._parts[1:]:
            with _reading(f"{part.file.path}: --keep {name} differs from the parts before it"):
                common = pa.unify_schemas([common, pa.schema([part.schema.field(name)])], promote_options="permissive")
        return common.field(0)

    def _values(self, part: _Part, name: str, column: Any, start: int) -> Any:
        try:
            return self._cells.convert(name, column) if name in part.text_columns else column
        except RowError as error:
            place = "its folder's name" if name in part.partition else part.file.place(start + error.row)
            raise ValueError(f"{place}, column {name!r}: {error.cause}") from None

    def chunks(self, size: int) -> Iterator[Chunk]:
        pa = pyarrow()
        for part in self._parts:
            with _reading(part.file.path):
                for start, columns in part.batches(size):
                    read = pa.table({name: self._values(part, name, columns[name], start) for name in self._read})
                    kept = pa.table({field.name: columns[field.name].cast(field.type) for field in self.kept_schema})
                    yield Chunk(f"{part.file.path}, where sample 0 is row {start}", read, kept)
