"""A hash table from 64-bit ids to rows."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uintptr_t
from libc.string cimport memset

from .._native.runtime.abi cimport prefetch_far
from .xxh64 cimport SEED, xxh64

import numpy as np

from .._native.runtime.pages import zeros_on_huge_pages

cnp.import_array()

cdef enum:
    SLOTS_AHEAD = 32
    IDS_BETWEEN_SIGNALS = 1 << 20

MOST_IDS = 2**31 - 1


cdef inline void prefetch_slots(Slots table, int64_t id) noexcept nogil:
    """Fetch the first three slots that a search for `id` reads. They may lie in two cache lines."""
    cdef uintptr_t first = <uintptr_t>first_slot(table, id)
    prefetch_far(first)
    prefetch_far(first + 2 * sizeof(Slot))


cdef inline int64_t steps_between(Slots table, Slot* start, Slot* stop) noexcept:
    return stop - start if stop >= start else stop - start + <int64_t>table.count


cdef inline int64_t next_salt(int64_t salt, const int64_t* ids, int64_t count) noexcept nogil:
    """It depends on all the ids, so nobody can choose some of them to collide under it."""
    return <int64_t>xxh64(<const char*>ids, 8 * count, SEED + <uint64_t>salt)


cdef class IdMap:
    """A hash table stored in `slots`, an int64 array of (id, row) pairs. Damaged slots cannot make it leave them."""

    def __cinit__(self, ndarray slots not None, int64_t salt=0):
        shape = (<object>slots).shape
        is_plain = slots.dtype == np.int64 and cnp.PyArray_ISCARRAY_RO(slots)
        if not (is_plain and shape[1:] == (2,) and 0 < shape[0] <= 2**32):
            raise ValueError(f"a hash table must be aligned int64 pairs, not {slots.dtype} of shape {shape}")
        self.slots = slots
        self.table = Slots(slots=<Slot*>cnp.PyArray_DATA(slots), count=shape[0], salt=salt)

    @property
    def salt(self):
        return self.table.salt

    cdef int64_t fill(self, ndarray ids, ndarray rows, bint interruptible) except -2:
        """Overwrite the slots, to map contiguous int64 `ids` to `rows`, or with None to their positions.

        An id with a negative row is left out. Returns the position of the first id that repeats, or -1.
        """
        cdef const int64_t* keys = <const int64_t*>cnp.PyArray_DATA(ids)
        cdef const int64_t* values = <const int64_t*>(NULL if rows is None else cnp.PyArray_DATA(rows))
        cdef int64_t i = 0, stop, repeat = -1, count = ids.shape[0]
        cdef Slot* slot
        while True:
            if interruptible:
                PyErr_CheckSignals()
            stop = min(count, i + IDS_BETWEEN_SIGNALS)
            with nogil:
                if i == 0:
                    memset(self.table.slots, 0xFF, self.table.count * sizeof(Slot))
                while i < stop:
                    prefetch_slots(self.table, keys[min(i + SLOTS_AHEAD, count - 1)])
                    if values == NULL or values[i] >= 0:
                        slot = find_slot(self.table, keys[i])
                        if slot == NULL:
                            self.table.salt, i = next_salt(self.table.salt, keys, count), 0
                            break
                        if slot.row < 0:
                            slot[0] = Slot(id=keys[i], row=i if values == NULL else values[i])
                        elif repeat < 0:
                            repeat = i
                    i += 1
            if i == count:
                return repeat

    cdef void remove(self, int64_t id) noexcept:
        """Empty the id's slot, and move back each later id whose search would stop at the hole."""
        cdef Slots table = self.table
        cdef Slot* hole = find_slot(table, id)
        cdef Slot* slot = hole
        cdef int64_t gap
        if hole == NULL or hole.row < 0:
            return
        for _ in range(table.count - 1):
            slot = next_slot(table, slot)
            gap = steps_between(table, hole, slot)
            if slot.row < 0 or gap >= MOST_PROBES:
                break
            if steps_between(table, first_slot(table, slot.id), slot) >= gap:
                hole[0] = slot[0]
                hole = slot
        hole[0] = Slot(id=-1, row=-1)


cdef tuple shape_for(capacity):
    if capacity > MOST_IDS:
        raise ValueError(f"a hash table holds at most {MOST_IDS:,} ids, not {capacity:,}")
    return 2 * capacity + 1, 2


def built(ndarray ids not None, ndarray rows, capacity):
    """A map with room for `capacity` ids, and the position of the first id that repeats, or None.

    The arrays are as for `fill`, and equal arrays give equal slots. On small pages, nearly every search of a large map
    would miss the TLB.
    """
    if len(ids) > capacity or (rows is not None and len(rows) != len(ids)):
        raise ValueError(f"{len(ids)} ids need as many rows, and room for them")
    cdef IdMap id_map = IdMap(zeros_on_huge_pages(shape_for(capacity), np.dtype(np.int64)))
    repeat = id_map.fill(ids, rows, True)
    return id_map, None if repeat < 0 else repeat


def distinct(ndarray ids):
    """The distinct values of contiguous int64 `ids`, in order of appearance, and each id's place among them."""
    cdef IdMap id_map = IdMap(np.full(shape_for(len(ids)), -1, np.int64))  # too short-lived for pages of its own
    values, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    cdef const int64_t* keys = <const int64_t*>cnp.PyArray_DATA(ids)
    cdef int64_t* value = <int64_t*>cnp.PyArray_DATA(values)
    cdef int64_t* place = <int64_t*>cnp.PyArray_DATA(places)
    cdef int64_t i = 0, count = 0
    cdef Slot* slot
    with nogil:
        while i < ids.shape[0]:
            slot = find_slot(id_map.table, keys[i])
            if slot == NULL:
                id_map.table.salt, i, count = next_salt(id_map.table.salt, keys, ids.shape[0]), 0, 0
                memset(id_map.table.slots, 0xFF, id_map.table.count * sizeof(Slot))
                continue
            if slot.row < 0:
                slot.id = value[count] = keys[i]
                slot.row = count
                count += 1
            place[i] = slot.row
            i += 1
    return values[:count], places
