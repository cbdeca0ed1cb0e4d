# Copying bags without their padding, for processors and for routing.
from libc.stdint cimport int64_t, uint64_t

from .abi cimport BAD_INPUT, Bags, bag_stop, id_at


cdef struct Clean:  # bags in memory that nobody else can change
    int64_t* ids
    int64_t* offsets
    float* weights


cdef struct Filter:
    int64_t padding_id
    int64_t rows  # ids outside this many rows are left out too, unless it is negative
    bint padded


cdef inline int64_t compact(Clean out, Bags bags, int64_t size, Filter rule) noexcept nogil:
    """Append from `out.offsets[0]` on. Returns the number of bad ids, or BAD_INPUT for bad offsets."""
    cdef int64_t bag, i, id, start = bags.begin, stop, kept = out.offsets[0], bad = 0
    cdef bint inside
    for bag in range(size):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        for i in range(start, stop):
            out.ids[kept] = id = id_at(&bags, i)
            if bags.weights != NULL:
                out.weights[kept] = bags.weights[i]
            if not (rule.padded and id == rule.padding_id):
                inside = (<uint64_t>id < <uint64_t>rule.rows) | (rule.rows < 0)
                kept += inside
                bad += not inside
        out.offsets[bag + 1] = kept
        start = stop
    return bad
