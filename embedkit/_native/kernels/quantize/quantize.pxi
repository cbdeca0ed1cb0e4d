# Rowwise quantization. For each group of rows:
#
#     find each row's range                                                   (ranges.pxi)
#     choose a grid for each row, which spans its range or was searched for   (grids.pxi, range_search.pxi)
#     encode each row:  code = round((value - bias) / scale)
#
# The order of operations is PyTorch's, and so are the bytes. compact.pxi has the last two steps of int8_compact.

cdef struct Encoding:  # a group's grids, one row in each lane
    float scale[LANES]
    float bias[LANES]
    float inverse[LANES]


cdef inline void encode_row(
    const Encoding* encoding, int lane, const char* row, char* packed, int64_t dim, int source_format, int format
) noexcept nogil:
    cdef vec bias = vsplat(encoding.bias[lane]), inverse = vsplat(encoding.inverse[lane])
    cdef vec codes[4]
    cdef int size = vector_bytes(source_format)
    cdef int64_t j, k = 0, vectors = dim // LANES
    while k + 4 <= vectors:
        prefetch_while_encoding(row, k, 4, dim, source_format)
        for j in range(4):
            codes[j] = unrounded_codes(load(row + (k + j) * size, source_format), bias, inverse, format)
        store_four(packed + k * vector_bytes(format), codes, format)
        k += 4
    while k < vectors:
        prefetch_while_encoding(row, k, 1, dim, source_format)
        codes[0] = unrounded_codes(load(row + k * size, source_format), bias, inverse, format)
        store(packed + k * vector_bytes(format), codes[0], format)
        k += 1
    if dim % LANES:
        codes[0] = unrounded_codes(load_last_values(row, dim, source_format), bias, inverse, format)
        store_end(packed, row_end(dim, format, partial=dim < LANES), codes[0], format)
    prefetch(<uintptr_t>packed + STREAM_AHEAD)
    store_trailer(packed + bytes_of(dim, format), encoding.scale[lane], encoding.bias[lane], format)


cdef inline int first_unfit_row(Factors grid, int count) noexcept nogil:
    """The first lane whose scale or bias is not finite, or `count`."""
    cdef vec zeros = vmul(vadd(grid.scale, grid.bias), vsplat(0))
    cdef float lanes[LANES]
    cdef int lane
    if unlikely(not vall(vequal(zeros, zeros))):
        vstore_f32(lanes, zeros)
        for lane in range(count):
            if lanes[lane] != 0:
                return lane
    return count


cdef inline int quantize_group(
    const Group* group, char* packed, int64_t packed_stride, float* columns, int source_format, int format
) noexcept nogil:
    """Returns how many leading rows can be packed, and packs them if that is all."""
    cdef Encoding encoding
    cdef vec low = vload_f32(group.low), high = vload_f32(group.high), inverse
    cdef Factors grid = grid_between(low, high, format)
    cdef int lane = first_unfit_row(grid, group.count)
    if lane < group.count:
        return lane
    if columns != NULL:
        transpose_group(columns, group, source_format)
        grid = search_grid(columns, group.dim, low, high, format)
    if format == INT8 and columns == NULL:
        inverse = vdiv(vsplat(255), vadd(vsub(high, low), vsplat(1e-8)))
    else:
        # The reciprocal of a subnormal scale overflows, and 0 * infinity is no code.
        inverse = vmin(inverse_scale(grid), vsplat(FLT_MAX))
    vstore_f32(encoding.scale, grid.scale)
    vstore_f32(encoding.bias, grid.bias)
    vstore_f32(encoding.inverse, inverse)
    for lane in range(group.count):
        encode_row(
            &encoding, lane, group.first_row + lane * group.stride, packed + lane * packed_stride,
            group.dim, source_format, format,
        )
    return group.count


cdef inline int64_t quantize_rows(
    const Rows* source, const Rows* target, float* columns, int source_format, int format
) noexcept nogil:
    """`columns` is room for a transposed group if grids are to be searched for, and otherwise NULL."""
    cdef Group group
    cdef char* packed
    cdef int64_t first = 0
    cdef int lane, fit
    memset(&group, 0, sizeof(group))
    group.stride, group.dim = source.stride, source.dim
    while first < source.count:
        group.first_row, packed = source.data + first * source.stride, target.data + first * target.stride
        group.count = <int>min(<int64_t>LANES, source.count - first)
        for lane in range(group.count):
            find_range(&group, lane, source_format)
        if format == INT8_COMPACT:
            fit = quantize_compact_group(&group, packed, target.stride, columns, source_format)
        else:
            fit = quantize_group(&group, packed, target.stride, columns, source_format, format)
        first += fit
        if fit < group.count:
            break
    return first


cdef inline int64_t quantize_from(const Rows* source, const Rows* target, float* columns, int format) noexcept nogil:
    if target.format == INT8:
        return quantize_rows(source, target, columns, format, INT8)
    if target.format == INT4:
        return quantize_rows(source, target, columns, format, INT4)
    if target.format == INT2:
        return quantize_rows(source, target, columns, format, INT2)
    if target.format == INT8_COMPACT:
        return quantize_rows(source, target, columns, format, INT8_COMPACT)
    return NO_KERNEL


cdef int64_t quantize(const Rows* source, const Rows* target, bint optimize, void* scratch) noexcept nogil:
    cdef float* columns = <float*>scratch if optimize else NULL
    if source.format == FLOAT32:
        return quantize_from(source, target, columns, FLOAT32)
    if source.format == FLOAT16:
        return quantize_from(source, target, columns, FLOAT16)
    if source.format == BFLOAT16:
        return quantize_from(source, target, columns, BFLOAT16)
    return NO_KERNEL
