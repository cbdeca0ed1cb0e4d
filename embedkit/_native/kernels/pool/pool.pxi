# Pooling one feature's bags into its columns of the output:
#
#     until no bag is left:
#         take as many whole bags as have MOST_CHECKED ids between them, checking their offsets   (a run)
#         check their ids                                                                          (ids.pxi)
#         pool them with the loop for this format and width                                        (loops.pxi)
#
# A longer bag is pooled in pieces of that many ids, whose results are added up in float64. A float32 total would
# stop growing once it is about 2**24 times what is added to it.
#
# Where runs begin never changes a result, so neither does the thread count.

cdef float UNIT_WEIGHTS[MOST_CHECKED]
for _index in range(MOST_CHECKED):
    UNIT_WEIGHTS[_index] = 1


cdef struct Pooler:  # one call's state, and the arrays that its runs point into
    const Pooling* feature
    const Bags* bags
    Run run
    CheckedIds checked
    int32_t stops[MOST_CHECKED]
    float kept_weights[MOST_CHECKED]


cdef inline void start_runs(Pooler* pooler, const Pooling* feature, const Bags* bags) noexcept nogil:
    cdef const Rows* table = &feature.table
    cdef Run* run = &pooler.run
    pooler.feature, pooler.bags = feature, bags
    pooler.checked.skipped = 0
    run.rows = pooler.checked.addresses
    run.upcoming = run.rows + ids_ahead(table)
    run.far = is_far(table)
    run.weights = UNIT_WEIGHTS
    run.weighted = bags.weights != NULL
    run.stops = pooler.stops
    run.dim = table.dim
    run.codes_end = bytes_of(table.dim, table.format)
    run.last_byte = last_byte(table, feature.mode == MAX)


cdef inline void close_gaps(Pooler* pooler) noexcept nogil:
    """Make the run's stops and weights those of the ids that remain."""
    cdef Run* run = &pooler.run
    cdef int64_t i
    run.singles = False
    for i in range(run.bag_count):
        pooler.stops[i] = pooler.checked.kept_before[pooler.stops[i]]
    if run.weighted:
        for i in range(pooler.checked.count):
            pooler.kept_weights[i] = run.weights[pooler.checked.positions[i]]
        run.weights = pooler.kept_weights


cdef inline int64_t check_and_pool(Pooler* pooler, int64_t start) noexcept nogil:
    """Pool the bags in `pooler.stops`, which begin at ids[start]. Returns how many ids counted, or a status."""
    cdef const Pooling* feature = pooler.feature
    cdef int64_t taken = pooler.stops[pooler.run.bag_count - 1]
    if not check_ids(&pooler.checked, &feature.table, feature.rule, pooler.bags, start, taken):
        return BAD_INPUT
    if pooler.run.weighted:
        pooler.run.weights = pooler.bags.weights + start
    if pooler.checked.count < taken:
        close_gaps(pooler)
    return pool_run(&pooler.run, feature.table.format, feature.mode == MAX) or pooler.checked.count


cdef int64_t pool_long_bag(Pooler* pooler, int64_t start, int64_t stop, double* totals) noexcept nogil:
    cdef Run* run = &pooler.run
    cdef int mode = pooler.feature.mode
    cdef int64_t column, kept, count = 0
    cdef float value
    run.bag_count, run.divide = 1, False
    for column in range(run.dim):
        totals[column] = identity(mode == MAX)
    while start < stop:
        pooler.stops[0] = <int32_t>min(<int64_t>MOST_CHECKED, stop - start)
        kept = check_and_pool(pooler, start)  # the bag's own row of the output holds each piece for a moment
        if kept < 0:
            return kept
        if kept:
            for column in range(run.dim):
                value = f32_at(run.out + 4 * column)
                if mode != MAX:
                    totals[column] += value
                elif value > totals[column] or value != value:
                    totals[column] = value
        count += kept
        start += MOST_CHECKED
    if not count:  # the zeros that the last piece wrote are the result
        return 0
    for column in range(run.dim):
        value = <float>(totals[column] / count if mode == MEAN else totals[column])
        memcpy(run.out + 4 * column, &value, 4)
    return count


cdef inline void collect_bags(Pooler* pooler, int64_t first, int64_t most, int64_t start) noexcept nogil:
    """Take as many bags from `first` on as have sound offsets and fit in one run, which may be none."""
    cdef Bags bags = pooler.bags[0]
    cdef Run* run = &pooler.run
    cdef uint64_t limit = min(<int64_t>MOST_CHECKED, bags.end - start), previous = 0, stop
    cdef int32_t bag
    run.bag_count = most
    run.singles = one_id_each(&bags, first, most, start)
    if run.singles:
        for bag in range(<int32_t>most):
            pooler.stops[bag] = bag + 1
        return
    for bag in range(<int32_t>most):
        stop = bag_start(&bags, first + bag + 1) - start
        if unlikely(stop > limit or stop < previous):
            run.bag_count = bag
            return
        pooler.stops[bag] = <int32_t>stop
        previous = stop


cdef int64_t pool(
    const Pooling* feature, const Bags* bags, int64_t first, int64_t last, const Rows* out, bint stream, void* scratch
) noexcept nogil:
    cdef Pooler pooler
    cdef Run* run = &pooler.run
    cdef int64_t dim = feature.table.dim, start = bag_start(bags, first), stop, status
    cdef double* long_bag_totals = <double*>scratch
    # The loops write float32, so a 16-bit output is rounded from a few rows of scratch.
    cdef bint staged = out.format != FLOAT32
    cdef Rows target = out[0], staging = Rows(
        data=<char*>(long_bag_totals + dim), count=0, dim=dim, stride=4 * dim, row_bytes=4 * dim, format=FLOAT32
    )
    if start < bags.begin or start > bags.end:
        return BAD_INPUT
    start_runs(&pooler, feature, bags)
    run.out_stride = staging.stride if staged else target.stride
    run.stream = stream and not staged and (
        (<uintptr_t>out.data | out.stride | 4 * feature.column | 4 * dim) % CACHE_LINE == 0
    )
    while first < last:
        target.data = out.data + first * out.stride + bytes_of(feature.column, out.format)
        run.out = staging.data if staged else target.data
        collect_bags(&pooler, first, min(<int64_t>(STAGED_BAGS if staged else MOST_CHECKED), last - first), start)
        if run.bag_count:
            stop = start + pooler.stops[run.bag_count - 1]
            run.divide = feature.mode == MEAN
            status = check_and_pool(&pooler, start)
        else:
            stop = bag_stop(bags, first, start)
            status = stop if stop < 0 else pool_long_bag(&pooler, start, stop, long_bag_totals)
        if staged and status >= 0:
            staging.count = run.bag_count
            status = convert(&staging, &target)
        if status < 0:
            return status
        first += run.bag_count
        start = stop
    if run.stream:
        end_streaming()
    return pooler.checked.skipped
