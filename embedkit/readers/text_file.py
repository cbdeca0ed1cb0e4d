"""A text file, perhaps compressed, as blocks of UTF-8."""

import codecs
import io
import json
import re
import weakref
import zlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from .._system.text import open_without_waiting
from ..batch.arrow import pyarrow
from ..containers.file_kinds import LFS_POINTER, TELLING_BYTES, is_lfs_pointer, is_safetensors, is_zip
from .options import Options

FIRST_BLOCK = 1 << 16  # small, because every part of a folder is opened for its header before any is read
BLOCK = 1 << 20
_PYTHON_MODULES = {".gz": "gzip", ".bz2": "bz2"}
_ARROW_CODECS = {".zst": "zstd", ".lz4": "lz4"}
_SUFFIXES = re.compile(r"(\.[^./]*)??(\.gz|\.bz2|\.zst|\.lz4)?$")


def suffixes(path: str) -> tuple[str, str]:
    """Those of the format and of the compression, in lower case, such as (".csv", ".gz") or (".txt", "")."""
    kind, compression = next(_SUFFIXES.finditer(path.lower())).groups("")
    return kind, compression


def refuse_other_kinds(start: bytes) -> None:
    """Refuse a file that is not text, or that only stands in for the real file."""
    if is_lfs_pointer(start):
        raise ValueError(f"it is {LFS_POINTER}")
    if is_zip(start):
        raise ValueError("it is a zip archive, such as a checkpoint or a spreadsheet, not text")
    if is_safetensors(start):
        raise ValueError("it is a safetensors file, not text")
    if start.startswith(b"\x1f\x8b"):
        raise ValueError("it is compressed with gzip, not text; unpack it, or end a table's name in .gz")


def _line_breaks(text: bytes) -> int:
    return text.count(b"\n") or text.count(b"\r")


class TextFile:
    """Iterates once over the file's text. A block may end anywhere but inside a character."""

    def __init__(self, path: str, options: Options) -> None:
        self._path, self._options = path, options
        self._file: io.BufferedReader = open_without_waiting(path)
        self.close = weakref.finalize(self, self._file.close)

    def position(self) -> int:
        """How many of the file's bytes have been read, or 0 for a pipe or a closed file."""
        return self._file.tell() if not self._file.closed and self._file.seekable() else 0

    def _unpacked(self) -> Any:
        compression = suffixes(self._path)[1]
        if compression in _PYTHON_MODULES:
            return import_module(_PYTHON_MODULES[compression]).open(self._file)
        if compression in _ARROW_CODECS:
            return pyarrow().CompressedInputStream(self._file, _ARROW_CODECS[compression])
        return self._file

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._decoded(self._unpacked())
        except (EOFError, zlib.error) as error:
            raise ValueError(f"it is damaged or cut short ({error})") from None

    def _decoded(self, stream: Any) -> Iterator[bytes]:
        raw = stream.read(max(FIRST_BLOCK, 4))
        refuse_other_kinds(raw[:TELLING_BYTES])
        encoding = codecs.lookup(self._options.encoding or json.detect_encoding(raw[:4])).name
        decoder = codecs.getincrementaldecoder("utf-8-sig" if encoding == "utf-8" else encoding)()
        line = 1
        while True:
            try:
                block = decoder.decode(raw, final=not raw).encode()
            except UnicodeDecodeError as error:
                line += _line_breaks(error.object[: error.start])
                raise ValueError(
                    f"line {line} is not {error.encoding.upper()} text ({error.reason}); "
                    f"save the file as UTF-8, or {self._options.advice('encoding', 'NAME')}, such as cp1252"
                ) from None
            yield block
            if not raw:
                return
            line, raw = line + _line_breaks(block), stream.read(BLOCK)
