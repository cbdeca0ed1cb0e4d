# Pooling one feature: checks offsets, and hands loops.pxi a run of bags at a time.
# Where runs begin never changes a result, so neither does the thread count.

cdef enum:
    STAGED_BAGS = 64

cdef float UNIT_WEIGHTS[RUN_IDS]
for _index in range(RUN_IDS):
    UNIT_WEIGHTS[_index] = 1


cdef inline void start_runs(Run* run, Window* window, const Pooling* feature, const Bags* bags) noexcept nogil:
    cdef const Rows* table = &feature.table
    cdef int64_t last = max(0, table.dim - LANES)
    window.skipped = 0
    run.rows = window.rows
    run.upcoming = run.rows + ids_ahead(table.row_bytes)
    run.weights = UNIT_WEIGHTS
    run.weighted = bags.weights != NULL
    run.stops = window.stops
    run.pooled_before = 0
    run.dim = table.dim
    run.last = bytes_of(last, table.format)
    run.out_last = 4 * last
    run.codes_end = bytes_of(table.dim, table.format)
    run.last_byte = last_byte(table, feature.mode == MAX)


cdef inline int64_t pool_window(
    Run* run, Window* window, const Pooling* feature, const Bags* bags, int64_t start
) noexcept nogil:
    """Pool the bags in `window.stops`, which begin at ids[start]. Returns how many ids counted."""
    cdef int64_t count = locate(run, window, feature, bags, start)
    if count >= 0:
        run.singles &= count == run.bag_count
        pool_run(run, feature.table.format, feature.mode == MAX)
    return count


cdef int64_t pool_long_bag(
    Run* run, Window* window, const Pooling* feature, const Bags* bags, int64_t start, int64_t stop
) noexcept nogil:
    cdef int64_t kept
    run.bag_count = 1
    while start < stop:
        window.stops[0] = <int32_t>min(<int64_t>RUN_IDS, stop - start)
        run.divide = feature.mode == MEAN and stop - start <= RUN_IDS
        kept = pool_window(run, window, feature, bags, start)
        if kept < 0:
            return kept
        run.pooled_before += kept
        start += RUN_IDS
    run.pooled_before = 0
    return 0


cdef inline void collect_bags(
    Run* run, int32_t* stops, const Bags* shared_bags, int64_t first, int64_t most, int64_t start
) noexcept nogil:
    """Take as many bags from `first` on as have sound offsets and fit in one run, which may be none."""
    cdef Bags bags = shared_bags[0]
    cdef uint64_t limit = min(<int64_t>RUN_IDS, bags.end - start), previous = 0, stop
    cdef int32_t bag
    run.bag_count = most
    run.singles = one_id_each(&bags, first, most, start)
    if run.singles:
        for bag in range(<int32_t>most):
            stops[bag] = bag + 1
        return
    for bag in range(<int32_t>most):
        stop = bag_start(&bags, first + bag + 1) - start
        if unlikely(stop > limit or stop < previous):
            run.bag_count = bag
            return
        stops[bag] = <int32_t>stop
        previous = stop


cdef int64_t pool_bags(
    const Pooling* feature, const Bags* bags, int64_t first, int64_t last, Rows* target, Rows* staging
) noexcept nogil:
    cdef Window window
    cdef Run run
    cdef char* out = target.data
    cdef int64_t start = bag_start(bags, first), stop, status
    cdef int64_t most_bags = RUN_IDS if staging == NULL else STAGED_BAGS
    if start < bags.begin or start > bags.end:
        return BAD_INPUT
    start_runs(&run, &window, feature, bags)
    run.out_stride = staging.stride if staging != NULL else target.stride
    while first < last:
        target.data = out + first * target.stride
        run.out = staging.data if staging != NULL else target.data
        collect_bags(&run, window.stops, bags, first, min(most_bags, last - first), start)
        if run.bag_count:
            stop = start + window.stops[run.bag_count - 1]
            run.divide = feature.mode == MEAN
            status = pool_window(&run, &window, feature, bags, start)
        else:
            stop = bag_stop(bags, first, start)
            status = stop if stop < 0 else pool_long_bag(&run, &window, feature, bags, start, stop)
        if status < 0:
            return status
        if staging != NULL:
            staging.count = run.bag_count
            convert(staging, target)
        first += run.bag_count
        start = stop
    return window.skipped


cdef int64_t pool(
    const Pooling* feature, const Bags* bags, int64_t first, int64_t last, const Rows* out
) noexcept nogil:
    cdef int64_t dim = feature.table.dim, skipped
    cdef Rows target = out[0], staging
    target.data += bytes_of(feature.column, out.format)
    if out.format == FLOAT32 and dim >= LANES:
        return pool_bags(feature, bags, first, last, &target, NULL)
    # The loops write whole float32 vectors, so other outputs are filled from a buffer.
    staging = Rows(data=NULL, count=0, dim=dim, stride=4 * max(dim, <int64_t>LANES), row_bytes=4 * dim, format=FLOAT32)
    staging.data = <char*>malloc(STAGED_BAGS * staging.stride)
    if staging.data == NULL:
        return NO_MEMORY
    skipped = pool_bags(feature, bags, first, last, &target, &staging)
    free(staging.data)
    return skipped
