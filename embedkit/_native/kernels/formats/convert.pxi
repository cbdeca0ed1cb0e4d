# Unpacking rows to float32, and rounding float32 rows to 16 bits.

cdef inline void convert_vector(
    const char* source, char* target, vec scale, vec bias, int source_format, int target_format
) noexcept nogil:
    cdef vec values = load(source, source_format)
    if source_format >= INT8:
        values = vfma_once(values, scale, bias)
    store(target, values, target_format)


cdef inline void convert_rows(
    const Rows* source, const Rows* target, int source_format, int target_format
) noexcept nogil:
    cdef int64_t dim = source.dim, column, _row
    cdef int64_t last = dim - LANES
    cdef const char* read = source.data
    cdef char* write = target.data
    cdef char narrow[VECTOR_BYTES]
    cdef vec scale = vsplat(1), bias = vsplat(0)
    memset(narrow, 0, VECTOR_BYTES)
    for _row in range(source.count):
        if _row:
            read += source.stride
            write += target.stride
        if source_format >= INT8:
            scale = load_scale(read + bytes_of(dim, source_format), source_format)
            bias = load_bias(read + bytes_of(dim, source_format), source_format)
        if last < 0:
            memcpy(narrow, read, bytes_of(dim, source_format))
            convert_vector(narrow, narrow, scale, bias, source_format, target_format)
            memcpy(write, narrow, bytes_of(dim, target_format))
            continue
        for column in range((dim - 1) // LANES):
            prefetch(<uintptr_t>read + column * bits_of(source_format) + STREAM_AHEAD)
            convert_vector(
                read + column * bits_of(source_format), write + column * bits_of(target_format),
                scale, bias, source_format, target_format,
            )
        # The last vector overlaps the one before it instead of passing the end of the row.
        convert_vector(
            read + bytes_of(last, source_format), write + bytes_of(last, target_format),
            scale, bias, source_format, target_format,
        )


cdef void convert(const Rows* source, const Rows* target) noexcept nogil:
    if target.format == FLOAT16:
        convert_rows(source, target, FLOAT32, FLOAT16)
    elif target.format == BFLOAT16:
        convert_rows(source, target, FLOAT32, BFLOAT16)
    elif source.format == FLOAT32:
        convert_rows(source, target, FLOAT32, FLOAT32)
    elif source.format == FLOAT16:
        convert_rows(source, target, FLOAT16, FLOAT32)
    elif source.format == BFLOAT16:
        convert_rows(source, target, BFLOAT16, FLOAT32)
    elif source.format == INT8:
        convert_rows(source, target, INT8, FLOAT32)
    elif source.format == INT4:
        convert_rows(source, target, INT4, FLOAT32)
    else:
        convert_rows(source, target, INT2, FLOAT32)
