"""Files that stay readable after they are replaced, and files that are replaced in one step."""

import mmap
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np

from .._checks.coerce import Array
from .._checks.errors import shorten_impossible_path
from .._native.runtime.forks import cached_property
from .._native.runtime.pages import zeros_on_huge_pages

StrPath = str | os.PathLike[str]


class _Descriptor:
    """A file descriptor that is closed once neither its `OpenFile` nor a mapping of the file needs it."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number)


_mapped_files: weakref.WeakKeyDictionary[mmap.mmap, _Descriptor] = weakref.WeakKeyDictionary()


class OpenFile:
    """A file, as it was when opened. A pickled copy reopens the path and insists on the same contents."""

    def __init__(self, path: StrPath) -> None:
        self.path = os.path.abspath(path)
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a pipe would block
        self._owner = _Descriptor(self.descriptor)
        status = os.fstat(self.descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("not a regular file")
        self.size = status.st_size
        self.signature = b""  # leading bytes that identify the contents, once a reader has seen them

    @cached_property
    def mapped(self) -> Array:
        mapping = mmap.mmap(self.descriptor, self.size, access=mmap.ACCESS_READ)
        _mapped_files[mapping] = self._owner
        return np.frombuffer(mapping, np.uint8)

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
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.size, self.signature)


def _reopen(path: str, size: int, signature: bytes) -> OpenFile:
    file = OpenFile(path)
    if file.size != size or file.read(0, len(signature)) != signature:
        raise ValueError(f"{path} is no longer the file that the engine was loaded from; load it again")
    file.signature = signature
    return file


def _mapping_under(array: Array) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) else None


def private_copy(array: Array) -> Array:
    """A writable, contiguous copy.

    For a view of `OpenFile.mapped`, it is a copy-on-write mapping: it takes constant time, and private memory only
    for the pages that are written. The file never changes.
    """
    mapping = _mapping_under(array)
    descriptor = None if mapping is None else _mapped_files.get(mapping)
    if mapping is None or descriptor is None or not (array.size and array.flags.c_contiguous and array.flags.aligned):
        copy = zeros_on_huge_pages(array.shape, array.dtype)
        copy[...] = array
        return copy
    start = array.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
    lead = start % mmap.ALLOCATIONGRANULARITY
    pages = mmap.mmap(descriptor.number, lead + array.nbytes, access=mmap.ACCESS_COPY, offset=start - lead)
    return np.frombuffer(pages, np.uint8, offset=lead).view(array.dtype).reshape(array.shape)


def _copy_access(old: os.stat_result, descriptor: int) -> None:
    """Give a new file the mode of the one it replaces, and its group and owner as far as the system allows."""
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))  # first, while the file is still ours
    # Two calls, because a member of the group may set the group, while only root may change the owner.
    for owner, group in [(-1, old.st_gid), (old.st_uid, -1)]:
        with suppress(OSError):
            os.fchown(descriptor, owner, group)


@contextmanager
def replacing(path: StrPath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` only once it is whole and on disk."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"cannot write {os.fspath(path)}: it exists and is not a regular file")
    temporary = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.partial")
    try:
        with open(temporary, "x+b") as file:
            with suppress(FileNotFoundError):
                _copy_access(os.stat(target), file.fileno())
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.errno and error.filename in (None, temporary):
            error.filename = os.fspath(path)
        shorten_impossible_path(error)
        raise
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
