# Rows whose values are too large or too small for sums in float32. They are rare, and are worked out again in float64,
# where no product of two float32 values overflows or underflows.
#
# A dot that overflowed on its way is infinite or NaN, and so shows itself. A row whose length cannot be trusted is
# given a NaN for it, so that its cosines do the same.

cdef float LEAST_SQUARES = 2.0 ** -80  # above this, squares that underflowed are too small to matter


cdef double dot_in_float64(const float* a, const float* b, int64_t dim) noexcept nogil:
    cdef double total = 0
    cdef int64_t column
    for column in range(dim):
        total += <double>a[column] * b[column]
    return total


cdef float score_in_float64(const float* values, const float* query, int64_t dim, int metric) noexcept nogil:
    cdef double difference, total = 0
    cdef int64_t column
    if metric == L2:
        for column in range(dim):
            difference = <double>values[column] - query[column]
            total -= difference * difference
        return <float>total
    total = dot_in_float64(values, query, dim)
    return <float>(total / sqrt(dot_in_float64(values, values, dim)) if metric == COSINE else total)


cdef void mend_scores(
    float* scores, const ScoredBlock* block, const Rows* table, const float* query, int metric, float* values
) noexcept nogil:
    """Work out again each score that is not finite. `values` has room for one row."""
    cdef int64_t i
    for i in range(block.count):
        if not -FLT_MAX <= scores[i] <= FLT_MAX:
            unpack_rows(values, table.dim, table, block.rows[i], 1)
            scores[i] = score_in_float64(values, query, table.dim, metric)


cdef bint invert_lengths(
    float* inverses, const float* squares, const ScoredBlock* block, const Rows* table, float* values
) noexcept nogil:
    """1 / length for each row, or 0 for a zero row. Returns False if some row was given NaN."""
    cdef vec some
    cdef int64_t i
    cdef bint trusted = True, usual = True
    for i in range(vectors_in(block.count)):
        some = vload_f32(squares + i * LANES)
        usual &= vall(vless(vsplat(LEAST_SQUARES), some)) & vall(vless(some, vsplat(INFINITY)))
        vstore_f32(inverses + i * LANES, vdiv(vsplat(1), vsqrt(some)))
    if usual:
        return True
    for i in range(block.count):
        if not LEAST_SQUARES < squares[i] < INFINITY:
            unpack_rows(values, table.dim, table, block.rows[i], 1)
            inverses[i] = 0 if dot_in_float64(values, values, table.dim) == 0 else NAN
            trusted &= inverses[i] == 0
    return trusted
