"""The compiled parts of the built-in processors, as one module because each module costs seconds to build.

A kernel holds options for every key, or one set for all keys.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.float cimport FLT_MAX
from libc.math cimport fabsf
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from numpy cimport ndarray

from .._native.runtime.abi cimport BAD_INPUT, Bags, bag_start, bag_stop, id_at, one_id_each, prefetch
from .._native.runtime.arrays cimport data_of, new_vector, shortened
from ..batch.filtering cimport Clean, Filter, clean_of, compact
from ..batch.id_map cimport IdMap, Slots, find_slot, scatter
from ..batch.jagged cimport Cut, Jagged

from .._checks import faults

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
        return self.apply(<Jagged>batch)

    cdef Jagged apply(self, Jagged batch):
        raise NotImplementedError


include "modulo.pxi"
include "padding.pxi"
include "remap.pxi"
include "truncate.pxi"
include "weights.pxi"
