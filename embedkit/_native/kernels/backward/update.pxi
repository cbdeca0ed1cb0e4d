# The second half of a backward pass, which cannot fail. For each block of a collected gradient's distinct rows:
#
#     for each row:  prefetch a later row and its state;  g = the sum of its terms' weight * source, in registers
#     work out the rows' rates, a vector of them at a time
#     for each row:  apply the optimizer's rule, once; a 16-bit row goes through float32   (rounding.pxi)
#
# The length of a sum is hard to predict. In a loop of their own, the other steps do not wait for those branches.
#
# A row belongs to one thread, and its terms are in a fixed order, so the thread count cannot change a result.
# As in a lookup, a long sum is made in pieces, which are added up in float64.

cdef enum:
    ROWS_AHEAD = 24


cdef inline void sum_columns(
    float* total, const Term* terms, int64_t count, const float* sources, int64_t pitch, int vectors
) noexcept nogil:
    cdef vec totals[8]
    cdef vec weight
    cdef const float* source
    cdef int64_t i
    cdef int k
    for k in range(vectors):
        totals[k] = vsplat(0)
    for i in range(count):
        for k in range((vectors * VECTOR_BYTES + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(<uintptr_t>sources + 4 * pitch * terms[i + TERMS_AHEAD].source + k * CACHE_LINE)
        source, weight = sources + terms[i].source * pitch, vsplat_f32(&terms[i].weight)
        for k in range(vectors):
            totals[k] = vfma(vload_f32(source + k * LANES), weight, totals[k])
    for k in range(vectors):
        vstore_f32(total + k * LANES, totals[k])


cdef inline void sum_terms(
    float* total, const Term* terms, int64_t count, const float* sources, int64_t dim
) noexcept nogil:
    cdef int64_t at = 0, pitch = source_pitch(dim), vectors = vectors_in(dim)
    while vectors >= 8:
        sum_columns(total + at, terms, count, sources + at, pitch, 8)
        at, vectors = at + 8 * LANES, vectors - 8
    if vectors & 4:
        sum_columns(total + at, terms, count, sources + at, pitch, 4)
        at += 4 * LANES
    if vectors & 2:
        sum_columns(total + at, terms, count, sources + at, pitch, 2)
        at += 2 * LANES
    if vectors & 1:
        sum_columns(total + at, terms, count, sources + at, pitch, 1)


cdef void sum_many_terms(
    float* total, double* long_total, const Term* terms, int64_t count, const float* sources, int64_t dim
) noexcept nogil:
    cdef int64_t column, done = 0
    memset(long_total, 0, 8 * dim)
    while done < count:
        sum_terms(total, terms + done, min(<int64_t>MOST_CHECKED, count - done), sources, dim)
        for column in range(dim):
            long_total[column] += total[column]
        done += MOST_CHECKED
    for column in range(dim):
        total[column] = <float>long_total[column]


cdef struct Step:  # one row's update. Each pointer is to float32 columns
    char* values
    char* state[2]
    const float* grad
    vec rate  # negative
    RowEnd end


cdef inline vec load_at(const char* row, int64_t k, const Step* step, bint last) noexcept nogil:
    return load_end(row, step.end, FLOAT32) if last else vload_f32(row + k * VECTOR_BYTES)


cdef inline void store_at(char* row, int64_t k, vec values, const Step* step, bint last) noexcept nogil:
    if last:
        store_end(row, step.end, values, FLOAT32)
    else:
        vstore_f32(row + k * VECTOR_BYTES, values)


cdef inline void step_vector(const Step* step, const Update* update, int64_t k, int rule, bint last) noexcept nogil:
    """`last` is for the partial vector of a ragged row. An overlapping one would update some columns twice."""
    cdef vec grad = vload_f32(step.grad + k * LANES), direction = grad, mean, squares
    if rule == ADAGRAD:
        squares = vfma(grad, grad, load_at(step.state[0], k, step, last))
        store_at(step.state[0], k, squares, step, last)
        direction = vdiv(grad, vadd(vsqrt(squares), vsplat(update.eps)))
    elif rule == ADAM:
        mean = vmul(vsplat(update.betas[0]), load_at(step.state[0], k, step, last))
        mean = vfma(vsplat(update.one_minus_betas[0]), grad, mean)
        squares = vmul(vsplat(update.betas[1]), load_at(step.state[1], k, step, last))
        squares = vfma(vmul(vsplat(update.one_minus_betas[1]), grad), grad, squares)
        store_at(step.state[0], k, mean, step, last)
        store_at(step.state[1], k, squares, step, last)
        direction = vdiv(mean, vadd(vsqrt(squares), vsplat(update.eps)))
    cdef vec decayed = vmul(vsplat(update.keep), load_at(step.values, k, step, last))
    store_at(step.values, k, vfma(step.rate, direction, decayed), step, last)


cdef inline int states_of(int rule) noexcept nogil:
    return 2 if rule == ADAM else 1 if rule == ADAGRAD or rule == ROWWISE_ADAGRAD else 0


cdef inline void prefetch_row_and_state(const Rows* table, const Update* update, uint64_t row, int rule) noexcept nogil:
    cdef int which
    prefetch_columns(address_of(table, row), table.dim, table.format)
    if rule == ROWWISE_ADAGRAD:
        prefetch_far(<uintptr_t>update.state[0] + 4 * row)
        return
    for which in range(states_of(rule)):
        prefetch_columns(<uintptr_t>update.state[which] + 4 * row * table.dim, table.dim, FLOAT32)


cdef inline void bring_near(const Rows* table, uint64_t row) noexcept nogil:
    """From the L2 cache, where the earlier prefetch left the row, into the L1 while its block is being summed."""
    cdef int64_t line, size = min(table.row_bytes, <int64_t>MOST_PREFETCHED_BYTES)
    for line in range((size + CACHE_LINE - 1) // CACHE_LINE):
        prefetch(address_of(table, row) + line * CACHE_LINE)


cdef void write_rounded(const Rows* table, int64_t row, float* values, uint64_t seed) noexcept nogil:
    cdef Rows source = one_row(values, table.dim, FLOAT32)
    cdef Rows target = one_row(<void*>address_of(table, row), table.dim, table.format)
    # Whole vectors, so that the loop needs no tail.
    if table.format == FLOAT16:
        round_stochastically(values, source_pitch(table.dim), row_noise(seed, row), FLOAT16)
    else:
        round_stochastically(values, source_pitch(table.dim), row_noise(seed, row), BFLOAT16)
    convert(&source, &target)


cdef inline void find_rowwise_rates(
    float* rates, const Update* update, const int64_t* rows, int64_t count, const float* grads, int64_t dim
) noexcept nogil:
    """Also adds each row's mean square to its state."""
    cdef vec folded[UPDATED_ROWS >> 2]
    cdef vec squares[4]
    cdef vec values
    cdef int64_t four, i, k, pitch = source_pitch(dim)
    for four in range((count + 3) // 4):
        for i in range(4):
            squares[i] = vsplat(0)
        for k in range(vectors_in(dim)):
            for i in range(4):
                values = vload_f32(grads + (4 * four + i) * pitch + k * LANES)
                squares[i] = vfma(values, values, squares[i])
        folded[four] = vfold_four(squares)
    sum_folded(rates, folded, count)
    for i in range(count):
        update.state[0][rows[i]] += rates[i] / dim
        rates[i] = update.state[0][rows[i]]
    for k in range(vectors_in(count)):
        values = vadd(vsqrt(vload_f32(rates + k * LANES)), vsplat(update.eps))
        vstore_f32(rates + k * LANES, vdiv(vsplat(update.rate), values))


cdef inline void step_row(
    const Rows* table, const Update* update, int64_t row, const float* grad, float rate, float* widened, int rule
) noexcept nogil:
    cdef int64_t k, dim = table.dim
    cdef Step step
    step.values, step.grad, step.rate = <char*>address_of(table, row), grad, vsplat(-rate)
    step.end = row_end(dim, FLOAT32, True)
    if table.format != FLOAT32:
        read_row(widened, table, row)
        step.values = <char*>widened
    if rule != ROWWISE_ADAGRAD:
        for k in range(states_of(rule)):
            step.state[k] = <char*>(update.state[k] + row * dim)
    for k in range(dim // LANES):
        step_vector(&step, update, k, rule, False)
    if dim % LANES:
        step_vector(&step, update, dim // LANES, rule, True)
    if table.format != FLOAT32:
        write_rounded(table, row, widened, update.noise)


cdef inline void sum_row(float* total, const Gradient* gradient, int64_t j, double* long_total) noexcept nogil:
    cdef const Term* terms = gradient.terms + gradient.starts[j]
    cdef int64_t count = gradient.starts[j + 1] - gradient.starts[j]
    prefetch_far(<uintptr_t>(terms + 12 * TERMS_AHEAD))
    if unlikely(count > MOST_CHECKED):
        sum_many_terms(total, long_total, terms, count, gradient.sources, gradient.table.dim)
    else:
        sum_terms(total, terms, count, gradient.sources, gradient.table.dim)


cdef void add_penalty(float* grad, const Rows* table, int64_t row, float l2, float* widened) noexcept nogil:
    cdef int64_t column
    read_row(widened, table, row)
    for column in range(table.dim):
        grad[column] += l2 * widened[column]


cdef inline int64_t update_rows(
    const Gradient* shared_gradient, const Update* shared_update, int64_t first, int64_t last, float* scratch, int rule
) noexcept nogil:
    # Local copies, which stores to the table cannot alias.
    cdef Gradient gradient = shared_gradient[0]
    cdef Update update = shared_update[0]
    cdef int64_t i, j, count, dim = gradient.table.dim, pitch = source_pitch(dim)
    cdef float* widened = scratch + UPDATED_ROWS * pitch
    cdef float rates[UPDATED_ROWS]
    cdef int64_t rows[UPDATED_ROWS]
    memset(scratch, 0, backward_scratch_bytes(dim))
    if rule != WRITE_OUT:
        for j in range(first, min(last, first + ROWS_AHEAD)):
            prefetch_row_and_state(&gradient.table, &update, gradient.rows[j], rule)
    while first < last:
        count = min(<int64_t>UPDATED_ROWS, last - first)
        for i in range(count):
            if rule != WRITE_OUT and first + i + ROWS_AHEAD < last:
                prefetch_row_and_state(&gradient.table, &update, gradient.rows[first + i + ROWS_AHEAD], rule)
            rows[i], rates[i] = gradient.rows[first + i], update.rate
            if rule != WRITE_OUT:
                bring_near(&gradient.table, rows[i])
            sum_row(scratch + i * pitch, &gradient, first + i, <double*>(widened + pitch))
            if rule != WRITE_OUT and update.l2:
                add_penalty(scratch + i * pitch, &gradient.table, rows[i], update.l2, widened)
        if rule == ROWWISE_ADAGRAD:
            find_rowwise_rates(rates, &update, rows, count, scratch, dim)
        for i in range(count):
            if rule == WRITE_OUT:
                update.rows[gradient.rows_before + first + i] = rows[i]
                memcpy(update.state[0] + (gradient.rows_before + first + i) * dim, scratch + i * pitch, 4 * dim)
            else:
                step_row(&gradient.table, &update, rows[i], scratch + i * pitch, rates[i], widened, rule)
        first += count
    return 0


cdef int64_t assign_rows(
    const Gradient* gradient, const Update* update, int64_t first, int64_t last, float* widened
) noexcept nogil:
    """Store the values that an optimizer outside the kernels has worked out."""
    cdef const Rows* table = &gradient.table
    cdef const float* values = update.state[0] + gradient.rows_before * table.dim
    cdef int64_t j
    memset(widened, 0, 4 * source_pitch(table.dim))
    for j in range(first, last):
        if table.format == FLOAT32:
            memcpy(<void*>address_of(table, gradient.rows[j]), values + j * table.dim, 4 * table.dim)
        else:
            memcpy(widened, values + j * table.dim, 4 * table.dim)
            write_rounded(table, gradient.rows[j], widened, update.noise)
    return 0


cdef int64_t update(
    const Gradient* gradient, const Update* how, int64_t first, int64_t last, void* scratch
) noexcept nogil:
    if how.rule == WRITE_OUT:
        return update_rows(gradient, how, first, last, <float*>scratch, WRITE_OUT)
    if gradient.table.format not in (FLOAT32, FLOAT16, BFLOAT16):
        return NO_KERNEL
    if how.rule == ASSIGN:
        return assign_rows(gradient, how, first, last, <float*>scratch)
    if how.rule == SGD:
        return update_rows(gradient, how, first, last, <float*>scratch, SGD)
    if how.rule == ADAGRAD:
        return update_rows(gradient, how, first, last, <float*>scratch, ADAGRAD)
    if how.rule == ROWWISE_ADAGRAD:
        return update_rows(gradient, how, first, last, <float*>scratch, ROWWISE_ADAGRAD)
    if how.rule == ADAM:
        return update_rows(gradient, how, first, last, <float*>scratch, ADAM)
    return NO_KERNEL
