"""The store behind `Remap` and `Vocabulary`: a list of entries, each an id with its row, and a hash table over them.

Text that came with the store stays in its packed arrays. Each later text has a block of its own from Python's
allocator, which reuses the space. Read-only arrays are shared, with a file or another store, until the first edit.

A reader sees all of an edit or none of it: an edit keeps the GIL, and without one it holds the store's critical
section. Staging needs no such guard against other writers, because it runs under the model's lock.
"""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t, uintptr_t
from libc.string cimport memchr, memcpy, memset
from numpy cimport ndarray

from .._native.runtime.abi cimport prefetch_far
from .._native.runtime.arrays cimport data_of, new_vector
from ..batch.id_map cimport IdMap, Slot, Slots, find_slot, first_slot, row_of, scatter
from ..batch.xxh64 cimport SEED, xxh64

import numpy as np

from .._system.room import roomier, with_room
from ..batch.id_map import MOST_IDS, built

cnp.import_array()

cdef enum:
    AHEAD = 16  # how many items before its use a cache line is prefetched


cdef struct Block:  # followed by the text
    int64_t size


cdef void* checked_data(ndarray array, int type_number, int64_t size, str what) except? NULL:
    """The memory of a contiguous array of `size` items, or of any size if that is negative."""
    if (
        array is None
        or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
        or not cnp.PyArray_ISCARRAY_RO(array)
        or (size >= 0 and cnp.PyArray_SIZE(array) != size)
    ):
        raise ValueError(f"{what} is not a contiguous array of the right type and size")
    return cnp.PyArray_DATA(array)


cdef const int64_t* integers_in(ndarray array, str what, int64_t size=-1) except? NULL:
    return <const int64_t*>checked_data(array, cnp.NPY_INT64, size, what)


cdef void erase_block(Block* block) noexcept:
    if block != NULL:
        memset(block, 0, sizeof(Block) + block.size)
        PyMem_Free(block)


cdef inline Text packed_text(ndarray data, ndarray offsets, int64_t place) noexcept:
    cdef const int64_t* bounds = <const int64_t*>data_of(offsets) + place
    cdef int64_t start = bounds[0], stop = bounds[1]
    if not 0 <= start <= stop <= cnp.PyArray_SIZE(data):
        return Text(NULL, -1)
    return Text(<char*>data_of(data) + start, stop - start)


@cython.final
@cython.no_gc
cdef class Store:
    """It takes over the writable arrays that it is given. Only their shapes are checked, which keeps every use safe."""

    def __cinit__(
        self, IdMap id_map not None, str form not None, int64_t size, int64_t count, int64_t largest_row,
        ndarray ids=None, ndarray occupied=None, ndarray rows=None, ndarray text=None, ndarray text_offsets=None,
    ):
        self.set_form(form)
        if self.kind == INTEGER_IDS:
            integers_in(ids, "ids", size)
        if self.kind == TEXT_IDS:
            checked_data(text, cnp.NPY_UINT8, -1, "text")
            integers_in(text_offsets, "text_offsets", size + 1)
        if occupied is not None:
            checked_data(occupied, cnp.NPY_UINT8, size, "occupied")
        if rows is not None:
            integers_in(rows, "rows", size)
        if not 0 <= count <= (0 if self.kind == ANY_IDS else size) or len(id_map.slots) <= size:
            raise ValueError(f"{size} entries cannot have {count} ids and {len(id_map.slots)} slots")
        self.id_map, self.size, self.count, self.largest_row = id_map, size, count, largest_row
        self.ids, self.occupied, self.rows = ids if self.kind == INTEGER_IDS else None, occupied, rows
        if self.kind == TEXT_IDS:
            self.text, self.text_offsets = text, text_offsets

    def __dealloc__(self):
        cdef int64_t place
        if self.blocks is not None:
            for place in range(self.size):
                erase_block((<Block**>data_of(self.blocks))[place])

    cdef void set_form(self, str form) noexcept:
        self.form, self.kind = form, ANY_IDS if not form else TEXT_IDS if form in ("text", "bytes") else INTEGER_IDS

    cdef bint is_occupied(self, int64_t place) noexcept:
        return place < self.size and (self.occupied is None or (<uint8_t*>data_of(self.occupied))[place] != 0)

    cdef int64_t row_at(self, int64_t place) noexcept:
        return place if self.rows is None else (<int64_t*>data_of(self.rows))[place]

    cdef Text text_at(self, int64_t place) noexcept:
        cdef Block* block = NULL if self.blocks is None else (<Block**>data_of(self.blocks))[place]
        if block != NULL:
            return Text(<char*>(block + 1), block.size)
        if self.text is None or not self.is_occupied(place) or place + 1 >= self.text_offsets.shape[0]:
            return Text(<char*>b"", 0)
        return packed_text(self.text, self.text_offsets, place)

    cdef int64_t id_at(self, int64_t place) noexcept:
        """The bits of an integer, the hash of a text, or 0 for a free entry."""
        if self.kind == ANY_IDS or not self.is_occupied(place):
            return 0
        if self.kind == INTEGER_IDS:
            return (<int64_t*>data_of(self.ids))[place]
        cdef Text text = self.text_at(place)
        return <int64_t>xxh64(text.data, max(text.size, 0), SEED)

    cdef tuple pairs(self):
        """Each entry's id, and its row or -1, from which a hash table is built."""
        cdef ndarray ids = new_vector(self.size, cnp.NPY_INT64), rows = new_vector(self.size, cnp.NPY_INT64)
        cdef int64_t place
        for place in range(self.size):
            (<int64_t*>data_of(ids))[place] = self.id_at(place)
            (<int64_t*>data_of(rows))[place] = self.row_at(place) if self.is_occupied(place) else -1
        return ids, rows

    def rebuilt_map(self):
        """A hash table whose bytes depend on nothing but the entries, and the place of an id that repeats, or None."""
        with cython.critical_section(self):
            ids, rows = self.pairs()
        return built(ids, rows, len(ids))

    cdef int make_room(self, int64_t size, str form, bint frees, bint has_own_rows) except -1:
        """Get ready for an edit, by moving to arrays that are writable and long enough. The entries stay the same."""
        ids, occupied, rows, blocks, text = self.ids, self.occupied, self.rows, self.blocks, self.text
        if form in ("text", "bytes"):
            blocks = with_room(np.empty(0, np.int64) if blocks is None else blocks, size)
            text = with_room(text, 0) if frees and text is not None else text
        elif form:
            ids = with_room(np.empty(0, np.int64) if ids is None else ids, size)
        if occupied is not None or frees:
            occupied = with_room(np.ones(self.size, np.uint8) if occupied is None else occupied, size)
        if rows is not None or has_own_rows:
            rows = with_room(np.arange(self.size) if rows is None else rows, size)
        cdef IdMap table = self.id_map
        if 3 * size > 2 * len(table.slots):
            table = built(*self.pairs(), min(roomier(size, size), max(size, MOST_IDS)))[0]
        elif not table.slots.flags.writeable:
            table = IdMap(with_room(table.slots, 0), table.salt)
        with cython.critical_section(self):
            self.id_map, self.ids, self.occupied, self.rows = table, ids, occupied, rows
            self.blocks, self.text, self.has_freed = blocks, text, self.has_freed or frees
        return 0

    @cython.critical_section
    def rows_of(self, ndarray ids):
        """The row of each of the contiguous int64 `ids`, or -1."""
        cdef const int64_t* bits = integers_in(ids, "ids")
        cdef int64_t i, row, count = cnp.PyArray_SIZE(ids), largest = -1
        cdef ndarray result = new_vector(count, cnp.NPY_INT64)
        cdef int64_t* rows = <int64_t*>data_of(result)
        cdef Slots table = self.id_map.table
        for i in range(count):
            if i + 2 * AHEAD < count:
                prefetch_far(<uintptr_t>first_slot(table, bits[i + 2 * AHEAD]))
            row = row_of(table, bits[i])
            rows[i], largest = max(row, -1), max(row, largest)
        if largest > self.largest_row:
            raise ValueError(f"the vocabulary is damaged: its last row is {self.largest_row}, but it gives {largest}")
        return result

    @cython.critical_section
    def read(self, ndarray wanted):
        """Copies of the entries at these places: (occupied, ids, rows, their text end to end, its offsets, form)."""
        cdef const int64_t* places = integers_in(wanted, "places")
        cdef int64_t i, count = cnp.PyArray_SIZE(wanted)
        cdef ndarray occupied = new_vector(count, cnp.NPY_BOOL), offset_array = new_vector(count + 1, cnp.NPY_INT64)
        cdef ndarray ids = new_vector(count, cnp.NPY_INT64), rows = new_vector(count, cnp.NPY_INT64)
        cdef int64_t* offsets = <int64_t*>data_of(offset_array)
        cdef Text text
        offsets[0] = 0
        for i in range(count):
            text = self.text_at(places[i]) if 0 <= places[i] < self.size else Text(NULL, -1)
            if text.size < 0:
                raise ValueError(f"the vocabulary is damaged: entry {places[i]} or its text lies outside its array")
            offsets[i + 1] = offsets[i] + text.size
            (<uint8_t*>data_of(occupied))[i] = self.is_occupied(places[i])
            (<int64_t*>data_of(ids))[i], (<int64_t*>data_of(rows))[i] = self.id_at(places[i]), self.row_at(places[i])
        cdef ndarray data = new_vector(offsets[count], cnp.NPY_UINT8)
        for i in range(count):
            text = self.text_at(places[i])
            if text.size != offsets[i + 1] - offsets[i]:  # allocating can run Python code, and so another thread
                raise RuntimeError("the vocabulary changed while it was read")
            memcpy(<char*>data_of(data) + offsets[i], text.data, text.size)
        return occupied, ids, rows, data, offset_array, self.form

    def free_places(self, int64_t wanted, int64_t lowest):
        """The first free entries from the place `lowest` on, up to `wanted` of them."""
        wanted = max(0, min(wanted, self.size - lowest - self.count))
        cdef ndarray result = new_vector(wanted, cnp.NPY_INT64)
        cdef int64_t* places = <int64_t*>data_of(result)
        cdef const uint8_t* taken = <const uint8_t*>data_of(self.occupied)
        cdef const uint8_t* hit
        cdef int64_t found = 0, place = max(self.first_free, lowest, 0)
        while found < wanted and place < self.size and taken != NULL:
            hit = <const uint8_t*>memchr(taken + place, 0, self.size - place)
            if hit == NULL:
                break
            places[found] = hit - taken
            place, found = places[found] + 1, found + 1
        if found:
            self.first_free = places[0]
        return result[:found]


include "id_store_edits.pxi"
include "id_usage.pxi"
