"""Rows of cells, as the tokenizer gives them."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._checks.coerce import Array
from ..batch.arrow import pyarrow
from . import tokenizer

LONGEST_ROW = 1 << 21  # in bytes of UTF-8
TOO_LONG = "is longer than the 2 MiB that a row may take"


class Dialect(NamedTuple):
    separator: str  # empty if each line is one cell
    quotes: bool = True
    backslash_quotes: bool = False
    backslash_escapes: bool = False
    spaces_after: bool = False  # whether spaces after a separator are padding
    spaces_before: bool = False  # whether spaces before a separator or a line break are padding


class Rows(NamedTuple):
    """`firsts`, `starts` and `lines` have an entry for each row, and one more for the text that is left over."""

    data: Array  # the bytes of all cells
    offsets: Array  # where each cell starts in `data`, and where the last one ends
    firsts: Array  # the number of each row's first cell
    starts: Array  # where each row starts in the text
    lines: Array  # how many lines of the text come before each row
    stray_quote: int | None  # the place in the text after a stray quote, if the split stopped at one

    def cells_of(self, row: int) -> list[str]:
        ends = self.offsets[self.firsts[row] : self.firsts[row + 1] + 1].tolist()
        return [str(self.data.data[start:end], "utf-8") for start, end in pairwise(ends)]

    def as_list(self, cells: Array) -> list[str]:
        data, starts, ends = self.data.tobytes(), self.offsets[cells].tolist(), self.offsets[cells + 1].tolist()
        return [data[start:end].decode() for start, end in zip(starts, ends, strict=True)]

    def as_arrow(self, cells: Array) -> Any:
        pa = pyarrow()
        buffers = pa.py_buffer(self.offsets), pa.py_buffer(self.data)
        return pa.StringArray.from_buffers(len(self.offsets) - 1, *buffers).take(cells)

    def spelling(self, joined: bytes) -> Array:
        """The rows whose cells, put together, are `joined`."""
        bounds = self.offsets[self.firsts]
        rows = np.flatnonzero(np.diff(bounds) == len(joined))
        for place, byte in enumerate(joined):
            if not len(rows):
                break
            rows = rows[self.data[bounds[rows] + place] == byte]
        return rows


def split(text: bytes, dialect: Dialect) -> Rows:
    """The rows that end in a line break. `text` must not stop between a CR and its LF."""
    return Rows(*tokenizer.split(text, dialect))
