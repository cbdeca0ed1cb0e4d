"""The compiled parts of a `Vocabulary`: its mapping, the record of its use, and the actions that change both.

A lookup sees all of an action or none of it: nothing here releases the GIL, and without one, each action and each
reader holds the `Store`'s critical section. Plans and staging need none, because they run under the model's lock.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memchr, memcmp, memcpy, memset
from numpy cimport ndarray

from .._native.runtime.abi cimport prefetch_far
from .._native.runtime.arrays cimport data_of, new_vector
from ..batch.id_map cimport MOST_PROBES, IdMap, Slot, Slots, find_slot, first_slot, row_of, scatter
from ..batch.xxh64 cimport SEED, xxh64

import mmap
import os

import numpy as np

from ..batch import id_map

cnp.import_array()

cdef enum:
    AHEAD = 16  # how many items before its use a cache line is prefetched


cdef void* checked_data(ndarray array, int type_number, int64_t size, str what, bint writable=False) except? NULL:
    """The memory of a contiguous array of `size` items, or of any size if that is negative."""
    if (
        array is None
        or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
        or not (cnp.PyArray_ISCARRAY(array) if writable else cnp.PyArray_ISCARRAY_RO(array))
        or (size >= 0 and cnp.PyArray_SIZE(array) != size)
    ):
        raise ValueError(f"{what} is not a contiguous array of the right type and size")
    return cnp.PyArray_DATA(array)


cdef const int64_t* integers_in(ndarray array, str what) except? NULL:
    return <const int64_t*>checked_data(array, cnp.NPY_INT64, -1, what)


cdef const int64_t* rows_in(ndarray array, int64_t capacity) except? NULL:
    cdef const int64_t* rows = integers_in(array, "rows")
    cdef int64_t i
    for i in range(cnp.PyArray_SIZE(array)):
        if not 0 <= rows[i] < capacity:
            raise ValueError(f"row {rows[i]} is outside a vocabulary of {capacity:,} rows")
    return rows


cdef ndarray untouched_zeros(int64_t count):
    """An int64 vector whose pages take memory only once they are written. NumPy would ask for huge pages."""
    return np.frombuffer(mmap.mmap(-1, 8 * count, mmap.MAP_PRIVATE), np.int64)


include "vocabulary_slots.pxi"
include "vocabulary_usage.pxi"
include "vocabulary_store.pxi"
include "vocabulary_actions.pxi"
