"""Writes a model or a delta. Each process writes its own pieces, and the file then replaces the old one in one step."""

import errno
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._peers import Peers
from .._system.files import StrPath, replacing
from ..tables.formats import ALIGNMENT
from ..tables.held import Portion
from .container import DTYPES, build_header, dtype_code
from .manifest import CHECKSUM_KEY, MANIFEST_KEY, checksum

Pieces = Iterable[tuple[int, Array]]  # arrays in order, each with the number of its first row
SEAM_BYTES = 1 << 16  # the largest page that a file system's client caches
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
    while first and second_bytes:
        first = _times(first, power) if second_bytes & 1 else first
        power, second_bytes = _times(power, power), second_bytes >> 1
    return first ^ second


class Pending(NamedTuple):
    """A tensor that is yet to be written."""

    dtype: str
    shape: tuple[int, ...]
    pieces: Pieces
    scattered: bool = False  # whether each process has other pieces; if not, the first process writes them all

    @classmethod
    def of(cls, array: Array, portion: Portion | None = None) -> Self:
        dtype, array = dtype_code(array.dtype), array.astype(array.dtype.newbyteorder("="), copy=False)
        if portion is None:
            return cls(dtype, array.shape, [(0, array)])
        return cls(dtype, (portion.total, *array.shape[1:]), [(first, array[own]) for first, own in portion.runs], True)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * DTYPES[self.dtype][1]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype][1]


class _Part:
    """One process's writes to a file, which others may be writing too.

    Linux's NFS client widens a buffered write to whole pages, and so may put stale bytes over a neighbour's. O_DSYNC
    turns that off. In case another client does the like, the ends of each piece are read back.
    """

    def __init__(self, target: StrPath, temporary: str, shared: bool) -> None:
        self._target, self._shared = os.fspath(target), shared
        self._path = os.path.join(os.path.dirname(os.path.realpath(target)), temporary)
        self._seams: list[tuple[int, int, int]] = []  # each is a first byte, a size and a checksum

    def __enter__(self) -> None:
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | (os.O_DSYNC if self._shared else 0))
        except FileNotFoundError:
            raise FileNotFoundError(f"{self._target} must be on a file system that all the ranks share") from None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and error.errno:
            error.filename = error.filename or self._target
        os.close(self._descriptor)

    def write(self, data: memoryview, offset: int) -> None:
        for start in {0, max(0, len(data) - SEAM_BYTES)} if self._shared else ():
            seam = data[start : start + SEAM_BYTES]
            self._seams.append((offset + start, len(seam), zlib.crc32(seam)))
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            data, offset = data[count:], offset + count

    def write_tensor(self, tensor: Pending, start: int) -> list[list[int]]:
        """Returns [first byte, end, checksum] for each unbroken run, counted from the tensor's start."""
        runs: list[list[int]] = []
        for row, piece in tensor.pieces:
            data, offset = np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data, row * tensor.row_bytes
            self.write(data, start + offset)
            if not runs or runs[-1][1] != offset:
                runs.append([offset, offset, 0])
            runs[-1][1:] = offset + len(data), zlib.crc32(data, runs[-1][2])
        return runs

    def require_seams(self) -> None:
        with self:
            for offset, size, expected in self._seams:
                if hasattr(os, "posix_fadvise"):  # so that the bytes come from the server, and not from our cache
                    first = offset - offset % SEAM_BYTES
                    os.posix_fadvise(self._descriptor, first, 2 * SEAM_BYTES, os.POSIX_FADV_DONTNEED)
                if zlib.crc32(os.pread(self._descriptor, size, offset)) != expected:
                    raise OSError(
                        errno.EIO, "the file system lost bytes where two processes' writes meet; save to another one"
                    )


def _checksum_of(name: str, size: int, runs: Iterable[list[int]]) -> int:
    checksum = reached = 0
    for start, stop, its in [*sorted(runs), [size, size, 0]]:
        if start != reached:
            raise RuntimeError(f"the processes' pieces of {shown(name)} do not meet at byte {reached}")
        checksum, reached = joined_checksum(checksum, its, stop - start), stop
    return checksum


def _header(key: str, version: int, manifest: Mapping[str, Any], tensors: Mapping[str, Pending]) -> bytes:
    text = json.dumps(manifest, separators=(",", ":"))
    strings = {key: str(version), MANIFEST_KEY: text, CHECKSUM_KEY: checksum(text)}
    return build_header({name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}, strings)


def write_file(
    path: StrPath,
    key: str,
    format_version: int,
    manifest: dict[str, Any],
    tensors: Mapping[str, Pending],
    finish: Callable[[], None] = lambda: None,
    *,
    peers: Peers,
) -> None:
    """Replace `path` in one step. `finish` may change the manifest once it has the checksums, but not its length."""
    manifest["tensors"] = {name: {"dtype": t.dtype, "shape": t.shape, "crc32": "0" * 8} for name, t in tensors.items()}
    blank = _header(key, format_version, manifest, tensors)
    facts = {"the path": os.fspath(path), "what they save": f"a header with the checksum {zlib.crc32(blank):08x}"}
    peers.require_same("comparing headers", facts)
    with replacing(path) if peers.rank == 0 else nullcontext() as file:
        temporary = peers.gather_json("opening the file", file and os.path.basename(file.name))[0]
        part = _Part(path, temporary, shared=peers.size > 1)
        runs, end = {}, len(blank)
        with part:
            for name, tensor in tensors.items():
                start = end + -end % ALIGNMENT
                runs[name] = part.write_tensor(tensor, start) if tensor.scattered or file else []
                end = start + tensor.nbytes
        all_runs = peers.gather_json("writing", runs)
        if file is not None:
            for name, tensor in tensors.items():
                crc = _checksum_of(name, tensor.nbytes, [run for its in all_runs for run in its[name]])
                manifest["tensors"][name]["crc32"] = f"{crc:08x}"
            finish()
            file.truncate(end)
            with part:
                part.write(memoryview(_header(key, format_version, manifest, tensors)), 0)
        peers.agree("writing the header")
        part.require_seams()
        peers.agree("reading back")
    peers.agree("replacing the file")
