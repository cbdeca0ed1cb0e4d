# Reading and writing eight columns of a row, in any format.

cdef enum:
    LANES = 8
    VECTOR_BYTES = 32
    STREAM_AHEAD = 2048  # bytes; the hardware prefetcher stops at every page boundary


cdef inline int bits_of(int format) noexcept nogil:
    """Bits in one column, which is also the bytes in one vector of columns."""
    if format == FLOAT32:
        return 32
    if format <= BFLOAT16:
        return 16
    return 8 >> (format - INT8)


cdef inline int64_t bytes_of(int64_t columns, int format) noexcept nogil:
    return (columns * bits_of(format)) >> 3


cdef inline vec load(const char* p, int format) noexcept nogil:
    if format == FLOAT32:
        return vload_f32(p)
    if format == FLOAT16:
        return vload_f16(p)
    if format == BFLOAT16:
        return vload_bf16(p)
    if format == INT8:
        return vload_u8(p)
    if format == INT4:
        return vload_u4(p)
    return vload_u2(p)


cdef inline void store(char* p, vec values, int format) noexcept nogil:
    cdef uint64_t codes
    if format == FLOAT32:
        vstore_f32(p, values)
    elif format == FLOAT16:
        vstore_f16(p, values)
    elif format == BFLOAT16:
        vstore_bf16(p, values)
    else:
        codes = vpack_codes(values, bits_of(format))
        memcpy(p, &codes, bits_of(format))


cdef inline vec load_scale(const char* codes_end, int format) noexcept nogil:
    return vsplat_f32(codes_end) if format == INT8 else vfirst(vload_half_pair(codes_end))


cdef inline vec load_bias(const char* codes_end, int format) noexcept nogil:
    return vsplat_f32(codes_end + 4) if format == INT8 else vsecond(vload_half_pair(codes_end))


cdef inline void store_scale_and_bias(char* codes_end, float scale, float bias, int format) noexcept nogil:
    cdef uint32_t halves
    if format == INT8:
        memcpy(codes_end, &scale, 4)
        memcpy(codes_end + 4, &bias, 4)
    else:
        halves = float_to_half(scale) | <uint32_t>float_to_half(bias) << 16
        memcpy(codes_end, &halves, 4)


cdef inline float load_one(const char* p, int format) noexcept nogil:
    cdef uint32_t bits
    if format == FLOAT32:
        return f32_at(p)
    if format == FLOAT16:
        return half_to_float(u16_at(p))
    bits = <uint32_t>u16_at(p) << 16
    return f32_at(&bits)


cdef inline void store_one(char* p, float value, int format) noexcept nogil:
    cdef char lanes[VECTOR_BYTES]
    store(lanes, vsplat(value), format)
    memcpy(p, lanes, bytes_of(1, format))
