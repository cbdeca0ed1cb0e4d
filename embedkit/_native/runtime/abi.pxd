# What all the drivers and the per-instruction-set kernels agree on. Training and search add files of their own.
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint16_t, uint32_t, uint64_t, uintptr_t

from .traits cimport FLOAT32


cdef extern from "runtime/scalar.h" nogil:
    bint unlikely "ek_unlikely"(bint condition)
    uint16_t u16_at(const void* p)
    uint32_t u32_at(const void* p)
    uint64_t u64_at(const void* p)
    float f32_at(const void* p)
    int64_t read_integer(const void* array, int64_t index, bint wide)
    void prefetch(uintptr_t address)
    void prefetch_far(uintptr_t address)


cdef enum:  # in the order of checks.POOLINGS
    SUM
    MEAN
    MAX

cdef enum:  # what the 64 bits of a key's ids stand for, in the order of batch.kinds.Kind
    SIGNED_IDS
    UNSIGNED_IDS
    TEXT  # a hash
    NUMBERS  # a float64. So is each later kind, which also says from which narrower type it was widened
    FLOAT32_NUMBERS
    FLOAT16_NUMBERS
    BFLOAT16_NUMBERS
    KIND_COUNT

cdef enum:  # kernels return a count, or one of these
    BAD_INPUT = -1
    NO_KERNEL = -2  # for this format

cdef enum:
    CACHE_LINE = 64
    AHEAD = 96  # the most ids between a row's prefetch and its use
    OUT_AHEAD = 8  # the same for rows of the output, which can lie too far apart for the hardware prefetcher
    NEAR_TABLE_BYTES = 1 << 21
    WIDE_ROW_BYTES = 320
    STAGED_BAGS = 64  # pooled in float32 at a time, on their way to a 16-bit output


cdef struct Rows:
    char* data
    int64_t count
    int64_t dim
    int64_t stride  # bytes from one row to the next
    int64_t row_bytes
    int format  # from traits.h


cdef struct Bags:  # one key's bags, which hold ids[begin:end]
    const void* ids
    const void* offsets  # NULL when every bag holds `length` ids
    const float* weights  # NULL when unweighted
    int64_t begin
    int64_t end
    int64_t length
    bint wide_ids
    int kind
    bint wide_offsets


cdef struct IdRule:  # which ids are left out
    int64_t padding_id
    bint padded
    bint skip_bad_ids


cdef struct Pooling:  # one feature's descriptor
    Rows table
    int64_t column  # its first column in the output
    IdRule rule
    int mode


cdef struct Unary:  # one table of scalar weights, for one task
    Rows weights
    char* out
    int64_t out_stride


cdef inline int64_t pool_scratch_bytes(int64_t dim, int out_format) noexcept nogil:
    """A long bag's float64 totals, and then float32 rows that wait to be rounded."""
    return 8 * dim + (0 if out_format == FLOAT32 else STAGED_BAGS * 4 * dim)


cdef inline int64_t quantize_scratch_bytes(int64_t dim, bint optimize, int lanes) noexcept nogil:
    """A transposed group of rows."""
    return lanes * 4 * dim if optimize else 0


cdef inline bint is_far(const Rows* table) noexcept nogil:
    """Whether its rows are prefetched early, and only as far as the L2 cache, which can wait for more lines at once.

    A few wide rows already keep the memory busy, and those are a tenth to a half quicker when they go to the L1 cache.
    """
    return table.count * table.row_bytes > NEAR_TABLE_BYTES and table.row_bytes <= WIDE_ROW_BYTES


cdef inline int64_t ids_ahead(const Rows* table) noexcept nogil:
    """Fewer for wide rows, which would push each other out of the cache before their use."""
    cdef int64_t size = table.row_bytes
    if is_far(table):
        return AHEAD if size <= 100 else 64 if size <= 200 else 32
    return 32 if size <= 100 else 24 if size <= 256 else 16 if size <= 600 else 12 if size <= 2048 else 8


cdef inline uintptr_t address_of(const Rows* table, int64_t id) noexcept nogil:
    return <uintptr_t>table.data + <uint64_t>id * table.stride


cdef inline int64_t bag_start(const Bags* bags, int64_t bag) noexcept nogil:
    if bags.offsets == NULL:
        return bag * bags.length
    return read_integer(bags.offsets, bag, bags.wide_offsets)


cdef inline int64_t bag_stop(const Bags* bags, int64_t bag, int64_t start) noexcept nogil:
    """Where a bag that begins at `start` ends, or BAD_INPUT: offsets can change after any check."""
    cdef int64_t stop = bag_start(bags, bag + 1)
    return BAD_INPUT if unlikely(stop < start or stop > bags.end) else stop


cdef inline bint holds_ids(const Bags* bags) noexcept nogil:
    """A key with no values is of every kind, since a list of empty bags cannot say which it is."""
    return bags.kind == SIGNED_IDS or bags.kind == UNSIGNED_IDS or bags.begin == bags.end


cdef inline int64_t id_at(const Bags* bags, int64_t position) noexcept nogil:
    return read_integer(bags.ids, position, bags.wide_ids)


ctypedef fused index_type:
    int32_t
    int64_t


cdef inline bint steps_within(
    const index_type* offsets, int64_t count, index_type least, index_type most
) noexcept nogil:
    cdef index_type step, signs = offsets[0]
    cdef int64_t i
    for i in range(count):
        step = offsets[i + 1] - offsets[i]
        signs |= offsets[i + 1] | (step - least) | (most - step)
    return signs >= 0


cdef inline bint lengths_within(const Bags* bags, int64_t first, int64_t count, int least, int64_t most) noexcept nogil:
    """Vectorized, so it may choose a path, but never bound an access: the offsets can change meanwhile."""
    if bags.offsets == NULL:
        return least <= bags.length <= most
    if bags.wide_offsets:
        return steps_within[int64_t](<const int64_t*>bags.offsets + first, count, least, most)
    return steps_within[int32_t](<const int32_t*>bags.offsets + first, count, least, <int32_t>min(most, INT32_MAX))


cdef inline bint one_id_each(const Bags* bags, int64_t first, int64_t count, int64_t start) noexcept nogil:
    """Whether `count` bags from `first` on are ids[start:start + count], one each."""
    return (
        count <= bags.end - start and bag_start(bags, first + count) == start + count
        and lengths_within(bags, first, count, 1, 1)
    )
