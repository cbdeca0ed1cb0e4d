cimport cython
from libc.stdint cimport int64_t, uint8_t
from numpy cimport ndarray

from ..batch.id_map cimport IdMap


cdef enum:  # what a store takes
    ANY_IDS
    INTEGER_IDS
    TEXT_IDS


cdef struct Text:
    char* data
    int64_t size  # negative if the packed offsets are damaged


@cython.final
@cython.no_gc
cdef class Store:
    cdef readonly IdMap id_map
    cdef readonly int64_t size, count, largest_row
    cdef readonly int64_t edits  # how many have run
    cdef readonly str form
    cdef uint8_t kind
    cdef bint has_freed
    # Each has an item for every entry, and perhaps spare ones. Each is None until it is needed.
    cdef readonly ndarray ids  # of integers
    cdef readonly ndarray occupied  # None while no entry is free
    cdef readonly ndarray rows  # None while entry i has row i
    cdef ndarray blocks  # a Block* for text that an edit brought
    cdef readonly ndarray text, text_offsets  # of the entries that the store began with
    cdef int64_t first_free  # no earlier entry is free

    cdef void set_form(self, str form) noexcept
    cdef bint is_occupied(self, int64_t place) noexcept
    cdef int64_t row_at(self, int64_t place) noexcept
    cdef Text text_at(self, int64_t place) noexcept
    cdef int64_t id_at(self, int64_t place) noexcept
    cdef tuple pairs(self)
    cdef int make_room(self, int64_t size, str form, bint frees, bint has_own_rows) except -1
