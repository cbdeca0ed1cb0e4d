"""Opens each file of an input as the kind of table that it is."""

import os
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from .._checks.errors import blaming
from ..containers.file_kinds import kind_of, start_of
from .csv_file import SUFFIXES, CsvFile
from .folders import Found, find_parts
from .options import Options
from .parquet_file import ParquetFile
from .text_file import TextFile, suffixes


@contextmanager
def reading(place: str | None) -> Iterator[None]:
    """Turn the errors of pyarrow and the decompressors, which name no file, into a ValueError that names `place`."""
    with nullcontext() if place is None else blaming(place):
        try:
            yield
        except Exception as error:
            is_arrows = "pyarrow" in sys.modules and isinstance(error, sys.modules["pyarrow"].ArrowException)
            if is_arrows or (isinstance(error, OSError) and not error.filename):
                raise ValueError(str(error)) from error
            raise


def _is_empty(path: str, options: Options) -> bool:
    with reading(path):
        if (start := start_of(path)).startswith(b"PAR1"):
            return not ParquetFile(path, [], [], options).rows
        suffix, compression = suffixes(path)
        if suffix in SUFFIXES or compression:
            return not any(block.strip() for block in TextFile(path, options))
        return not start


def parts_with_rows(path: str, options: Options) -> Found:
    """The parts of a file or a folder, without the empty ones, whose writers often leave out or mistype the columns."""
    found = find_parts(path)
    if len(found.parts) == 1:
        return found
    return found._replace(parts=[part for part in found.parts if not _is_empty(part[0], options)] or found.parts)


def open_table(
    path: str, wanted: Sequence[str], options: Options, optional: Collection[str] = (), positional: bool = False
) -> CsvFile | ParquetFile:
    """Parquet is known by its first bytes, and text by its name or by options that only text can have."""
    os.stat(path)  # a missing file is reported as that, whatever its name
    start = start_of(path) if os.path.isfile(path) else None  # a pipe's start can be read only once
    suffix = suffixes(path)[0]
    if start is not None and start.startswith(b"PAR1"):
        return ParquetFile(path, wanted, optional, options)
    if suffix in SUFFIXES or (suffix != ".parquet" and (options.separator or options.names)):
        return CsvFile(path, wanted, options, positional)
    kind = "a pipe or a device" if start is None else kind_of(start)
    if suffix == ".parquet":
        raise ValueError("it is not a Parquet file" + (f"; it is {kind}" if kind else ""))
    raise ValueError(
        f"it is not a Parquet file{f' (it is {kind})' if kind else ''}, and its name does not end in .csv, .tsv or "
        f".txt; if it is text, {options.advice('separator', 'TEXT')}, and without a header, "
        f"{options.advice('names', 'A,B,C')}"
    )
