# Reading and writing a vector of a row's columns. The arithmetic of every other kernel knows a format only
# through its traits and these functions. `format` must be a constant in all of them.
#
# A row's width need not be a multiple of LANES, and no access may leave the row, which can end at the end of
# memory. So its last vector is one of two kinds. With 20 columns and 8 lanes:
#
#     overlapping   [0 .. 7][8 .. 15]          columns 12 to 15 are worked out twice, with the same result
#                               [12 .. 19]
#     partial       [0 .. 7][8 .. 15][16 .. 19 _ _ _ _]
#
# A row that is narrower than a vector has nothing to overlap, and so is always partial.

cdef enum:
    VECTOR_BYTES = 4 * LANES
    STREAM_AHEAD = 2048  # bytes; the hardware prefetcher stops at every page boundary


cdef struct RowEnd:  # the last vector of a row in one format
    int64_t offset  # in bytes, from the row's start
    prefix wanted  # the part of it that is in the row
    bint partial


cdef inline int vector_bytes(int format) noexcept nogil:
    return bytes_of(LANES, format)


cdef inline int64_t vectors_in(int64_t dim) noexcept nogil:
    return (dim + LANES - 1) // LANES


cdef inline RowEnd row_end(int64_t dim, int format, bint partial) noexcept nogil:
    cdef RowEnd end
    cdef int64_t column = (vectors_in(dim) - 1) * LANES if partial else dim - LANES
    end.offset = bytes_of(column, format)
    end.wanted = prefix_of(bytes_of(dim - column, format))
    end.partial = partial
    return end


cdef inline vec load(const char* p, int format) noexcept nogil:
    """Floats as they are, and codes as whole numbers."""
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
    if format == INT2:
        return vload_u2(p)
    if format == INT8_COMPACT:
        return vload_i8(p)
    missing_case()


cdef inline void store(char* p, vec values, int format) noexcept nogil:
    if format == FLOAT32:
        vstore_f32(p, values)
    elif format == FLOAT16:
        vstore_f16(p, values)
    elif format == BFLOAT16:
        vstore_bf16(p, values)
    elif format in (INT8, INT4, INT2):
        vstore_codes(p, values, TRAITS[format].bits)
    elif format == INT8_COMPACT:
        vstore_i8(p, values)
    else:
        missing_case()


cdef inline void store_four(char* p, const vec* codes, int format) noexcept nogil:
    """As four calls of `store` in a quantized format, but quicker."""
    if format in (INT8, INT4, INT2):
        vstore_four_codes(p, codes, TRAITS[format].bits)
    elif format == INT8_COMPACT:
        vstore_four_i8(p, codes)
    else:
        missing_case()


cdef inline vec load_end(const char* row, RowEnd end, int format) noexcept nogil:
    if not end.partial:
        return load(row + end.offset, format)
    cdef chunk copied = load_prefix(row + end.offset, end.wanted, vector_bytes(format))
    return load(<const char*>&copied, format)


cdef inline void store_end(char* row, RowEnd end, vec values, int format) noexcept nogil:
    cdef chunk whole
    if end.partial:
        memset(&whole, 0, sizeof(whole))
        store(<char*>&whole, values, format)
        store_prefix(row + end.offset, whole, end.wanted, vector_bytes(format))
    else:
        store(row + end.offset, values, format)


cdef inline float load_one(const char* p, int format) noexcept nogil:
    cdef uint32_t bits
    if format == FLOAT32:
        return f32_at(p)
    if format == FLOAT16:
        return half_to_float(u16_at(p))
    if format == BFLOAT16:
        bits = <uint32_t>u16_at(p) << 16
        return f32_at(&bits)
    missing_case()


cdef inline void store_one(char* p, float value, int format) noexcept nogil:
    cdef char lanes[VECTOR_BYTES]
    store(lanes, vsplat(value), format)
    memcpy(p, lanes, bytes_of(1, format))
