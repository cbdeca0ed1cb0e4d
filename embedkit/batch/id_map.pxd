from libc.stdint cimport int64_t, uint64_t
from numpy cimport ndarray


cdef struct Slot:
    int64_t id
    int64_t row  # negative in an empty slot


cdef struct Slots:  # open addressing, at most two thirds full. docs/formats.md describes it
    Slot* slots
    uint64_t count  # at most 2**32
    int64_t salt  # 0, unless ids that were made to collide have forced another


cdef enum:
    # A search gives up after this many slots, so a damaged table cannot hold it. Chance never gets near.
    MOST_PROBES = 1024


cdef inline uint64_t scatter(int64_t id) noexcept nogil:
    """Mixes every bit into the low ones: raw ids often differ only at one end."""
    cdef uint64_t bits = <uint64_t>id * 0x9E3779B97F4A7C15ULL
    bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15ULL
    return bits ^ bits >> 32


cdef inline Slot* first_slot(Slots table, int64_t id) noexcept nogil:
    return table.slots + ((scatter(id ^ table.salt) & 0xFFFFFFFFULL) * table.count >> 32)


cdef inline Slot* next_slot(Slots table, Slot* slot) noexcept nogil:
    return slot + 1 if slot + 1 < table.slots + table.count else table.slots


cdef inline Slot* find_slot(Slots table, int64_t id) noexcept nogil:
    """The slot that holds `id`, or else the empty one where it belongs. NULL if the search gives up."""
    cdef Slot* slot = first_slot(table, id)
    cdef int probes = MOST_PROBES
    while slot.row >= 0 and slot.id != id:
        probes -= 1
        if probes == 0:
            return NULL
        slot = next_slot(table, slot)
    return slot


cdef inline int64_t row_of(Slots table, int64_t id) noexcept nogil:
    """Negative if there is none."""
    cdef Slot* slot = find_slot(table, id)
    return -1 if slot == NULL else slot.row


cdef class IdMap:
    cdef readonly ndarray slots
    cdef Slots table

    cdef int64_t fill(self, ndarray ids, ndarray rows, bint interruptible) except -2
    cdef void remove(self, int64_t id) noexcept
