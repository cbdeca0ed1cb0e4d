# Scoring given candidates:  out[i] = row ids[i] . the query of the bag that holds i
#
#     for each MOST_CHECKED ids:
#         check them                                               (ids.pxi)
#         for each block of them that lies within one bag:  dots   (dots.pxi)

cdef int64_t score_ids(
    const Rows* table, const Bags* bags, Queries queries, int64_t bag, int64_t start, int64_t stop, char* out,
    void* scratch,
) noexcept nogil:
    cdef const int64_t* offsets = <const int64_t*>bags.offsets
    cdef IdRule every_id = IdRule(padding_id=0, padded=False, skip_bad_ids=False)
    cdef CheckedIds checked
    cdef float dots[SCORED_ROWS]
    cdef uintptr_t rows[SCORED_ROWS]
    cdef ScoredBlock block
    cdef int64_t i, done, finite, ahead = ids_ahead(table)
    checked.skipped = 0
    block.rows = rows
    block.dim, block.format, block.reach = table.dim, table.format, 0
    if is_far(table):  # a row that does not start on a cache line can end in one more
        block.reach = table.row_bytes + (CACHE_LINE - 1 if (<uintptr_t>table.data | table.stride) % CACHE_LINE else 0)
    while start < stop:
        if not check_ids(&checked, table, every_id, bags, start, min(stop - start, <int64_t>MOST_CHECKED)):
            return BAD_INPUT
        done = 0
        while done < checked.count:
            while offsets[bag + 1] <= start:
                bag += 1
            block.count = min(<int64_t>SCORED_ROWS, checked.count - done, offsets[bag + 1] - start)
            for i in range((block.count + 3) // 4 * 4):
                rows[i] = checked.addresses[done + min(i, block.count - 1)]
            block.upcoming = checked.addresses + done + ahead - LEAD_SLACK  # keeps a last, short four in the array
            finite = dot_stored(dots, NULL, &block, queries_from(queries, bag), DOT)
            if finite < 0:
                return finite
            if not finite:
                mend_scores(dots, &block, table, queries_from(queries, bag).data, DOT, <float*>scratch)
            memcpy(out + 4 * start, dots, 4 * block.count)
            start, done = start + block.count, done + block.count
    return 0
