"""The driver for `score`. A score depends only on its row and its query, so work can be split anywhere."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from numpy cimport ndarray

from ..isa.selected cimport kernels_for
from ..runtime.abi cimport Bags, Rows
from ..runtime.arrays cimport RowBlock, aligned_empty, bags_of, data_of
from ..runtime.search_abi cimport Queries, padded_width, score_scratch_bytes
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for

cnp.import_array()


cdef ndarray padded(ndarray queries):
    cdef int64_t dim = queries.shape[1]
    result = aligned_empty((queries.shape[0], padded_width(dim)), queries.dtype)
    result[:, :dim] = queries
    result[:, dim:] = 0
    return result


cdef Queries queries_of(ndarray padded_queries) noexcept:
    return Queries(data=<const float*>data_of(padded_queries), padded_dim=padded_queries.shape[1])


cdef struct Scoring:
    Rows table
    Bags bags
    int64_t bag_count
    Queries queries
    char* out


cdef int64_t score_part(const void* context, Part part) noexcept nogil:
    cdef const Scoring* call = <const Scoring*>context
    cdef const int64_t* offsets = <const int64_t*>call.bags.offsets
    cdef int64_t start, stop, middle, bag = 0, beyond = call.bag_count
    start, stop = even_share(call.bags.end, part)
    while beyond - bag > 1:
        middle = (bag + beyond) // 2
        bag, beyond = (middle, beyond) if offsets[middle] <= start else (bag, middle)
    return kernels_for(call.table.dim).search.score(
        &call.table, &call.bags, call.queries, bag, start, stop, call.out, part.scratch
    )


def score(RowBlock table not None, ndarray queries, ndarray ids, ndarray offsets, ndarray out, threads):
    """Fill `out` from checked arrays; `offsets` is a private int64 copy. Returns False for an id outside the table."""
    queries = padded(queries)
    cdef Scoring call
    call.table = table.rows
    call.bags = bags_of(ids, offsets, None)
    call.bag_count = queries.shape[0]
    call.queries = queries_of(queries)
    call.out = <char*>data_of(out)
    cdef Team team = team_for(check_threads(threads), call.bags.end * (2 + call.table.dim / 16.0))
    return run_parts(score_part, &call, team, score_scratch_bytes(call.queries, False)) >= 0
