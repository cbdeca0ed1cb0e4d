# Rowwise quantization, with PyTorch's order of operations and so with its bytes.
# Rows go eight at a time: their divisions share a vector, and they are still in L1 when encoded.

cdef struct Group:  # one row in each lane
    float low[LANES]
    float high[LANES]
    float scale[LANES]
    float bias[LANES]
    float inverse[LANES]


cdef inline vec load_narrow_row(const char* row, int64_t dim, int format) noexcept nogil:
    cdef float lanes[LANES]
    cdef int64_t lane
    for lane in range(LANES):
        lanes[lane] = load_one(row + bytes_of(min(lane, dim - 1), format), format)
    return vload_f32(lanes)


cdef inline vec load_row_end(const char* row, int64_t dim, int format) noexcept nogil:
    if unlikely(dim < LANES):
        return load_narrow_row(row, dim, format)
    return load(row + bytes_of(dim - LANES, format), format)


cdef inline void find_range(Group* group, int lane, const char* row, int64_t dim, int format) noexcept nogil:
    """Set the row's minimum and maximum; the maximum is NaN unless the whole row is finite."""
    cdef vec values = load_row_end(row, dim, format)
    cdef vec low = values, high = values, zeros = vsub(values, values)
    cdef vec others
    cdef int64_t size = bits_of(format), at = 0, last = bytes_of(dim - LANES, format)
    while at < last:
        # Half of a later row here and half in encode_row, so that memory is busy during both.
        prefetch(<uintptr_t>row + (at >> 1) + 2 * STREAM_AHEAD)
        values, others = load(row + at, format), load(row + min(at + size, last), format)
        low = vmin(low, vmin(values, others))
        high = vmax(high, vmax(values, others))
        zeros = vfma(vsub(values, values), others, zeros)
        at += 2 * size
    group.low[lane] = vmin_across(low)
    group.high[lane] = vmax_across(high) if vall(vequal(zeros, zeros)) else NAN


cdef inline void encode_row(
    const Group* group, int lane, const char* row, char* packed, int64_t dim, int source_format, int format
) noexcept nogil:
    cdef vec bias = vsplat(group.bias[lane]), inverse = vsplat(group.inverse[lane])
    cdef vec codes[4]
    cdef char narrow[LANES]
    cdef int size = bits_of(source_format)
    cdef uintptr_t later = <uintptr_t>row + dim // LANES * (size // 2) + 2 * STREAM_AHEAD
    cdef int64_t j, k = 0, vectors = dim // LANES
    while k + 4 <= vectors:
        prefetch(later + k * (size // 2))
        for j in range(4):
            codes[j] = unrounded_codes(load(row + (k + j) * size, source_format), bias, inverse, format)
        vstore_four_codes(packed + k * bits_of(format), codes, bits_of(format))
        k += 4
    while k < vectors:
        prefetch(later + k * (size // 2))
        codes[0] = unrounded_codes(load(row + k * size, source_format), bias, inverse, format)
        store(packed + k * bits_of(format), codes[0], format)
        k += 1
    if dim % LANES:
        codes[0] = unrounded_codes(load_row_end(row, dim, source_format), bias, inverse, format)
        if unlikely(dim < LANES):
            store(narrow, codes[0], format)
            memcpy(packed, narrow, bytes_of(dim, format))
        else:
            store(packed + bytes_of(dim - LANES, format), codes[0], format)
    prefetch(<uintptr_t>packed + STREAM_AHEAD)
    store_scale_and_bias(packed + bytes_of(dim, format), group.scale[lane], group.bias[lane], format)


cdef void transpose_rows(float* columns, const Rows* source, int64_t first, int count) noexcept nogil:
    cdef const char* row
    cdef int64_t column
    cdef int lane
    for lane in range(LANES):
        row = source.data + (first + min(lane, count - 1)) * source.stride
        for column in range(source.dim):
            columns[column * LANES + lane] = load_one(row + bytes_of(column, source.format), source.format)


cdef inline int64_t quantize_rows(
    const Rows* source, const Rows* target, float* columns, int source_format, int format
) noexcept nogil:
    cdef Group group
    cdef Grid grid
    cdef vec low, high, inverse, zeros
    cdef float checks[LANES]
    cdef int64_t first = 0, dim = source.dim
    cdef int lane, count
    memset(&group, 0, sizeof(group))
    while first < source.count:
        count = <int>min(<int64_t>LANES, source.count - first)
        for lane in range(count):
            find_range(&group, lane, source.data + (first + lane) * source.stride, dim, source_format)
        low = vload_f32(group.low)
        high = vload_f32(group.high)
        grid = grid_between(low, high, format)
        zeros = vmul(vadd(grid.scale, grid.bias), vsplat(0))
        if unlikely(not vall(vequal(zeros, zeros))):
            vstore_f32(checks, zeros)
            for lane in range(count):
                if checks[lane] != 0:
                    return first + lane
        if columns != NULL:
            transpose_rows(columns, source, first, count)
            grid = search_grid(columns, dim, low, high, format)
        if format == INT8 and columns == NULL:
            inverse = vdiv(vsplat(255), vadd(vsub(high, low), vsplat(1e-8)))
        else:
            # The reciprocal of a subnormal scale overflows, and 0 * infinity is no code.
            inverse = vmin(inverse_scale(grid), vsplat(FLT_MAX))
        vstore_f32(group.scale, grid.scale)
        vstore_f32(group.bias, grid.bias)
        vstore_f32(group.inverse, inverse)
        for lane in range(count):
            encode_row(
                &group, lane, source.data + (first + lane) * source.stride,
                target.data + (first + lane) * target.stride, dim, source_format, format,
            )
        first += count
    return first


cdef inline int64_t quantize_from(const Rows* source, const Rows* target, float* columns, int format) noexcept nogil:
    if target.format == INT8:
        return quantize_rows(source, target, columns, format, INT8)
    if target.format == INT4:
        return quantize_rows(source, target, columns, format, INT4)
    return quantize_rows(source, target, columns, format, INT2)


cdef int64_t quantize(const Rows* source, const Rows* target, bint optimize) noexcept nogil:
    cdef float* columns = NULL
    cdef int64_t packed
    if optimize:
        columns = <float*>malloc(source.dim * VECTOR_BYTES)
        if columns == NULL:
            return NO_MEMORY
    if source.format == FLOAT32:
        packed = quantize_from(source, target, columns, FLOAT32)
    elif source.format == FLOAT16:
        packed = quantize_from(source, target, columns, FLOAT16)
    else:
        packed = quantize_from(source, target, columns, BFLOAT16)
    free(columns)
    return packed
