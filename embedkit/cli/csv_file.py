"""One CSV or TSV file, as batches of text."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from itertools import islice
from typing import Any, NamedTuple

from .._checks.names import listing
from ..batch.arrow import pyarrow, require_columns

NAME = re.compile(r"\.(csv|tsv|txt)(\.(gz|bz2|zst|lz4))?$", re.IGNORECASE)
SEPARATORS = ",\t;|"
HEADER_LINES = 50  # the header is among this many
LONGEST_ROW = 1 << 21  # in bytes; pyarrow reads some dozens of blocks of this size ahead


class CsvOptions(NamedTuple):
    encoding: str | None
    quotes: bool
    empty_rows: str | None  # "skip", "keep", or None to refuse them


class CsvFile:
    """The header is the first line that names the wanted columns, which also settles the separator.

    pyarrow forgives a stray quote, and so changes a cell or swallows the rows after it. Python's strict reader
    therefore goes through the file first. That also counts the rows, and gives errors their lines.
    """

    is_text = True

    def __init__(self, path: str, wanted: Sequence[str], options: CsvOptions) -> None:
        self.path, self._options = path, options
        with pyarrow().input_stream(path) as stream:
            self._encoding = options.encoding or json.detect_encoding(stream.read(4))
        self._quoting: Any = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
        self._title_lines, self._separator, self.names = self._find_header(wanted)
        spellings = {name: self._spelling(name) for name in wanted}
        require_columns(list(spellings.values()), self.names)
        self._places = {name: str(self.names.index(spelling)) for name, spelling in spellings.items()}
        self.schema = pyarrow().schema([(name, pyarrow().string()) for name in wanted])
        self._has_lines_of_spaces = False
        self.rows = sum(1 for _ in self._sample_lines())

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        try:
            with io.TextIOWrapper(pyarrow().input_stream(self.path), self._encoding, newline="") as lines:
                yield lines
        except UnicodeError as error:
            raise ValueError(
                f"it is not {self._encoding} text ({getattr(error, 'reason', error)}); "
                "save it as UTF-8, or pass its --encoding, such as cp1252"
            ) from None

    def _find_header(self, wanted: Sequence[str]) -> tuple[int, str, list[str]]:
        """The number of lines above the header, its separator and its names; or those of the nearest miss."""
        csv.field_size_limit(LONGEST_ROW)
        separators = "\t" + SEPARATORS if ".tsv" in self.path[-8:].lower() else SEPARATORS
        folded, best, most = {name.strip().casefold() for name in wanted}, None, (-1, False)
        with self._lines() as lines:
            for number, line in enumerate(islice(lines, HEADER_LINES)):
                for separator in separators if line.strip() else "":
                    names = next(csv.reader([line], delimiter=separator, quoting=self._quoting))
                    found = len(folded & {name.strip().casefold() for name in names})
                    if found == len(folded):
                        return number, separator, names
                    if (found, len(names) > 1) > most:
                        best, most = (number, separator, names), (found, len(names) > 1)
        if best is None:
            raise ValueError("it is empty, without even a header")
        if not most[0]:
            raise ValueError(
                f"found no header that names {listing(wanted)}, with commas, tabs, semicolons or | between the "
                f"columns; line {best[0] + 1} has {listing(best[2])}"
            )
        return best

    def _spelling(self, name: str) -> str:
        """The header's own spelling of a column."""
        if name in self.names:
            return name
        alike = [other for other in self.names if other.strip().casefold() == name.casefold()]
        if len(alike) > 1:
            raise ValueError(f"column {name!r} could be any of {listing(alike)}")
        if alike and alike[0] != alike[0].strip():
            raise ValueError(f"the header has spaces around {alike[0]!r}; remove them, there and in the cells")
        return alike[0] if alike else name

    def _sample_lines(self) -> Iterator[int]:
        """The line on which each sample starts. It refuses the rows that would be misread."""
        header, width = self.names, len(self.names)
        with self._lines() as lines:
            line = before = self._title_lines + 1
            rows = csv.reader(
                islice(lines, before, None), delimiter=self._separator, quoting=self._quoting, strict=True
            )
            try:
                for row in rows:
                    if (len(row) == width and any(row) and row != header) or self._is_sample(row, line + 1):
                        yield line + 1
                    line = before + rows.line_num
            except csv.Error as error:
                raise ValueError(
                    f"line {line + 1} has a stray quote or too long a cell ({error}); "
                    "if quotes are part of the text, pass --no-quotes"
                ) from None

    def _is_sample(self, row: list[str], line: int) -> bool:
        """Decide on a row that is not an ordinary one."""
        if row == self.names:
            raise ValueError(f"line {line} repeats the header; put joined files in a folder instead, and pass that")
        if len(row) <= 1 < len(self.names) and not "".join(row).strip():
            self._has_lines_of_spaces |= bool(row)
            return False
        if row and len(row) != len(self.names):
            raise ValueError(
                f"line {line} has {len(row)} cells, but the header on line {self._title_lines + 1} has "
                f"{len(self.names)}: {self._separator.join(row)!r:.60}"
            )
        if self._options.empty_rows is None:
            raise ValueError(
                f"line {line} has only empty cells; pass --empty-rows skip, or --empty-rows keep if it is a sample"
            )
        return self._options.empty_rows == "keep"

    def place(self, row: int) -> str:
        return f"line {next(islice(self._sample_lines(), row, None))}"

    def batches(self, size: int) -> Iterator[Any]:
        if not self.rows:
            return
        pa, arrow_csv, compute = pyarrow(), pyarrow(".csv"), pyarrow(".compute")
        places = [str(place) for place in range(len(self.names))]  # the header's own names may repeat
        skips = self._options.empty_rows == "skip"  # which takes every column to tell
        reading = arrow_csv.ReadOptions(
            use_threads=False,
            block_size=LONGEST_ROW,
            skip_rows=self._title_lines + 1,
            column_names=places,
            encoding=self._encoding,
        )
        parsing = arrow_csv.ParseOptions(
            delimiter=self._separator,
            quote_char=self._options.quotes and '"',
            newlines_in_values=True,
            ignore_empty_lines=len(places) > 1,
            invalid_row_handler=(lambda row: "skip") if self._has_lines_of_spaces else None,  # no others are left
        )
        converting = arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(places, pa.string()),
            include_columns=places if skips else list(dict.fromkeys(self._places.values())) or places[:1],
        )
        with arrow_csv.open_csv(self.path, reading, parsing, converting) as blocks:
            for block in blocks:
                if skips:
                    block = block.filter(reduce(compute.or_, (compute.not_equal(cells, "") for cells in block.columns)))
                if self._places:  # or every wanted column is a partition's, and only the number of rows counts
                    block = pa.RecordBatch.from_pydict({name: block[place] for name, place in self._places.items()})
                for start in range(0, len(block), size):
                    yield block.slice(start, size)
