# Searching a range of rows for a range of queries:
#
#     for each block of allowed rows:
#         one query:  score the rows as they are stored                                               (dots.pxi)
#         several:    unpack the block once, into the L1 cache, and score it with QUERY_TILE at a time
#         offer each query's scores to its heap                                                       (selection.pxi)
#
# One query mostly waits for memory. Its blocks take rows from the four quarters of the range in turn, because the
# hardware fetches four streams at once faster than one, with or without our prefetches.

cdef enum:
    UNPACKED_BYTES = 1 << 14  # half of a small L1 cache


cdef struct Searcher:  # one call's state
    float scores[QUERY_TILE * SCORED_ROWS]
    float squares[SCORED_ROWS]
    float inverse_lengths[SCORED_ROWS]
    int64_t places[SCORED_ROWS]  # of the block's rows in the task's table
    uintptr_t addresses[SCORED_ROWS]
    ScoredBlock block
    bint lengths_trusted
    const TopK* task
    float* spare_row
    float* unpacked


cdef void start_searcher(Searcher* searcher, const TopK* task, void* scratch) noexcept nogil:
    memset(searcher, 0, sizeof(Searcher))
    searcher.task, searcher.lengths_trusted = task, True
    searcher.spare_row, searcher.unpacked = <float*>scratch, <float*>scratch + task.queries.padded_dim
    searcher.block.rows = searcher.addresses
    searcher.block.dim, searcher.block.format = task.table.dim, task.table.format


cdef inline void locate_rows(Searcher* searcher, int64_t count) noexcept nogil:
    """Make the first `count` of `searcher.places` the block."""
    cdef Rows table = searcher.task.table
    cdef const uint32_t* listed = searcher.task.listed
    cdef uintptr_t row, line
    cdef int64_t i
    searcher.block.count = count
    if listed == NULL:
        for i in range((count + 3) // 4 * 4):
            searcher.addresses[i] = address_of(&table, searcher.places[min(i, count - 1)])
        return
    for i in range((count + 3) // 4 * 4):  # listed rows lie anywhere, so the hardware would not fetch them ahead
        searcher.addresses[i] = row = address_of(&table, listed[searcher.places[min(i, count - 1)]])
        line = row - row % CACHE_LINE
        while line < row + min(table.row_bytes, <int64_t>MOST_PREFETCHED_BYTES):
            prefetch_far(line)
            line += CACHE_LINE


cdef inline int64_t take_rows(Searcher* searcher, int64_t start, int64_t stop, int64_t most) noexcept nogil:
    """Fill the block with allowed rows from `start` on, of which there may be none. Returns where to go on."""
    cdef TopK task = searcher.task[0]
    cdef int64_t count = 0
    while start < stop and count < most:
        searcher.places[count] = start
        count += task.allowed == NULL or task.allowed[row_number(&task, start)] != 0
        start += 1
    locate_rows(searcher, count)
    return start


cdef int score_stored(Searcher* searcher, int64_t query) noexcept nogil:
    """As `dot_stored`, and for cosines it also finds the rows' lengths."""
    cdef const TopK* task = searcher.task
    cdef int finite = dot_stored(
        searcher.scores, searcher.squares, &searcher.block, queries_from(task.queries, query), task.metric
    )
    if task.metric == COSINE and finite >= 0:
        searcher.lengths_trusted = invert_lengths(
            searcher.inverse_lengths, searcher.squares, &searcher.block, &task.table, searcher.spare_row
        )
    return finite


cdef inline void sums_to_scores(float* sums, const float* inverse_lengths, int64_t count, int metric) noexcept nogil:
    cdef int64_t i
    if metric == COSINE:
        for i in range(vectors_in(count)):
            vstore_f32(sums + i * LANES, vmul(vload_f32(sums + i * LANES), vload_f32(inverse_lengths + i * LANES)))
    elif metric == L2:
        for i in range(vectors_in(count)):
            vstore_f32(sums + i * LANES, vsub(vsplat(0), vload_f32(sums + i * LANES)))


cdef inline void clamp_cosines(float* scores, int64_t count) noexcept nogil:
    """Rounding can carry a cosine just past 1 or -1. Comparisons keep a NaN, which vmin and vmax may not."""
    cdef vec some, top = vsplat(1), bottom = vsplat(-1)
    cdef int64_t i
    for i in range(vectors_in(count)):
        some = vload_f32(scores + i * LANES)
        vstore_f32(scores + i * LANES, vselect(vless(top, some), top, vselect(vless(some, bottom), bottom, some)))


cdef inline void offer_dots(Searcher* searcher, int64_t query, float* scores, bint finite) noexcept nogil:
    cdef const TopK* task = searcher.task
    sums_to_scores(scores, searcher.inverse_lengths, searcher.block.count, task.metric)
    if unlikely(not finite or not searcher.lengths_trusted):
        mend_scores(
            scores, &searcher.block, &task.table, queries_from(task.queries, query).data, task.metric,
            searcher.spare_row,
        )
    if task.metric == COSINE:
        clamp_cosines(scores, searcher.block.count)
    keep_best(task, query, scores, searcher.places, searcher.block.count)


cdef int64_t search_stored(Searcher* searcher, int64_t query) noexcept nogil:
    cdef int finite = score_stored(searcher, query)
    if finite < 0:
        return finite
    offer_dots(searcher, query, searcher.scores, finite)
    return 0


cdef inline int64_t search_quarters(Searcher* searcher, int64_t query, int64_t start, int64_t blocks) noexcept nogil:
    """Search this many whole blocks' worth of rows, all allowed, from `start` on."""
    cdef int64_t i, _block, step = FOURS * searcher.task.table.stride
    searcher.block.count = SCORED_ROWS
    for i in range(SCORED_ROWS):
        searcher.places[i] = start + i % 4 * blocks * FOURS + i // 4
        searcher.addresses[i] = address_of(&searcher.task.table, searcher.places[i])
    for _block in range(blocks):
        if search_stored(searcher, query) < 0:
            return NO_KERNEL
        for i in range(SCORED_ROWS):
            searcher.places[i] += FOURS
            searcher.addresses[i] += step
    return 0


cdef int64_t unpack_block(Searcher* searcher, int64_t any_query) noexcept nogil:
    """Fill `searcher.unpacked`, and for cosines find the rows' lengths."""
    cdef const TopK* task = searcher.task
    cdef int64_t i, count = searcher.block.count, padded_dim = task.queries.padded_dim
    cdef bint adjoin = task.listed == NULL and searcher.places[count - 1] - searcher.places[0] == count - 1
    cdef int64_t together = count if adjoin else 1
    cdef uintptr_t row
    for i in range(count // together):
        row = searcher.addresses[i]
        if unpack_rows(searcher.unpacked + i * padded_dim, padded_dim, &task.table, row, together) < 0:
            return NO_KERNEL
    if task.metric == COSINE and score_stored(searcher, any_query) < 0:
        return NO_KERNEL
    return 0


cdef inline void score_unpacked(Searcher* searcher, int64_t first, int64_t last, bint distances) noexcept nogil:
    cdef Queries queries
    cdef int64_t i, taken, count = searcher.block.count
    cdef bint finite
    while first < last:
        queries = queries_from(searcher.task.queries, first)
        taken = QUERY_TILE if last - first >= QUERY_TILE else 1
        if taken == 1:
            finite = dot_unpacked(searcher.scores, searcher.unpacked, count, queries, 1, distances)
        else:
            finite = dot_unpacked(searcher.scores, searcher.unpacked, count, queries, QUERY_TILE, distances)
        for i in range(taken):
            offer_dots(searcher, first + i, searcher.scores + i * SCORED_ROWS, finite)
        first += taken


cdef int64_t search_unpacked(Searcher* searcher, int64_t first, int64_t last) noexcept nogil:
    if unpack_block(searcher, first) < 0:
        return NO_KERNEL
    if searcher.task.metric == L2:
        score_unpacked(searcher, first, last, True)
    else:
        score_unpacked(searcher, first, last, False)
    return 0


cdef int64_t scan_rows(
    const TopK* task, int64_t first, int64_t last, int64_t start, int64_t stop, void* scratch
) noexcept nogil:
    cdef Searcher searcher
    cdef int64_t status = 0, padded_dim = task.queries.padded_dim, most = SCORED_ROWS, blocks = (stop - start) // most
    cdef int64_t rows_scored = 0
    start_searcher(&searcher, task, scratch)
    if last - first > 1:
        most = min(most, max(1, UNPACKED_BYTES // (4 * padded_dim * LANES)) * LANES)
        memset(searcher.unpacked, 0, most * 4 * padded_dim)  # unpacking leaves each row's padding alone
    elif task.allowed == NULL and task.listed == NULL:
        status = search_quarters(&searcher, first, start, blocks)
        rows_scored = blocks * SCORED_ROWS
        start += rows_scored
    while start < stop and status == 0:
        start = take_rows(&searcher, start, stop, most)
        rows_scored += searcher.block.count
        if searcher.block.count:
            status = search_unpacked(&searcher, first, last) if last - first > 1 else search_stored(&searcher, first)
    return status if status < 0 else rows_scored * (last - first)
