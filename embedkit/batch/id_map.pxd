from libc.stdint cimport int64_t, uint64_t


cdef struct Slot:
    int64_t id
    int64_t row  # negative in an empty slot


cdef struct Slots:  # open addressing, at most half full
    Slot* slots
    uint64_t mask


cdef inline uint64_t scatter(int64_t id) noexcept nogil:
    """Mixes every bit into the low ones: raw ids often differ only at one end."""
    cdef uint64_t bits = <uint64_t>id * 0x9E3779B97F4A7C15ULL
    bits = (bits ^ bits >> 32) * 0x9E3779B97F4A7C15ULL
    return bits ^ bits >> 32


cdef inline Slot* find_slot(Slots table, int64_t id) noexcept nogil:
    """The slot that holds `id`, or else the empty one where it belongs."""
    cdef uint64_t place = scatter(id) & table.mask
    while table.slots[place].row >= 0 and table.slots[place].id != id:
        place = (place + 1) & table.mask
    return &table.slots[place]


cdef class IdMap:
    cdef object storage
    cdef Slots table
