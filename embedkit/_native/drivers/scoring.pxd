from numpy cimport ndarray

from ..runtime.search_abi cimport Queries


cdef ndarray padded(ndarray queries)
cdef Queries queries_of(ndarray padded_queries) noexcept
