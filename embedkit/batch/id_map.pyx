"""A hash table from 64-bit ids to rows."""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport INT64_MAX, uintptr_t

from .._native.runtime.abi cimport prefetch_far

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


cdef class IdMap:
    """A hash table stored in `slots`, an int64 array of (id, row) pairs. Damaged slots cannot make it leave them."""

    def __cinit__(self, cnp.ndarray slots not None):
        shape = (<object>slots).shape
        is_plain = slots.dtype == np.int64 and cnp.PyArray_ISCARRAY_RO(slots)
        if not (is_plain and shape[1:] == (2,) and 0 < shape[0] <= 2**32):
            raise ValueError(f"a hash table must be aligned int64 pairs, not {slots.dtype} of shape {shape}")
        self.slots = slots
        self.table = Slots(slots=<Slot*>cnp.PyArray_DATA(slots), count=shape[0])

    def add(self, cnp.ndarray ids not None, cnp.ndarray rows):
        """Map contiguous int64 `ids` to `rows`, or with None to their positions.

        Returns the position of the first id that is already there, if any.
        """
        cdef const int64_t* keys = <const int64_t*>cnp.PyArray_DATA(ids)
        cdef const int64_t* values = <const int64_t*>(NULL if rows is None else cnp.PyArray_DATA(rows))
        cdef int64_t i = 0, stop, count = ids.shape[0] if rows is None else min(ids.shape[0], rows.shape[0])
        cdef Slot* slot = NULL
        if not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>self.slots):
            raise ValueError("this hash table is read-only")
        while i < count:
            PyErr_CheckSignals()
            stop = min(count, i + IDS_BETWEEN_SIGNALS)
            with nogil:
                while i < stop:
                    prefetch_slots(self.table, keys[min(i + SLOTS_AHEAD, count - 1)])
                    slot = find_slot(self.table, keys[i], MOST_PROBES)
                    if slot == NULL or slot.row >= 0:
                        break
                    slot[0] = Slot(id=keys[i], row=i if values == NULL else values[i])
                    i += 1
            if slot == NULL:
                raise ValueError(f"ids[{i}] and {MOST_PROBES} others fall in one place of the hash table")
            if i < stop:
                return i
        return None

    def rows_of(self, cnp.ndarray ids not None):
        """The row of each of the contiguous int64 `ids`, or a negative number."""
        cdef cnp.ndarray rows = np.empty(ids.shape[0], np.int64)
        cdef const int64_t* keys = <const int64_t*>cnp.PyArray_DATA(ids)
        cdef int64_t i, count = ids.shape[0]
        with nogil:
            for i in range(count):
                prefetch_slots(self.table, keys[min(i + SLOTS_AHEAD, count - 1)])
                (<int64_t*>cnp.PyArray_DATA(rows))[i] = row_of(self.table, keys[i])
        return rows

    def copy(self):
        """A writable copy."""
        slots = zeros_on_huge_pages(self.slots.shape, self.slots.dtype)
        slots[:] = self.slots
        return IdMap(slots)


cdef tuple shape_for(capacity):
    if capacity > MOST_IDS:
        raise ValueError(f"a hash table holds at most {MOST_IDS:,} ids, not {capacity:,}")
    return 2 * capacity + 1, 2


def empty(capacity):
    """A map with room for this many ids. On small pages, nearly every search of a large one would miss the TLB."""
    slots = zeros_on_huge_pages(shape_for(capacity), np.dtype(np.int64))
    slots.fill(-1)
    return IdMap(slots)


def distinct(cnp.ndarray ids):
    """The distinct values of contiguous int64 `ids`, in order of appearance, and each id's place among them."""
    cdef IdMap id_map = IdMap(np.full(shape_for(len(ids)), -1, np.int64))  # too short-lived for pages of its own
    values, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    cdef const int64_t* keys = <const int64_t*>cnp.PyArray_DATA(ids)
    cdef int64_t* value = <int64_t*>cnp.PyArray_DATA(values)
    cdef int64_t* place = <int64_t*>cnp.PyArray_DATA(places)
    cdef int64_t i, count = 0
    cdef Slot* slot
    with nogil:
        for i in range(ids.shape[0]):
            slot = find_slot(id_map.table, keys[i], INT64_MAX)
            if slot.row < 0:
                slot.id = value[count] = keys[i]
                slot.row = count
                count += 1
            place[i] = slot.row
    return values[:count], places
