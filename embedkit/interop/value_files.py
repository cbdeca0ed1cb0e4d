"""Reads a vocabulary, or another list of values that a config keeps in a file."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from ..containers.container import parse_json
from ..containers.file_kinds import kind_of, start_of
from ..readers import values
from ..readers.options import Options
from ..readers.text_file import suffixes
from .config import read_document

_KINDS = {"integers": "id", "numbers": "number", "text": "text"}
_OPTIONS: dict[str, Any] = {
    "encoding": str,
    "separator": str,
    "names": list | tuple,
    **{field.name: bool for field in fields(Options) if field.type is bool},
    "null": str | list | tuple,
    "empty_rows": str,
}
ENTRIES = {"file": str | os.PathLike, "column": str, "first_row": int, **dict.fromkeys(_KINDS, bool), **_OPTIONS}
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")


class Values(NamedTuple):
    items: Any  # a list or an array
    rows: Any  # each item's row, or None if they simply count from 0
    files: list[str]


def _advice(option: str, value: str | bool) -> str:
    """How a config spells an option of the readers."""
    if option == "column":
        return 'set column = "NAME"'
    return f"set {option} = {json.dumps(str(value).split(',') if option == 'names' else value)}"


def _options(source: Mapping[str, Any]) -> Options:
    given = {name: source[name] for name in _OPTIONS if name in source}
    if isinstance(given.get("null"), str):
        given["null"] = [given["null"]]
    require.choice(given.get("empty_rows", "skip"), ["skip"], "empty_rows")
    return Options(_advice, **given)


def _json(path: Path) -> tuple[list[Any], list[int] | None]:
    text, rows = read_document(path), None
    if text.lstrip().startswith("{"):
        by_id = parse_json(text, "it")
        items, rows = list(by_id), [require.typed(row, int, f"the row of {shown(id)}") for id, row in by_id.items()]
    else:
        try:
            items = require.typed(json.loads(text), list, "its content, unless it is {id: row},")
        except (json.JSONDecodeError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None
    for number, item in enumerate(items, 1):
        if isinstance(item, str) and not item.isascii() and item.encode(errors="replace").decode() != item:
            raise ValueError(f"value {number}, {shown(item)}, has a lone surrogate, which is not a character")
    return items, rows


def _npy(path: Path) -> Any:
    if not (start := start_of(path)).startswith(b"\x93NUMPY"):
        raise ValueError("not a .npy file" + (f"; it is {kind}" if (kind := kind_of(start)) else ""))
    return np.load(path, allow_pickle=False)


def _read(source: Mapping[str, Any], kind: str | None, options: Options) -> Values:
    path, column = source["file"], source.get("column")
    suffix = suffixes(str(path))[0]
    has_columns = options.names or options.separator or (column and suffix == ".txt")
    if has_columns or suffix in _TABLE_SUFFIXES or path.is_dir():
        items, files = values.read_column(str(path), column, kind, options)
        return Values(items, None, files)
    if column is not None:
        raise ValueError("only .csv, .tsv, .txt and .parquet files have columns, unless you set a separator")
    if suffix not in (".json", ".npy"):
        return Values(values.read_lines(str(path), kind, options), None, [str(path)])
    items, rows = _json(path) if suffix == ".json" else (_npy(path), None)
    if isinstance(items, list):
        items = values.converted(items, kind, options)
    elif items.dtype.kind == "U" and items.ndim == 1 and (options.null or kind in ("id", "number")):
        items = values.converted(items.tolist(), kind, options)
    return Values(items, rows, [str(path)])


def read_values(source: Mapping[str, Any]) -> Values:
    """The values of the file that `source`, with some of `ENTRIES`, names. By default "007" stays text."""
    kinds = [kind for entry, kind in _KINDS.items() if source.get(entry)]
    if len(kinds) > 1:
        raise ValueError("set only one of integers, numbers and text")
    options = _options(source)
    items, rows, files = _read(source, kinds[0] if kinds else None, options)
    count = len(np.atleast_1d(items) if isinstance(items, np.ndarray) else items)
    if "first_row" in source:
        if rows is not None:
            raise ValueError("it gives each id's row, so leave first_row out")
        # With first_row 0, `rows` stays None, so a plugin's vocabulary need not accept that option.
        if first := require.whole_number(source["first_row"], "first_row", high=2**62):
            rows = np.arange(first, first + count)
    if options.null and isinstance(items, list) and None in items:
        # A missing id still takes its row, so that the ids after it keep theirs.
        places = [place for place, item in enumerate(items) if item is not None]
        items, count = [items[place] for place in places], len(places)
        rows = places if rows is None else [rows[place] for place in places]
    if not count:
        raise ValueError("it is empty: it has no values")
    return Values(items, rows, files)
