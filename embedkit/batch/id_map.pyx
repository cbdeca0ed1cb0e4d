"""A hash table from 64-bit ids to rows."""

cimport numpy as cnp

import numpy as np

cnp.import_array()


cdef class IdMap:
    def __init__(self, capacity):
        slots = 1 << (2 * max(capacity, 1) - 1).bit_length()
        self.storage = np.full((slots, 2), -1, np.int64)
        self.table = Slots(slots=<Slot*>cnp.PyArray_DATA(self.storage), mask=slots - 1)


def build(cnp.ndarray ids, cnp.ndarray rows):
    """A map from int64 `ids` to int64 `rows`, and the position of the first repeated id, if any."""
    cdef IdMap id_map = IdMap(len(ids))
    cdef const int64_t* keys = <const int64_t*>cnp.PyArray_DATA(ids)
    cdef const int64_t* values = <const int64_t*>cnp.PyArray_DATA(rows)
    cdef Slot* slot
    cdef int64_t i
    for i in range(ids.shape[0]):
        slot = find_slot(id_map.table, keys[i])
        if slot.row >= 0:
            return id_map, i
        slot[0] = Slot(id=keys[i], row=values[i])
    return id_map, None


def distinct(cnp.ndarray ids):
    """The distinct values of contiguous int64 `ids`, in order of appearance, and each id's place among them."""
    cdef IdMap id_map = IdMap(len(ids))
    values, places = np.empty(len(ids), np.int64), np.empty(len(ids), np.int64)
    cdef const int64_t* keys = <const int64_t*>cnp.PyArray_DATA(ids)
    cdef int64_t* value = <int64_t*>cnp.PyArray_DATA(values)
    cdef int64_t* place = <int64_t*>cnp.PyArray_DATA(places)
    cdef int64_t i, count = 0
    cdef Slot* slot
    with nogil:
        for i in range(ids.shape[0]):
            slot = find_slot(id_map.table, keys[i])
            if slot.row < 0:
                slot.id = value[count] = keys[i]
                slot.row = count
                count += 1
            place[i] = slot.row
    return values[:count], places
