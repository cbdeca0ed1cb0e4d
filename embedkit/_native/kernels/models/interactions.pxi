# A factorization machine's logit, from each feature's factors v and weight w:
#
#     logit = Σ w + the dot products of all pairs of features
#
# Each feature is multiplied by the sum of those before it. The usual (Σ v)² - Σ v² would cancel.
# The gradient of a feature's factors is the sum of the other features' factors, and that of its weight is one.

cdef inline void interact_in_sample(const Interactions* task, int64_t sample, RowEnd end, float* sums) noexcept nogil:
    cdef int64_t feature, k, dim = task.dim, whole = dim // LANES, step = 4 * (dim + 1)
    cdef const char* pooled = <const char*>address_of(&task.pooled, sample)
    cdef const char* factors
    cdef char* grad
    cdef vec values, total, slope, pairs = vsplat(0)
    cdef float logit = 0
    for k in range(vectors_in(dim)):
        total = vsplat(0)
        for feature in range(task.count):
            factors = pooled + feature * step
            values = vload_f32(factors + k * VECTOR_BYTES) if k < whole else load_end(factors, end, FLOAT32)
            pairs, total = vfma(values, total, pairs), vadd(total, values)
        vstore_f32(sums + k * LANES, total)
    if task.slopes == NULL:
        for feature in range(task.count):
            logit += f32_at(pooled + feature * step + 4 * dim)
        task.logits[sample] = logit + sum_of_lanes(pairs)
        return
    slope = vsplat(task.slopes[sample])
    for feature in range(task.count):
        factors, grad = pooled + feature * step, <char*>address_of(&task.grad, sample) + feature * step
        for k in range(whole):
            values = vsub(vload_f32(sums + k * LANES), vload_f32(factors + k * VECTOR_BYTES))
            vstore_f32(grad + k * VECTOR_BYTES, vmul(slope, values))
        if dim % LANES:
            values = vsub(vload_f32(sums + whole * LANES), load_end(factors, end, FLOAT32))
            store_end(grad, end, vmul(slope, values), FLOAT32)
        memcpy(grad + 4 * dim, task.slopes + sample, 4)


cdef void interact(const Interactions* shared_task, int64_t first, int64_t last, void* scratch) noexcept nogil:
    cdef Interactions task = shared_task[0]  # a local copy, which stores to the results cannot alias
    cdef RowEnd end = row_end(task.dim, FLOAT32, True)
    cdef int64_t sample
    for sample in range(first, last):
        interact_in_sample(&task, sample, end, <float*>scratch)
