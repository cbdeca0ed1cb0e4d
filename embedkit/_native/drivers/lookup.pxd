from ..runtime.abi cimport Pooling


cdef Pooling describe(feature, bint skip_bad_ids) except *
