"""Finds a text file's header, and with it the separator. Nothing else in embedkit guesses either."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from .._checks.names import listing
from .names import bare
from .options import Options
from .rows import LONGEST_ROW, TOO_LONG, Dialect, split

SEPARATORS = (",", "\t", ";", "|", "::")
ROW_NAMES = "row.names"  # what R calls the column that its header leaves out
TITLE_LINES = 50  # the header starts within this many lines
HEADER_LINES = 10  # and has at most this many, since a name in quotes may hold line breaks
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_EXCEL_HINT = re.compile(rb'"?sep=([^\r\n"])"?[\r\n]', re.IGNORECASE)


class Header(NamedTuple):
    names: Sequence[str]
    dialect: Dialect
    line: int  # where it starts, or 0 if the file has none
    end_line: int  # how many lines come before the first row
    end: int  # and how many bytes


def read_head(blocks: Iterator[bytes]) -> bytes:
    """Enough of the text to find the header in."""
    head = bytearray()
    for block in blocks:
        head += block
        if max(head.count(b"\n"), head.count(b"\r")) > TITLE_LINES + HEADER_LINES or len(head) > 2 * LONGEST_ROW:
            break
    return bytes(head)


def _separators(head: bytes, suffix: str, options: Options) -> list[str]:
    """The separators to try. The first is used for a file of one column, where nothing shows the separator."""
    if options.separator is not None:
        return [options.separator]
    hint = _EXCEL_HINT.match(head)
    likely = [hint[1].decode()] if hint else ["\t"] if suffix == ".tsv" else [";"] if options.decimal_comma else []
    return list(dict.fromkeys([*likely, *SEPARATORS]))


def _first_row(lines: Sequence[bytes], dialect: Dialect) -> tuple[list[str], int]:
    """The cells of the row that starts at the first line, and its number of lines. A title may have a stray quote."""
    for count in (1, HEADER_LINES):
        rows = split(b"".join(lines[:count]) + b"\n", dialect)
        if len(rows.lines) > 1:
            return rows.cells_of(0), int(rows.lines[1])
    return lines[0].decode().rstrip("\r\n").split(dialect.separator), 1


def _with_padding(line: bytes, dialect: Dialect, wanted: Collection[str]) -> Dialect:
    """Spaces beside separators are padding if the header has them at every separator, or at a wanted column."""
    cells = line.decode().rstrip("\r\n").split(dialect.separator)
    if len(cells) == 1 or any(name != name.strip() for name in wanted):
        return dialect
    spellings = set(map(bare, wanted))

    def is_padded(cells: list[str], edge: slice) -> bool:
        padded = [cell for cell in cells if cell[edge] == " "]
        return len(padded) == len(cells) or any(bare(cell.replace('"', "")) in spellings for cell in padded)

    return dialect._replace(
        spaces_after=is_padded(cells[1:], slice(1)), spaces_before=is_padded(cells[:-1], slice(-1, None))
    )


def _without_header(
    lines: list[bytes], names: Sequence[str], dialects: list[Dialect], options: Options
) -> tuple[Dialect, int]:
    """The dialect that gives the first row a cell for each name, and the number of lines to pass over."""
    skipped = 1 if lines and _EXCEL_HINT.match(lines[0]) else 0
    first = next((number for number in range(skipped, len(lines)) if lines[number].strip()), None)
    if first is None or len(dialects) == 1 or len(names) == 1 or skipped:
        return dialects[0], skipped
    fitting = [dialect for dialect in dialects if len(_first_row(lines[first:], dialect)[0]) == len(names)]
    if len(fitting) != 1:
        raise ValueError(
            f"{'several separators give' if fitting else 'no usual separator gives'} line {first + 1} a cell for each "
            f"of the {len(names)} names; {options.advice('separator', 'TEXT')}"
        )
    return fitting[0], skipped


def _candidates(lines: list[bytes], dialects: list[Dialect], wanted: Collection[str]) -> Iterator[tuple[Header, int]]:
    """Each line as a header, in the dialect that finds the most wanted columns, with the number of columns found."""
    spellings = set(map(bare, wanted))
    for number, line in enumerate(lines[:TITLE_LINES]):
        if len(line) > LONGEST_ROW:
            raise ValueError(f"line {number + 1} {TOO_LONG}")
        if not line.strip() or _EXCEL_HINT.match(line):
            continue
        readings = []
        for dialect in (_with_padding(line, plain, wanted) for plain in dialects):
            names, count = _first_row(lines[number:], dialect)
            header = Header(names, dialect, number + 1, number + count, sum(map(len, lines[: number + count])))
            readings.append((header, len(spellings.intersection(map(bare, names)))))
        yield max(readings, key=lambda reading: (reading[1], len(reading[0].names) > 1))


def _is_title(above: Header, below: Header, wanted: Collection[str]) -> bool:
    """Whether two lines that both name the wanted column are a title and a header, as "Film" above "film;year" is.

    A bar more likely joins the items of a list than a header's names.
    """
    is_alone = len(above.names) == 1 < len(below.names)
    return bool(wanted) and is_alone and above.names[0] not in wanted and below.dialect.separator != "|"


def find_header(head: bytes, suffix: str, wanted: Collection[str], options: Options) -> Header:
    lines = [match[0] for match in islice(_LINE.finditer(head), TITLE_LINES + HEADER_LINES)]
    quoting = not options.no_quotes, options.backslash_quotes, options.backslash_escapes
    dialects = [Dialect(separator, *quoting) for separator in _separators(head, suffix, options)]
    if options.names is not None:
        dialect, skipped = _without_header(lines, options.names, dialects, options)
        return Header(options.names, dialect, 0, skipped, sum(map(len, lines[:skipped])))
    if not options.row_names:
        return _best_line(lines, dialects, wanted, options)
    header = _best_line(lines, dialects, [name for name in wanted if bare(name) != bare(ROW_NAMES)], options)
    return header._replace(names=[ROW_NAMES, *header.names])


def _best_line(lines: list[bytes], dialects: list[Dialect], wanted: Collection[str], options: Options) -> Header:
    """The first line that names all the wanted columns, or else the line that names the most."""
    spellings, best, best_found = set(map(bare, wanted)), None, -1
    candidates = _candidates(lines, dialects, wanted)
    for header, found in candidates:
        if found == len(spellings):
            below, found_below = next(candidates, (header, 0))
            return below if found_below == found and _is_title(header, below, wanted) else header
        if best is None or (found, len(header.names) > 1) > (best_found, len(best.names) > 1):
            best, best_found = header, found
    if best is None:
        raise ValueError("it is empty, without even a header")
    if not best_found:
        raise ValueError(
            f"found no header that names {listing(wanted)}; line {best.line} has {listing(best.names)}. "
            f"For other names, {options.advice('column', f'{next(iter(wanted)):.60}=NAME')}; "
            f"for a file without a header, {options.advice('names', 'A,B,C')}; "
            f"for another separator, {options.advice('separator', 'TEXT')}"
        )
    return best
