from libc.stdint cimport int64_t
from numpy cimport ndarray

from .._native.runtime.abi cimport Bags
from .._native.runtime.arrays cimport KeyedBags


cdef struct Origin:
    Py_ssize_t source
    Py_ssize_t key


cdef class Selection:
    cdef tuple keys
    cdef Origin* origins


cdef struct Cut:  # which ids of each bag to copy
    int64_t length
    bint from_end


cdef class Jagged(KeyedBags):
    # Either it has arrays of its own...
    cdef ndarray id_array
    cdef ndarray offset_array
    cdef ndarray weight_array
    cdef Bags whole
    # ...or it is a view of keys in other batches, which gets arrays only when asked for them.
    cdef tuple sources
    cdef Selection selection
    cdef Jagged flattened
    cdef dict key_places  # made when a key is first asked for by name

    cdef void hold(self, tuple keys, ndarray ids, ndarray offsets, ndarray weights) noexcept
    cdef Jagged derive(self, ndarray ids, ndarray offsets, ndarray weights)
    cdef int reject_offsets(self, Py_ssize_t key) except -1
    cdef int check_out_apart(self, ndarray out) except -1
    cdef bint has_weights(self) noexcept
    cdef bint fits(self, const Cut* cuts, bint cut_per_key) except -1
    cdef Jagged flat(self)
    cpdef _place_of(self, key)
    cdef Jagged copy(self, const Cut* cuts, bint cut_per_key)


cdef Jagged blank(cls)
cdef Jagged view(tuple sources, Selection selection)
cdef tuple as_keys(keys)
