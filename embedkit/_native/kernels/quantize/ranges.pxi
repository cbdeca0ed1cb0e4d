# The first pass of quantizing: the least and the greatest value of each row in a group.
#
# A group is LANES rows, so that what is worked out once for each row (divisions, above all) takes one vector
# with a row in each lane. Its rows are still in the L1 cache when the second pass encodes them.

cdef float LANE_NUMBERS[LANES]
for _index in range(LANES):
    LANE_NUMBERS[_index] = _index


cdef struct Group:  # one row in each lane
    const char* first_row
    int64_t stride
    int64_t dim
    int count  # of rows; only a call's last group has fewer than LANES
    float low[LANES]
    float high[LANES]  # NaN unless the whole row is finite


cdef inline vec load_last_values(const char* row, int64_t dim, int format) noexcept nogil:
    """A row's last vector. The lanes beyond a narrow row repeat its first value, which changes no range."""
    if not unlikely(dim < LANES):
        return load_end(row, row_end(dim, format, partial=False), format)
    cdef vec values = load_end(row, row_end(dim, format, partial=True), format)
    return vselect(vless(vload_f32(LANE_NUMBERS), vsplat(<float>dim)), values, vsplat(load_one(row, format)))


cdef inline float signed_zero_minimum(const char* row, int64_t dim, int format) noexcept nogil:
    """The minimum of a row in which it is 0 or -0. Vector units differ in which they pick, so follow PyTorch.

    It keeps eight running minima over the whole groups of eight columns, in which a later zero wins, and then takes
    the first zero among those minima and the columns left over.
    """
    cdef int64_t column, lane, whole = dim // 8 * 8
    cdef float value
    if whole:
        for lane in range(8):
            for column in range(whole - 8 + lane, -1, -8):
                value = load_one(row + bytes_of(column, format), format)
                if value == 0:
                    return value
    for column in range(whole, dim):
        value = load_one(row + bytes_of(column, format), format)
        if value == 0:
            return value
    return 0


cdef inline bint has_sign_bit(const char* row, int64_t dim, int format) noexcept nogil:
    cdef int64_t column, size = bytes_of(1, format)
    cdef uint32_t bits = 0
    for column in range(dim):
        bits |= u32_at(row + 4 * column) if size == 4 else u16_at(row + 2 * column)
    return bits >> (8 * size - 1)


cdef inline int64_t bytes_ahead(int64_t dim, int format) noexcept nogil:
    """At least a whole group, or the second pass would prefetch rows that the first has already read."""
    return max(LANES * bytes_of(dim, format), <int64_t>4 * STREAM_AHEAD)


cdef inline void find_range(Group* group, int lane, int format) noexcept nogil:
    cdef const char* row = group.first_row + lane * group.stride
    cdef vec values = load_last_values(row, group.dim, format)
    # x - x is zero only for a finite x, and a product with zero is zero only for a finite factor.
    cdef vec low = values, high = values, zeros = vsub(values, values)
    cdef vec others
    cdef int64_t size = vector_bytes(format), at = 0, last = bytes_of(group.dim - LANES, format)
    while at < last:
        # Half of a later row here and half while encoding, so that memory is busy during both.
        prefetch(<uintptr_t>row + (at >> 1) + bytes_ahead(group.dim, format))
        values, others = load(row + at, format), load(row + min(at + size, last), format)
        low = vmin(low, vmin(values, others))
        high = vmax(high, vmax(values, others))
        zeros = vfma(vsub(values, values), others, zeros)
        at += 2 * size
    group.low[lane] = vmin_across(low)
    group.high[lane] = vmax_across(high) + 0 if vall(vequal(zeros, zeros)) else NAN  # -0 + 0 is 0
    if unlikely(group.low[lane] == 0) and has_sign_bit(row, group.dim, format):
        group.low[lane] = signed_zero_minimum(row, group.dim, format)


cdef inline void prefetch_while_encoding(
    const char* row, int64_t first, int vectors, int64_t dim, int format
) noexcept nogil:
    """The second half of a later row, at half the pace at which these vectors of `row` are encoded."""
    cdef int line, half = vector_bytes(format) // 2
    for line in range((vectors * half + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(<uintptr_t>row + (dim // LANES + first) * half + line * CACHE_LINE + bytes_ahead(dim, format))


cdef inline void transpose_group(float* columns, const Group* group, int format) noexcept nogil:
    """Fill (dim, LANES) floats, so that a vector holds one column of every row."""
    cdef const char* row
    cdef int64_t column
    cdef int lane
    for lane in range(LANES):
        row = group.first_row + min(lane, group.count - 1) * group.stride
        for column in range(group.dim):
            columns[column * LANES + lane] = load_one(row + bytes_of(column, format), format)
