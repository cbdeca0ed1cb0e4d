from numpy cimport ndarray

from ..runtime.search_abi cimport IndexCodes


cdef class RowCodes:
    cdef IndexCodes codes
    cdef ndarray planes, lengths
    cdef readonly ndarray row_numbers
