"""One Parquet file, as batches of a bounded size. Its row counts and checksums are checked."""

import io
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .._checks.brevity import shown
from .._checks.names import listing
from ..batch.arrow import pyarrow
from .names import Names
from .options import Options

BATCH_BYTES = 1 << 24  # a batch ends once it holds this much: about two million ids
READ_BYTES = 1 << 22  # what one read aims at
FIRST_READ_ROWS = 8
# Even one read of the usual size could hold most of a row group's ids, if they lie in a few neighbouring rows.
LARGE_GROUP_VALUES = 1 << 24
LARGE_GROUP_READ_ROWS = 256


def _footer_without_arrow_types(path: str) -> Any:
    """The footer, with the key of the writer's own Arrow schema renamed so that pyarrow passes over it.

    Polars stores types there that pyarrow lacks, such as Int128, and pyarrow then refuses the whole file.
    """
    with open(path, "rb") as file:
        file.seek(-8, os.SEEK_END)
        file.seek(-8 - int.from_bytes(file.read(4), "little"), os.SEEK_END)
        footer = file.read().replace(b"ARROW:schema", b"ARROW:unread")
    return pyarrow(".parquet").read_metadata(io.BytesIO(b"PAR1" + footer))


def _count_rows(metadata: Any) -> int:
    """The rows in the row groups. Some writers leave another total in the footer."""
    groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
    rows: int = sum(group.num_rows for group in groups)
    if rows != metadata.num_rows:  # then the row groups are believed only if their columns agree with them
        flat = [i for i in range(metadata.num_columns) if not metadata.schema.column(i).max_repetition_level]
        if any(group.column(i).num_values != group.num_rows for group in groups for i in flat):
            raise ValueError(f"it is damaged: its footer counts {metadata.num_rows} rows, and its row groups {rows}")
    return rows


def _int96_unit(open_in: Callable[[str], Any], columns: list[str]) -> str:
    """The unit that holds these INT96 times whole. Nanoseconds wrap around outside the years 1677 to 2262."""
    pa, has_nanoseconds, has_far_years = pyarrow(), False, False
    with open_in("us") as coarse_file, open_in("ns") as fine_file:
        readers = [file.iter_batches(columns=columns, use_threads=False) for file in (coarse_file, fine_file)]
        for coarse_batch, fine_batch in zip(*readers, strict=True):
            for coarse, fine in zip(coarse_batch.columns, fine_batch.columns, strict=True):
                has_nanoseconds |= not coarse.cast(fine.type, safe=False).equals(fine)
                try:
                    coarse.cast(fine.type)
                except pa.ArrowInvalid:
                    has_far_years = True
    if has_nanoseconds and has_far_years:
        raise ValueError(
            f"the times in {listing(columns)} have both nanoseconds and years that nanoseconds cannot reach"
        )
    return "ns" if has_nanoseconds else "us"


def _range_index(schema: Any, rows: int) -> dict[str, range]:
    """A named RangeIndex, which pandas stores as three numbers. One of another length belongs to another table."""
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, dict) and index["kind"] == "range" and isinstance(index["name"], str):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == rows and index["name"] not in schema.names:
                return {index["name"]: ids}
    return {}


def _most_values(metadata: Any, leaves: Sequence[int]) -> int:
    """The most values that one row group has in these leaf columns."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return max((sum(group.column(leaf).num_values for leaf in leaves) for group in groups), default=0)


class ParquetFile:
    """It has the `wanted` columns, and may have the `optional` ones. It is open only while it is read.

    `sources` gives the file's own spelling of each column that it has, and `schema` has the wanted spellings.
    """

    def __init__(self, path: str, wanted: Sequence[str], optional: Collection[str], options: Options) -> None:
        self.path, self._has_foreign_types = path, False
        try:
            schema, metadata = self._describe("us")
        except pyarrow().ArrowNotImplementedError:
            self._has_foreign_types = True
            schema, metadata = self._describe("us")
        self.rows = _count_rows(metadata)
        self._index = _range_index(schema, self.rows)
        self.names: list[str] = [*schema.names, *self._index]
        names = Names(self.names, options)
        present = [*wanted, *(name for name in optional if name in self.names)]
        self.sources = {name: self.names[names.place_of(name)] for name in present}
        prefixes = tuple(f"{source}." for source in self.sources.values())
        leaves = {place: leaf for place, leaf in enumerate(metadata.schema) if f"{leaf.path}.".startswith(prefixes)}
        repeated = [place for place, leaf in leaves.items() if leaf.max_repetition_level]
        self._has_large_groups = _most_values(metadata, repeated) > LARGE_GROUP_VALUES
        times = [leaf.path for leaf in leaves.values() if leaf.physical_type == "INT96"]
        self._unit = _int96_unit(self._open, times) if times else "us"
        if self._unit != "us":
            schema = self._describe(self._unit)[0]
        schema = pyarrow().schema([*schema, *((name, "int64") for name in self._index)])
        self.schema = pyarrow().schema([schema.field(source).with_name(name) for name, source in self.sources.items()])
        if self._has_foreign_types:
            for field in self.schema:
                if "fixed_size_binary[16]" in str(field.type):
                    raise ValueError(
                        f"column {shown(field.name)} holds 128-bit values, which pyarrow cannot read as integers"
                    )

    @contextmanager
    def _open(self, int96_unit: str) -> Iterator[Any]:
        # As bytes, because pyarrow refuses a name that is not UTF-8.
        with pyarrow().OSFile(os.fsencode(self.path)) as source:
            yield pyarrow(".parquet").ParquetFile(
                source,
                metadata=_footer_without_arrow_types(self.path) if self._has_foreign_types else None,
                buffer_size=1 << 18,  # without one, pyarrow reads each row group whole
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
            )

    def _describe(self, int96_unit: str) -> tuple[Any, Any]:
        with self._open(int96_unit) as file:
            return file.schema_arrow, file.metadata

    def _table(self, reads: list[Any], end: int) -> Any:
        """The reads as one table, whose last row comes before row `end` of the file."""
        table = pyarrow().Table.from_batches(reads)
        for name, ids in self._index.items():
            table = table.append_column(name, pyarrow().array(ids[end - len(table) : end], "int64"))
        return table

    def batches(self, size: int) -> Iterator[Any]:
        """Tables of at most `size` rows, and of little more than `BATCH_BYTES`.

        A few kB of Parquet can unpack to gigabytes, and pyarrow counts only rows. So reads start small, each is sized
        by the bytes per row of the one before, and they are gathered into batches.
        """
        columns = [name for name in dict.fromkeys(self.sources.values()) if name not in self._index]
        most = LARGE_GROUP_READ_ROWS if self._has_large_groups else size
        gathered, rows, held, done, step = [], 0, 0, 0, FIRST_READ_ROWS
        with self._open(self._unit) as file:
            # Before version 24, pyarrow fails on a read of nested categories that spans two row groups.
            for group in range(file.num_row_groups):
                for read in file.iter_batches(min(step, size - rows), [group], columns, use_threads=False):
                    gathered.append(read)
                    # A dictionary comes whole with every read, and does not grow with the rows.
                    weight = sum(getattr(column, "indices", column).get_total_buffer_size() for column in read.columns)
                    rows, held, done = rows + len(read), held + weight, done + len(read)
                    if rows >= size or held >= BATCH_BYTES:
                        yield self._table(gathered, done)
                        gathered, rows, held = [], 0, 0
                    step = max(1, min(most, 4 * step, READ_BYTES * len(read) // max(weight, 1)))
                    file.reader.set_batch_size(min(step, size - rows))
        if rows:
            yield self._table(gathered, done)
        if done != self.rows:
            raise ValueError(f"it is damaged, or changed while it was read: {done} rows came, not {self.rows}")
