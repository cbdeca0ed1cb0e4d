# Searching a range of rows for a range of queries:
#
#     for each block of allowed rows:
#         one query:           score the rows as they are stored                      (dots.pxi)
#         several, or cosines: unpack the block once, where it stays in the L1 cache,
#                              and score it with QUERY_TILE queries at a time
#         offer each query's scores to its heap                                       (selection.pxi)

cdef enum:
    UNPACKED_BYTES = 1 << 14  # half of a small L1 cache


cdef struct Searcher:  # one call's state
    const TopK* task
    ScoredBlock block
    int64_t numbers[SCORED_ROWS]  # of the block's rows
    uintptr_t addresses[SCORED_ROWS]
    uintptr_t upcoming[SCORED_ROWS]
    float scores[QUERY_TILE * SCORED_ROWS]
    float inverse_lengths[SCORED_ROWS]
    bint lengths_trusted
    float* spare_row
    float* unpacked


cdef inline int64_t take_rows(Searcher* searcher, int64_t start, int64_t stop, int64_t most) noexcept nogil:
    """Fill the block with allowed rows from `start` on, of which there may be none. Returns where to go on."""
    cdef const char* allowed = searcher.task.allowed
    cdef Rows table = searcher.task.table
    cdef int64_t i, count = 0
    cdef uintptr_t address = address_of(&table, start), ahead = ids_ahead(&table) * table.stride
    if allowed == NULL:
        count = min(most, stop - start)
        for i in range(SCORED_ROWS):
            searcher.numbers[i], searcher.addresses[i], searcher.upcoming[i] = start + i, address, address + ahead
            address += table.stride
        start += count
    else:
        while start < stop and count < most:
            searcher.numbers[count] = start
            count += allowed[start] != 0
            start += 1
        for i in range(count):
            searcher.addresses[i] = address_of(&table, searcher.numbers[i])
            searcher.upcoming[i] = searcher.addresses[i] + ahead
    searcher.block.count = count
    return start


cdef inline int64_t unpack_block(Searcher* searcher) noexcept nogil:
    cdef const TopK* task = searcher.task
    cdef int64_t i, count = searcher.block.count, padded_dim = task.queries.padded_dim
    cdef int64_t together = count if searcher.numbers[count - 1] - searcher.numbers[0] == count - 1 else 1
    for i in range(count // together):
        if unpack_rows(searcher.unpacked + i * padded_dim, padded_dim, &task.table, searcher.addresses[i], together) < 0:
            return NO_KERNEL
    if task.cosine:
        searcher.lengths_trusted = invert_lengths(searcher.inverse_lengths, searcher.unpacked, count, padded_dim)
    return 0


cdef inline void offer_dots(Searcher* searcher, int64_t query, float* scores, bint finite) noexcept nogil:
    cdef const TopK* task = searcher.task
    cdef int64_t i
    if task.cosine:
        for i in range(vectors_in(searcher.block.count)):
            vstore_f32(
                scores + i * LANES, vmul(vload_f32(scores + i * LANES), vload_f32(searcher.inverse_lengths + i * LANES))
            )
    if unlikely(not finite or not searcher.lengths_trusted):
        mend_scores(
            scores, &searcher.block, &task.table, queries_from(task.queries, query).data, task.cosine,
            searcher.spare_row,
        )
    keep_best(task, query, scores, searcher.numbers, searcher.block.count)


cdef void search_unpacked(Searcher* searcher, int64_t first, int64_t last) noexcept nogil:
    cdef Queries queries
    cdef int64_t i, taken
    cdef bint finite
    while first < last:
        queries = queries_from(searcher.task.queries, first)
        taken = QUERY_TILE if last - first >= QUERY_TILE else 1
        if taken == 1:
            finite = dot_unpacked(searcher.scores, searcher.unpacked, searcher.block.count, queries, 1)
        else:
            finite = dot_unpacked(searcher.scores, searcher.unpacked, searcher.block.count, queries, QUERY_TILE)
        for i in range(taken):
            offer_dots(searcher, first + i, searcher.scores + i * SCORED_ROWS, finite)
        first += taken


cdef int64_t search_rows(
    const TopK* task, int64_t first, int64_t last, int64_t start, int64_t stop, void* scratch
) noexcept nogil:
    cdef Searcher searcher
    cdef int64_t status, padded_dim = task.queries.padded_dim, most = SCORED_ROWS
    cdef bint as_stored = last - first == 1 and not task.cosine
    memset(&searcher, 0, sizeof(searcher))
    searcher.task, searcher.lengths_trusted = task, True
    searcher.spare_row, searcher.unpacked = <float*>scratch, <float*>scratch + padded_dim
    searcher.block.rows = searcher.addresses
    searcher.block.upcoming = searcher.upcoming
    searcher.block.reach = task.table.row_bytes if is_large(&task.table) else 0
    searcher.block.dim, searcher.block.format = task.table.dim, task.table.format
    if not as_stored:
        most = min(most, max(1, UNPACKED_BYTES // (4 * padded_dim * LANES)) * LANES)
        memset(searcher.unpacked, 0, most * 4 * padded_dim)  # unpacking leaves each row's padding alone
    while start < stop:
        start = take_rows(&searcher, start, stop, most)
        if searcher.block.count == 0:
            break
        if as_stored:
            status = dot_stored(searcher.scores, &searcher.block, queries_from(task.queries, first))
        else:
            status = unpack_block(&searcher)
        if status < 0:
            return status
        if as_stored:
            offer_dots(&searcher, first, searcher.scores, status)
        else:
            search_unpacked(&searcher, first, last)
    return 0
