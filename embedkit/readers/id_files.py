"""A file that is a set of raw ids, such as the items in stock."""

import re
from dataclasses import replace
from typing import Any

from .._checks.brevity import shown
from .._checks.names import listing
from ..containers.file_kinds import start_of
from ..engine.feature import Feature
from ..plugins.members import kinds_of_keys
from . import scalars
from .csv_file import CsvFile
from .files import reading
from .header import SEPARATORS
from .names import Names, bare
from .options import Options
from .parquet_file import ParquetFile
from .text_file import suffixes

_ANY_SEPARATOR = re.compile("|".join(map(re.escape, SEPARATORS)))


def _cells(file: CsvFile, place: int = 0) -> list[tuple[str, int]]:
    """The column's cells that are not blank, each with its line."""
    blocks = (zip(rows.as_list(firsts + place), lines.tolist(), strict=True) for rows, firsts, lines in file.blocks())
    return [cell for block in blocks for cell in block if cell[0].strip()]


def _from_text(path: str, key: str, options: Options) -> list[tuple[str, int]]:
    lines = _cells(CsvFile(path, None, options))
    if lines and bare(key) in {bare(name.strip('" ')) for name in _ANY_SEPARATOR.split(lines[0][0])}:
        file = CsvFile(path, [key], options)
        return _cells(file, Names(file.names, options).place_of(key))
    if lines and suffixes(path)[0] == ".csv":  # there, an id may be in quotes
        return _cells(CsvFile(path, ["id"], replace(options, names=["id"], separator=",")))
    return lines


def _from_parquet(path: str, key: str, options: Options) -> list[Any]:
    names = ParquetFile(path, [], [], options).names
    if len(names) != 1 and key not in Names(names, options):
        raise ValueError(f"it needs one column, or one named {shown(key)}, but it has {listing(names)}")
    tables = ParquetFile(path, list(names) if len(names) == 1 else [key], [], options).batches(1 << 16)
    return [id for table in tables for id in table[0].to_pylist() if id is not None]


def read_ids(path: str, feature: Feature) -> list[Any]:
    """A feature's raw ids, from a text file's lines, a table's only column, or its column named like the key."""
    key = feature.keys[0]
    are_integers = kinds_of_keys([feature]).get(key) == "id"
    options = Options(
        lambda *_: f"save it as UTF-8, with one id on each line or a header that names {shown(key)}", empty_rows="skip"
    )
    with reading(path):
        if start_of(path).startswith(b"PAR1"):
            return _from_parquet(path, key, options)
        ids: list[Any] = []
        for place, (text, line) in enumerate(_from_text(path, key, options)):
            if not are_integers and text != text.strip():
                raise ValueError(f"line {line}, {shown(text)}, has space at an end; if the id has it too, use Parquet")
            try:
                ids.append(scalars.read_id(text.strip(), options, False) if are_integers else text)
            except ValueError as error:
                if place or any(map(str.isdigit, text)):  # a first line without digits is a header
                    raise ValueError(f"line {line}: {error}") from None
        return [id for id in ids if id is not None]
