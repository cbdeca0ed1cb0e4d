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


cdef enum:  # the rows of a tally
    UNKNOWN_IDS
    SKIPPED_IDS
    TALLIES


cdef struct Cut:  # which ids of each bag to copy
    int64_t length
    bint from_end


cdef class Jagged(KeyedBags):
    # Either it has arrays of its own...
    cdef ndarray id_array
    cdef ndarray offset_array
    cdef ndarray weight_array
    cdef Bags whole
    cdef bytes key_kinds  # None if every key is of the kind that the type of the ids says
    # ...or it is a view of keys in other batches, which gets arrays only when asked for them.
    # A source with one sample counts for every sample of the view.
    cdef tuple sources
    cdef Selection selection
    cdef Jagged flattened
    cdef dict repeated_keys  # copies of such keys, with a bag for each sample
    cdef dict key_places  # made when a key is first asked for by name
    cdef ndarray tally  # counts of the ids that a kernel left out of this batch, of shape (TALLIES, keys); or None

    cdef void hold(self, tuple keys, ndarray ids, ndarray offsets, ndarray weights) noexcept
    cdef Jagged derive(self, ndarray ids, ndarray offsets, ndarray weights, bytes kinds)
    cdef Jagged alone(self, Py_ssize_t key)
    cdef Jagged repeated(self, Py_ssize_t key)
    cdef bint has_kinds(self) noexcept
    cdef int reject_offsets(self, Py_ssize_t key) except -1
    cdef int check_out_apart(self, ndarray out) except -1
    cdef bint has_weights(self) noexcept
    cdef bint fits(self, const Cut* cuts, bint cut_per_key) except -1
    cdef Jagged flat(self)
    cpdef _place_of(self, key)
    cdef Jagged copy(self, const Cut* cuts, bint cut_per_key)


cdef Jagged blank(cls)
cdef plain_type(Jagged batch)
cdef Jagged view(tuple sources, Selection selection, int64_t size)
cdef tuple as_keys(keys)
