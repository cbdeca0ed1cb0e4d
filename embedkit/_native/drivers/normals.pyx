"""Rows of normal random numbers, each a function of a key and its row number alone.

Each pair of columns hashes (key, row, pair) to 64 bits, which the Box-Muller transform turns into two values:
40 bits choose a radius, and 24 an angle. The logarithm, sine and cosine are series written out here, so that only
operations that IEEE 754 rounds exactly are used. That is also why this loop is not in the kernel body, where `vfma`
rounds differently on different CPUs. Saved models may rely on these values, so they never change.
"""

from libc.math cimport sqrtf
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset
from numpy cimport ndarray

from ..runtime.abi cimport Rows, f32_at, u32_at
from ..runtime.arrays cimport data_of, rows_of
from ..runtime.threads cimport Part, check_threads, even_share, run_parts, team_for
from ..runtime.traits cimport FLOAT32

cdef enum:
    PAIRS_AT_ONCE = 64
    NANOSECONDS_PER_VALUE = 2


cdef struct Call:
    Rows out
    const uint64_t* numbers  # of the rows
    uint64_t keys[2]
    float deviation


cdef struct Pairs:  # hashing is scalar, and a separate loop over these arrays lets the arithmetic be vectorized
    float uniforms[PAIRS_AT_ONCE]  # above 0 and at most 1
    int32_t angles[PAIRS_AT_ONCE]  # 24 bits
    float values[2 * PAIRS_AT_ONCE]


cdef inline uint64_t mix(uint64_t bits) noexcept nogil:
    """SplitMix64's finalizer: a permutation in which every bit of the result depends on every bit given."""
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    return bits ^ bits >> 31


cdef inline float logarithm(float x) noexcept nogil:
    """With x = m * 2**e for m near 1, and s = (m - 1) / (m + 1), it is e log 2 + 2 (s + s**3 / 3 + ...)."""
    cdef int32_t exponent = (<int32_t>u32_at(&x) - 0x3F3504F3) >> 23  # the constant is the bits of sqrt(1/2)
    cdef uint32_t bits = u32_at(&x) - (<uint32_t>exponent << 23)
    cdef float one = 1, s = (f32_at(&bits) - one) / (f32_at(&bits) + one), square = s * s
    cdef float series = <float>(2.0 / 9) * square + <float>(2.0 / 7)
    series = (series * square + <float>(2.0 / 5)) * square + <float>(2.0 / 3)
    return <float>exponent * <float>0.6931471805599453 + s * (series * square + <float>2)


cdef inline float sine(float x) noexcept nogil:
    """Taylor's series, which is as exact as float32 from -pi/2 to pi/2."""
    cdef float square = x * x, series = <float>(-1.0 / 39916800) * square + <float>(1.0 / 362880)
    series = (series * square - <float>(1.0 / 5040)) * square + <float>(1.0 / 120)
    return x * ((series * square - <float>(1.0 / 6)) * square + <float>1)


cdef inline float cosine(float x) noexcept nogil:
    cdef float square = x * x, series = <float>(1.0 / 479001600) * square - <float>(1.0 / 3628800)
    series = (series * square + <float>(1.0 / 40320)) * square - <float>(1.0 / 720)
    return ((series * square + <float>(1.0 / 24)) * square - <float>0.5) * square + <float>1


cdef inline void transform(Pairs* pairs, int count, float deviation) noexcept nogil:
    """The lowest bit of an angle chooses a half of the circle, and the others a place from -pi/2 to pi/2."""
    cdef float radius, angle, side, zero = 0
    cdef int i
    for i in range(count):
        radius = deviation * sqrtf(<float>-2 * logarithm(pairs.uniforms[i]))
        angle = <float>((pairs.angles[i] | 1) - (1 << 23)) * <float>(3.141592653589793 / 16777216)
        side = <float>(1 - 2 * (pairs.angles[i] & 1))
        # Adding zero turns -0.0 into 0.0, so that a deviation of zero gives rows of zero bytes.
        pairs.values[2 * i] = side * radius * cosine(angle) + zero
        pairs.values[2 * i + 1] = radius * sine(angle) + zero


cdef void fill_row(const Call* call, int64_t index, Pairs* pairs) noexcept nogil:
    # With only one 64-bit state for each row, some rows of a huge table would be shifted copies of others.
    cdef uint64_t number = call.numbers[index], bits
    cdef uint64_t counter = mix(mix(number ^ call.keys[0]) + call.keys[1]), salt = mix(counter ^ call.keys[0])
    cdef char* row = call.out.data + index * call.out.stride
    cdef int64_t done = 0
    cdef int i, columns
    while done < call.out.dim:
        columns = <int>min(call.out.dim - done, 2 * PAIRS_AT_ONCE)
        for i in range((columns + 1) // 2):
            counter += 0x9E3779B97F4A7C15ULL
            bits = mix(mix(counter) ^ salt)
            pairs.uniforms[i] = <float><int64_t>(bits >> 23 | 1) * <float>(1.0 / 2199023255552.0)  # 2**41
            pairs.angles[i] = <int32_t>(bits & 0xFFFFFF)
        transform(pairs, (columns + 7) // 8 * 4, call.deviation)  # whole vectors of four pairs
        memcpy(row + 4 * done, pairs.values, 4 * columns)
        done += columns


cdef int64_t fill_part(const void* context, Part part) noexcept nogil:
    cdef const Call* call = <const Call*>context
    cdef int64_t index, first, last
    cdef Pairs pairs
    memset(&pairs, 0, sizeof(Pairs))
    first, last = even_share(call.out.count, part)
    for index in range(first, last):
        fill_row(call, index, &pairs)
    return 0


def fill(ndarray out not None, ndarray numbers not None, tuple keys not None, float deviation, threads):
    """Fill the float32 rows of `out`, given a contiguous 64-bit number for each, and two 64-bit keys."""
    cdef Call call
    call.out, call.deviation = rows_of(out, FLOAT32, out.shape[1]), deviation
    call.numbers = <const uint64_t*>data_of(numbers)
    call.keys[0], call.keys[1] = keys
    cdef double nanoseconds = <double>call.out.count * call.out.dim * <double>NANOSECONDS_PER_VALUE
    run_parts(fill_part, &call, team_for(check_threads(threads), nanoseconds), 0)
