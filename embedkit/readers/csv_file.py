"""One text file, read once, as blocks of checked rows that know their lines."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .header import Header, find_header, read_head
from .options import Options
from .rows import LONGEST_ROW, TOO_LONG, Dialect, Rows, split
from .text_file import TextFile, suffixes

SUFFIXES = (".csv", ".tsv", ".txt")
NO_ID = "has no id, and would shift the rows after it; remove it or give it a name"


class Block(NamedTuple):
    rows: Rows
    firsts: Array  # the first cell of each row that counts. The cells of column c are `firsts + c`
    lines: Array  # the line on which each of those rows starts


class CsvFile:
    """A table with the `wanted` columns, or with `wanted=None`, a file whose lines are taken whole.

    An empty row is refused unless only empty rows follow it. In a `positional` file a row's place is its meaning, so
    the same goes for a blank line.
    """

    def __init__(self, path: str, wanted: Collection[str] | None, options: Options, positional: bool = False) -> None:
        self.path, self._options, self._positional = path, options, positional
        self._first_empty_line: int | None = None
        self._text = TextFile(path, options)
        blocks = iter(self._text)
        head = read_head(blocks)
        if wanted is None:
            self._header = Header([""], Dialect("", quotes=False), 0, 0, 0)
        else:
            self._header = find_header(head, suffixes(path)[0], wanted, options)
        self._unread: Iterator[bytes] | None = chain([head], blocks)
        self.names: Sequence[str] = self._header.names
        self.separator = self._header.dialect.separator

    def close(self) -> None:
        """Let go of the file until `blocks` is called, so that a folder's parts are not all open at once."""
        self._unread = None
        self._text.close()

    def position(self) -> int:
        return self._text.position()

    def _body(self) -> Iterator[bytes]:
        """The text after the header, ending in a line break."""
        if self._unread is None:
            self._text = TextFile(self.path, self._options)
            self._unread = iter(self._text)
        skip, last = self._header.end, b"\n"
        for block in self._unread:
            block, skip = block[skip:], max(0, skip - len(block))
            last = block[-1:] or last
            yield block
        if last != b"\n":
            yield b"\n"

    def blocks(self) -> Iterator[Block]:
        text, line = b"", self._header.end_line + 1
        for more in self._body():
            text += more
            # A CR at the very end waits for the next block, which may start with its LF.
            whole_lines = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
            rows = split(text[:whole_lines], self._header.dialect)
            if len((block := self._checked(rows, text, line)).lines):
                yield block
            text, line = text[rows.starts[-1] :], line + int(rows.lines[-1])
            if rows.stray_quote is not None:
                raise self._stray_quote(line, text[: rows.stray_quote - rows.starts[-1]])
            if len(text) > LONGEST_ROW + 1:
                is_open = whole_lines > rows.starts[-1]
                raise self._stray_quote(line, text, TOO_LONG) if is_open else ValueError(f"line {line} {TOO_LONG}")
        if text:
            raise self._stray_quote(line, text, "runs to the end of the file")
        self.close()

    def _backslash_advice(self, text: bytes) -> str | None:
        if b'\\"' not in text or self._options.backslash_quotes or self._options.backslash_escapes:
            return None
        return f'if \\" stands for a quote, as Spark writes it, {self._options.advice("backslash_quotes", True)}'

    def _stray_quote(self, line: int, text: bytes, effect: str = "") -> ValueError:
        advice = f"if quotes are part of the text, {self._options.advice('no_quotes', True)}"
        fault = f"has a stray quote, or a cell that {effect}" if effect else "has a stray quote"
        return ValueError(f"line {line} {fault}; {self._backslash_advice(text) or advice}")

    def _checked(self, rows: Rows, text: bytes, first_line: int) -> Block:
        """The rows that count. Whole arrays are compared, and only the few odd rows are looked at in Python."""
        lines, width = rows.lines[:-1].astype(np.int64) + first_line, len(self.names)
        counts, bounds = np.diff(rows.firsts), rows.offsets[rows.firsts]
        if len(too_long := np.flatnonzero(np.diff(rows.starts) > LONGEST_ROW + len("\r\n"))):
            raise ValueError(f"line {lines[too_long[0]]} {TOO_LONG}")
        self._refuse_repeated_header(rows, lines)
        is_empty = np.diff(bounds) == 0
        is_blank = is_empty & (counts != width)
        suspects = (counts != width) & ~is_empty
        if self._positional and len(rows.data):
            suspects |= ~is_empty & (rows.data.take(bounds[:-1], mode="clip") <= ord(" "))
        for row in np.flatnonzero(suspects).tolist():
            cells = rows.cells_of(row)
            if (len(cells) == 1 or self._positional) and not "".join(cells).strip():
                is_blank[row] = True
            elif len(cells) != width:
                content = text[rows.starts[row] : rows.starts[row + 1]]
                raise self._wrong_width(int(lines[row]), len(cells), content, (counts[:row] == width).any())
        counted = ~is_blank if self._options.empty_rows == "keep" else ~(is_blank | is_empty)
        if self._options.empty_rows is None:
            # pandas writes "" for a missing value in a table of one column, so that row counts even at the end.
            is_quoted = is_empty & ~is_blank & (width == 1 and not self._positional) & (np.diff(rows.starts) > 2)
            self._refuse_gap(lines[~counted & (self._positional | ~is_blank)], lines[counted | is_quoted])
        return Block(rows, rows.firsts[:-1][counted], lines[counted])

    def _refuse_gap(self, empty_lines: Array, row_lines: Array) -> None:
        """Refuse an empty row that a row follows. Those after the last row are what spreadsheets leave behind."""
        if self._first_empty_line is None and len(empty_lines):
            self._first_empty_line = int(empty_lines[0])
        if (line := self._first_empty_line) is None or not (row_lines >= line).any():
            return
        skip, keep = (self._options.advice("empty_rows", choice) for choice in ("skip", "keep"))
        if self._positional:
            raise ValueError(f"line {line} {NO_ID}, or if it takes no row, {skip}")
        raise ValueError(f"line {line} has only empty cells; {skip}, or if it is a sample, {keep}")

    def _refuse_repeated_header(self, rows: Rows, lines: Array) -> None:
        if len(self.names) == 1 and (self._positional or not self._header.line):
            return  # a list of words may well hold the word "word"
        for mark in ("", "\ufeff"):  # joined files each bring their byte-order mark
            names = [mark + self.names[0], *self.names[1:]]
            for row in rows.spelling("".join(names).encode(errors="replace")).tolist():
                if rows.cells_of(row) != names:
                    continue
                if not self._header.line:
                    raise ValueError(f"line {lines[row]} is a header, so the columns' names must not be given")
                raise ValueError(f"line {lines[row]} repeats the header; put joined files in a folder, and name that")

    def _wrong_width(self, line: int, count: int, text: bytes, follows_rows: bool) -> ValueError:
        header, options = self._header, self._options
        expected = f"the header on line {header.line} has" if header.line else "the names number"
        advice = self._backslash_advice(text)
        if advice is None and f"\\{self.separator}".encode() in text and not options.backslash_escapes:
            advice = f"if a backslash escapes a separator, {options.advice('backslash_escapes', True)}"
        if advice is None and len(self.names) == 1:
            advice = f"if {shown(self.separator)} is part of the cell, {options.advice('separator', 'tab')}"
            if self.separator == "," and text.strip().translate(None, b"-.,").isdigit():
                advice += f", or for decimal commas, {options.advice('decimal_comma', True)}"
        names_advice = None
        if count == len(self.names) + 1 and header.line and not (follows_rows or options.row_names):
            names_advice = f"if the header lacks the cell for R's row names, {options.advice('row_names', True)}"
        content = text.decode().rstrip("\r\n")
        fault = f"line {line} has {count} cells, but {expected} {len(self.names)}: {shown(content)}"
        return ValueError("; ".join(filter(None, [fault, advice, names_advice])))
