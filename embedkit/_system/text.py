"""Text as people write and read it."""

import io
import json
import os
import re
from collections.abc import Iterable
from decimal import Decimal

from .._checks import require
from .._checks.brevity import shown

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?)b|b)?", re.IGNORECASE)
# Control characters, those that break a line or reverse its direction, and a file name's bytes that are not UTF-8.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def open_without_waiting(path: str | os.PathLike[str]) -> io.BufferedReader:
    """A file or a pipe to read. A pipe that nothing writes to is refused, where `open` would wait for ever."""
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    os.set_blocking(file.fileno(), True)
    if not file.seekable() and not file.peek(1):
        file.close()
        raise ValueError("it is a pipe that nothing writes to")
    return file


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file in UTF-8, or with a byte-order mark as Windows editors and shells save it."""
    with open_without_waiting(path) as file:
        raw = file.read()
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw)).read()


def parse_bytes(size: int | float | str, what: str) -> int:
    if not isinstance(size, str):
        return require.whole_number(int(size) if isinstance(size, float) and 0 <= size < 2**63 else size, what)
    match = _SIZE.fullmatch(size.strip())
    if not match:
        raise ValueError(f"{what} must be bytes, or text such as '10GiB' or '1.5 GB', not {shown(size)}")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def show_bytes(size: int) -> str:
    for power, unit in [(4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")]:
        if size >= 1024**power:
            return f"{size / 1024**power:.2f} {unit}"
    return f"{size} B"


def printable(text: str) -> str:
    """Text with its control characters escaped, so that a name cannot steer the terminal or forge a line."""
    return _CONTROLS.sub(lambda match: repr(match[0])[1:-1], text)


def show_table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
