# What the scoring kernels and their drivers agree on.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from .abi cimport CACHE_LINE, Bags, Rows
from .search_tuning cimport PAIR_COST


cdef enum:
    SCORED_ROWS = 64  # the most in a block, which has a bit for each in one word
    MOST_SCREENED_DIM = 1 << 15  # wider rows are always scanned, since their codes' products could overflow 32 bits
    CODE_TILE_QUERIES = 4
    PLANES = 4
    PLANE_ROWS = 16  # of each block

cdef enum:  # in the order of search.queries.METRICS
    DOT
    COSINE
    L2  # minus the squared distance


cdef struct Queries:  # float32 rows that start on cache lines, and are filled up to the next with zeros
    const float* data
    int64_t padded_dim


cdef struct CodedQuery:  # see kernels/screen/bounds.pxi
    float gain
    float reach
    float floor
    float length  # at least that of the query times its gain
    float least_squares  # at most the query's squared length
    int32_t first_total  # where sums of codes' products start, to make up for the rows' codes being unsigned
    int64_t number


cdef struct LengthRange:
    float shortest  # no row of this block is shorter
    float longest  # no row of this block is longer
    float longest_onward  # nor is one of any later block


# Each block of an index has a record in each of four planes, which makes four streams for the hardware to fetch.
# A record describes 16 rows, in cache lines:
#
#     | columns 0-7 of row 0, of row 1, ... | columns 8-15 of row 0, ... | ... | 16 scales, 16 radii, in bfloat16 |
#
# Eight columns of a row take four bytes. The bytes' low halves hold the first four, and their high halves the rest.
cdef struct IndexCodes:
    char* planes
    int64_t plane_bytes
    LengthRange* lengths  # for each block


cdef struct TopK:  # for the best rows of a table, which may be one stretch of a longer one
    Rows table
    int64_t first_row  # the number of its first row in the longer table
    const uint32_t* listed  # NULL, or the row at each place. `table.count` is then the number of places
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
    IndexCodes index  # of the listed rows; all NULL if there is none
    bint byte_dot  # whether the CPU has the instruction of `idot_eight`
    float bound_factor  # 1, except in tests of the bound


# Offers rows start..stop to the heaps of queries first..last. Counts the scores that it worked out in full.
ctypedef int64_t (*SearchFunction)(
    const TopK*, int64_t first, int64_t last, int64_t start, int64_t stop, void* scratch
) noexcept nogil


cdef struct SearchKernels:
    # out[i] = row ids[i] times its bag's query, for i in start..stop, which begin in `bag`.
    # The offsets are checked int64 values that no other thread can change.
    int64_t (*score)(
        const Rows*, const Bags*, Queries, int64_t bag, int64_t start, int64_t stop, char* out, void* scratch
    ) noexcept nogil
    SearchFunction scan
    SearchFunction screen  # codes the rows on the way
    SearchFunction search_index  # reads the stored codes; `start` must begin a block
    # Of the table's blocks first..last.
    int64_t (*find_lengths)(const Rows*, int64_t first, int64_t last, float* lengths, void* scratch) noexcept nogil
    # Codes up to SCORED_ROWS rows, stores each at its place, and widens the `shortest` and `longest` of their blocks.
    int64_t (*encode_index)(
        const Rows*, const uint32_t* rows, const uint32_t* places, int64_t count, const IndexCodes*, void* scratch
    ) noexcept nogil


cdef struct ScreenScratch:  # where each array of a `Screener` begins, in bytes
    int64_t row_codes
    int64_t interleaved
    int64_t query_codes
    int64_t queries
    int64_t beaten
    int64_t slots
    int64_t pairs
    int64_t end


cdef inline int64_t padded_width(int64_t dim) noexcept nogil:
    """The float32 values in the whole cache lines that a row needs."""
    return (4 * dim + CACHE_LINE - 1) // CACHE_LINE * (CACHE_LINE // 4)


cdef inline int64_t eights_in(int64_t dim) noexcept nogil:
    return (dim + 7) // 8


cdef inline int64_t record_bytes(int64_t dim) noexcept nogil:
    return CACHE_LINE * (eights_in(dim) + 1)


cdef inline int64_t index_scratch_bytes(int64_t dim) noexcept nogil:
    """A block of unpacked rows, and a byte for each of their values."""
    return 5 * SCORED_ROWS * padded_width(dim)


cdef inline int64_t score_scratch_bytes(Queries queries, bint search) noexcept nogil:
    """One unpacked row, and for a search a block of them."""
    return 4 * queries.padded_dim * (1 + search * SCORED_ROWS)


cdef inline ScreenScratch screen_scratch(Queries queries, int64_t count) noexcept nogil:
    """The layout for this many queries. It begins with what a scan needs."""
    cdef ScreenScratch places
    count = (count + CODE_TILE_QUERIES - 1) // CODE_TILE_QUERIES * CODE_TILE_QUERIES
    places.row_codes = score_scratch_bytes(queries, True)
    places.interleaved = places.row_codes + SCORED_ROWS * queries.padded_dim
    places.query_codes = places.interleaved + SCORED_ROWS * queries.padded_dim
    places.queries = places.query_codes + count * queries.padded_dim
    places.beaten = places.queries + count * sizeof(CodedQuery)
    places.slots = places.beaten + count * sizeof(uint64_t)
    places.pairs = places.slots + count * sizeof(uint32_t)
    places.end = places.pairs + count * SCORED_ROWS // PAIR_COST * sizeof(uint32_t)
    return places
