# One side of implicit-feedback least squares. With the other side's rows y fixed, each row x solves
#
#     (G + λ + Σ e y yᵀ) x  =  λ prior + Σ (1 + e) y
#
# G is the Gram matrix of all the fixed rows. The sums are over the row's own pairs, whose confidence is 1 + e.
#
# It takes conjugate-gradient steps from the row's last value. In G's eigenbasis G is diagonal, so a step has no work in
# width², and that diagonal is so good a preconditioner that two steps are enough for an epoch. Each step is one pass
# over the pairs, in blocks that stay in the L1 cache: their dot products, and then the weighted sum of their rows.

cdef enum:
    PAIRS_AT_ONCE = 16
    PAIRS_AHEAD = 16  # between a fixed row's prefetch and its first use

cdef enum:  # what a pass over the pairs adds up, for the dot product d of each y with a vector
    RESIDUAL  # (1 + e - e d) y
    PRODUCT  # e d y
    CURVATURE  # only e d², which is all that the last step needs


cdef inline void add_weighted_columns(
    float* total, const uintptr_t* rows, const float* weights, int64_t count, int64_t at, int vectors
) noexcept nogil:
    cdef vec totals[8]
    cdef vec weight
    cdef int64_t i
    cdef int k
    for k in range(vectors):
        totals[k] = vload_f32(total + at + k * LANES)
    for i in range(count):
        weight = vsplat_f32(weights + i)
        for k in range(vectors):
            totals[k] = vfma(vload_f32(<const float*>rows[i] + at + k * LANES), weight, totals[k])
    for k in range(vectors):
        vstore_f32(total + at + k * LANES, totals[k])


cdef inline void add_weighted_rows(
    float* total, const uintptr_t* rows, const float* weights, int64_t count, int64_t vectors
) noexcept nogil:
    cdef int64_t at = 0
    while vectors >= 8:
        add_weighted_columns(total, rows, weights, count, at, 8)
        at, vectors = at + 8 * LANES, vectors - 8
    if vectors & 4:
        add_weighted_columns(total, rows, weights, count, at, 4)
        at += 4 * LANES
    if vectors & 2:
        add_weighted_columns(total, rows, weights, count, at, 2)
        at += 2 * LANES
    if vectors & 1:
        add_weighted_columns(total, rows, weights, count, at, 1)


cdef inline double pass_over_pairs(
    const Solve* task, int64_t start, int64_t stop, int64_t end, const float* vector, float* total, int kind
) noexcept nogil:
    """Returns the sum of e for a residual, and otherwise that of e d². Pairs before `end` may be prefetched."""
    cdef int64_t i, four, count, pitch = source_pitch(task.dim), vectors = vectors_in(task.dim), lines = pitch // 16
    cdef uintptr_t rows[PAIRS_AT_ONCE]
    cdef float dots[PAIRS_AT_ONCE]
    cdef vec folded[PAIRS_AT_ONCE >> 2]
    cdef vec products[4]
    cdef float extra, some
    cdef double result = 0
    while start < stop:
        count, some = min(stop - start, <int64_t>PAIRS_AT_ONCE), 0
        for i in range((count + 3) // 4 * 4):
            rows[i] = <uintptr_t>(task.fixed + task.others[start + min(i, count - 1)] * pitch)
        for four in range((count + 3) // 4):
            if kind == RESIDUAL:
                for i in range(4 * four, min(4 * four + 4, count, end - start - PAIRS_AHEAD)):
                    prefetch_row(<uintptr_t>(task.fixed + task.others[start + i + PAIRS_AHEAD] * pitch), lines, False)
            dot_four_rows(products, NULL, rows + 4 * four, vectors * LANES, Queries(vector, pitch), 1, FLOAT32, False)
            folded[four] = vfold_four(products)
        sum_folded(dots, folded, count)
        for i in range(count):
            extra = task.extras[start + i]
            some += extra if kind == RESIDUAL else extra * dots[i] * dots[i]
            dots[i] = 1 + extra - extra * dots[i] if kind == RESIDUAL else extra * dots[i]
        if kind != CURVATURE:
            add_weighted_rows(total, rows, dots, count, vectors)
        start, result = start + count, result + some
    return result


cdef inline void times_gram_and_ridge(float* out, const Solve* task, const float* vector, float sign) noexcept nogil:
    """out = sign (G + λ) vector"""
    cdef int64_t i, k, count, first = 0, pitch = source_pitch(task.dim), vectors = vectors_in(task.dim)
    cdef uintptr_t rows[PAIRS_AT_ONCE]
    cdef float weights[PAIRS_AT_ONCE]
    cdef vec factor = vsplat(task.regularization)
    for k in range(vectors):
        if task.gram == NULL:
            factor = vadd(vload_f32(task.diagonal + k * LANES), vsplat(task.regularization))
        vstore_f32(out + k * LANES, vmul(vmul(factor, vsplat(sign)), vload_f32(vector + k * LANES)))
    while task.gram != NULL and first < task.dim:
        count = min(task.dim - first, <int64_t>PAIRS_AT_ONCE)
        for i in range(count):
            rows[i], weights[i] = <uintptr_t>(task.gram + (first + i) * pitch), sign * vector[first + i]
        add_weighted_rows(out, rows, weights, count, vectors)
        first += count


cdef inline void add_multiple(float* total, const float* values, float factor, int64_t vectors) noexcept nogil:
    cdef int64_t k
    for k in range(vectors):
        vstore_f32(total + k * LANES, vfma(vsplat(factor), vload_f32(values + k * LANES), vload_f32(total + k * LANES)))


cdef inline void solve_row(const Solve* task, int64_t row, int64_t end, float* scratch) noexcept nogil:
    cdef int64_t k, dim = task.dim, pitch = source_pitch(dim), vectors = vectors_in(dim)
    cdef int64_t start = task.offsets[row], stop = task.offsets[row + 1]
    cdef float* solution = task.rows + row * pitch
    cdef float* residual = scratch
    cdef float* scaled = scratch + pitch  # the residual times the preconditioner
    cdef float* direction = scratch + 2 * pitch
    cdef float* product = scratch + 3 * pitch
    cdef float* preconditioner = scratch + 4 * pitch
    cdef float size, last_size = 1, least_size = 0, curvature
    cdef vec values
    cdef int step
    times_gram_and_ridge(residual, task, solution, -1)
    if task.priors != NULL:
        add_multiple(residual, task.priors + row * pitch, task.regularization, vectors)
    # On average, a fixed row's squares are the diagonal over the number of rows.
    size = 1 + task.inverse_population * <float>pass_over_pairs(task, start, stop, end, solution, residual, RESIDUAL)
    for k in range(vectors):
        values = vfma(vload_f32(task.diagonal + k * LANES), vsplat(size), vsplat(task.regularization))
        vstore_f32(preconditioner + k * LANES, vdiv(vsplat(1), values))
    for step in range(task.steps):
        for k in range(vectors):
            vstore_f32(scaled + k * LANES, vmul(vload_f32(residual + k * LANES), vload_f32(preconditioner + k * LANES)))
        size = padded_dot(residual, scaled, dim)
        if step == 0:
            least_size = max(size * task.tolerance, <float>1e-30)
        if not size > least_size:
            return
        for k in range(vectors):
            values = vload_f32(scaled + k * LANES)
            if step:
                values = vfma(vsplat(size / last_size), vload_f32(direction + k * LANES), values)
            vstore_f32(direction + k * LANES, values)
        times_gram_and_ridge(product, task, direction, 1)
        curvature, last_size = padded_dot(direction, product, dim), size
        if step == task.steps - 1:
            curvature += <float>pass_over_pairs(task, start, stop, end, direction, NULL, CURVATURE)
        else:
            curvature += <float>pass_over_pairs(task, start, stop, end, direction, product, PRODUCT)
            add_multiple(residual, product, -size / curvature, vectors)
        add_multiple(solution, direction, size / curvature, vectors)


cdef int64_t solve_rows(const Solve* shared_task, int64_t first, int64_t last, void* scratch) noexcept nogil:
    """A row without pairs takes no part, and becomes zeros."""
    cdef Solve task = shared_task[0]  # a local copy, which stores to the rows cannot alias
    cdef int64_t row, pair, pitch = source_pitch(task.dim), end = task.offsets[last]
    cdef bint outside = False
    for pair in range(task.offsets[first], end):
        outside |= <uint32_t>task.others[pair] >= <uint32_t>task.fixed_count
    if outside:
        return BAD_INPUT
    for row in range(first, last):
        if task.offsets[row] == task.offsets[row + 1]:
            memset(task.rows + row * pitch, 0, 4 * pitch)
        else:
            solve_row(&task, row, end, <float*>scratch)
    return 0
