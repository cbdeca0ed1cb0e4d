# Copying bags without their padding, for processors and for routing.
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy
from numpy cimport ndarray

from .._native.runtime.abi cimport BAD_INPUT, NUMBERS, Bags, bag_stop, id_at, index_type, steps_within, unlikely
from .._native.runtime.arrays cimport data_of


cdef struct Clean:  # bags in memory that nobody else can change
    int64_t* ids
    int64_t* offsets
    float* weights


cdef struct Filter:
    int64_t padding_id
    int64_t rows  # ids outside this many rows are left out too, unless it is negative
    bint padded


cdef inline int64_t padding_bits(int64_t padding_id, int kind) noexcept nogil:
    """One float makes a whole column numbers, and that must not change which of its values are padding."""
    cdef double number = padding_id
    if kind >= NUMBERS:
        memcpy(&padding_id, &number, 8)
    return padding_id


cdef inline Clean clean_of(ndarray ids, ndarray offsets, ndarray weights) noexcept:
    return Clean(<int64_t*>data_of(ids), <int64_t*>data_of(offsets), <float*>data_of(weights))


cdef inline void widen(int64_t* target, const index_type* source, int64_t count, int64_t shift) noexcept nogil:
    cdef int64_t i
    for i in range(count):
        target[i] = source[i] + shift


cdef inline bint copy_whole(Clean out, const Bags* bags, int64_t size, Filter rule) noexcept nogil:
    """The usual case, in loops that vectorize: copy first, then find in the copy nothing to leave out."""
    cdef int64_t i, signs = 0, first = out.offsets[0], count = bags.end - bags.begin
    if bags.wide_ids:
        widen[int64_t](out.ids + first, <const int64_t*>bags.ids + bags.begin, count, 0)
    else:
        widen[int32_t](out.ids + first, <const int32_t*>bags.ids + bags.begin, count, 0)
    if bags.wide_offsets:
        widen[int64_t](out.offsets + 1, <const int64_t*>bags.offsets + 1, size, first - bags.begin)
    else:
        widen[int32_t](out.offsets + 1, <const int32_t*>bags.offsets + 1, size, first - bags.begin)
    if bags.weights != NULL:
        memcpy(out.weights + first, bags.weights + bags.begin, 4 * count)
    if rule.rows >= 0:
        for i in range(first, first + count):
            signs |= out.ids[i] | (rule.rows - 1 - out.ids[i])
    return signs >= 0 and out.offsets[size] == first + count and steps_within[int64_t](out.offsets, size, 0, count)


cdef inline int64_t compact(Clean out, Bags bags, int64_t size, Filter rule) noexcept nogil:
    """Append from `out.offsets[0]` on. Returns the number of bad ids, or BAD_INPUT for bad offsets."""
    cdef int64_t bag, i, id, start = bags.begin, stop, kept = out.offsets[0], bad = 0
    if not rule.padded and copy_whole(out, &bags, size, rule):
        return 0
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
