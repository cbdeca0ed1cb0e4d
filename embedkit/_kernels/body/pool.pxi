# Pooling one feature: checks offsets and removes padding, and hands tiles.pxi a run of bags at a time.
# Where runs begin never changes a result, so neither does the thread count.

cdef enum:
    RUN_IDS = 512
    STAGED_BAGS = 64
    # Rows of several tiles: their passes should follow each other closely, and fewer of them fit in L1.
    WIDE_RUN_IDS = 128
    WIDE_AHEAD = 16

cdef float UNIT_WEIGHTS[RUN_IDS]
for _index in range(RUN_IDS):
    UNIT_WEIGHTS[_index] = 1


cdef struct Window:  # the storage behind a Run
    int64_t ids[RUN_IDS + AHEAD + 1]
    float weights[RUN_IDS]
    int32_t stops[RUN_IDS]
    int64_t skipped


cdef inline bint one_tile(const Pooling* feature) noexcept nogil:
    return feature.table.dim <= most_vectors(feature.table.format, feature.mode == MAX) * LANES


cdef inline void point_at(Run* run, const void* ids, bint wide) noexcept nogil:
    run.ids = <const char*>ids
    run.id_size = 8 if wide else 4
    run.id_mask = <uint64_t>-1 if wide else <uint32_t>-1


cdef inline void copy_ids(int64_t* ids, const Bags* bags, int64_t start, int64_t count) noexcept nogil:
    """Widen `count` ids and those that will be prefetched after them, with zeros beyond the last."""
    cdef int64_t i, available = min(count + AHEAD, bags.end - start)
    for i in range(AHEAD + 1):
        ids[count + i] = 0
    for i in range(available):
        ids[i] = id_at(bags, start + i)


cdef int64_t filter_ids(
    Window* window, int64_t bag_count, const Pooling* feature, const Bags* shared_bags, int64_t start
) noexcept nogil:
    """Close the gaps that padding and skipped ids leave. Returns how many ids remain."""
    cdef Bags bags = shared_bags[0]
    cdef int32_t kept_before[RUN_IDS + 1]
    cdef int64_t i, id, kept = 0, bad = 0, padding_id = feature.padding_id, count = window.stops[bag_count - 1]
    cdef uint64_t rows = feature.table.count
    cdef bint wanted, unpadded = not feature.padded
    kept_before[0] = 0
    for i in range(count):
        window.ids[kept] = id = id_at(&bags, start + i)
        if bags.weights != NULL:
            window.weights[kept] = bags.weights[start + i]
        wanted = unpadded | (id != padding_id)
        kept += wanted & (<uint64_t>id < rows)
        bad += wanted & (<uint64_t>id >= rows)
        kept_before[i + 1] = <int32_t>kept
    if bad and not feature.skip_bad_ids:
        return BAD_INPUT
    window.skipped += bad
    for i in range(bag_count):
        window.stops[i] = kept_before[window.stops[i]]
    copy_ids(window.ids + kept, &bags, start + count, 0)
    return kept


cdef inline bint all_single(const int32_t* stops, int64_t bag_count) noexcept nogil:
    cdef int32_t bag, differences = 0
    if stops[bag_count - 1] != bag_count:
        return False
    for bag in range(<int32_t>bag_count):
        differences |= stops[bag] ^ (bag + 1)
    return not differences


cdef inline int64_t pool_window(
    Run* run, Window* window, const Pooling* feature, const Bags* bags, int64_t start
) noexcept nogil:
    """Pool the bags in `window.stops`, which begin at ids[start]. Returns how many ids counted."""
    cdef int64_t count = window.stops[run.bag_count - 1]
    cdef bint filtered = feature.padded
    run.weights = <const float*>UNIT_WEIGHTS
    while True:
        point_at(run, window.ids, True)
        if filtered:
            count = filter_ids(window, run.bag_count, feature, bags, start)
            if count < 0:
                return count
        elif start + count + AHEAD < bags.id_count:
            point_at(run, <const char*>bags.ids + start * (8 if bags.wide_ids else 4), bags.wide_ids)
        else:
            copy_ids(window.ids, bags, start, count)
        if bags.weights != NULL:
            run.weights = <const float*>window.weights if filtered else bags.weights + start
        run.upcoming = run.ids + (AHEAD if one_tile(feature) else WIDE_AHEAD) * run.id_size
        run.singles = not run.pooled_before and all_single(window.stops, run.bag_count)
        if pool_run(run, &feature.table, feature.mode == MAX):
            return count
        filtered = True  # a bad id turned up, and filtering leaves none


cdef int64_t pool_long_bag(
    Run* run, Window* window, const Pooling* feature, const Bags* bags, int64_t start, int64_t stop, int64_t piece
) noexcept nogil:
    cdef int64_t kept
    run.bag_count = 1
    while start < stop:
        window.stops[0] = <int32_t>min(piece, stop - start)
        run.divide = feature.mode == MEAN and stop - start <= piece
        kept = pool_window(run, window, feature, bags, start)
        if kept < 0:
            return kept
        run.pooled_before += kept
        start += piece
    run.pooled_before = 0
    return 0


cdef inline int64_t collect_bags(
    int32_t* stops, const Bags* shared_bags, int64_t first, int64_t most, int64_t start, int64_t capacity
) noexcept nogil:
    """How many bags from `first` on have sound offsets and fit in `capacity` ids together."""
    cdef Bags bags = shared_bags[0]
    cdef uint64_t limit = min(capacity, bags.end - start), previous = 0, stop
    cdef int64_t bag
    for bag in range(most):
        stop = bag_start(&bags, first + bag + 1) - start
        if unlikely(stop > limit or stop < previous):
            return bag
        stops[bag] = <int32_t>stop
        previous = stop
    return most


cdef int64_t pool_bags(
    const Pooling* feature, const Bags* bags, int64_t first, int64_t last, Rows* target, Rows* staging, int64_t capacity
) noexcept nogil:
    cdef Window window
    cdef Run run
    cdef char* out = target.data
    cdef int64_t start = bag_start(bags, first), stop, status
    cdef int64_t most_bags = RUN_IDS if staging == NULL else STAGED_BAGS
    if start < bags.begin or start > bags.end:
        return BAD_INPUT
    window.skipped = 0
    run.stops = window.stops
    run.pooled_before = 0
    run.out_stride = staging.stride if staging != NULL else target.stride
    while first < last:
        target.data = out + first * target.stride
        run.out = staging.data if staging != NULL else target.data
        run.bag_count = collect_bags(window.stops, bags, first, min(most_bags, last - first), start, capacity)
        if run.bag_count:
            stop = start + window.stops[run.bag_count - 1]
            run.divide = feature.mode == MEAN
            status = pool_window(&run, &window, feature, bags, start)
        else:
            stop = bag_stop(bags, first, start)
            status = stop if stop < 0 else pool_long_bag(&run, &window, feature, bags, start, stop, capacity)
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
    cdef int64_t capacity = RUN_IDS if one_tile(feature) else WIDE_RUN_IDS
    cdef Rows target = out[0], staging
    target.data += bytes_of(feature.column, out.format)
    if out.format == FLOAT32 and dim >= LANES:
        return pool_bags(feature, bags, first, last, &target, NULL, capacity)
    # Tiles write whole float32 vectors, so other outputs are filled from a buffer.
    staging = Rows(data=NULL, count=0, dim=dim, stride=4 * max(dim, <int64_t>LANES), row_bytes=4 * dim, format=FLOAT32)
    staging.data = <char*>malloc(STAGED_BAGS * staging.stride)
    if staging.data == NULL:
        return NO_MEMORY
    skipped = pool_bags(feature, bags, first, last, &target, &staging, capacity)
    free(staging.data)
    return skipped
