"""A cache of table rows, and the reads that fill it. Ids are contiguous int64; rows are contiguous."""

import os

import numpy as np

cimport numpy as cnp
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from numpy cimport ndarray
from posix.unistd cimport pread

from .._native.runtime.abi cimport prefetch
from .._native.runtime.arrays cimport data_of
from ..batch.id_map cimport scatter

cnp.import_array()


cdef extern from * nogil:
    """
    #include <fcntl.h>
    #ifdef POSIX_FADV_WILLNEED
    #define start_reading(file, offset, size) posix_fadvise(file, offset, size, POSIX_FADV_WILLNEED)
    #else
    #define start_reading(file, offset, size) 0
    #endif
    """
    int start_reading(int file, int64_t offset, int64_t size)


cdef enum:
    WAYS = 8  # slots that an id may live in; the least recently used one is given up
    IDS_AHEAD = 8


cdef class RowCache:
    """Not thread-safe: the caller holds a lock."""

    cdef ndarray id_array, use_array, row_array
    cdef int64_t* ids
    cdef uint32_t* last_used
    cdef char* rows
    cdef int64_t capacity, ways, row_bytes
    cdef uint32_t now

    def __init__(self, int64_t capacity, int64_t row_bytes):
        self.capacity, self.ways, self.row_bytes = capacity, min(capacity, <int64_t>WAYS), row_bytes
        self.id_array = np.full(capacity, -1, np.int64)
        self.use_array = np.zeros(capacity, np.uint32)
        self.row_array = np.empty(capacity * row_bytes, np.uint8)
        self.ids = <int64_t*>data_of(self.id_array)
        self.last_used = <uint32_t*>data_of(self.use_array)
        self.rows = <char*>data_of(self.row_array)

    @property
    def nbytes(self):
        return self.id_array.nbytes + self.use_array.nbytes + self.row_array.nbytes

    cdef inline int64_t first_slot(self, int64_t id) noexcept nogil:
        return scatter(id) % <uint64_t>(self.capacity - self.ways + 1)

    cdef inline int64_t find(self, int64_t id) noexcept nogil:
        cdef int64_t slot, first = self.first_slot(id)
        for slot in range(first, first + self.ways):
            if self.ids[slot] == id:
                return slot
        return -1

    cdef inline int64_t victim(self, int64_t id) noexcept nogil:
        cdef int64_t slot, first = self.first_slot(id), oldest = first
        for slot in range(first, first + self.ways):
            if self.ids[slot] < 0:
                return slot
            # Ages, not times, so that the clock may wrap.
            if <uint32_t>(self.now - self.last_used[slot]) > <uint32_t>(self.now - self.last_used[oldest]):
                oldest = slot
        # A batch larger than the cache would otherwise push out the very rows that it found there.
        return -1 if self.last_used[oldest] == self.now else oldest

    def get(self, ndarray ids, ndarray rows):
        """Copy the row of `ids[i]` to `rows[i]` where it is cached. Returns which were."""
        result = np.zeros(len(ids), bool)
        cdef uint8_t* found = <uint8_t*>data_of(result)
        cdef const int64_t* wanted = <const int64_t*>data_of(ids)
        cdef char* out = <char*>data_of(rows)
        cdef int64_t i, slot
        with nogil:
            self.now += 1
            for i in range(ids.shape[0]):
                if i + IDS_AHEAD < ids.shape[0]:
                    prefetch(<uintptr_t>(self.ids + self.first_slot(wanted[i + IDS_AHEAD])))
                slot = self.find(wanted[i])
                if slot >= 0:
                    memcpy(out + i * self.row_bytes, self.rows + slot * self.row_bytes, self.row_bytes)
                    self.last_used[slot] = self.now
                    found[i] = True
        return result

    def put(self, ndarray ids, ndarray rows, ndarray chosen):
        """Cache `rows[i]` under `ids[i]` for each `i` in `chosen`."""
        cdef const int64_t* keys = <const int64_t*>data_of(ids)
        cdef const int64_t* indexes = <const int64_t*>data_of(chosen)
        cdef const char* source = <const char*>data_of(rows)
        cdef int64_t k, i, slot
        if not self.capacity:
            return
        with nogil:
            for k in range(chosen.shape[0]):
                i = indexes[k]
                slot = self.victim(keys[i])
                if slot >= 0 and self.find(keys[i]) < 0:  # another thread may have read the row meanwhile
                    memcpy(self.rows + slot * self.row_bytes, source + i * self.row_bytes, self.row_bytes)
                    self.ids[slot] = keys[i]
                    self.last_used[slot] = self.now


def read_rows(int file, int64_t offset, ndarray ids, ndarray out, path):
    """Fill `out[i]` with row `ids[i]` of the table that starts at `offset`."""
    cdef const int64_t* rows = <const int64_t*>data_of(ids)
    cdef char* target = <char*>data_of(out)
    cdef int64_t i, size = out.shape[1] * cnp.PyArray_ITEMSIZE(out), count = size
    cdef int cause = 0
    with nogil:
        for i in range(ids.shape[0]):  # ask for all first, so that the disk works on them together
            start_reading(file, offset + rows[i] * size, size)
        i = 0
        while i < ids.shape[0]:
            count = pread(file, target + i * size, size, offset + rows[i] * size)
            cause = errno
            if count == size:
                i += 1
            elif count >= 0 or cause != EINTR:
                break
    if count < 0:
        raise OSError(cause, os.strerror(cause), path)
    if count < size:
        raise ValueError(f"{path} was cut short while it was open")
