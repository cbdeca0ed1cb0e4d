# Pooling rows that fit in registers: the totals stay there for a whole bag.

cdef enum:
    # Codes and biases are summed apart and largely cancel. Joining them this often keeps the
    # two sums, and so their rounding errors, from growing with the bag.
    BIAS_SPAN = 64
    WIDEST_TILE = 13


cdef struct Tile:  # constants, each set of which gets its own loop
    int vectors
    int format
    bint maximum
    bint weighted


cdef inline int most_vectors(int format, bint maximum) noexcept nogil:
    if maximum or format > INT8:
        return TILE_VECTORS
    return max(TILE_VECTORS, SUM_TILE_VECTORS - (format == INT8))  # the biases take a register


cdef inline int lines_of(int vectors, int format) noexcept nogil:
    return (vectors * bits_of(format) + (4 if format >= INT8 else 0) + CACHE_LINE - 1) // CACHE_LINE


cdef inline const char* next_row(const Run* run, int64_t i, Tile tile) noexcept nogil:
    """Prefetch a later row, and return this one."""
    cdef uintptr_t later = run.upcoming[i]
    cdef int line
    for line in range(lines_of(tile.vectors, tile.format)):
        prefetch(later + line * CACHE_LINE)
    if tile.format > INT8 or unlikely(run.last_byte):  # int4 and int2 rows are seldom aligned
        prefetch(later + run.last_byte)
    return <const char*>run.rows[i]


cdef inline int mixed_vectors(Tile tile) noexcept nogil:
    """How many vectors are summed out of order, in pairs. Two alone may be too narrow to be one."""
    return tile.vectors // 2 * 2 if tile.format == INT4 and tile.vectors > 2 else 0


cdef inline int64_t place(int k, int64_t size, int64_t last, Tile tile) noexcept nogil:
    """Where vector k of `size` bytes starts. The last one, or the last pair, ends with the row."""
    if k and k >= tile.vectors - (2 if mixed_vectors(tile) == tile.vectors else 1):
        return last - (tile.vectors - 1 - k) * size
    return k * size


cdef inline const char* in_row(const char* row, int k, const Run* run, Tile tile) noexcept nogil:
    return row + place(k, bits_of(tile.format), run.last, tile)


cdef inline void take_row(vec* totals, const Run* run, int64_t i, Tile tile, bint keep_larger) noexcept nogil:
    """Set `totals` to the weighted row, or to the larger of the two."""
    cdef const char* row = next_row(run, i, tile)
    cdef vec scale, bias, values
    cdef int k
    load_factors(&scale, &bias, run, i, tile.format, tile.weighted)
    for k in range(tile.vectors):
        values = decode(in_row(row, k, run, tile), scale, bias, tile.format)
        totals[k] = vmax_nan(totals[k], values) if keep_larger else values


cdef inline void add_rows(vec* totals, const Run* run, int64_t start, int64_t stop, Tile tile) noexcept nogil:
    cdef int k, mixed = mixed_vectors(tile)
    cdef const char* row
    cdef vec sums[WIDEST_TILE]
    cdef vec scale, values, biases = vsplat(0)
    cdef int64_t i
    for k in range(mixed):
        sums[k] = vsplat(0)
    for i in range(start, stop):
        row = next_row(run, i, tile)
        scale = vsplat_f32(run.weights + i) if tile.weighted else vsplat(1)
        if tile.format == INT8:
            values = load_bias(row + run.codes_end, INT8)
            biases = vfma(scale, values, biases) if tile.weighted else vadd(values, biases)
            scale = vmul(scale, load_scale(row + run.codes_end, INT8))
        elif tile.format > INT8:
            values = vmul(scale, vload_half_pair(row + run.codes_end))
            biases = vadd(biases, values)
            scale = vfirst(values)
        for k in range(tile.vectors):
            if k < mixed:
                # Mixed codes are too large by powers of two. Only a weight could make their sum overflow.
                values = vload_mixed_u4(in_row(row, k & ~1, run, tile), k % 2)
                sums[k] = vfma(values, vmixed_scale(scale) if tile.weighted else scale, sums[k])
            else:
                totals[k] = vfma(load(in_row(row, k, run, tile), tile.format), scale, totals[k])
    if tile.format >= INT8:
        scale = vsplat(1) if tile.weighted else vmixed_scale(vsplat(1))
        for k in range(tile.vectors):
            totals[k] = vadd(totals[k], biases if tile.format == INT8 else vsecond(biases))
            if k < mixed:
                totals[k] = vfma(vunmix(sums[k & ~1], sums[k | 1], k % 2), vunmix(scale, scale, k % 2), totals[k])


cdef inline void prefetch_out(const char* out, int64_t stride, int vectors) noexcept nogil:
    cdef int line
    if stride > 8 * VECTOR_BYTES:
        for line in range((vectors + 1) // 2):
            prefetch(<uintptr_t>out + OUT_AHEAD * stride + line * CACHE_LINE)


cdef inline void store_tile(char* out, const vec* totals, const Run* run, Tile tile) noexcept nogil:
    cdef int k
    for k in range(tile.vectors):
        vstore_f32(out + place(k, VECTOR_BYTES, run.out_last, tile), totals[k])


cdef inline void copy_rows(const Run* run, Tile tile) noexcept nogil:
    cdef vec totals[WIDEST_TILE]
    cdef char* out = run.out
    cdef int64_t bag
    for bag in range(run.bag_count):
        prefetch_out(out, run.out_stride, tile.vectors)
        take_row(totals, run, bag, tile, False)
        store_tile(out, totals, run, tile)
        out += run.out_stride


cdef inline void pool_bag(const Run* run, int64_t start, int64_t stop, char* out, Tile tile) noexcept nogil:
    cdef vec totals[WIDEST_TILE]
    cdef int64_t i, count = run.pooled_before + stop - start
    cdef int k
    for k in range(tile.vectors):
        totals[k] = vsplat(identity(tile.maximum))
    if unlikely(run.pooled_before):
        for k in range(tile.vectors):
            totals[k] = vload_f32(out + place(k, VECTOR_BYTES, run.out_last, tile))
    elif unlikely(start == stop):
        for k in range(tile.vectors):
            totals[k] = vsplat(0)
    elif tile.maximum or (tile.format >= INT8 and count == 1):  # one id gives the bits of copy_rows
        take_row(totals, run, start, tile, False)
        start += 1
    if tile.maximum:
        for i in range(start, stop):
            take_row(totals, run, i, tile, True)
    elif tile.format < INT8:
        add_rows(totals, run, start, stop, tile)
    else:
        while start < stop:
            add_rows(totals, run, start, min(stop, start + BIAS_SPAN), tile)
            start += BIAS_SPAN
    if not tile.maximum and run.divide and count > 1:
        for k in range(tile.vectors):
            totals[k] = vdiv(totals[k], vsplat(<float>count))
    store_tile(out, totals, run, tile)


cdef inline void pool_tile(const Run* shared_run, Tile tile, int vectors) noexcept nogil:
    # A local copy, which stores to the output cannot alias.
    cdef Run run = shared_run[0]
    cdef char* out = run.out
    cdef int64_t bag, start, stop = 0
    tile.vectors = vectors
    if not tile.maximum and run.singles:
        copy_rows(&run, tile)
        return
    for bag in range(run.bag_count):
        start, stop = stop, run.stops[bag]
        prefetch_out(out, run.out_stride, vectors)
        pool_bag(&run, start, stop, out, tile)
        out += run.out_stride


cdef inline void pool_tiles(const Run* run, int format, bint maximum, bint weighted) noexcept nogil:
    """The tests against `most` are for the compiler, which then leaves out tiles that are never used."""
    cdef Tile tile = Tile(vectors=0, format=format, maximum=maximum, weighted=weighted)
    cdef int64_t vectors = (run.dim + LANES - 1) // LANES, most = most_vectors(format, maximum)
    if vectors == 1:
        pool_tile(run, tile, 1)
    elif vectors == 2:
        pool_tile(run, tile, 2)
    elif vectors == 3:
        pool_tile(run, tile, 3)
    elif vectors == 4:
        pool_tile(run, tile, 4)
    elif vectors == 5 and most >= 5:
        pool_tile(run, tile, 5)
    elif vectors == 6 and most >= 6:
        pool_tile(run, tile, 6)
    elif vectors == 7 and most >= 7:
        pool_tile(run, tile, 7)
    elif vectors == 8 and most >= 8:
        pool_tile(run, tile, 8)
    elif vectors == 9 and most >= 9:
        pool_tile(run, tile, 9)
    elif vectors == 10 and most >= 10:
        pool_tile(run, tile, 10)
    elif vectors == 11 and most >= 11:
        pool_tile(run, tile, 11)
    elif vectors == 12 and most >= 12:
        pool_tile(run, tile, 12)
    elif vectors == 13 and most >= 13:
        pool_tile(run, tile, 13)
