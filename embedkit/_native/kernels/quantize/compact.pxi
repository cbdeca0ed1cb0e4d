# Quantizing to int8_compact, whose layout is in formats/compact.pxi. For each group of rows:
#
#     find each row's range                                      (ranges.pxi)
#     take the least scale at which its largest magnitude fits in 127 steps, or search the scales around that
#     code = round(value * (1 / scale));  each of the first eight becomes the nearest code with the right lowest bit
#
# No fused multiply-add is used, so that every instruction set gives the same bytes.

cdef enum:
    LARGEST_CODE = 127
    SCALES_EITHER_SIDE = 2  # that a search tries; the first codes happen to suit some scales' bits better

cdef char BITS_AS_BYTES[1 << SCALE_BITS][LANES]  # so that one load puts bit k of a scale's byte in lane k
for _index in range(1 << SCALE_BITS):
    for _bit in range(SCALE_BITS):
        BITS_AS_BYTES[_index][_bit] = _index >> _bit & 1


cdef inline vec signed_steps(vec values, vec inverse) noexcept nogil:
    return vmax(vmin(vmul(values, inverse), vsplat(LARGEST_CODE)), vsplat(-LARGEST_CODE))


cdef inline vec nearest_with_lowest_bit(vec steps, vec bit) noexcept nogil:
    cdef vec half = vmin(vrint(vmul(vsub(steps, bit), vsplat(0.5))), vsplat(LARGEST_CODE // 2))
    return vadd(vadd(half, half), bit)


cdef inline void encode_compact_row(
    const char* row, char* packed, int64_t dim, int32_t scale_byte, float reciprocal, int source_format
) noexcept nogil:
    cdef vec codes[4]
    cdef vec inverse = vsplat(reciprocal), first = signed_steps(load(row, source_format), inverse)
    cdef int size = vector_bytes(source_format)
    cdef int64_t j, k = 0, vectors = dim // LANES
    cdef char first_codes[LANES]
    while k + 4 <= vectors:
        prefetch_while_encoding(row, k, 4, dim, source_format)
        for j in range(4):
            codes[j] = signed_steps(load(row + (k + j) * size, source_format), inverse)
        store_four(packed + k * LANES, codes, INT8_COMPACT)
        k += 4
    while k < vectors_in(dim):
        prefetch_while_encoding(row, k, 1, dim, source_format)
        j = min(k * LANES, dim - LANES)  # the last vector overlaps the one before it
        codes[0] = signed_steps(load(row + bytes_of(j, source_format), source_format), inverse)
        store(packed + j, codes[0], INT8_COMPACT)
        k += 1
    prefetch(<uintptr_t>packed + STREAM_AHEAD)
    store(first_codes, nearest_with_lowest_bit(first, vload_u8(BITS_AS_BYTES[scale_byte])), INT8_COMPACT)
    memcpy(packed, first_codes, SCALE_BITS)


cdef vec compact_error(const float* columns, int64_t dim, const int32_t* scale_bytes) noexcept nogil:
    """The squared error of each row of a transposed group, if it has these scales."""
    cdef float lanes[LANES]
    cdef int64_t column, lane
    for lane in range(LANES):
        lanes[lane] = COMPACT_SCALES[scale_bytes[lane]]
    cdef vec scale = vload_f32(lanes), inverse = vdiv(vsplat(1), scale), error = vsplat(0), values, codes, miss
    for column in range(dim):
        values = vload_f32(columns + column * LANES)
        codes = signed_steps(values, inverse)
        if column < SCALE_BITS:
            for lane in range(LANES):
                lanes[lane] = scale_bytes[lane] >> column & 1
            codes = nearest_with_lowest_bit(codes, vload_f32(lanes))
        miss = vsub(values, vmul(vrint(codes), scale))
        error = vadd(error, vmul(miss, miss))
    return error


cdef void search_scales(int32_t* scale_bytes, const float* columns, int64_t dim) noexcept nogil:
    cdef int32_t spanning[LANES]
    cdef int32_t tried[LANES]
    cdef float errors[LANES]
    cdef float least_errors[LANES]
    cdef int shift, lane
    memcpy(spanning, scale_bytes, sizeof(spanning))
    vstore_f32(least_errors, compact_error(columns, dim, spanning))
    for shift in range(-SCALES_EITHER_SIDE, SCALES_EITHER_SIDE + 1):
        if shift == 0:
            continue
        for lane in range(LANES):
            tried[lane] = max(0, min(spanning[lane] + shift, (1 << SCALE_BITS) - 1))
        vstore_f32(errors, compact_error(columns, dim, tried))
        for lane in range(LANES):
            if errors[lane] < least_errors[lane]:
                least_errors[lane], scale_bytes[lane] = errors[lane], tried[lane]


cdef inline int quantize_compact_group(
    const Group* group, char* packed, int64_t packed_stride, float* columns, int source_format
) noexcept nogil:
    """Returns how many leading rows can be packed, and packs them if that is all."""
    cdef vec magnitude = vmax_nan(vsub(vsplat(0), vload_f32(group.low)), vload_f32(group.high))
    cdef float lanes[LANES]
    cdef int32_t scale_bytes[LANES]
    cdef int lane
    vstore_f32(lanes, vdiv(magnitude, vsplat(LARGEST_CODE)))
    for lane in range(LANES):
        scale_bytes[lane] = scale_byte_from(lanes[lane])
    for lane in range(LANES):  # those beyond the group's count hold an earlier group's ranges, or zeros
        if unlikely(scale_bytes[lane] >> SCALE_BITS):
            return lane
    if columns != NULL:
        transpose_group(columns, group, source_format)
        search_scales(scale_bytes, columns, group.dim)
    for lane in range(LANES):
        lanes[lane] = COMPACT_SCALES[scale_bytes[lane]]
    vstore_f32(lanes, vdiv(vsplat(1), vload_f32(lanes)))
    for lane in range(group.count):
        encode_compact_row(
            group.first_row + lane * group.stride, packed + lane * packed_stride, group.dim,
            scale_bytes[lane], lanes[lane], source_format,
        )
    return group.count
