# What a Remap's hash table needs in order to change: removal without tombstones, and a rebuild that forgets history.

cdef inline Slot* next_slot(Slots table, Slot* slot) noexcept:
    return slot + 1 if slot + 1 < table.slots + table.count else table.slots


cdef inline int64_t steps_between(Slots table, Slot* start, Slot* stop) noexcept:
    return stop - start if stop >= start else stop - start + <int64_t>table.count


cdef inline int64_t displacement(Slots table, Slot* slot) noexcept:
    """How far the id in this slot lies past the first slot that a search for it tries."""
    return steps_between(table, first_slot(table, slot.id), slot)


cdef inline void remove_id(Slots table, int64_t id) noexcept:
    """Empty the id's slot, and move back each later id whose search would stop at the hole."""
    cdef Slot* hole = find_slot(table, id, MOST_PROBES)
    cdef Slot* slot = hole
    cdef int64_t gap
    if hole == NULL or hole.row < 0:
        return
    for _ in range(table.count - 1):
        slot = next_slot(table, slot)
        gap = steps_between(table, hole, slot)
        if slot.row < 0 or gap >= MOST_PROBES:
            break
        if displacement(table, slot) >= gap:
            hole[0] = slot[0]
            hole = slot
    hole[0] = Slot(id=-1, row=-1)


cdef inline bint insert_evenly(Slots table, Slot entry) noexcept:
    """Robin Hood insertion, which keeps the longest search as short as any order of insertion could.

    So the ids of a live table also fit in its rebuilt copy. Returns false for a repeat, or an id that does not fit.
    """
    cdef Slot* slot = first_slot(table, entry.id)
    cdef int64_t distance = 0, other
    while slot.row >= 0:
        if slot.id == entry.id:
            return False
        other = displacement(table, slot)
        if other < distance:
            slot[0], entry, distance = entry, slot[0], other
        slot, distance = next_slot(table, slot), distance + 1
        if distance >= MOST_PROBES:
            return False
    slot[0] = entry
    return True


def built_slots(ndarray ids, ndarray occupied):
    """The hash table of the occupied rows. Its bytes depend on nothing but the id in each row."""
    cdef int64_t row, capacity = len(ids)
    cdef const int64_t* bits = <const int64_t*>checked_data(ids, cnp.NPY_INT64, capacity, "ids")
    cdef const uint8_t* taken = <const uint8_t*>checked_data(occupied, cnp.NPY_UINT8, capacity, "occupied")
    cdef IdMap built = id_map.empty(capacity)
    for row in range(capacity):
        if row + AHEAD < capacity:
            prefetch_far(<uintptr_t>first_slot(built.table, bits[row + AHEAD]))
        if taken[row] and not insert_evenly(built.table, Slot(id=bits[row], row=row)):
            raise ValueError(f"the vocabulary is damaged: the id of row {row} repeats, or does not fit its hash table")
    return built.slots


def digest(ndarray ids, ndarray occupied):
    """A hash of the id in each row."""
    cdef const char* bits = <const char*>integers_in(ids, "ids")
    cdef const char* taken = <const char*>checked_data(occupied, cnp.NPY_UINT8, -1, "occupied")
    return <int64_t>xxh64(bits, 8 * cnp.PyArray_SIZE(ids), xxh64(taken, cnp.PyArray_SIZE(occupied), SEED))
