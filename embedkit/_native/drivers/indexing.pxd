from libc.stdint cimport int64_t
from numpy cimport ndarray

from ..runtime.search_abi cimport IndexCodes


cdef class RowCodes:
    cdef IndexCodes codes
    cdef ndarray planes, lengths
    cdef ndarray row_numbers, places  # the row at each place, and the reverse
    cdef readonly int64_t count
    cdef int64_t dim

    cdef void carry_lengths_back(self) noexcept
