# The dot products of a block of up to SCORED_ROWS rows with one query, or with a few at once:
#
#     for each four rows:
#         for each vector of columns:  totals[query, row] += the row's values * the query's      (in registers)
#         fold the four rows' totals into one vector
#     add up the lanes of the folded vectors, for LANES rows at a time
#
# Codes are turned into the very values that `unpack` gives before they are multiplied. It would be quicker to take
# scale * sum(codes * query) + bias * sum(query), but those two terms can cancel and leave mostly rounding error.
#
# For L2 each term is a squared difference instead of a product. Expanding that square would cancel in the same way,
# for rows that lie close together and far from the origin.
#
# Every pair of a row and a query goes through the same operations in the same order, wherever it lies in a block and
# whether or not the row was unpacked first. So a score depends on nothing but its row and its query.

cdef enum:
    FOURS = SCORED_ROWS >> 2  # in a block
    QUERY_TILE = LANES >> 2  # queries whose totals, for four rows each, take half of the registers


cdef struct ScoredBlock:
    const uintptr_t* rows  # filled up to a multiple of four, with any of the table's rows
    const uintptr_t* upcoming  # upcoming[i] is the row to prefetch while rows[i] is read
    int64_t reach  # how many of that row's bytes to prefetch, which may be none
    int64_t count  # from 1 to SCORED_ROWS
    int64_t dim
    int format


cdef inline vec load_values(const char* p, Factors factors, int format) noexcept nogil:
    """int4 columns come in the lane order of `vdecode_u4`."""
    if format == INT4:
        return vdecode_u4(p, factors.scale, factors.bias)
    return unpacked(load(p, format), factors, format)


cdef inline vec add_terms(vec totals, vec values, vec columns, bint distances) noexcept nogil:
    if distances:
        values = vsub(values, columns)
        return vfma(values, values, totals)
    return vfma(values, columns, totals)


cdef inline void dot_four_rows(
    vec* totals, vec* squares, const uintptr_t* rows, int64_t dim, Queries queries, int query_count, int format,
    bint distances,
) noexcept nogil:
    """totals[4 * query + row] gets that pair's terms, and squares[row], unless NULL, the row's squares."""
    cdef Factors factors[4]
    cdef vec columns[QUERY_TILE]
    cdef vec values
    cdef mask in_row
    cdef RowEnd end
    cdef int64_t k, whole = dim // LANES
    cdef int row, query
    for row in range(4):
        factors[row] = load_factors(<const char*>rows[row], bytes_of(dim, format), format)
        for query in range(query_count):
            totals[4 * query + row] = vsplat(0)
        if squares:
            squares[row] = vsplat(0)
    for k in range(whole):
        for query in range(query_count):
            columns[query] = vload_f32(queries.data + query * queries.padded_dim + k * LANES)
            if format == INT4:
                columns[query] = vto_decoded_order(columns[query])
        for row in range(4):
            values = load_values(<const char*>rows[row] + k * vector_bytes(format), factors[row], format)
            for query in range(query_count):
                totals[4 * query + row] = add_terms(totals[4 * query + row], values, columns[query], distances)
            if squares:
                squares[row] = vfma(values, values, squares[row])
    if format == INT4:  # stored rows meet one query at a time
        for row in range(4):
            totals[row] = vfrom_decoded_order(totals[row])
            if squares:
                squares[row] = vfrom_decoded_order(squares[row])
    if query_count == 1 and dim % LANES:  # several queries only meet unpacked rows, which are padded as they are
        end = row_end(dim, format, True)
        in_row = vless(vload_f32(LANE_NUMBERS), vsplat(dim % LANES))
        for row in range(4):
            values = unpacked(load_end(<const char*>rows[row], end, format), factors[row], format)
            if has_bias(format):  # which is what a missing code stands for
                values = vselect(in_row, values, vsplat(0))
            totals[row] = add_terms(totals[row], values, vload_f32(queries.data + whole * LANES), distances)
            if squares:
                squares[row] = vfma(values, values, squares[row])


cdef inline bint sum_folded(float* sums, vec* folded, int64_t count) noexcept nogil:
    """Writes whole vectors. Returns True only if every sum is finite."""
    cdef vec some, every = vsplat(0)
    cdef int64_t i
    for i in range((count + 3) // 4, vectors_in(count) * (LANES // 4)):
        folded[i] = vsplat(0)
    for i in range(vectors_in(count)):
        some = vsum_folded(folded + i * (LANES // 4))
        vstore_f32(sums + i * LANES, some)
        every = vadd(every, some)
    return vall(vequal(vsub(every, every), vsplat(0)))


cdef inline void fold_stored(
    vec* folded, vec* folded_squares, ScoredBlock block, Queries query, int format, int metric
) noexcept nogil:
    cdef vec totals[4]
    cdef vec squares[4]
    cdef int64_t four, offset
    cdef int row
    for four in range((block.count + 3) // 4):
        offset = 0
        while offset < block.reach:
            for row in range(4):
                prefetch_far(block.upcoming[4 * four + row] + offset)
            offset += CACHE_LINE
        dot_four_rows(
            totals, &squares[0] if metric == COSINE else NULL, block.rows + 4 * four, block.dim, query, 1, format,
            metric == L2,
        )
        folded[four] = vfold_four(totals)
        if metric == COSINE:
            folded_squares[four] = vfold_four(squares)


cdef bint dot_stored_as(
    Tag* tag, float* dots, float* squares, const ScoredBlock* block, Queries query, int metric
) noexcept nogil:
    cdef vec folded[FOURS]
    cdef vec folded_squares[FOURS]
    if metric == COSINE:
        fold_stored(folded, folded_squares, block[0], query, format_of(tag), COSINE)
        sum_folded(squares, folded_squares, block.count)
    elif metric == L2:
        fold_stored(folded, NULL, block[0], query, format_of(tag), L2)
    else:
        fold_stored(folded, NULL, block[0], query, format_of(tag), DOT)
    return sum_folded(dots, folded, block.count)


cdef int dot_stored(float* dots, float* squares, const ScoredBlock* block, Queries query, int metric) noexcept nogil:
    """One query's dots with rows as they are stored, or squared distances for L2. COSINE also fills `squares`.

    Returns whether all of `dots` are surely finite, or NO_KERNEL.
    """
    if block.format == FLOAT32:
        return dot_stored_as(<Float32*>NULL, dots, squares, block, query, metric)
    if block.format == FLOAT16:
        return dot_stored_as(<Float16*>NULL, dots, squares, block, query, metric)
    if block.format == BFLOAT16:
        return dot_stored_as(<BFloat16*>NULL, dots, squares, block, query, metric)
    if block.format == INT8:
        return dot_stored_as(<Int8*>NULL, dots, squares, block, query, metric)
    if block.format == INT4:
        return dot_stored_as(<Int4*>NULL, dots, squares, block, query, metric)
    if block.format == INT2:
        return dot_stored_as(<Int2*>NULL, dots, squares, block, query, metric)
    if block.format == INT8_COMPACT:
        return dot_stored_as(<Int8Compact*>NULL, dots, squares, block, query, metric)
    return NO_KERNEL


cdef inline bint dot_unpacked(
    float* dots, const float* values, int64_t count, Queries queries, int query_count, bint distances
) noexcept nogil:
    """dots[query * SCORED_ROWS + row], for rows laid out like the queries. Returns whether all are surely finite."""
    cdef vec folded[QUERY_TILE][FOURS]
    cdef vec totals[4 * QUERY_TILE]
    cdef uintptr_t rows[4]
    cdef int64_t four, dim = vectors_in(queries.padded_dim) * LANES
    cdef int row, query
    cdef bint finite = True
    for four in range((count + 3) // 4):
        for row in range(4):
            rows[row] = <uintptr_t>(values + (4 * four + row) * queries.padded_dim)
        dot_four_rows(totals, NULL, rows, dim, queries, query_count, FLOAT32, distances)
        for query in range(query_count):
            folded[query][four] = vfold_four(totals + 4 * query)
    for query in range(query_count):
        finite &= sum_folded(dots + query * SCORED_ROWS, folded[query], count)
    return finite


cdef inline Queries queries_from(Queries queries, int64_t first) noexcept nogil:
    queries.data += first * queries.padded_dim
    return queries


cdef inline int64_t unpack_rows(
    float* values, int64_t padded_dim, const Rows* table, uintptr_t first, int64_t count
) noexcept nogil:
    """`count` neighbouring rows, from the address of the first."""
    cdef Rows source = table[0], target = Rows(
        data=<char*>values, count=count, dim=table.dim, stride=4 * padded_dim, row_bytes=4 * table.dim, format=FLOAT32
    )
    source.data, source.count = <char*>first, count
    return convert(&source, &target)
