# Pooling rows that do not fit in registers: a few at a time are read from end to end, and folded into
# the output row. Passing over a bag once for each tile of columns is slower, as it fetches rows in pieces.

cdef enum:
    GROUP_ROWS = 4


cdef struct RowGroup:
    const char* rows[GROUP_ROWS]
    uintptr_t upcoming[GROUP_ROWS]
    vec scales[GROUP_ROWS]
    vec biases[GROUP_ROWS]  # in a sum, the first holds them all


cdef struct Sweep:  # constants, each set of which gets its own loop
    int rows
    int format
    bint maximum


cdef inline void load_group(RowGroup* group, const Run* run, int64_t i, Sweep sweep) noexcept nogil:
    cdef int g
    for g in range(sweep.rows):
        group.rows[g], group.upcoming[g] = <const char*>run.rows[i + g], run.upcoming[i + g]
        load_factors(&group.scales[g], &group.biases[g], run, i + g, sweep.format, True)
        if g and not sweep.maximum:
            group.biases[0] = vadd(group.biases[0], group.biases[g])


cdef inline void prefetch_group(const RowGroup* group, int64_t at, Sweep sweep) noexcept nogil:
    cdef int g
    for g in range(sweep.rows):
        prefetch(group.upcoming[g] + at)


cdef inline void fold(vec* totals, int vectors, const RowGroup* group, int64_t at, Sweep sweep) noexcept nogil:
    """Fold some vectors of each row into `totals`."""
    cdef const char* p
    cdef int g, k
    for g in range(sweep.rows):
        for k in range(vectors):
            p = group.rows[g] + at + k * bits_of(sweep.format)
            if sweep.maximum:
                totals[k] = vmax_nan(totals[k], decode(p, group.scales[g], group.biases[g], sweep.format))
            elif sweep.format >= INT8 and sweep.rows == 1:
                totals[k] = vadd(totals[k], decode(p, group.scales[0], group.biases[0], sweep.format))
            else:
                if sweep.format >= INT8 and g == 0:
                    totals[k] = vadd(totals[k], group.biases[0])
                totals[k] = vfma(load(p, sweep.format), group.scales[g], totals[k])


cdef inline void fold_into(
    char* out, int vectors, bint fresh, const RowGroup* group, int64_t at, Sweep sweep
) noexcept nogil:
    cdef vec totals[4]
    cdef int k
    if unlikely(fresh):
        for k in range(vectors):
            totals[k] = vsplat(identity(sweep.maximum))
    else:
        for k in range(vectors):
            totals[k] = vload_f32(out + k * VECTOR_BYTES)
    fold(totals, vectors, group, at, sweep)
    for k in range(vectors):
        vstore_f32(out + k * VECTOR_BYTES, totals[k])


cdef inline void fold_group(
    char* out, vec* ragged_end, bint fresh, const Run* run, int64_t i, Sweep sweep, int rows
) noexcept nogil:
    cdef int size = bits_of(sweep.format), step = 2 if sweep.format == FLOAT32 else 4
    cdef RowGroup group
    cdef int64_t at = 0
    sweep.rows = rows
    load_group(&group, run, i, sweep)
    while at <= run.codes_end - step * size:
        prefetch_group(&group, at, sweep)
        fold_into(out, step, fresh, &group, at, sweep)
        at += step * size
        out += step * VECTOR_BYTES
    if run.last_byte:
        prefetch_group(&group, run.last_byte, sweep)
    if at == run.codes_end:
        return
    prefetch_group(&group, at, sweep)
    while at + size <= run.codes_end:
        fold_into(out, 1, fresh, &group, at, sweep)
        at += size
        out += VECTOR_BYTES
    if at < run.codes_end:
        fold(ragged_end, 1, &group, run.last, sweep)


cdef inline void sweep_bag(const Run* run, int64_t start, int64_t stop, char* out, Sweep sweep) noexcept nogil:
    cdef int64_t at, count = run.pooled_before + stop - start
    cdef bint fresh = not run.pooled_before
    # It overlaps the vector before it, so it stays out of the output until the end.
    cdef vec ragged_end = vsplat(identity(sweep.maximum)) if fresh else vload_f32(out + run.out_last)
    if unlikely(count == 0):
        memset(out, 0, 4 * run.dim)
        return
    while stop - start >= GROUP_ROWS:
        fold_group(out, &ragged_end, fresh, run, start, sweep, GROUP_ROWS)
        start, fresh = start + GROUP_ROWS, False
    if stop - start >= 2 and not sweep.maximum:
        fold_group(out, &ragged_end, fresh, run, start, sweep, 2)
        start, fresh = start + 2, False
    while start < stop:
        fold_group(out, &ragged_end, fresh, run, start, sweep, 1)
        start, fresh = start + 1, False
    if not sweep.maximum and run.divide and count > 1:
        for at in range(run.dim // LANES):
            vstore_f32(out + at * VECTOR_BYTES, vdiv(vload_f32(out + at * VECTOR_BYTES), vsplat(<float>count)))
        ragged_end = vdiv(ragged_end, vsplat(<float>count))
    if run.dim % LANES:
        vstore_f32(out + run.out_last, ragged_end)


cdef inline void pool_sweeps(const Run* shared_run, int format, bint maximum) noexcept nogil:
    # A local copy, which stores to the output cannot alias.
    cdef Run run = shared_run[0]
    cdef Sweep sweep = Sweep(rows=0, format=format, maximum=maximum)
    cdef int64_t bag, start, stop = 0
    for bag in range(run.bag_count):
        start, stop = stop, run.stops[bag]
        sweep_bag(&run, start, stop, run.out + bag * run.out_stride, sweep)
