# What the scoring kernels and their drivers agree on.
from libc.stdint cimport int64_t, uint64_t

from .abi cimport Bags, Rows


cdef enum:
    SCORED_ROWS = 64  # the most in a block, which has a bit for each in one word

cdef enum:  # in the order of search.queries.METRICS
    DOT
    COSINE
    L2  # minus the squared distance


cdef struct Queries:  # float32 rows that start on cache lines, and are filled up to the next with zeros
    const float* data
    int64_t padded_dim


cdef struct TopK:  # for the best rows of a table, which may be one stretch of a longer one
    Rows table
    int64_t first_row  # the number of its first row in the longer table
    Queries queries  # for a cosine, each has length 1 or 0
    int metric
    const char* allowed  # a truth value for each row of the longer table, or NULL
    const char* allowed_by_query  # the same for each query, `allowed_stride` bytes apart, or NULL
    int64_t allowed_stride
    const int64_t* excluded  # each query's rows in rising order, or NULL
    const int64_t* excluded_offsets
    uint64_t* heaps  # `k` ranks for each query, `heap_stride` ranks apart and zero at first; see ranks.pxd
    int64_t heap_stride
    int64_t k


cdef struct SearchKernels:
    # out[i] = row ids[i] times its bag's query, for i in start..stop, which begin in `bag`.
    # The offsets are checked int64 values that no other thread can change.
    int64_t (*score)(
        const Rows*, const Bags*, Queries, int64_t bag, int64_t start, int64_t stop, char* out, void* scratch
    ) noexcept nogil
    # Offers rows start..stop to the heaps of queries first..last. Counts the scores that it worked out in full.
    int64_t (*scan)(
        const TopK*, int64_t first, int64_t last, int64_t start, int64_t stop, void* scratch
    ) noexcept nogil


cdef inline int64_t score_scratch_bytes(Queries queries, bint search) noexcept nogil:
    """One unpacked row, and for a search a block of them."""
    return 4 * queries.padded_dim * (1 + search * SCORED_ROWS)
