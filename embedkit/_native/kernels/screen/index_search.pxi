# Searching an index's stored codes, one query at a time:
#
#     for each block of rows, from the longest:
#         if its rows are too short to reach the floor:  pass over it, or for dots stop               (bounds.pxi)
#         sum the codes' products, one row in each lane, and compare the bounds
#         if many rows reach the floor:  scan the next blocks instead                                 (search.pxi)
#         otherwise:                     prefetch those rows, and score them in full a little later
#
# The time goes on waiting for memory, so the codes are read as four streams, and no candidate is waited for.

cdef enum:
    BLOCK_VECTORS = SCORED_ROWS // LANES


cdef struct Candidates:  # found after those in the searcher's block, whose rows have been prefetched
    int64_t places[SCORED_ROWS]
    int64_t count
    int64_t blocks_waited


cdef inline uint64_t beaten_in_block(
    const char* records, int64_t plane_bytes, int64_t eights, const CodedQuery* query, const char* query_codes,
    bint byte_dot,
) noexcept nogil:
    """A bit for each row whose bound is below the query's floor."""
    cdef ints totals[BLOCK_VECTORS]
    cdef ints codes, first_codes, last_codes
    cdef const char* factors
    cdef vec bound
    cdef uint64_t beaten = 0
    cdef int64_t eight
    cdef int i
    for i in range(BLOCK_VECTORS):
        totals[i] = isplat(&query.first_total)
    for eight in range(eights):
        first_codes, last_codes = isplat(query_codes + 8 * eight), isplat(query_codes + 8 * eight + 4)
        for i in range(PLANES):
            prefetch_far(<uintptr_t>records + i * plane_bytes + CODES_AHEAD)
        for i in range(BLOCK_VECTORS):
            codes = iload(records + i * LANES // PLANE_ROWS * plane_bytes + i * LANES % PLANE_ROWS * 4)
            totals[i] = idot_eight(
                totals[i], ilow_halves(codes), first_codes, ihigh_halves(codes), last_codes, byte_dot
            )
        records += CACHE_LINE
    for i in range(PLANES):
        prefetch_far(<uintptr_t>records + i * plane_bytes + CODES_AHEAD)
    for i in range(BLOCK_VECTORS):
        factors = records + i * LANES // PLANE_ROWS * plane_bytes + i * LANES % PLANE_ROWS * 2
        bound = vmul(vload_bf16(factors + 2 * PLANE_ROWS), vsplat(query.reach))
        bound = vfma(vfrom_ints(totals[i]), vload_bf16(factors), bound)
        beaten |= <uint64_t>vbits(vless(bound, vsplat(query.floor))) << i * LANES
    return beaten


cdef uint64_t contenders_in_block(
    const TopK* task, int64_t start, const CodedQuery* query, const char* query_codes
) noexcept nogil:
    """A bit for each allowed row, of the block from `start` on, whose bound reaches the query's floor."""
    cdef const char* records = task.index.planes + start // SCORED_ROWS * record_bytes(task.table.dim)
    cdef int64_t row, eights = eights_in(task.table.dim)
    cdef uint64_t beaten
    if HAS_BYTE_DOT and task.byte_dot:
        beaten = beaten_in_block(records, task.index.plane_bytes, eights, query, query_codes, True)
    else:
        beaten = beaten_in_block(records, task.index.plane_bytes, eights, query, query_codes, False)
    cdef uint64_t contenders = ~beaten & lowest_bits(min(task.table.count - start, <int64_t>SCORED_ROWS))
    cdef uint64_t unchecked = contenders
    cdef const char* allowed = task.allowed
    if task.allowed_by_query != NULL:
        allowed = task.allowed_by_query + query.number * task.allowed_stride
    while unchecked and allowed != NULL:
        row = lowest_set_bit(unchecked)
        unchecked &= unchecked - 1
        contenders ^= <uint64_t>(allowed[row_number(task, start + row)] == 0) << row
    return contenders


cdef inline void add_candidates(Candidates* fresh, const TopK* task, int64_t start, uint64_t contenders) noexcept nogil:
    while contenders:
        fresh.places[fresh.count] = start + lowest_set_bit(contenders)
        prefetch_far(<uintptr_t>(task.listed + fresh.places[fresh.count]))
        contenders &= contenders - 1
        fresh.count += 1


cdef int64_t score_candidates(Searcher* searcher, Candidates* fresh, int64_t query) noexcept nogil:
    """Score and count the searcher's block, and make the fresh candidates the next one."""
    cdef int64_t scored = searcher.block.count
    if scored:
        search_stored(searcher, query)  # the index could not have been built for a format without a kernel
    memcpy(searcher.places, fresh.places, 8 * fresh.count)
    locate_rows(searcher, fresh.count)
    fresh.count = fresh.blocks_waited = 0
    return scored


cdef int64_t search_codes(const TopK* task, int64_t number, int64_t start, int64_t stop, void* scratch) noexcept nogil:
    cdef char* query_codes = <char*>scratch + screen_scratch(task.queries, 1).query_codes
    cdef Coding coding = index_coding(task.table.dim)
    cdef CodedQuery query
    cdef Searcher searcher
    cdef Candidates fresh
    cdef LengthRange lengths
    cdef uint64_t contenders
    cdef int64_t scored = 0, blocks_to_scan = 1
    encode_query(&query, query_codes, task, number, coding)
    start_searcher(&searcher, task, scratch)
    fresh.count = fresh.blocks_waited = 0
    while start < stop:
        lengths = task.index.lengths[start // SCORED_ROWS]
        query.floor = floor_of(&query, worst_kept(task, number), lengths.shortest, lengths.longest, task.metric, coding)
        if query.length * lengths.longest < query.floor:
            if task.metric == DOT and query.length * lengths.longest_onward < query.floor:
                break
            start += SCORED_ROWS
            continue
        contenders = contenders_in_block(task, start, &query, query_codes)
        if contenders and set_bits(contenders) > MOST_CANDIDATES_IN_A_BLOCK:
            scored += scan_blocks(task, number, number + 1, &start, stop, &blocks_to_scan, scratch)
            continue
        add_candidates(&fresh, task, start, contenders)
        fresh.blocks_waited += 1
        if fresh.count >= CANDIDATES_SCORED_TOGETHER or fresh.blocks_waited == MOST_BLOCKS_WAITED:
            scored += score_candidates(&searcher, &fresh, number)
        start, blocks_to_scan = start + SCORED_ROWS, 1
    while fresh.count or searcher.block.count:
        scored += score_candidates(&searcher, &fresh, number)
    return scored


cdef int64_t search_index(
    const TopK* task, int64_t first, int64_t last, int64_t start, int64_t stop, void* scratch
) noexcept nogil:
    cdef int64_t number, scored = 0
    for number in range(first, last):
        scored += search_codes(task, number, start, stop, scratch)
    return scored
