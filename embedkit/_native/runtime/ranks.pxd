# A rank is a score and its row in one unsigned word, such that the better of two is the larger:
#
#     | the score's 32 bits, changed so that they rise with it | the row's 32 bits, inverted |
#
# No two rows have the same rank, so the best k do not depend on the order in which they are found. A word whose upper
# half is zero is below every rank, and marks a place that holds no row.
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from .abi cimport f32_at, u32_at


cdef inline uint64_t rank_of(float score, int64_t row) noexcept nogil:
    """`score` must not be NaN."""
    score += <float>0  # turns -0 into 0, so that the two tie
    cdef uint32_t bits = u32_at(&score)
    bits ^= <uint32_t>(<int32_t>bits >> 31) | 0x80000000u
    return <uint64_t>bits << 32 | <uint32_t>~row


cdef inline bint holds_row(uint64_t rank) noexcept nogil:
    return rank >> 32 != 0


cdef inline float score_of(uint64_t rank) noexcept nogil:
    """NaN for a place that holds no row."""
    cdef uint32_t bits = <uint32_t>(rank >> 32)
    bits ^= <uint32_t>(<int32_t>~bits >> 31) | 0x80000000u
    return f32_at(&bits)


cdef inline int64_t row_of(uint64_t rank) noexcept nogil:
    return <uint32_t>~rank
