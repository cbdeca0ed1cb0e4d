"""Files that stay readable after they are replaced, and files that are replaced in one step."""

import mmap
import os
import stat
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from time import monotonic, time
from typing import Any, BinaryIO

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming, shorten_impossible_path
from .._native.runtime.pages import zeros_on_huge_pages

StrPath = str | os.PathLike[str]
CHECK_SECONDS = 0.001  # asking the system about a file takes longer than a small lookup
READ_BYTES = 1 << 20


class _Mapping(mmap.mmap):
    file: "OpenFile"


class OpenFile:
    """A file, as it was when opened. A pickled copy reopens the path and insists on the same contents.

    Renaming another file over it does no harm. Writing into it does, so reads check that this has not happened.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = os.path.abspath(path)
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block
        weakref.finalize(self, os.close, self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("not a regular file")
        self.size, self._modified = status.st_size, status.st_mtime
        self.signature = b""  # leading bytes that identify the contents, once a reader has seen them
        self.checksums: dict[str, tuple[range, object]] = {}  # by tensor, its bytes and their CRC-32 in hex digits
        self._verified = set[str]()
        self._settled: float | None = None  # while this is the file's ctime, nothing has been written to it
        self._next_check, self._has_private_pages = 0.0, False

    def map(self, offset: int, size: int, *, private: bool = False) -> Array:
        """A private mapping is writable, and takes memory only for the pages that are written."""
        lead, access = offset % mmap.ALLOCATIONGRANULARITY, mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        mapping = _Mapping(self.descriptor, lead + size, access=access, offset=offset - lead)
        mapping.file = self
        self._has_private_pages |= private
        return np.frombuffer(mapping, np.uint8, offset=lead)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, offset)

    def read_into(self, out: Array, offset: int) -> Array:
        """Fill a contiguous array, without mapping the file."""
        remaining = out.reshape(-1).view(np.uint8).data
        while remaining:
            count = os.preadv(self.descriptor, [remaining[: 1 << 30]], offset)
            if not count:
                raise ValueError(f"{self.path} was cut short while it was open")
            remaining, offset = remaining[count:], offset + count
        self.require_unchanged()
        return out

    def require_unchanged(self) -> None:
        """A new time alone, as `touch` gives, is no change. But even an equal copy throws private pages away."""
        status = os.fstat(self.descriptor)
        if (status.st_size, status.st_ctime) != (self.size, self._settled):
            lost_pages = self._has_private_pages and status.st_mtime != self._modified
            if lost_pages or status.st_size != self.size or self.read(0, len(self.signature)) != self.signature:
                self._next_check = 0.0
                raise ValueError(
                    f"{self.path} was written over while it was in use, as cp does; load it again, "
                    "and replace a model only by saving or renaming"
                )
            self._verified, self._modified = set(), status.st_mtime
            # Within one tick of the file system's clock, a file can change again and keep its time.
            tick = 2 if status.st_ctime.is_integer() else 0.05
            self._settled = status.st_ctime if abs(time() - status.st_ctime) > tick else None
        self._next_check = monotonic() + CHECK_SECONDS

    def check(self) -> None:
        """`require_unchanged`, but seldom enough for each use of a table."""
        if monotonic() > self._next_check:
            self.require_unchanged()

    def verify(self, names: Iterable[str] | None = None) -> None:
        """Check the checksums of these tensors, or of all. None is read again unless the file may have changed."""
        self.require_unchanged()
        for name in self.checksums if names is None else names:
            if name not in self._verified:
                (span, expected), crc = self.checksums[name], 0
                for start in span[::READ_BYTES]:
                    crc = zlib.crc32(self.read(start, min(READ_BYTES, span.stop - start)), crc)
                if f"{crc:08x}" != expected:
                    raise ValueError(f"damaged: tensor {shown(name)} does not match its checksum")
                self._verified.add(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.size, self.signature)


def _reopen(path: str, size: int, signature: bytes) -> OpenFile:
    file = OpenFile(path)
    if file.size != size or file.read(0, len(signature)) != signature:
        raise ValueError(f"{path} is no longer the file that the engine was loaded from; load it again")
    file.signature = signature
    return file


def _mapping_under(array: Array) -> _Mapping | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, _Mapping) else None


def file_under(array: Array) -> OpenFile | None:
    """The file that the array is mapped from, if embedkit mapped it."""
    return None if (mapping := _mapping_under(array)) is None else mapping.file


def require_intact(*arrays: Array) -> None:
    """Verify the files that these arrays are mapped from. Call it before copying them: a copy has no checksum."""
    for file in dict.fromkeys(filter(None, map(file_under, arrays))):
        with blaming(file.path):
            file.verify()


def private_copy(array: Array) -> Array:
    """A writable, contiguous copy. For an array that is mapped read-only, it is a private mapping of the same bytes."""
    mapping, dense = _mapping_under(array), array.size and array.flags.c_contiguous and array.flags.aligned
    if mapping is None or not dense or not memoryview(mapping).readonly:
        copy = zeros_on_huge_pages(array.shape, array.dtype)
        copy[...] = array
        return copy
    mapping.file.require_unchanged()
    start = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data  # a read-only mapping has the whole file
    return mapping.file.map(start, array.nbytes, private=True).view(array.dtype).reshape(array.shape)


@contextmanager
def _with_access_of(old: os.stat_result, descriptor: int) -> Iterator[None]:
    """Give a new file the group, mode and owner of an old one, as far as the file system and our rights allow."""
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    yield  # the rest comes last, because other processes may have to open the file to write their parts
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
    with suppress(OSError):
        os.fchown(descriptor, old.st_uid, -1)


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole and on disk."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    old = os.stat(target) if os.path.exists(target) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise ValueError(f"cannot write {os.fspath(path)}: it exists and is not a regular file")
    temporary = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.partial")
    mode = old.st_mode & 0o777 | 0o600 if old else 0o666  # so that a private file stays private without fchmod
    try:
        with open(temporary, "x+b", opener=partial(os.open, mode=mode)) as file:
            with _with_access_of(old, file.fileno()) if old else nullcontext():
                yield file
                file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            error.filename = os.fspath(path)
            del error.filename2  # the other name of a failed rename
        shorten_impossible_path(error)
        raise
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
