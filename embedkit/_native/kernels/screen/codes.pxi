# Turning queries and blocks of rows into small integers, and measuring the errors that bounds.pxi needs.
#
#     a query:  code = round(value * gain),  signed, with the largest magnitude at the top of the range
#     a row:    value = (code - top / 2) * scale + error,  unsigned
#
# Rows come unpacked to float32 and padded with zeros, like the queries. A query's padding has code 0, so the codes in
# a row's padding do not matter.

cdef struct RowMeasures:  # of a block's rows
    float lengths[SCORED_ROWS]
    float largest[SCORED_ROWS]  # magnitudes, roughly
    float scales[SCORED_ROWS]
    float errors[SCORED_ROWS]  # the lengths of the errors at those scales


cdef struct Unpacked:  # a block of rows
    const float* values  # SCORED_ROWS rows, of which those beyond `count` hold anything
    int64_t count
    int64_t dim
    int64_t padded_dim


cdef void encode_query(CodedQuery* query, char* codes, const TopK* task, int64_t number, Coding coding) noexcept nogil:
    cdef const float* values = queries_from(task.queries, number).data
    cdef vec totals[4]
    cdef vec folded[LANES >> 2]
    cdef float sums[LANES]
    cdef vec some, rounded, top = vsplat(0)
    cdef int64_t i, vectors = vectors_in(task.table.dim)
    for i in range(vectors):
        some = vload_f32(values + i * LANES)
        top = vmax(top, vmax(some, vsub(vsplat(0), some)))
    cdef float largest = vmax_across(top)
    cdef bint in_range = LEAST_SCREENED_QUERY <= largest <= MOST_SCREENED_QUERY
    cdef float gain = coding.query_top / largest if in_range else 0
    for i in range(4):
        totals[i] = vsplat(0)
    for i in range(vectors):
        some = vmul(vload_f32(values + i * LANES), vsplat(gain))
        rounded = vrint(some)
        vstore_i8(codes + i * LANES, rounded)
        totals[0] = vadd(totals[0], rounded)
        totals[1] = add_terms(totals[1], some, some, False)
        totals[2] = add_terms(totals[2], some, rounded, True)
    folded[0] = vfold_four(totals)
    sum_folded(sums, folded, 4)
    query.number, query.gain = number, gain if in_range else NAN
    query.first_total = -(coding.row_top * <int64_t>sums[0] >> 1)
    measure_query(query, sums[1], sums[2], coding, task.bound_factor)


cdef inline void sum_to_lengths(float* lengths, vec* folded, int64_t count) noexcept nogil:
    cdef int64_t i
    sum_folded(lengths, folded, count)
    for i in range(vectors_in(count)):
        vstore_f32(lengths + i * LANES, vsqrt(vload_f32(lengths + i * LANES)))


cdef void measure_rows(RowMeasures* measures, Unpacked block) noexcept nogil:
    """Fill `lengths` and `largest`."""
    cdef vec folded[FOURS]
    cdef vec totals[4]
    cdef vec tops[4]
    cdef vec some
    cdef const float* values
    cdef int64_t four, i
    cdef int row
    for four in range((block.count + 3) // 4):
        values = block.values + 4 * four * block.padded_dim
        for row in range(4):
            totals[row] = tops[row] = vsplat(0)
        for i in range(vectors_in(block.dim)):
            for row in range(4):
                some = vload_f32(values + row * block.padded_dim + i * LANES)
                some = vmul(some, some)
                totals[row], tops[row] = vadd(totals[row], some), vmax(tops[row], some)
        folded[four] = vfold_four(totals)
        for row in range(4):
            measures.largest[4 * four + row] = vmax_across(tops[row])
    sum_to_lengths(measures.lengths, folded, block.count)
    for i in range(vectors_in(block.count)):
        vstore_f32(measures.largest + i * LANES, vsqrt(vload_f32(measures.largest + i * LANES)))


cdef inline vec scales_to_cover(vec largest, float share, Coding coding) noexcept nogil:
    """Scales at which the codes span this share of the rows' largest magnitudes. None is 0, so each has an inverse."""
    return vmul(vmax(largest, vsplat(TINY_LENGTH)), vsplat(2 * share / (coding.row_top + 1)))


cdef inline vec encode_columns(char* codes, const float* values, vec scale, vec inverse, float top) noexcept nogil:
    """Store LANES codes, and return their errors."""
    cdef vec some = vload_f32(values), middle = vsplat(top / 2)
    cdef vec rounded = vrint(vmin(vmax(vfma(some, inverse, middle), vsplat(0)), vsplat(top)))
    vstore_codes(codes, rounded, 8)
    return vfma(vsub(middle, rounded), scale, some)


cdef void encode_rows(char* codes, float* errors, const float* scales, Unpacked block, Coding coding) noexcept nogil:
    """Store a byte for each column, in rows of `padded_dim` bytes, and the length of each row's error."""
    cdef float inverses[SCORED_ROWS]
    cdef vec folded[FOURS]
    cdef vec totals[4]
    cdef vec scale, inverse, error, total
    cdef int64_t four, i, row, start, last = (vectors_in(block.dim) - 1) * LANES
    cdef mask in_row = vless(vload_f32(LANE_NUMBERS), vsplat(block.dim - last))
    cdef float top = coding.row_top
    for i in range(vectors_in(block.count)):
        vstore_f32(inverses + i * LANES, vdiv(vsplat(1), vload_f32(scales + i * LANES)))
    for four in range((block.count + 3) // 4):
        for row in range(4):
            scale, inverse = vsplat_f32(scales + 4 * four + row), vsplat_f32(inverses + 4 * four + row)
            start = (4 * four + row) * block.padded_dim
            total, i = vsplat(0), start
            while i < start + last:
                error = encode_columns(codes + i, block.values + i, scale, inverse, top)
                total = vfma(error, error, total)
                i += LANES
            error = vselect(in_row, encode_columns(codes + i, block.values + i, scale, inverse, top), vsplat(0))
            totals[row] = vfma(error, error, total)
        folded[four] = vfold_four(totals)
    sum_to_lengths(errors, folded, block.count)


cdef inline int64_t scan_blocks(
    const TopK* task, int64_t first, int64_t last, int64_t* start, int64_t stop, int64_t* blocks, void* scratch
) noexcept nogil:
    """Scan some blocks from `start` on, where bounds have pruned too little, and make the next such scan longer."""
    cdef int64_t begin = start[0]
    start[0] = min(stop, begin + blocks[0] * SCORED_ROWS)
    blocks[0] = min(2 * blocks[0], <int64_t>MOST_BLOCKS_SCANNED)
    return scan_rows(task, first, last, begin, start[0], scratch)
