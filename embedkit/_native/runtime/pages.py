"""Memory on huge pages, for arrays that live long and are read at random."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from ..._checks.coerce import Array
from .arrays import aligned_empty

HUGE_PAGE = 1 << 21


def zeros_on_huge_pages(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A zeroed array that starts on a cache line. From 2 MiB up, it gets a mapping of its own, on huge pages.

    NumPy asks for huge pages only from 4 MiB up, and often for memory that malloc has used before, whose small pages
    stay. How much of such an array is on huge pages therefore changes from one run to the next.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        array = aligned_empty(shape, dtype)
        array.fill(0)
        return array
    # Two more pages leave room to start and end on a page's edge. The part that is never touched takes no memory.
    pages = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # the kernel may have been built without huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(pages, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % HUGE_PAGE)
