"""One file that all the ranks write, each its own pieces, and that then replaces the old file in one step."""

import os
import stat
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._system.files import StrPath, replacing
from ..tables.formats import ALIGNMENT

if TYPE_CHECKING:
    from .ranks import Ranks

_POLYNOMIAL = 0xEDB88320  # CRC-32's. In such numbers the highest bit is the constant term


def _times(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= second if first >> bit & 1 else 0
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product


def joined_checksum(first: int, second: int, second_bytes: int) -> int:
    """The CRC-32 of two runs of bytes end to end, from that of each. Python's zlib has this only from 3.15."""
    power = 1 << 23  # x**8, which moves a checksum on by one byte
    while second_bytes:
        first = _times(first, power) if second_bytes & 1 else first
        power, second_bytes = _times(power, power), second_bytes >> 1
    return first ^ second


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


def _write_tensor(descriptor: int, start: int, pieces: Iterable[tuple[int, Array]]) -> list[list[int]]:
    """Write this rank's pieces of a tensor. Returns [first byte, end, checksum] for each unbroken run."""
    runs: list[list[int]] = []
    for offset, piece in pieces:
        data = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data
        _write_at(descriptor, data, start + offset)
        if not runs or runs[-1][1] != offset:
            runs.append([offset, offset, 0])
        runs[-1][1:] = offset + len(data), zlib.crc32(data, runs[-1][2])
    return runs


def _checksum_of(name: str, size: int, runs: Iterable[list[int]]) -> int:
    checksum = reached = 0
    for start, stop, its in [*sorted(runs), [size, size, 0]]:
        if start != reached:
            raise RuntimeError(f"the ranks' pieces of {shown(name)} do not meet at byte {reached}")
        checksum, reached = joined_checksum(checksum, its, stop - start), stop
    return checksum


def write_together(
    ranks: "Ranks",
    path: StrPath,
    blank: bytes,
    header: Callable[[Mapping[str, int]], bytes],
    tensors: Mapping[str, tuple[int, Iterable[tuple[int, Array]]]],
) -> None:
    """`Peers.write_file` for several ranks."""
    facts = {"the path": os.fspath(path), "what they save": f"a header with the checksum {zlib.crc32(blank):08x}"}
    ranks.require_same("comparing headers", facts)
    with ExitStack() as replacement:
        file = replacement.enter_context(replacing(path)) if ranks.rank == 0 else None
        if file is not None:  # it has the old file's mode, which may keep the ranks from opening it to write
            mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            os.fchmod(file.fileno(), mode | stat.S_IRUSR | stat.S_IWUSR)
        name = ranks.gather_json("opening the file", file and os.path.basename(file.name))[0]
        runs, end = {}, len(blank)
        try:
            with open(os.path.join(os.path.dirname(os.path.realpath(path)), name), "r+b", buffering=0) as own:
                for tensor, (size, pieces) in tensors.items():
                    start = end + -end % ALIGNMENT
                    runs[tensor], end = _write_tensor(own.fileno(), start, pieces), start + size
                os.fsync(own.fileno())
        except FileNotFoundError:
            raise FileNotFoundError(f"{os.fspath(path)} must be on a file system that all the ranks share") from None
        except OSError as error:
            error.filename = error.filename or os.fspath(path)
            raise
        all_runs = ranks.gather_json("writing", runs)
        if file is not None:
            os.fchmod(file.fileno(), mode)
            file.truncate(end)
            checksums = {
                tensor: _checksum_of(tensor, size, [run for its in all_runs for run in its[tensor]])
                for tensor, (size, _) in tensors.items()
            }
            file.write(header(checksums))
    ranks.agree("replacing the file")
