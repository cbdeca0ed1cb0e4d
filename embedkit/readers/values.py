"""One column of a file or a folder, whole, as a vocabulary needs it.

A value's place in the file is its row, so a line that might or might not count is refused, never skipped.
"""

import os
import re
from collections.abc import Sequence
from typing import Any

from .._checks.brevity import shown
from .._checks.extensions import check_field
from .._checks.names import listing
from . import lists, scalars
from .csv_file import NO_ID, CsvFile
from .files import open_table, parts_with_rows, reading
from .names import Names
from .options import Options
from .parquet_file import ParquetFile

_LIST = re.compile(lists.LOOKS_LIKE_A_LIST)
_LONGEST_LIST_CHECKED = 1000  # characters; on longer text Python's `re` could take quadratic time
_SHORTENED_ID = re.compile(scalars.SHORTENED_ID)


def _parsed(text: str, kind: str, options: Options) -> int | float:
    """The "id" or "number" that a text spells."""
    read = scalars.read_id if kind == "id" else scalars.read_number
    if (value := read(text.strip(), options, options.decimal_comma)) is None:
        raise ValueError(f"{shown(text)} is no value; to leave its row without an id, {options.advice('null', text)}")
    return value


def _item(text: str, line: int, kind: str | None, options: Options) -> str | int | float | None:
    if text in options.null:
        return None
    if not text.strip():
        raise ValueError(f"line {line} {NO_ID}")
    if kind in ("id", "number"):
        try:
            return _parsed(text, kind, options)
        except ValueError as error:
            raise ValueError(f"line {line}: {error}") from None
    if text != text.strip() or "\t" in text or "\ufeff" in text:
        raise ValueError(
            f"line {line}, {shown(text)}, has a tab, a byte-order mark, or space at an end; "
            "remove that, or if it is part of the id, use a .json file"
        )
    if kind == "text":
        return text
    if text == "\\N":
        doubt = f"may mark a missing id; {options.advice('null', text)}"
    elif len(text) < _LONGEST_LIST_CHECKED and _LIST.match(text):
        doubt = "looks like a list; give each id a line"
    elif _SHORTENED_ID.fullmatch(text):
        doubt = "looks like a shortened number; set integers = true"
    else:
        return text
    raise ValueError(f"line {line}: {shown(text)} {doubt}, or to take it as it is, set text = true")


def _text_column(file: CsvFile, place: int, kind: str | None, options: Options) -> list[Any]:
    items, mark = list[Any](), scalars.DecimalMark(file.separator, options)
    for rows, firsts, lines in file.blocks():
        for text, line in zip(rows.as_list(firsts + place), lines.tolist(), strict=True):
            items.append(_item(text, line, kind, options))
            if isinstance(items[-1], float):
                mark.see(text.strip(), f"line {line}")
    mark.refuse_doubt()
    return items


def _parquet_column(file: ParquetFile, column: str, kind: str | None, options: Options) -> list[Any]:
    check_field(file.schema.field(0), f"column {shown(column)}")
    items: list[Any] = [item for table in file.batches(1 << 16) for item in table[0].to_pylist()]
    if None in items:
        raise ValueError(f"row {items.index(None)} of {shown(column)} is null")
    return converted(items, kind, options)


def converted(items: Sequence[Any], kind: str | None, options: Options) -> list[Any]:
    """Items from a format that has types, with their text read as `kind` and as `options.null` say."""
    result: list[Any] = []
    for number, item in enumerate(items, 1):
        try:
            if isinstance(item, str) and item in options.null:
                result.append(None)
            elif isinstance(item, str) and kind in ("id", "number"):
                result.append(_parsed(item, kind, options))
            else:
                result.append(item)
        except ValueError as error:
            raise ValueError(f"value {number}: {error}") from None
    return result


def _in_number_order(path: str) -> list[str | int]:
    return [int(piece) if place % 2 else piece for place, piece in enumerate(re.split(r"([0-9]+)", path))]


def read_lines(path: str, kind: str | None, options: Options) -> list[Any]:
    """A text file with a value on each line. `kind` is "id", "number", "text", or None for text by default."""
    with reading(None):
        return _text_column(CsvFile(path, None, options, positional=True), 0, kind, options)


def read_column(path: str, column: str | None, kind: str | None, options: Options) -> tuple[list[Any], list[str]]:
    """A column of a table, in one file or in the parts of a folder, and the files that were read."""
    paths = [part for part, _ in parts_with_rows(path, options).parts]
    if sorted(paths, key=_in_number_order) != paths:
        raise ValueError("its parts' names and numbers are in different orders; give the numbers leading zeros")
    if column is None and options.names is not None and len(options.names) == 1:
        column = options.names[0]
    items = []
    for part in paths:
        with reading(None if part == path else os.path.relpath(part, path)):
            file = open_table(part, [] if column is None else [column], options, positional=True)
            if column is None:
                raise ValueError(f"say which column to read, of {listing(file.names)}")
            if isinstance(file, CsvFile):
                items += _text_column(file, Names(file.names, options).place_of(column), kind, options)
            else:
                items += _parquet_column(file, column, kind, options)
    return items, paths
