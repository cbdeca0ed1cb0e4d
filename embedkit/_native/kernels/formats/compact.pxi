# int8_compact: signed codes times a scale, which is one byte whose bits are the lowest bits of the first eight codes.
#
#     code     0         1               7         8               D - 1
#          |.......a|.......b| ... |.......h|........| ... |........|        the scale's byte is hgfedcba
#
# That byte is a small float: five bits of exponent, then three of mantissa. So it is a slice of a float32's bits,
# and scales grow with their bytes, by a sixteenth to an eighth at a time.

cdef enum:
    SCALE_BITS = 8
    DROPPED_MANTISSA_BITS = 20
    LEAST_SCALE_SLICE = 103 << 3  # 2**-24; the greatest scale is then 240

cdef float COMPACT_SCALES[1 << SCALE_BITS]
cdef uint32_t _float_bits
for _index in range(1 << SCALE_BITS):
    _float_bits = (LEAST_SCALE_SLICE + _index) << DROPPED_MANTISSA_BITS
    COMPACT_SCALES[_index] = f32_at(&_float_bits)


cdef inline const float* compact_scale(const char* row) noexcept nogil:
    """The multiplication moves each of the eight bits to its place in the top byte, and nothing carries."""
    return COMPACT_SCALES + ((u64_at(row) & 0x0101010101010101ULL) * 0x0102040810204080ULL >> 56)


cdef inline int32_t scale_byte_from(float scale) noexcept nogil:
    """The byte of the least scale that is at least this one, which is not negative. Beyond 255 there is none."""
    cdef uint32_t rounded_up = (u32_at(&scale) & 0x7FFFFFFFu) + (1u << DROPPED_MANTISSA_BITS) - 1
    return max(0, <int32_t>(rounded_up >> DROPPED_MANTISSA_BITS) - LEAST_SCALE_SLICE)
