# Searching for many queries, with codes that are made on the way and never stored:
#
#     code the queries                                                                                (codes.pxi)
#     for each block of allowed rows:
#         unpack it, and code it in bytes
#         for each tile of rows and queries:  sum the codes' products in registers, and compare the bounds
#         list the pairs of a row and a query whose bound reaches the query's floor                   (bounds.pxi)
#         if they are many:  scan the next blocks instead                                             (search.pxi)
#         otherwise:         score the pairs in full, and offer them to the heaps
#
# A block's codes are interleaved four bytes at a time, so each lane sums one row, and no sum crosses lanes:
#
#     | row 0, columns 0-3 | row 1, columns 0-3 | ... | row 63, columns 0-3 | row 0, columns 4-7 | ...

cdef enum:
    CODE_TILE_ROWS = CODE_TILE_VECTORS * LANES
    INTERLEAVED_BYTES = 4 * SCORED_ROWS  # four columns of a block


cdef struct Screener:  # one call's state
    float scales[SCORED_ROWS]
    float radii[SCORED_ROWS]
    float offsets[SCORED_ROWS]  # for L2
    RowMeasures measures
    Searcher searcher
    Coding coding
    int64_t query_count  # of those that are screened, each of which has a slot in the arrays below
    CodedQuery* queries
    char* query_codes
    uint64_t* beaten  # for each query, a bit for each row whose bound is below its floor
    uint32_t* slots  # of the queries that have pairs left to list
    uint32_t* pairs  # slot * SCORED_ROWS + row
    char* row_codes
    char* interleaved


cdef inline void update_floor(Screener* screener, CodedQuery* query) noexcept nogil:
    """The rows' lengths are part of their bounds here, so a floor holds for any row."""
    cdef const TopK* task = screener.searcher.task
    cdef float shortest = 1 if task.metric == COSINE else 0
    query.floor = floor_of(query, worst_kept(task, query.number), shortest, 1, task.metric, screener.coding)


cdef void start_screener(
    Screener* screener, const TopK* task, int64_t first, int64_t last, int64_t start, void* scratch
) noexcept nogil:
    cdef int64_t number, slot = 0, padded_dim = task.queries.padded_dim
    cdef ScreenScratch places = screen_scratch(task.queries, last - first)
    cdef bint byte_dot = HAS_BYTE_DOT and task.byte_dot
    cdef char* memory = <char*>scratch
    cdef CodedQuery* query
    memset(screener, 0, sizeof(Screener))
    memset(scratch, 0, places.beaten)
    start_searcher(&screener.searcher, task, scratch)
    screener.coding = coding_for(BYTE_DOT_TOP if byte_dot else 127, 127 if byte_dot else 63, task.table.dim)
    screener.queries, screener.query_codes = <CodedQuery*>(memory + places.queries), memory + places.query_codes
    screener.row_codes, screener.interleaved = memory + places.row_codes, memory + places.interleaved
    screener.beaten = <uint64_t*>(memory + places.beaten)
    screener.slots, screener.pairs = <uint32_t*>(memory + places.slots), <uint32_t*>(memory + places.pairs)
    # In an index, a query is done once the rows have become too short to reach its floor.
    cdef float longest = INFINITY
    if task.index.lengths != NULL and task.metric == DOT:
        longest = task.index.lengths[start // SCORED_ROWS].longest
    for number in range(first, last):
        query = screener.queries + slot
        encode_query(query, screener.query_codes + slot * padded_dim, task, number, screener.coding)
        update_floor(screener, query)
        slot += not query.length * longest < query.floor
    screener.query_count = slot


cdef void interleave_codes(uint32_t* interleaved, const uint32_t* words, int64_t row_words) noexcept nogil:
    """Transpose a block's codes as words of four. A padded row has a multiple of four such words."""
    cdef const uint32_t* source
    cdef int64_t four, row, i
    for four in range(row_words // 4):
        source = words + 4 * four
        for row in range(SCORED_ROWS):
            for i in range(4):
                interleaved[i * SCORED_ROWS + row] = source[i]
            source += row_words
        interleaved += 4 * SCORED_ROWS


cdef void encode_block(Screener* screener) noexcept nogil:
    cdef const TopK* task = screener.searcher.task
    cdef RowMeasures* measures = &screener.measures
    cdef Unpacked block = Unpacked(
        values=screener.searcher.unpacked, count=screener.searcher.block.count, dim=task.table.dim,
        padded_dim=task.queries.padded_dim,
    )
    cdef vec length, factor
    cdef int64_t i, vector
    measure_rows(measures, block)
    for vector in range(vectors_in(block.count)):
        i = vector * LANES
        vstore_f32(measures.scales + i, scales_to_cover(vload_f32(measures.largest + i), 1, screener.coding))
    encode_rows(screener.row_codes, measures.errors, measures.scales, block, screener.coding)
    for vector in range(vectors_in(block.count)):
        i = vector * LANES
        length = vload_f32(measures.lengths + i)
        factor = vload_f32(screener.searcher.inverse_lengths + i) if task.metric == COSINE else vsplat(1)
        vstore_f32(screener.scales + i, vmul(vload_f32(measures.scales + i), factor))
        vstore_f32(screener.radii + i, vmul(radius_of(vload_f32(measures.errors + i), length, screener.coding), factor))
        vstore_f32(screener.offsets + i, distance_offset(length, screener.coding))
    interleave_codes(<uint32_t*>screener.interleaved, <const uint32_t*>screener.row_codes, block.padded_dim // 4)


cdef inline void screen_tile(
    Screener* screener, int64_t slot, int64_t row, int64_t dim, int64_t padded_dim, bint byte_dot, bint distances
) noexcept nogil:
    """Set the `beaten` bits of CODE_TILE_ROWS rows for CODE_TILE_QUERIES queries."""
    cdef ints totals[CODE_TILE_QUERIES][CODE_TILE_VECTORS]
    cdef ints first_columns[CODE_TILE_VECTORS]
    cdef ints next_columns[CODE_TILE_VECTORS]
    cdef const CodedQuery* queries = screener.queries + slot
    cdef const char* query_codes = screener.query_codes + slot * padded_dim
    cdef const char* codes = screener.interleaved + 4 * row
    cdef const char* end = query_codes + dim
    cdef char* beaten = <char*>(screener.beaten + slot) + row // 8
    cdef ints first_codes, next_codes
    cdef vec scales[CODE_TILE_VECTORS]
    cdef vec radii[CODE_TILE_VECTORS]
    cdef vec bound, reach, floor
    cdef uint32_t bits
    cdef int query, i
    for query in range(CODE_TILE_QUERIES):
        for i in range(CODE_TILE_VECTORS):
            totals[query][i] = isplat(&queries[query].first_total)
    while True:
        for i in range(CODE_TILE_VECTORS):
            first_columns[i] = iload(codes + i * VECTOR_BYTES)
            next_columns[i] = iload(codes + i * VECTOR_BYTES + INTERLEAVED_BYTES)
        for query in range(CODE_TILE_QUERIES):
            first_codes = isplat(query_codes + query * padded_dim)
            next_codes = isplat(query_codes + query * padded_dim + 4)
            for i in range(CODE_TILE_VECTORS):
                totals[query][i] = idot_eight(
                    totals[query][i], first_columns[i], first_codes, next_columns[i], next_codes, byte_dot
                )
        codes, query_codes = codes + 2 * INTERLEAVED_BYTES, query_codes + 8
        if query_codes >= end:
            break
    # These are loaded once by hand, since the compiler must assume that storing the bits can change them.
    for i in range(CODE_TILE_VECTORS):
        scales[i], radii[i] = vload_f32(screener.scales + row + i * LANES), vload_f32(screener.radii + row + i * LANES)
    for query in range(CODE_TILE_QUERIES):
        reach, floor = vsplat_f32(&queries[query].reach), vsplat_f32(&queries[query].floor)
        for i in range(CODE_TILE_VECTORS):
            bound = vfma(vfrom_ints(totals[query][i]), scales[i], vmul(radii[i], reach))
            if distances:
                bound = vfma(vload_f32(screener.offsets + row + i * LANES), vsplat_f32(&queries[query].gain), bound)
            bits = vbits(vless(bound, floor))
            memcpy(beaten + 8 * query + i * (LANES // 8), &bits, LANES // 8)


cdef inline void screen_tiles(Screener* screener, int64_t next_row, bint byte_dot, bint distances) noexcept nogil:
    """The next block's rows are prefetched a few lines at a time, while the arithmetic hides the wait."""
    cdef const TopK* task = screener.searcher.task
    cdef int64_t dim = task.table.dim, padded_dim = task.queries.padded_dim
    cdef int64_t tile, part, _line, tiles = (screener.query_count + CODE_TILE_QUERIES - 1) // CODE_TILE_QUERIES
    cdef int64_t lines = min(SCORED_ROWS * task.table.row_bytes // (CACHE_LINE * tiles) + 1, eights_in(dim))
    cdef uintptr_t upcoming = address_of(&task.table, next_row)
    for tile in range(tiles):
        for _line in range(lines):
            prefetch_far(upcoming)
            upcoming += CACHE_LINE
        for part in range(SCORED_ROWS // CODE_TILE_ROWS):
            screen_tile(screener, tile * CODE_TILE_QUERIES, part * CODE_TILE_ROWS, dim, padded_dim, byte_dot, distances)


cdef void screen_block(Screener* screener, int64_t next_row) noexcept nogil:
    cdef const TopK* task = screener.searcher.task
    if HAS_BYTE_DOT and task.byte_dot:
        if task.metric == L2:
            screen_tiles(screener, next_row, True, True)
        else:
            screen_tiles(screener, next_row, True, False)
    elif task.metric == L2:
        screen_tiles(screener, next_row, False, True)
    else:
        screen_tiles(screener, next_row, False, False)


cdef int64_t list_pairs(Screener* screener, int64_t most) noexcept nogil:
    """Count the pairs that must be scored, or return -1 if there are more than `most`.

    Each round takes one row from every query that has any left, so that no branch depends on a single query.
    """
    cdef uint64_t* beaten = screener.beaten
    cdef uint32_t* slots = screener.slots
    cdef uint32_t* pairs = screener.pairs
    cdef uint64_t bits, absent = ~lowest_bits(screener.searcher.block.count)
    cdef int64_t i, slot, in_round, left = 0, count = 0
    for slot in range(screener.query_count):
        slots[left] = slot
        left += (beaten[slot] | absent) != ~0ULL
    while left:
        if count + left > most:
            return -1
        in_round, left = left, 0
        for i in range(in_round):
            slot = slots[i]
            bits = ~(beaten[slot] | absent)
            pairs[count + i] = slot * SCORED_ROWS + lowest_set_bit(bits)
            bits &= bits - 1
            beaten[slot], slots[left] = ~bits, slot
            left += bits != 0
        count += in_round
    return count


cdef inline bint sum_pairs(Screener* screener, const uint32_t* pairs, int64_t count, bint distances) noexcept nogil:
    """Fill the searcher's scores with the very sums of `dot_unpacked`. Returns whether all are surely finite."""
    cdef Queries queries = screener.searcher.task.queries
    cdef const float* rows[4]
    cdef const float* columns[4]
    cdef vec folded[FOURS]
    cdef vec totals[4]
    cdef int64_t four, vector, column
    cdef uint32_t pair
    cdef int i
    for four in range((count + 3) // 4):
        for i in range(4):
            pair = pairs[min(4 * four + i, count - 1)]
            rows[i] = screener.searcher.unpacked + pair % SCORED_ROWS * queries.padded_dim
            columns[i] = queries_from(queries, screener.queries[pair // SCORED_ROWS].number).data
            totals[i] = vsplat(0)
        for vector in range(vectors_in(queries.padded_dim)):
            column = vector * LANES
            for i in range(4):
                totals[i] = add_terms(totals[i], vload_f32(rows[i] + column), vload_f32(columns[i] + column), distances)
        folded[four] = vfold_four(totals)
    return sum_folded(screener.searcher.scores, folded, count)


cdef void score_pairs(Screener* screener, const uint32_t* pairs, int64_t count) noexcept nogil:
    """Fill the searcher's scores for up to SCORED_ROWS pairs, by the same steps as `offer_dots`."""
    cdef Searcher* searcher = &screener.searcher
    cdef const TopK* task = searcher.task
    cdef float* inverse_lengths = searcher.squares  # which the block no longer needs
    cdef int64_t i
    cdef bint finite = (
        sum_pairs(screener, pairs, count, True) if task.metric == L2 else sum_pairs(screener, pairs, count, False)
    )
    if task.metric == COSINE:
        for i in range(count):
            inverse_lengths[i] = searcher.inverse_lengths[pairs[i] % SCORED_ROWS]
    sums_to_scores(searcher.scores, inverse_lengths, count, task.metric)
    if unlikely(not finite or not searcher.lengths_trusted):
        for i in range(count):
            if not -FLT_MAX <= searcher.scores[i] <= FLT_MAX:
                searcher.scores[i] = score_in_float64(
                    searcher.unpacked + pairs[i] % SCORED_ROWS * task.queries.padded_dim,
                    queries_from(task.queries, screener.queries[pairs[i] // SCORED_ROWS].number).data,
                    task.table.dim, task.metric,
                )
    if task.metric == COSINE:
        clamp_cosines(searcher.scores, count)


cdef void offer_pairs(Screener* screener, const uint32_t* pairs, int64_t count) noexcept nogil:
    """The pairs that fall short are first dropped without a branch, because no predictor could tell which they are."""
    cdef TopK task = screener.searcher.task[0]
    cdef const float* scores = screener.searcher.scores
    cdef int32_t contenders[SCORED_ROWS]
    cdef CodedQuery* query
    cdef int64_t i, pair, kept = 0
    for i in range(count):
        contenders[kept] = i
        kept += not scores[i] < worst_kept(&task, screener.queries[pairs[i] // SCORED_ROWS].number)
    for i in range(kept):
        pair = pairs[contenders[i]]
        query = screener.queries + pair // SCORED_ROWS
        offer_row(&task, query.number, scores[contenders[i]], screener.searcher.places[pair % SCORED_ROWS])
        update_floor(screener, query)


cdef int64_t screen_rows(
    const TopK* task, int64_t first, int64_t last, int64_t start, int64_t stop, void* scratch
) noexcept nogil:
    cdef Screener screener
    cdef int64_t i, next_row, count, scored = 0, blocks_to_scan = 1
    start_screener(&screener, task, first, last, start, scratch)
    while start < stop and screener.query_count:
        next_row = take_rows(&screener.searcher, start, stop, SCORED_ROWS)
        if screener.searcher.block.count == 0:
            break
        if unpack_block(&screener.searcher, first) < 0:
            return NO_KERNEL
        encode_block(&screener)
        screen_block(&screener, next_row)
        count = list_pairs(&screener, (last - first) * screener.searcher.block.count // PAIR_COST)
        if count < 0:
            # Under a filter, the block may have come from a longer stretch than that.
            blocks_to_scan = max(blocks_to_scan, (next_row - start + SCORED_ROWS - 1) // SCORED_ROWS)
            scored += scan_blocks(task, first, last, &start, stop, &blocks_to_scan, scratch)
            for i in range(screener.query_count):
                update_floor(&screener, screener.queries + i)
            continue
        i = 0
        while i < count:
            score_pairs(&screener, screener.pairs + i, min(count - i, <int64_t>SCORED_ROWS))
            offer_pairs(&screener, screener.pairs + i, min(count - i, <int64_t>SCORED_ROWS))
            i += SCORED_ROWS
        start, scored, blocks_to_scan = next_row, scored + count, 1
    return scored
