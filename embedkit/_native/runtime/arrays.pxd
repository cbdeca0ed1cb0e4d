from libc.stdint cimport int64_t
from numpy cimport PyArray_DATA, ndarray

from .abi cimport Bags, Rows


cdef class RowBlock:
    cdef readonly ndarray array
    cdef Rows rows


cdef class FixedInputs:
    cdef tuple arrays
    cdef ndarray extents

    cdef int check_apart(self, ndarray out) except -1


cdef class KeyedBags:
    cdef readonly tuple keys
    """The keys, in the order of their bags."""
    cdef readonly int64_t size
    """The number of samples."""

    cdef int bags(self, Py_ssize_t key, Bags* bags) except -1


cdef inline void* data_of(ndarray array) noexcept:
    return NULL if array is None else PyArray_DATA(array)


cpdef lender_of(ndarray array)
cpdef loan_of(ndarray array, str what)
cdef ndarray safe_to_keep(ndarray array, str what)
cpdef ndarray as_integers(value, str what)
cpdef ndarray as_weights(value, str what)
cdef ndarray weights_for(value, ndarray ids)
cdef ndarray as_offsets(value, int64_t count, str what, str unit)
cdef Bags bags_of(ndarray ids, ndarray offsets, ndarray weights) noexcept
cdef Rows rows_of(ndarray array, int format, int64_t dim) noexcept
cdef int float_format(ndarray array) noexcept
cdef ndarray new_vector(int64_t length, int type_number)
cdef ndarray shortened(ndarray vector, int64_t length)
cpdef ndarray aligned_empty(tuple shape, dtype)
cpdef bint has_infinite_half(ndarray array) except -1
cpdef ndarray check_out(out, tuple shape, dtype)
cdef int check_one_apart(ndarray out, ndarray array) except -1
cpdef int check_apart(ndarray out, tuple inputs) except -1
