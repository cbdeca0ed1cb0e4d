"""The drivers for `score` and `top_k`. A score depends only on its row and its query, so work can be split anywhere."""

import numpy as np

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from numpy cimport ndarray

from ..runtime.abi cimport CACHE_LINE, Bags, Rows
from ..runtime.arrays cimport RowBlock, aligned_empty, bags_of, data_of
from ..runtime.ranks cimport row_of, score_of
from ..runtime.search_abi cimport Queries, TopK, score_scratch_bytes
from ..isa.selected cimport kernels_for
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for

cnp.import_array()

cdef enum:
    QUERIES_FOR_A_THREAD = 16  # with fewer, threads divide the rows, so that each row is unpacked only once
    QUERIES_IN_A_PART = 128  # enough to repay unpacking, and few enough that their heaps stay in cache
    PRODUCTS_IN_A_PART = 1 << 28  # a few milliseconds' worth, so that Ctrl-C is seen

MOST_ROWS = 1 << 32  # a rank has this many row numbers


cdef ndarray padded(ndarray queries):
    cdef int64_t dim = queries.shape[1], line = CACHE_LINE // 4
    result = aligned_empty((queries.shape[0], (dim + line - 1) // line * line), queries.dtype)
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


cdef struct Searching:
    TopK task
    int64_t query_count
    int64_t start  # the rows that every part searches, when parts divide the queries
    int64_t stop


cdef int64_t search_some_rows(const void* context, Part part) noexcept nogil:
    cdef const Searching* call = <const Searching*>context
    cdef TopK task = call.task
    cdef int64_t start, stop
    start, stop = even_share(task.table.count, part)
    task.heaps += part.thread * call.query_count * task.k
    return kernels_for(task.table.dim).search.search(&task, 0, call.query_count, start, stop, part.scratch)


cdef int64_t search_some_queries(const void* context, Part part) noexcept nogil:
    cdef const Searching* call = <const Searching*>context
    cdef int64_t first, last
    first, last = even_share(call.query_count, part)
    return kernels_for(call.task.table.dim).search.search(
        &call.task, first, last, call.start, call.stop, part.scratch
    )


cdef ndarray divide_rows(Searching* call, Team team, ndarray ranks):
    """Each thread keeps heaps of its own. The best of them all, in rising order, are a heap again."""
    heaps = np.zeros((team.threads, call.query_count, call.task.k), np.uint64)
    heaps[0] = ranks
    call.task.heaps = <uint64_t*>data_of(heaps)
    run_parts(search_some_rows, call, team, score_scratch_bytes(call.task.queries, True))
    return np.sort(np.hstack(heaps))[:, -call.task.k:].copy()


cdef ndarray divide_queries(Searching* call, Team team, ndarray ranks):
    cdef int64_t parts_each = 1 + (call.query_count - 1) // (QUERIES_IN_A_PART * team.threads)
    team.parts = parts_each * team.threads
    cdef int64_t rows = 1 + PRODUCTS_IN_A_PART // (call.query_count // team.parts * call.task.table.dim)
    call.task.heaps = <uint64_t*>data_of(ranks)
    call.stop = 0
    while call.stop < call.task.table.count:
        call.start, call.stop = call.stop, min(call.stop + rows, call.task.table.count)
        run_parts(search_some_queries, call, team, score_scratch_bytes(call.task.queries, True))
        PyErr_CheckSignals()
    return ranks


cdef class BestRows:
    """The best k rows for each query, among the stretches of a table that have been searched so far.

    `excluded` is None, or private int64 arrays: each query's rows in rising order, and their offsets.
    """

    cdef ndarray queries, ranks
    cdef tuple excluded
    cdef bint cosine
    cdef int threads

    def __init__(self, ndarray queries not None, int64_t k, bint cosine, tuple excluded, threads):
        self.queries, self.cosine, self.excluded = padded(queries), cosine, excluded or (None, None)
        self.ranks = np.zeros((queries.shape[0], k), np.uint64)
        self.threads = check_threads(threads)

    def search(self, RowBlock stretch not None, int64_t first_row, ndarray allowed):
        """`allowed` is None, or a contiguous boolean for each row of the stretch."""
        if not self.ranks.size:
            return
        cdef Searching call
        call.query_count = self.ranks.shape[0]
        cdef Rows table = stretch.rows
        call.task.table = table
        call.task.first_row = first_row
        call.task.queries = queries_of(self.queries)
        call.task.cosine = self.cosine
        call.task.allowed = <const char*>data_of(allowed)
        call.task.excluded = <const int64_t*>data_of(self.excluded[0])
        call.task.excluded_offsets = <const int64_t*>data_of(self.excluded[1])
        call.task.k = self.ranks.shape[1]
        cdef double nanoseconds = table.count * (1 + table.dim / 24.0) * (1 + call.query_count / 3.0)
        cdef Team team = team_for(self.threads, nanoseconds)
        if team.threads > 1 and call.query_count < QUERIES_FOR_A_THREAD * team.threads:
            self.ranks = divide_rows(&call, team, self.ranks)
        else:
            self.ranks = divide_queries(&call, team, self.ranks)

    def results(self, int64_t places):
        """The rows and their scores, best first, in this many columns."""
        self.ranks.sort()
        cdef int64_t query, place, count = self.ranks.shape[0], k = self.ranks.shape[1]
        cdef ndarray rows = np.empty((count, places), np.int64), scores = np.empty((count, places), np.float32)
        cdef const uint64_t* ranks = <const uint64_t*>data_of(self.ranks)
        cdef int64_t* row_data = <int64_t*>data_of(rows)
        cdef float* score_data = <float*>data_of(scores)
        cdef uint64_t rank
        with nogil:
            for query in range(count):
                for place in range(places):
                    rank = ranks[query * k + k - 1 - place] if place < k else 0
                    row_data[query * places + place] = row_of(rank) if rank else -1
                    score_data[query * places + place] = score_of(rank) if rank else -INFINITY
        return rows, scores
