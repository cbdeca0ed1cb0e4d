# Unpacking rows to float32, rounding float32 rows to 16 bits, and widening int8_compact rows to int8.
#
#     for each row:  target[row, :] = source[row, :] * scale + bias,  a vector at a time

cdef inline vec unpacked(vec loaded, Factors factors, int format) noexcept nogil:
    """Floats are not multiplied by their scale of 1, which would change the bits of a signalling NaN."""
    return decode(loaded, factors, format) if is_quantized(format) else loaded


cdef inline int64_t convert_rows(
    const Rows* source, const Rows* target, int source_format, int target_format
) noexcept nogil:
    cdef int64_t dim = source.dim, count = source.count, row, k
    cdef int source_step = vector_bytes(source_format), target_step = vector_bytes(target_format)
    cdef bint partial = MASKED_TAILS or dim < LANES
    cdef RowEnd source_end = row_end(dim, source_format, partial), target_end = row_end(dim, target_format, partial)
    cdef const char* read
    cdef char* write
    cdef Factors factors
    cdef vec values
    for row in range(count):
        read, write = source.data + row * source.stride, target.data + row * target.stride
        factors = load_factors(read, bytes_of(dim, source_format), source_format)
        for k in range(vectors_in(dim) - 1):
            prefetch(<uintptr_t>read + k * source_step + STREAM_AHEAD)
            values = unpacked(load(read + k * source_step, source_format), factors, source_format)
            store(write + k * target_step, values, target_format)
        values = unpacked(load_end(read, source_end, source_format), factors, source_format)
        store_end(write, target_end, values, target_format)
    return count


cdef int64_t widen_compact_rows(Rows source, Rows target) noexcept nogil:
    """code * scale is (code + 128) * scale - 128 * scale, exactly, because the scale has only four bits."""
    cdef int64_t row, column
    cdef const char* read
    cdef char* write
    cdef float scale
    for row in range(source.count):
        read, write = source.data + row * source.stride, target.data + row * target.stride
        for column in range(source.dim):
            write[column] = read[column] ^ <char>0x80
        scale = compact_scale(read)[0]
        store_trailer(write + source.dim, scale, -128 * scale, INT8)
    return source.count


cdef int64_t convert(const Rows* source, const Rows* target) noexcept nogil:
    if target.format == FLOAT32:
        if source.format == FLOAT32:
            return convert_rows(source, target, FLOAT32, FLOAT32)
        if source.format == FLOAT16:
            return convert_rows(source, target, FLOAT16, FLOAT32)
        if source.format == BFLOAT16:
            return convert_rows(source, target, BFLOAT16, FLOAT32)
        if source.format == INT8:
            return convert_rows(source, target, INT8, FLOAT32)
        if source.format == INT4:
            return convert_rows(source, target, INT4, FLOAT32)
        if source.format == INT2:
            return convert_rows(source, target, INT2, FLOAT32)
        if source.format == INT8_COMPACT:
            return convert_rows(source, target, INT8_COMPACT, FLOAT32)
    elif source.format == FLOAT32:
        if target.format == FLOAT16:
            return convert_rows(source, target, FLOAT32, FLOAT16)
        if target.format == BFLOAT16:
            return convert_rows(source, target, FLOAT32, BFLOAT16)
    elif source.format == INT8_COMPACT and target.format == INT8:
        return widen_compact_rows(source[0], target[0])
    return NO_KERNEL
