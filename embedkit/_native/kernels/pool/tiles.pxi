# Pooling rows that fit in registers. A tile is the totals of a whole row, and stays in registers for a whole bag:
#
#     for each bag:
#         for each of its rows:  prefetch a later row;  totals[k] += vector k of the row * scale * weight
#         store the totals
#
# A bias is the same in every column of its row, so biases are summed apart, once for each row, and join the
# totals afterwards. int4 and bfloat16 columns are summed in whatever order they load fastest ("mixed"), which is
# undone then too.
#
# Every function here is inlined with a constant `Tile`, so that the loops over k unroll into registers.

cdef enum:
    # Codes and biases largely cancel. Joining them every so many rows keeps the two sums, and so their
    # rounding errors, from growing with the bag.
    BIAS_SPAN = 64
    WIDEST_TILE = 16


cdef struct Tile:
    # Constants, each set of which gets its own loop.
    int vectors
    int mixed  # how many of the vectors, in whole pairs
    int format
    bint maximum
    bint weighted
    # The last vector, in a row and in the output.
    RowEnd end
    RowEnd out_end


cdef inline int most_vectors(int format, bint maximum) noexcept nogil:
    if maximum or TRAITS[format].bits < 8:  # these need more registers to decode a vector
        return TILE_VECTORS
    return max(<int>TILE_VECTORS, SUM_TILE_VECTORS - has_bias(format))


cdef inline int lines_of(int vectors, int format) noexcept nogil:
    """The cache lines that are prefetched from a row's start: enough for its codes and the start of a trailer."""
    return (vectors * vector_bytes(format) + (4 if has_bias(format) else 0) + CACHE_LINE - 1) // CACHE_LINE


cdef inline const char* next_row(const Run* run, int64_t i, Tile tile) noexcept nogil:
    """Prefetch a later row, and return this one."""
    cdef uintptr_t later = run.upcoming[i]
    prefetch_row(later, lines_of(tile.vectors, tile.format), run.far)
    if TRAITS[tile.format].bits < 8 or unlikely(run.last_byte):  # int4 and int2 rows are seldom aligned
        prefetch_far(later + run.last_byte)
    return <const char*>run.rows[i]


cdef inline int64_t offset_of(int k, RowEnd end, int format, Tile tile) noexcept nogil:
    """Where vector k starts in a row. If the last two are a mixed pair, they overlap the others together."""
    cdef int at_end = 2 if tile.mixed == tile.vectors else 1
    if k and k >= tile.vectors - at_end:
        return end.offset - (tile.vectors - 1 - k) * vector_bytes(format)
    return k * vector_bytes(format)


cdef inline vec load_vector(const char* row, int k, Tile tile) noexcept nogil:
    if k == tile.vectors - 1:
        return load_end(row, tile.end, tile.format)
    return load(row + offset_of(k, tile.end, tile.format, tile), tile.format)


cdef inline void store_tile(char* out, const vec* totals, Tile tile, bint stream) noexcept nogil:
    cdef int k
    if unlikely(stream) and not tile.maximum:
        for k in range(tile.vectors):
            vstream_f32(out + k * VECTOR_BYTES, totals[k])
        return
    for k in range(tile.vectors - 1):
        vstore_f32(out + offset_of(k, tile.out_end, FLOAT32, tile), totals[k])
    store_end(out, tile.out_end, totals[tile.vectors - 1], FLOAT32)


cdef inline void take_row(vec* totals, const Run* run, int64_t i, Tile tile, bint keep_larger) noexcept nogil:
    """Set `totals` to the weighted row, or to the larger of the two."""
    cdef const char* row = next_row(run, i, tile)
    cdef Factors factors = weighted_factors(run, i, tile.format, tile.weighted)
    cdef vec values
    cdef int k
    for k in range(tile.vectors):
        values = decode(load_vector(row, k, tile), factors, tile.format)
        totals[k] = vmax_nan(totals[k], values) if keep_larger else values


cdef inline vec scale_and_gather_bias(vec* biases, const Run* run, int64_t i, Tile tile) noexcept nogil:
    """Returns row i's scale and adds its bias to `biases`, both times its weight."""
    cdef const char* row = <const char*>run.rows[i]
    cdef vec pair, weight = vsplat_f32(run.weights + i) if tile.weighted else vsplat(1)
    cdef Factors factors
    if TRAITS[tile.format].scaling == FLOAT16_TRAILER:  # one multiplication and one addition serve both halves
        pair = vmul(weight, vload_half_pair(row + run.codes_end))
        biases[0] = vadd(biases[0], pair)
        return vfirst(pair)
    factors = load_factors(row, run.codes_end, tile.format)
    if has_bias(tile.format):
        biases[0] = vfma(weight, factors.bias, biases[0]) if tile.weighted else vadd(factors.bias, biases[0])
    return vmul(weight, factors.scale)


cdef inline void join_mixed_pair(vec* totals, vec first, vec second, Tile tile) noexcept nogil:
    if tile.format == BFLOAT16:
        totals[0], totals[1] = vunmix_bf16(first, second, 0), vunmix_bf16(first, second, 1)
        return
    if not tile.weighted:
        first, second = vmixed_scale(first, 0), vmixed_scale(second, 1)
    totals[0], totals[1] = vadd(totals[0], vunmix_u4(first, second, 0)), vadd(totals[1], vunmix_u4(first, second, 1))


cdef inline void add_rows(vec* totals, const Run* run, int64_t start, int64_t stop, Tile tile) noexcept nogil:
    """In a format with no bias, `totals` must be alike in every column, and so in any order."""
    cdef const char* row
    cdef const char* pair
    cdef vec mixed_sums[WIDEST_TILE]
    cdef vec scale, loaded, biases = vsplat(0)
    cdef float one = 1
    cdef int64_t i
    cdef int k
    for k in range(tile.mixed):
        mixed_sums[k] = vsplat(0) if has_bias(tile.format) else totals[k]
    for i in range(start, stop):
        row = next_row(run, i, tile)
        scale = scale_and_gather_bias(&biases, run, i, tile)
        for k in range(tile.vectors):
            pair = row + offset_of(k & ~1, tile.end, tile.format, tile)
            if k < tile.mixed and tile.format == INT4:
                # Mixed codes are too large by powers of two. Only a weight could make their sum overflow.
                loaded = vload_mixed_u4(pair, k % 2)
                mixed_sums[k] = vfma(loaded, vmixed_scale(scale, k % 2) if tile.weighted else scale, mixed_sums[k])
            elif k < tile.mixed and (tile.weighted or k % 2 == 0):
                # Half of the additions are multiply-adds by 1, since some CPUs have separate units for those.
                loaded = vload_mixed_bf16(pair, k % 2)
                mixed_sums[k] = vfma(loaded, scale if tile.weighted else vsplat_f32(&one), mixed_sums[k])
            elif k < tile.mixed:
                mixed_sums[k] = vadd(mixed_sums[k], vload_mixed_bf16(pair, k % 2))
            elif tile.weighted or is_quantized(tile.format):
                totals[k] = vfma(load_vector(row, k, tile), scale, totals[k])
            else:
                totals[k] = vadd(totals[k], load_vector(row, k, tile))
    if has_bias(tile.format):
        for k in range(tile.vectors):
            totals[k] = vadd(totals[k], vsecond(biases) if TRAITS[tile.format].scaling == FLOAT16_TRAILER else biases)
    for k in range(tile.mixed // 2):
        join_mixed_pair(totals + 2 * k, mixed_sums[2 * k], mixed_sums[2 * k + 1], tile)


cdef inline void prefetch_out(const char* out, const Run* run, int vectors) noexcept nogil:
    cdef int line
    if run.out_stride > 4 * CACHE_LINE and not run.stream:
        for line in range((vectors * VECTOR_BYTES + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(<uintptr_t>out + OUT_AHEAD * run.out_stride + line * CACHE_LINE)


cdef inline void copy_rows(const Run* run, Tile tile) noexcept nogil:
    """Bags of one id each, which need neither stops nor totals."""
    cdef vec totals[WIDEST_TILE]
    cdef char* out = run.out
    cdef int64_t bag
    for bag in range(run.bag_count):
        prefetch_out(out, run, tile.vectors)
        take_row(totals, run, bag, tile, False)
        store_tile(out, totals, tile, run.stream)
        out += run.out_stride


cdef inline void pool_bag(const Run* run, int64_t start, int64_t stop, char* out, Tile tile) noexcept nogil:
    cdef vec totals[WIDEST_TILE]
    cdef int64_t i, count = stop - start
    cdef int k
    for k in range(tile.vectors):
        totals[k] = vsplat(identity(tile.maximum))
    if unlikely(count == 0):
        for k in range(tile.vectors):
            totals[k] = vsplat(0)
    elif tile.maximum or (has_bias(tile.format) and count == 1):  # one id must give the bits of copy_rows
        take_row(totals, run, start, tile, False)
        start += 1
    if tile.maximum:
        for i in range(start, stop):
            take_row(totals, run, i, tile, True)
    elif has_bias(tile.format):
        while start < stop:
            add_rows(totals, run, start, min(stop, start + BIAS_SPAN), tile)
            start += BIAS_SPAN
    else:
        add_rows(totals, run, start, stop, tile)
    if not tile.maximum and run.divide and count > 1:
        for k in range(tile.vectors):
            totals[k] = vdiv(totals[k], vsplat(<float>count))
    store_tile(out, totals, tile, run.stream)


cdef inline bint can_mix(Tile tile) noexcept nogil:
    return tile.format in (INT4, BFLOAT16) and not tile.maximum


cdef inline void pool_tile(const Run* shared_run, Tile tile, int vectors, bint narrow) noexcept nogil:
    """A `narrow` row does not fill the first vector, or the first mixed pair, and so has nothing to overlap."""
    # A local copy, which stores to the output cannot alias.
    cdef Run run = shared_run[0]
    cdef char* out = run.out
    cdef int64_t bag, start, stop = 0
    tile.vectors = vectors
    tile.mixed = vectors // 2 * 2 if can_mix(tile) and not narrow else 0
    cdef bint partial = not tile.mixed and (MASKED_TAILS or (narrow and vectors == 1))
    tile.end, tile.out_end = row_end(run.dim, tile.format, partial), row_end(run.dim, FLOAT32, partial)
    if partial or vectors == 1:  # the same values, but as constants, which saves two registers
        tile.end.offset, tile.out_end.offset = (vectors - 1) * vector_bytes(tile.format), (vectors - 1) * VECTOR_BYTES
    if not tile.maximum and run.singles:
        copy_rows(&run, tile)
        return
    for bag in range(run.bag_count):
        start, stop = stop, run.stops[bag]
        prefetch_out(out, &run, vectors)
        pool_bag(&run, start, stop, out, tile)
        out += run.out_stride


cdef inline void pool_if_width(const Run* run, Tile tile, int vectors) noexcept nogil:
    """The first test is on constants, so the compiler leaves out tiles that are never used."""
    if vectors <= most_vectors(tile.format, tile.maximum) and vectors == vectors_in(run.dim):
        pool_tile(run, tile, vectors, narrow=False)


cdef inline void pool_four_widths(const Run* run, Tile tile, int first) noexcept nogil:
    pool_if_width(run, tile, first)
    pool_if_width(run, tile, first + 1)
    pool_if_width(run, tile, first + 2)
    pool_if_width(run, tile, first + 3)


cdef inline void pool_tiles(const Run* run, int format, bint maximum, bint weighted) noexcept nogil:
    cdef Tile tile
    memset(&tile, 0, sizeof(tile))
    tile.format, tile.maximum, tile.weighted = format, maximum, weighted
    if run.dim < LANES and not MASKED_TAILS:
        pool_tile(run, tile, 1, narrow=True)
    elif LANES < run.dim < 2 * LANES and can_mix(tile):
        pool_tile(run, tile, 2, narrow=True)
    # Written out up to WIDEST_TILE: a compiler would not unroll a loop whose body is this large.
    elif run.dim <= 4 * LANES:
        pool_four_widths(run, tile, 1)
    elif run.dim <= 8 * LANES:
        pool_four_widths(run, tile, 5)
    elif run.dim <= 12 * LANES:
        pool_four_widths(run, tile, 9)
    else:
        pool_four_widths(run, tile, 13)
