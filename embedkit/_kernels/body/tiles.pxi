# The arithmetic of pooling: a tile of columns stays in registers for a whole bag.

cdef enum:
    # Codes and biases are summed apart and largely cancel. Joining them this often keeps the
    # rounding error of a long bag near that of adding whole rows.
    BIAS_SPAN = 64
    AHEAD = 24  # ids between a row's prefetch and its use
    OUT_AHEAD = 8  # bags; rows of a wide output lie too far apart for the hardware prefetcher
    NARROW = 0  # in place of a vector count, for rows of fewer than LANES columns


cdef struct Run:  # consecutive bags, or a piece of one long bag
    # Ids of either width are read as eight bytes and masked, which costs less than widening them
    # first and halves the code. AHEAD + 1 more ids are readable after the last.
    const char* ids
    const char* upcoming  # the ids to prefetch for
    int64_t id_size
    uint64_t id_mask
    const float* weights
    const int32_t* stops  # bag b is ids[stops[b - 1]:stops[b]]
    int64_t bag_count
    int64_t pooled_before  # ids in the earlier pieces, whose result is in `out`
    char* out
    int64_t out_stride
    bint divide
    bint singles  # every bag has one id


cdef struct Tile:
    uintptr_t base  # of the tile in row 0; the byte counts below start there
    uint64_t stride
    uint64_t rows
    int64_t last  # the last vector, which overlaps the one before it in a ragged row
    int64_t codes_end
    int64_t extra_line  # a byte that the usual prefetches may miss, or 0
    int64_t out_first
    int64_t out_last
    uintptr_t tail  # NARROW rows from here on are read from a padded copy...
    uintptr_t tail_shift  # ...that lies this far away
    int vectors


cdef inline int lines_of(int vectors, int format) noexcept nogil:
    return (max(vectors, 1) * bits_of(format) + (4 if format >= INT8 else 0) + CACHE_LINE - 1) // CACHE_LINE


cdef inline const char* next_row(const Run* run, int64_t i, const Tile* tile, int vectors, int format) noexcept nogil:
    """Prefetch a later row and locate this one. NULL for an id outside the table."""
    cdef uintptr_t row = tile.base + (u64_once_at(run.upcoming + i * run.id_size) & run.id_mask) * tile.stride
    cdef uint64_t id = u64_once_at(run.ids + i * run.id_size) & run.id_mask
    cdef int line
    for line in range(lines_of(vectors, format)):
        prefetch(row + line * CACHE_LINE)
    if tile.extra_line:
        prefetch(row + tile.extra_line)
    if unlikely(id >= tile.rows):
        return NULL
    row = tile.base + id * tile.stride
    if vectors == NARROW and unlikely(row >= tile.tail):
        row += tile.tail_shift
    return not_null(row)


cdef inline int mixed_vectors(int vectors, int format) noexcept nogil:
    """How many vectors are summed out of order, in pairs. Two alone may be too narrow to be one."""
    return vectors // 2 * 2 if format == INT4 and vectors > 2 else 0


cdef inline int64_t place(int k, int64_t size, int64_t last, int vectors, int format) noexcept nogil:
    """Where vector k of `size` bytes starts. The last one, or the last pair, ends with the tile."""
    if k and k >= vectors - (2 if mixed_vectors(vectors, format) == vectors else 1):
        return last - (vectors - 1 - k) * size
    return k * size


cdef inline const char* in_row(const char* row, const Tile* tile, int k, int vectors, int format) noexcept nogil:
    return row + place(k, bits_of(format), tile.last, vectors, format)


cdef inline bint take_row(
    vec* totals, const Run* run, int64_t i, const Tile* tile, int vectors, int format, bint keep_larger
) noexcept nogil:
    """Set `totals` to the weighted row, or to the larger of the two."""
    cdef const char* row = next_row(run, i, tile, vectors, format)
    cdef vec scale = vsplat_f32(run.weights + i), bias = vsplat(0), values
    cdef int k
    if row == NULL:
        return False
    if format >= INT8:
        bias = vmul(scale, load_bias(row + tile.codes_end, format))
        scale = vmul(scale, load_scale(row + tile.codes_end, format))
    for k in range(max(vectors, 1)):
        values = load(in_row(row, tile, k, vectors, format), format)
        values = vfma_once(values, scale, bias) if format >= INT8 else vmul(values, scale)
        totals[k] = vmax_nan(totals[k], values) if keep_larger else values
    return True


cdef inline bint add_rows(
    vec* totals, const Run* run, int64_t start, int64_t stop, const Tile* tile, int vectors, int format
) noexcept nogil:
    cdef int k, mixed = mixed_vectors(vectors, format)
    cdef const char* row
    cdef vec sums[8]
    cdef vec scale, values, biases = vsplat(0)
    cdef int64_t i
    for k in range(mixed):
        sums[k] = vsplat(0)
    for i in range(start, stop):
        row = next_row(run, i, tile, vectors, format)
        if row == NULL:
            return False
        scale = vsplat_f32(run.weights + i)
        if format == INT8:
            biases = vfma(scale, load_bias(row + tile.codes_end, format), biases)
            scale = vmul(scale, load_scale(row + tile.codes_end, format))
        elif format > INT8:
            values = vmul(scale, vload_half_pair(row + tile.codes_end))
            biases = vadd(biases, values)
            scale = vfirst(values)
        for k in range(max(vectors, 1)):
            if k < mixed:
                values = vload_mixed_u4(in_row(row, tile, k & ~1, vectors, format), k % 2)
                sums[k] = vfma(values, vmixed_scale(scale), sums[k])
            else:
                totals[k] = vfma(load(in_row(row, tile, k, vectors, format), format), scale, totals[k])
    if format >= INT8:
        for k in range(max(vectors, 1)):
            if k < mixed:
                totals[k] = vadd(totals[k], vunmix(sums[k & ~1], sums[k | 1], k % 2))
            totals[k] = vadd(totals[k], biases if format == INT8 else vsecond(biases))
    return True


cdef inline void prefetch_out(const char* out, int64_t stride, int vectors) noexcept nogil:
    cdef int line
    if stride > 8 * VECTOR_BYTES:
        for line in range((vectors + 1) // 2):
            prefetch(<uintptr_t>out + OUT_AHEAD * stride + line * CACHE_LINE)


cdef inline void store_tile(char* out, const vec* totals, const Tile* tile, int vectors, int format) noexcept nogil:
    cdef int k
    for k in range(max(vectors, 1)):
        vstore_f32(out + place(k, VECTOR_BYTES, tile.out_last, vectors, format), totals[k])


cdef inline bint pool_tile(
    const Run* shared_run, const Tile* shared_tile, int vectors, int format, bint maximum
) noexcept nogil:
    # Local copies, which stores to the output cannot alias.
    cdef Run run = shared_run[0]
    cdef Tile tile = shared_tile[0]
    cdef vec totals[13]
    cdef vec count
    cdef char* out
    cdef int64_t bag, start, stop = 0, i, span_stop
    cdef int k
    if not maximum and run.singles:
        for bag in range(run.bag_count):
            out = run.out + tile.out_first + bag * run.out_stride
            prefetch_out(out, run.out_stride, vectors)
            if not take_row(totals, &run, bag, &tile, vectors, format, False):
                return False
            store_tile(out, totals, &tile, vectors, format)
        return True
    for bag in range(run.bag_count):
        start = i = stop
        stop = run.stops[bag]
        out = run.out + tile.out_first + bag * run.out_stride
        prefetch_out(out, run.out_stride, vectors)
        if unlikely(run.pooled_before):
            for k in range(max(vectors, 1)):
                totals[k] = vload_f32(out + place(k, VECTOR_BYTES, tile.out_last, vectors, format))
        elif unlikely(start == stop):
            for k in range(max(vectors, 1)):
                totals[k] = vsplat(0)
        elif take_row(totals, &run, i, &tile, vectors, format, False):
            i += 1
        else:
            return False
        while i < stop:
            span_stop = i + 1 if maximum else min(stop, i + BIAS_SPAN) if format >= INT8 else stop
            if not (
                take_row(totals, &run, i, &tile, vectors, format, True) if maximum
                else add_rows(totals, &run, i, span_stop, &tile, vectors, format)
            ):
                return False
            i = span_stop
        if not maximum and run.divide and run.pooled_before + stop - start > 1:
            count = vsplat(<float>(run.pooled_before + stop - start))
            for k in range(max(vectors, 1)):
                totals[k] = vdiv(totals[k], count)
        store_tile(out, totals, &tile, vectors, format)
    return True


cdef inline int most_vectors(int format, bint maximum) noexcept nogil:
    """A sum of floats needs few registers besides its totals, so its tiles can be wider."""
    return TILE_VECTORS if maximum or format >= INT8 else FLOAT_TILE_VECTORS


cdef inline bint pool_any_width(const Run* run, const Tile* tile, int format, bint maximum) noexcept nogil:
    cdef int most = most_vectors(format, maximum)
    if tile.vectors == NARROW:
        return pool_tile(run, tile, NARROW, format, maximum)
    if tile.vectors == 1:
        return pool_tile(run, tile, 1, format, maximum)
    if tile.vectors == 2:
        return pool_tile(run, tile, 2, format, maximum)
    if tile.vectors == 3:
        return pool_tile(run, tile, 3, format, maximum)
    if tile.vectors == 4 or most == 4:
        return pool_tile(run, tile, 4, format, maximum)
    if tile.vectors == 5:
        return pool_tile(run, tile, 5, format, maximum)
    if tile.vectors == 6:
        return pool_tile(run, tile, 6, format, maximum)
    if tile.vectors == 7:
        return pool_tile(run, tile, 7, format, maximum)
    if tile.vectors == 8 or most == 8:
        return pool_tile(run, tile, 8, format, maximum)
    if tile.vectors == 9:
        return pool_tile(run, tile, 9, format, maximum)
    if tile.vectors == 10:
        return pool_tile(run, tile, 10, format, maximum)
    if tile.vectors == 11:
        return pool_tile(run, tile, 11, format, maximum)
    if tile.vectors == 12:
        return pool_tile(run, tile, 12, format, maximum)
    return pool_tile(run, tile, 13, format, maximum)


cdef inline bint pool_any_format(const Run* run, const Tile* tile, int format, bint maximum) noexcept nogil:
    if format == FLOAT32:
        return pool_any_width(run, tile, FLOAT32, maximum)
    if format == FLOAT16:
        return pool_any_width(run, tile, FLOAT16, maximum)
    if format == BFLOAT16:
        return pool_any_width(run, tile, BFLOAT16, maximum)
    if format == INT8:
        return pool_any_width(run, tile, INT8, maximum)
    if format == INT4:
        return pool_any_width(run, tile, INT4, maximum)
    return pool_any_width(run, tile, INT2, maximum)


cdef bint sum_tile(const Run* run, const Tile* tile, int format) noexcept nogil:
    return pool_any_format(run, tile, format, False)


cdef bint max_tile(const Run* run, const Tile* tile, int format) noexcept nogil:
    return pool_any_format(run, tile, format, True)


cdef inline int64_t extra_line(const Tile* tile, int64_t size, int format) noexcept nogil:
    """The last of `size` bytes, if in some row it lies beyond the lines that next_row prefetches."""
    cdef uint64_t bits = tile.stride | CACHE_LINE
    cdef uint64_t alignment = bits & (~bits + 1)
    cdef int64_t worst_start = CACHE_LINE - alignment + (tile.base & (alignment - 1))
    return size - 1 if worst_start + size > lines_of(tile.vectors, format) * CACHE_LINE else 0


cdef bint pool_run(const Run* run, const Rows* table, bint maximum) noexcept nogil:
    """Pool a run, or return False for an id outside the table.

    Tiles are of near-equal size, so that an overlapping vector stays inside the last one. That one
    goes first: it fetches the scale and bias, which all of them need.
    """
    cdef int format = table.format
    cdef int64_t remaining = (table.dim + LANES - 1) // LANES, most = most_vectors(format, maximum)
    cdef int64_t tiles = 1 if remaining <= most else (remaining + most - 1) // most
    cdef int64_t column, first, last, size, end = table.row_bytes
    cdef char tail[2 * VECTOR_BYTES]
    cdef Tile tile
    tile.stride = table.stride
    tile.rows = min(<uint64_t>table.count, (run.id_mask >> 1) + 1)  # a masked negative id is above this
    if table.dim < LANES and table.count:
        size = (table.count - 1) * table.stride + table.row_bytes
        tile.tail = <uintptr_t>table.data + max(0, size - VECTOR_BYTES)
        tile.tail_shift = <uintptr_t>tail - tile.tail
        memset(tail, 0, sizeof(tail))
        memcpy(tail, <const char*>tile.tail, min(size, <int64_t>VECTOR_BYTES))
    while tiles:
        size = remaining if tiles == 1 else (remaining + tiles - 1) // tiles
        remaining -= size
        column = remaining * LANES
        first = bytes_of(column, format)
        last = max(0, min((size - 1) * LANES, table.dim - LANES - column))
        tile.vectors = NARROW if table.dim < LANES else <int>size
        tile.base = <uintptr_t>table.data + first
        tile.last = bytes_of(last, format)
        tile.codes_end = bytes_of(table.dim, format) - first
        tile.extra_line = extra_line(&tile, end - first, format)
        tile.out_first = 4 * column
        tile.out_last = 4 * last
        if not (max_tile(run, &tile, format) if maximum and not run.singles else sum_tile(run, &tile, format)):
            return False
        end = first
        tiles -= 1
    return True
