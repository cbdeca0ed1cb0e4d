# Checking ids: the stage that comes before any kernel touches a row, and the only one that keeps it in its table.
#
# It takes up to MOST_CHECKED consecutive ids, leaves out padding and (if asked) bad ids, and gives for each
# id that remains the address of its row and its position among those taken:
#
#     ids        7   -1    2   99    4         with padding_id -1, ten rows, and bad ids skipped
#     addresses  &row[7]  &row[2]  &row[4]
#     positions  0        2        4
#
# A table whose data is NULL and whose stride is 1 gives row numbers in place of addresses.
#
# Another thread may be rewriting the ids, so every address comes from the very value that was checked. The usual
# case, in which nothing is left out, is tried first with vectors; any other starts again one id at a time.

cdef enum:
    MOST_CHECKED = 512
    BULK_IDS = 16  # in one step of the vectorized loop
    LEAD_SLACK = 3  # a kernel prefetches `ids_ahead` addresses ahead, or up to this many fewer

cdef int32_t EVERY_POSITION[MOST_CHECKED]
for _index in range(MOST_CHECKED):
    EVERY_POSITION[_index] = _index


cdef struct CheckedIds:
    int64_t count
    # `count` addresses, and after them `ids_ahead` more that are not checked and may only be prefetched.
    uintptr_t addresses[MOST_CHECKED + AHEAD]
    const int32_t* positions
    int64_t skipped  # a running count of bad ids, which the caller sets to 0
    # These two are filled only if some id was left out.
    int32_t kept_positions[MOST_CHECKED]
    int32_t kept_before[MOST_CHECKED + 1]  # how many of the first i ids remain


cdef inline bint check_vectors(
    uintptr_t* addresses, const Rows* table, const char* ids, int64_t count, bint wide
) noexcept nogil:
    """An id is bad if it, or the last row minus it, is negative; so one test of all the signs covers every id."""
    cdef int64_t k, i, first = 0, size = 8 if wide else 4, lanes = sizeof(words) // 8
    cdef uint64_t base = <uintptr_t>table.data, last = table.count - 1
    cdef uint32_t stride = <uint32_t>table.stride
    cdef words some, located, signs = wzero()
    while first < count:
        first = min(first, count - BULK_IDS)  # the last step overlaps the one before it
        for k in range(BULK_IDS * size // CACHE_LINE):
            prefetch(<uintptr_t>ids + (first + MOST_CHECKED) * size + k * CACHE_LINE)
        for k in range(BULK_IDS // lanes):
            i = first + k * lanes
            some = wload(ids, i, wide)
            signs |= some | (last - some)
            located = base + wmul32(some, stride)
            memcpy(addresses + i, &located, sizeof(words))
        first += BULK_IDS
    return not wany_negative(signs)


cdef inline bint check_in_bulk(
    uintptr_t* addresses, const Rows* table, const Bags* bags, int64_t start, int64_t count
) noexcept nogil:
    """Returns whether this was the usual case: enough ids, none bad, and factors that fit in 32 bits."""
    if count < BULK_IDS or <uint64_t>(table.stride | table.count) >> 32:
        return False
    if bags.wide_ids:
        return check_vectors(addresses, table, <const char*>bags.ids + 8 * start, count, True)
    return check_vectors(addresses, table, <const char*>bags.ids + 4 * start, count, False)


cdef inline bint check_one_by_one(
    CheckedIds* checked, Rows table, IdRule rule, Bags bags, int64_t start, int64_t count
) noexcept nogil:
    """Every id is stored, and only one that remains moves `kept` on: a branch would be mispredicted."""
    cdef int64_t i, id, kept = 0, bad = 0
    cdef bint wanted
    checked.kept_before[0] = 0
    for i in range(count):
        id = id_at(&bags, start + i)
        checked.addresses[kept] = address_of(&table, id)
        checked.kept_positions[kept] = <int32_t>i
        wanted = (not rule.padded) | (id != rule.padding_id)
        kept += wanted & (<uint64_t>id < <uint64_t>table.count)
        bad += wanted & (<uint64_t>id >= <uint64_t>table.count)
        checked.kept_before[i + 1] = <int32_t>kept
    checked.count, checked.positions = kept, checked.kept_positions
    checked.skipped += bad
    return rule.skip_bad_ids or not bad


cdef inline bint check_ids(
    CheckedIds* checked, const Rows* table, IdRule rule, const Bags* bags, int64_t start, int64_t count
) noexcept nogil:
    """Check ids[start:start + count]. Returns False for a bad id that may not be skipped."""
    cdef int64_t i, ahead = ids_ahead(table), later = min(ahead, bags.end - start - count)
    if not rule.padded and check_in_bulk(checked.addresses, table, bags, start, count + later):
        checked.count, checked.positions = count, EVERY_POSITION
    elif check_one_by_one(checked, table[0], rule, bags[0], start, count):
        for i in range(later):
            checked.addresses[checked.count + i] = address_of(table, id_at(bags, start + count + i))
    else:
        return False
    for i in range(max(later, ahead - LEAD_SLACK - checked.count), ahead):  # for a few ids, most would go unread
        checked.addresses[checked.count + i] = <uintptr_t>checked  # harmless to prefetch
    return True
