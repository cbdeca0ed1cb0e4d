# Stochastic rounding to a 16-bit float: add noise below its last bit, and cut those bits off. A value then moves to
# either neighbour in proportion to its nearness, so updates far smaller than a step still add up.
#
# The noise is a hash of the seed, the row and the column, and so the same on any thread.

cdef inline uint32_t row_noise(uint64_t seed, uint64_t row) noexcept nogil:
    cdef uint64_t bits = (seed + row) * 0x9E3779B97F4A7C15ULL
    bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15ULL
    return <uint32_t>(bits >> 32)


cdef inline uint32_t column_noise(uint32_t of_row, uint32_t column) noexcept nogil:
    cdef uint32_t bits = of_row + column * 0x9E3779B1u
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u
    return bits ^ bits >> 16


cdef inline void round_stochastically(float* values, int64_t dim, uint32_t noise, int format) noexcept nogil:
    """Leave float32 values that the format holds exactly. A finite value stays finite."""
    cdef uint32_t column, bits, lift_bits, dropped = 0xFFFF if format == BFLOAT16 else 0x1FFF
    cdef uint32_t size, largest = 0x7F7F0000 if format == BFLOAT16 else 0x477FE000
    cdef float value
    for column in range(<uint32_t>dim):
        bits = u32_at(values + column)
        # Below 2**-14, float16's steps are those just above it. So such a value is rounded there, and moved back.
        lift_bits = 0
        if format == FLOAT16:
            lift_bits = (bits & 0x80000000u | 0x38800000u) & -<uint32_t>(bits & 0x7FFFFFFFu < 0x38800000u)
            value = f32_at(&bits) + f32_at(&lift_bits)
            bits = u32_at(&value)
        size = bits & 0x7FFFFFFFu
        size = min(size + (column_noise(noise, column) & dropped), largest) if size < 0x7F800000u else size
        bits = (bits & 0x80000000u | size) & ~dropped
        values[column] = f32_at(&bits) - f32_at(&lift_bits)
