"""Reads a vocabulary, or another list of values that a config keeps in a file.

An id's place in the file is its row, so a line that might or might not count is refused, never skipped.
"""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._checks import require
from .._checks.names import listing
from ..batch.arrow import pyarrow
from ..storage.container import parse_json
from ..storage.file_kinds import kind_of, start_of
from .config import read_document

_SEPARATORS = {".csv": ",;\t", ".tsv": "\t"}  # spreadsheets in much of Europe write semicolons
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}")


class Values(NamedTuple):
    items: Any  # a list or an array
    rows: list[int] | None = None  # if the file gives each item's row


def _plain(text: str, line: int) -> str:
    if not text.strip():
        raise ValueError(f"line {line} has no id, and would shift the rows after it; remove it or give it a name")
    if text != text.strip() or "\t" in text or "\ufeff" in text:
        raise ValueError(
            f"line {line}, {text!r:.80}, has a tab, a byte-order mark, or space at an end; "
            "remove that, or if it is part of the id, use a .json file"
        )
    return text


def _lines(path: Path) -> list[str]:
    # Not splitlines(), which also breaks at characters that an id may hold.
    lines = read_document(path).split("\n")
    while not lines[-1].strip():
        lines.pop()
    return [_plain(line, number) for number, line in enumerate(lines, 1)]


def _places_of(column: str | None, names: list[str]) -> list[int]:
    """Of the columns with this very name, or else with it in another case or between spaces."""
    exact = [place for place, name in enumerate(names) if name == column]
    loose = [place for place, name in enumerate(names) if column and name.strip().casefold() == column.casefold()]
    return exact or loose


def _place_of(column: str | None, names: list[str]) -> int:
    if column is None:
        raise ValueError(f"say which column to read, of {listing(names)}")
    if len(places := _places_of(column, names)) != 1:
        fault = "several columns are" if places else "no column is"
        raise ValueError(f"{fault} called {column!r}; the header has {listing(names, near=column)}")
    return places[0]


def _csv_column(path: Path, column: str | None, separators: str) -> list[str]:
    lines = read_document(path).split("\n")
    while len(lines) > 1 and not lines[-1].strip(f" {separators}"):
        lines.pop()
    fitting = (mark for mark in separators if _places_of(column, lines[0].replace('"', "").split(mark)))
    reader = csv.reader(io.StringIO("\n".join(lines)), delimiter=next(fitting, separators[0]), strict=True)
    try:
        header = next(reader, [])
        place, items = _place_of(column, header), []
        for fields in reader:
            if fields and len(fields) != len(header):
                raise ValueError(f"line {reader.line_num} has {len(fields)} fields, but the header has {len(header)}")
            items.append(_plain(fields[place] if fields else "", reader.line_num))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None
    return items


def _require_start(path: Path, magic: bytes, wanted: str) -> None:
    start = start_of(path)
    if not start.startswith(magic):
        kind = kind_of(start)
        raise ValueError(f"not {wanted}{f'; it is {kind}' if kind else ''}")


def _parquet_column(path: Path, column: str | None) -> list[Any]:
    _require_start(path, b"PAR1", "a Parquet file")
    try:
        with pyarrow(".parquet").ParquetFile(path, page_checksum_verification=True) as file:
            names = file.schema_arrow.names
            items: list[Any] = file.read([names[_place_of(column, names)]]).column(0).to_pylist()
    except (pyarrow().ArrowException, OSError) as error:
        raise ValueError(str(error)) from None
    if None in items:
        raise ValueError(f"row {items.index(None)} of {column!r} is null")
    return items


def _json(path: Path) -> Values:
    text = read_document(path)
    if text.lstrip().startswith("{"):
        rows = parse_json(text, "it")
        return Values(list(rows), [require.typed(row, int, f"the row of {id!r:.80}") for id, row in rows.items()])
    try:
        return Values(require.typed(json.loads(text), list, "its content, unless it is {id: row},"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _read(path: Path, column: str | None) -> Values:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return Values(_parquet_column(path, column))
    if suffix in _SEPARATORS:
        return Values(_csv_column(path, column, _SEPARATORS[suffix]))
    if column is not None:
        raise ValueError("only .csv, .tsv and .parquet files have columns")
    if suffix == ".npy":
        _require_start(path, b"\x93NUMPY", "a .npy file")
        return Values(np.load(path, allow_pickle=False))
    return _json(path) if suffix == ".json" else Values(_lines(path))


def _integer(item: Any, number: int) -> Any:
    if isinstance(item, str) and not _INTEGER.fullmatch(item):
        raise ValueError(f"value {number}, {item!r:.80}, is not an integer")
    return int(item) if isinstance(item, str) else item


def read_values(path: Path, column: str | None, integers: bool) -> Values:
    """Text stays text, so that "007" is not 7, unless `integers` is set."""
    items, rows = _read(path, column)
    if not len(np.atleast_1d(items) if isinstance(items, np.ndarray) else items):
        raise ValueError("it has no values")
    if integers and (isinstance(items, list) or items.dtype.kind == "U"):
        items = [_integer(item, number) for number, item in enumerate(items, 1)]
    return Values(items, rows)
