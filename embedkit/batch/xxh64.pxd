# XXH64, from its specification. Stored vocabularies and trained tables depend on these results, so they never change.
from libc.stdint cimport int64_t, uint8_t, uint64_t

from .._native.runtime.abi cimport u32_at, u64_at


cdef extern from *:
    """
    #define EK_PRIME_1 0x9E3779B185EBCA87ULL
    #define EK_PRIME_2 0xC2B2AE3D27D4EB4FULL
    #define EK_PRIME_3 0x165667B19E3779F9ULL
    #define EK_PRIME_4 0x85EBCA77C2B2AE63ULL
    #define EK_PRIME_5 0x27D4EB2F165667C5ULL
    """
    const uint64_t PRIME_1 "EK_PRIME_1"
    const uint64_t PRIME_2 "EK_PRIME_2"
    const uint64_t PRIME_3 "EK_PRIME_3"
    const uint64_t PRIME_4 "EK_PRIME_4"
    const uint64_t PRIME_5 "EK_PRIME_5"

cdef enum:
    SEED = 42  # Spark's


cdef inline uint64_t rotated(uint64_t bits, int places) noexcept nogil:
    return bits << places | bits >> (64 - places)


cdef inline uint64_t stirred(uint64_t total, uint64_t word) noexcept nogil:
    return rotated(total + word * PRIME_2, 31) * PRIME_1


cdef inline uint64_t hash_stripes(const char* data, int64_t stripes, uint64_t seed) noexcept nogil:
    """Four running totals, each of which takes eight bytes from every stripe of 32."""
    cdef uint64_t totals[4]
    cdef int64_t stripe, lane
    totals[0], totals[1], totals[2], totals[3] = seed + PRIME_1 + PRIME_2, seed + PRIME_2, seed, seed - PRIME_1
    for stripe in range(stripes):
        for lane in range(4):
            totals[lane] = stirred(totals[lane], u64_at(data + 32 * stripe + 8 * lane))
    cdef uint64_t result = rotated(totals[0], 1) + rotated(totals[1], 7)
    result += rotated(totals[2], 12) + rotated(totals[3], 18)
    for lane in range(4):
        result = (result ^ stirred(0, totals[lane])) * PRIME_1 + PRIME_4
    return result


cdef inline uint64_t xxh64(const char* data, int64_t size, uint64_t seed) noexcept nogil:
    cdef int64_t at = size & ~31
    cdef uint64_t result = (hash_stripes(data, size >> 5, seed) if at else seed + PRIME_5) + size
    while at + 8 <= size:
        result = rotated(result ^ stirred(0, u64_at(data + at)), 27) * PRIME_1 + PRIME_4
        at += 8
    if at + 4 <= size:
        result = rotated(result ^ u32_at(data + at) * PRIME_1, 23) * PRIME_2 + PRIME_3
        at += 4
    while at < size:
        result = rotated(result ^ <uint8_t>data[at] * PRIME_5, 11) * PRIME_1
        at += 1
    result = (result ^ result >> 33) * PRIME_2
    result = (result ^ result >> 29) * PRIME_3
    return result ^ result >> 32
