# Copying bags without their padding, for processors and for routing.
from libc.stdint cimport int64_t, uint64_t

from .abi cimport BAD_INPUT, Bags, bag_stop, id_at, unlikely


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
    for bag in range(size):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        for i in range(start, stop):
            out.ids[kept] = id = id_at(&bags, i)
            if bags.weights != NULL:
                out.weights[kept] = bags.weights[i]
            # Branches, so that the address of the next store does not wait for this id.
            if unlikely(rule.padded and id == rule.padding_id):
                continue
            if unlikely(<uint64_t>id >= <uint64_t>rule.rows and rule.rows >= 0):
                bad += 1
            else:
                kept += 1
        out.offsets[bag + 1] = kept
        start = stop
    return bad
