"""One Parquet file, as batches, with nothing in it taken on trust."""

import io
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from ..batch.arrow import pyarrow, require_columns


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
    if rows != metadata.num_rows:  # so the columns have to bear the row groups out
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
        raise ValueError(f"the times in {columns} have both nanoseconds and years that nanoseconds cannot reach")
    return "ns" if has_nanoseconds else "us"


class ParquetFile:
    """It has the `wanted` columns, and may have the `optional` ones. It is open only while it is read."""

    is_text = False

    def __init__(self, path: str, wanted: Sequence[str], optional: Collection[str] = ()) -> None:
        self.path, self._has_foreign_types = path, False
        try:
            file = self._open("us")
        except pyarrow().ArrowNotImplementedError:
            self._has_foreign_types = True
            file = self._open("us")
        with file:
            schema, self.rows = file.schema_arrow, _count_rows(file.metadata)
            self.names: list[str] = schema.names
            columns = [*wanted, *(name for name in optional if name in self.names)]
            require_columns(columns, self.names)
            times = [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]
        times = [leaf for leaf in times if any(f"{leaf}.".startswith(f"{name}.") for name in columns)]
        self._unit = _int96_unit(self._open, times) if times else "us"
        if self._unit != "us":
            with self._open(self._unit) as file:
                schema = file.schema_arrow
        self.schema = pyarrow().schema([schema.field(name) for name in columns])
        for field in self.schema if self._has_foreign_types else ():
            if "fixed_size_binary[16]" in str(field.type):
                raise ValueError(f"column {field.name!r} holds 128-bit values, which pyarrow cannot read as integers")

    def _open(self, int96_unit: str) -> Any:
        # Without a buffer size, pyarrow reads each row group whole.
        return pyarrow(".parquet").ParquetFile(
            self.path,
            metadata=_footer_without_arrow_types(self.path) if self._has_foreign_types else None,
            buffer_size=1 << 18,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )

    def place(self, row: int) -> str:
        return f"row {row}"

    def batches(self, size: int) -> Iterator[Any]:
        with self._open(self._unit) as file:
            if self.rows:
                yield from file.iter_batches(size, columns=self.schema.names, use_threads=False)
