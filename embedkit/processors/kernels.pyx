"""The compiled parts of the built-in processors, as one module because each module costs seconds to build.

A kernel holds options for every key, or one set for all keys.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.float cimport FLT_MAX
from libc.math cimport fabsf
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcmp, memcpy
from numpy cimport ndarray

from .._native.runtime.abi cimport (
    BAD_INPUT, KIND_COUNT, NUMBERS, TEXT, UNSIGNED_IDS, Bags, bag_start, bag_stop, holds_ids, id_at, one_id_each,
    prefetch_far, steps_within,
)
from .._native.runtime.arrays cimport data_of, new_vector, shortened
from ..batch.filtering cimport Clean, Filter, clean_of, compact, padding_bits
from ..batch.id_map cimport IdMap, Slots, first_slot, row_of
from ..batch.jagged cimport SKIPPED_IDS, TALLIES, UNKNOWN_IDS, Cut, Jagged, Selection, blank, plain_type, view
from ..batch.xxh64 cimport SEED, xxh64
from .id_store cimport ANY_IDS, TEXT_IDS, Store

import numpy as np

from .._checks import faults
from .._checks.brevity import shown
from .._checks.names import a_few, listing
from ..batch.kinds import reject_kind

cnp.import_array()


cdef class ProcessorKernel:
    cdef list owners
    cdef void* options
    cdef bint per_key

    def __dealloc__(self):
        PyMem_Free(self.options)

    cdef void* allocate(self, list options, size_t size) except NULL:
        self.owners = options
        self.per_key = len(options) > 1
        self.options = PyMem_Calloc(len(options), size)
        if self.options == NULL:
            raise MemoryError
        return self.options

    def __call__(self, batch):
        if not isinstance(batch, Jagged):
            raise TypeError(f"a processor takes a Batch, not {type(batch).__name__}")
        if self.per_key and len((<Jagged>batch).keys) != len(self.owners):
            raise ValueError(f"{len(self.owners)} merged processors cannot take {len((<Jagged>batch).keys)} keys")
        result = self.apply(<Jagged>batch)
        return result if type(result) is type(batch) else batch.__rewrap__(result)

    cdef Jagged apply(self, Jagged batch):
        raise NotImplementedError


cdef inline int require_kind(Jagged batch, Py_ssize_t key, const Bags* bags, bint text, str taker) except -1:
    """Raise unless the key holds text, or else integers, as `text` says."""
    if bags.begin != bags.end and (bags.kind != TEXT if text else not holds_ids(bags)):
        reject_kind(batch.keys[key], bags.kind, taker)
    return 0


cdef int add_to_tally(Jagged batch, int row, Py_ssize_t key, int64_t count) except -1:
    if batch.tally is None:
        batch.tally = np.zeros((TALLIES, len(batch.keys)), np.int64)
    (<int64_t*>cnp.PyArray_GETPTR2(batch.tally, row, key))[0] += count
    return 0


@cython.internal
cdef class Output:
    """Room for the result of a kernel that leaves some of a flat batch's ids out, and keeps the others' weights."""

    cdef Jagged batch
    cdef Clean rest  # its `offsets` begin at the next key's

    def __cinit__(self, Jagged flat not None, bint keeps_kinds):
        cdef bint unsigned_ids = keeps_kinds and flat.whole.kind == UNSIGNED_IDS
        cdef ndarray ids = new_vector(flat.whole.end, cnp.NPY_UINT64 if unsigned_ids else cnp.NPY_INT64)
        cdef ndarray offsets = new_vector(len(flat.keys) * flat.size + 1, cnp.NPY_INT64)
        cdef ndarray weights = None if flat.weight_array is None else new_vector(flat.whole.end, cnp.NPY_FLOAT32)
        self.batch = flat.derive(ids, offsets, weights, flat.key_kinds if keeps_kinds else None)
        self.rest = clean_of(ids, offsets, weights)
        self.rest.offsets[0] = 0

    cdef int take_key(self, Jagged flat, Py_ssize_t key, Bags* bags) except -1:
        """Fill `bags` from the input, once it is sure that they fit."""
        self.rest.offsets = <int64_t*>data_of(self.batch.offset_array) + key * flat.size
        flat.bags(key, bags)
        if bags.begin < self.rest.offsets[0]:
            flat.reject_offsets(key)
        return 0

    cdef Jagged finish(self):
        cdef Jagged batch = self.batch
        cdef int64_t count = self.rest.offsets[batch.size]
        ids, weights = shortened(batch.id_array, count), shortened(batch.weight_array, count)
        batch.hold(batch.keys, ids, batch.offset_array, weights)
        return batch


include "bucketize.pxi"
include "modulo.pxi"
include "cross.pxi"
include "padding.pxi"
include "remap.pxi"
include "sequence.pxi"
include "texts.pxi"
include "truncate.pxi"
include "weights.pxi"
