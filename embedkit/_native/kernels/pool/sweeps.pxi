# Pooling rows that do not fit in registers. The totals live in the output row, and a sweep passes over it:
#
#     for each group of up to four rows of a bag:
#         for each few vectors, from the row's start to its end:
#             load the totals;  add those vectors of every row in the group;  store the totals
#
# Passing over a bag once for each tile of columns is slower, as it fetches every row in pieces.

cdef enum:
    GROUP_ROWS = 4
    SWEEP_STEP = 4  # the most vectors in one step


cdef struct RowGroup:
    const char* rows[GROUP_ROWS]
    uintptr_t upcoming[GROUP_ROWS]
    bint far
    Factors factors[GROUP_ROWS]  # in a sum, the first bias is that of all the rows together


cdef struct Sweep:  # constants, each set of which gets its own loop
    int rows
    int format
    bint maximum


cdef inline void load_group(RowGroup* group, const Run* run, int64_t i, Sweep sweep) noexcept nogil:
    cdef int g
    group.far = run.far
    for g in range(sweep.rows):
        group.rows[g], group.upcoming[g] = <const char*>run.rows[i + g], run.upcoming[i + g]
        group.factors[g] = weighted_factors(run, i + g, sweep.format, True)
        if g and not sweep.maximum:
            group.factors[0].bias = vadd(group.factors[0].bias, group.factors[g].bias)


cdef inline void prefetch_group(const RowGroup* group, int64_t at, int size, Sweep sweep) noexcept nogil:
    """`size` bytes from byte `at` on, in each of the group's later rows."""
    cdef int g
    for g in range(sweep.rows):
        prefetch_row(group.upcoming[g] + at, (size + CACHE_LINE - 1) // CACHE_LINE, group.far)


cdef inline void accumulate(vec* totals, int vectors, const RowGroup* group, int64_t at, Sweep sweep) noexcept nogil:
    """Pool some vectors of each row, from its byte `at` on, into `totals`."""
    cdef vec loaded
    cdef int g, k
    for g in range(sweep.rows):
        for k in range(vectors):
            loaded = load(group.rows[g] + at + k * vector_bytes(sweep.format), sweep.format)
            if sweep.maximum:
                totals[k] = vmax_nan(totals[k], decode(loaded, group.factors[g], sweep.format))
            elif has_bias(sweep.format) and sweep.rows == 1:  # one id must give the bits of `unpack`
                totals[k] = vadd(totals[k], decode(loaded, group.factors[0], sweep.format))
            else:
                if has_bias(sweep.format) and g == 0:
                    totals[k] = vadd(totals[k], group.factors[0].bias)
                totals[k] = vfma(loaded, group.factors[g].scale, totals[k])


cdef inline void accumulate_in_output(
    char* out, int vectors, bint first_group, const RowGroup* group, int64_t at, Sweep sweep
) noexcept nogil:
    cdef vec totals[SWEEP_STEP]
    cdef int k
    if unlikely(first_group):
        for k in range(vectors):
            totals[k] = vsplat(identity(sweep.maximum))
    else:
        for k in range(vectors):
            totals[k] = vload_f32(out + k * VECTOR_BYTES)
    accumulate(totals, vectors, group, at, sweep)
    for k in range(vectors):
        vstore_f32(out + k * VECTOR_BYTES, totals[k])


cdef inline void sweep_group(
    char* out, vec* ragged_end, bint first_group, const Run* run, int64_t i, Sweep sweep, int rows
) noexcept nogil:
    cdef int size = vector_bytes(sweep.format), step = max(2, min(<int>SWEEP_STEP, CACHE_LINE // size))
    cdef RowGroup group
    cdef int64_t at = 0
    sweep.rows = rows
    load_group(&group, run, i, sweep)
    while at <= run.codes_end - step * size:
        prefetch_group(&group, at, step * size, sweep)
        accumulate_in_output(out, step, first_group, &group, at, sweep)
        at += step * size
        out += step * VECTOR_BYTES
    if run.last_byte:
        prefetch_group(&group, run.last_byte, 1, sweep)
    if at == run.codes_end:
        return
    prefetch_group(&group, at, 1, sweep)
    while at + size <= run.codes_end:
        accumulate_in_output(out, 1, first_group, &group, at, sweep)
        at += size
        out += VECTOR_BYTES
    if at < run.codes_end:
        accumulate(ragged_end, 1, &group, run.codes_end - size, sweep)


cdef inline void sweep_bag(const Run* run, int64_t start, int64_t stop, char* out, Sweep sweep) noexcept nogil:
    cdef int64_t k, i = start, count = stop - start
    # The last vector of a ragged row overlaps the one before it, so it stays out of the output until the end.
    cdef vec ragged_end = vsplat(identity(sweep.maximum))
    if unlikely(count == 0):
        memset(out, 0, 4 * run.dim)
        return
    while stop - i >= GROUP_ROWS:
        sweep_group(out, &ragged_end, i == start, run, i, sweep, GROUP_ROWS)
        i += GROUP_ROWS
    if stop - i >= 2 and not sweep.maximum:
        sweep_group(out, &ragged_end, i == start, run, i, sweep, 2)
        i += 2
    while i < stop:
        sweep_group(out, &ragged_end, i == start, run, i, sweep, 1)
        i += 1
    if not sweep.maximum and run.divide and count > 1:
        for k in range(run.dim // LANES):
            vstore_f32(out + k * VECTOR_BYTES, vdiv(vload_f32(out + k * VECTOR_BYTES), vsplat(<float>count)))
        ragged_end = vdiv(ragged_end, vsplat(<float>count))
    if run.dim % LANES:
        vstore_f32(out + 4 * (run.dim - LANES), ragged_end)


cdef inline void pool_sweeps(const Run* shared_run, int format, bint maximum) noexcept nogil:
    # A local copy, which stores to the output cannot alias.
    cdef Run run = shared_run[0]
    cdef Sweep sweep = Sweep(rows=0, format=format, maximum=maximum)
    cdef int64_t bag, start, stop = 0
    for bag in range(run.bag_count):
        start, stop = stop, run.stops[bag]
        sweep_bag(&run, start, stop, run.out + bag * run.out_stride, sweep)
