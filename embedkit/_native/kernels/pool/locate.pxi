# Turning ids into the addresses of rows. This is the only check that keeps a lookup inside its table.
# Another thread may be rewriting the ids, so every address comes from the very value that was checked.

cdef enum:
    RUN_IDS = 512
    BULK_IDS = 16


cdef struct Window:  # the storage behind a Run
    uintptr_t rows[RUN_IDS + 2 * AHEAD]
    float weights[RUN_IDS]
    int32_t stops[RUN_IDS]
    char tail[2 * VECTOR_BYTES]
    int64_t skipped


cdef inline bint locate_vectors(
    uintptr_t* rows, const Rows* table, const char* ids, int64_t count, bint wide
) noexcept nogil:
    cdef int64_t k, i, first = 0, size = 8 if wide else 4, lanes = sizeof(words) // 8
    cdef uint64_t base = <uintptr_t>table.data, last = table.count - 1
    cdef uint32_t stride = <uint32_t>table.stride
    cdef words some, addresses, signs = wzero()
    while first < count:
        first = min(first, count - BULK_IDS)  # the last step overlaps the one before it
        for k in range(BULK_IDS * size // CACHE_LINE):
            prefetch(<uintptr_t>ids + (first + RUN_IDS) * size + k * CACHE_LINE)
        for k in range(BULK_IDS // lanes):
            i = first + k * lanes
            some = wload(ids, i, wide)
            signs |= some | (last - some)
            addresses = base + wmul32(some, stride)
            memcpy(rows + i, &addresses, sizeof(words))
        first += BULK_IDS
    return not wany_negative(signs)


cdef inline bint locate_all(
    uintptr_t* rows, const Rows* table, const Bags* bags, int64_t start, int64_t count
) noexcept nogil:
    """The usual case. Returns whether it was: enough ids, none bad, and factors that fit in 32 bits."""
    if count < BULK_IDS or <uint64_t>(table.stride | table.count) >> 32:
        return False
    if bags.wide_ids:
        return locate_vectors(rows, table, <const char*>bags.ids + 8 * start, count, True)
    return locate_vectors(rows, table, <const char*>bags.ids + 4 * start, count, False)


cdef int64_t locate_wanted(
    Window* window, int64_t bag_count, const Pooling* shared_feature, const Bags* shared_bags, int64_t start
) noexcept nogil:
    """Any case: leaves out padding and skipped ids, and moves the stops. Returns how many ids remain."""
    cdef Bags bags = shared_bags[0]
    cdef Pooling feature = shared_feature[0]
    cdef int32_t kept_before[RUN_IDS + 1]
    cdef int64_t i, id, kept = 0, bad = 0, count = window.stops[bag_count - 1]
    cdef uint64_t rows = feature.table.count
    cdef bint wanted
    kept_before[0] = 0
    for i in range(count):
        id = id_at(&bags, start + i)
        window.rows[kept] = address_of(&feature.table, id)
        if bags.weights != NULL:
            window.weights[kept] = bags.weights[start + i]
        wanted = (not feature.padded) | (id != feature.padding_id)
        kept += wanted & (<uint64_t>id < rows)
        bad += wanted & (<uint64_t>id >= rows)
        kept_before[i + 1] = <int32_t>kept
    if bad and not feature.skip_bad_ids:
        return BAD_INPUT
    window.skipped += bad
    if kept < count:
        for i in range(bag_count):
            window.stops[i] = kept_before[window.stops[i]]
    return kept


cdef void pad_last_rows(Window* window, int64_t count, const Rows* table) noexcept nogil:
    """Loading a vector from a row narrower than one could pass the table's end, so use a padded copy there.

    The stride is not negative: `formats.is_native` sees to that.
    """
    cdef int64_t i, size = (table.count - 1) * table.stride + table.row_bytes
    cdef uintptr_t tail = <uintptr_t>table.data + max(0, size - VECTOR_BYTES)
    memset(window.tail, 0, sizeof(window.tail))
    memcpy(window.tail, <const char*>tail, min(size, <int64_t>VECTOR_BYTES))
    for i in range(count):
        if unlikely(window.rows[i] >= tail):
            window.rows[i] += <uintptr_t>window.tail - tail


cdef inline int64_t locate(
    Run* run, Window* window, const Pooling* feature, const Bags* bags, int64_t start
) noexcept nogil:
    """Fill in the rows and weights of a run that begins at ids[start]. Returns how many, or BAD_INPUT."""
    cdef int64_t i, count = window.stops[run.bag_count - 1], stop = start + count
    cdef int64_t later = min(<int64_t>AHEAD, bags.end - stop)  # located only to be prefetched
    if not feature.padded and locate_all(window.rows, &feature.table, bags, start, count + later):
        if run.weighted:
            run.weights = bags.weights + start
    else:
        count = locate_wanted(window, run.bag_count, feature, bags, start)
        if count < 0:
            return count
        if run.weighted:
            run.weights = window.weights
        for i in range(later):
            window.rows[count + i] = address_of(&feature.table, id_at(bags, stop + i))
    if later < AHEAD:
        for i in range(AHEAD):
            window.rows[count + later + i] = <uintptr_t>window  # harmless to prefetch
    if feature.table.dim < LANES and count:
        pad_last_rows(window, count, &feature.table)
    return count
