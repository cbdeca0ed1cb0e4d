"""Spreads each sequence's bags over its slots: slot p of a sample gets the id that belongs at position p."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from numpy cimport ndarray

from .._native.runtime.abi cimport BAD_INPUT, Bags, bag_stop, id_at
from .._native.runtime.arrays cimport new_vector, shortened
from ..batch.filtering cimport Clean, clean_of
from ..batch.jagged cimport Jagged, Selection, blank, plain_type, view

from .._checks import faults

cnp.import_array()


cdef int64_t spread_bags(Clean out, Bags bags, int64_t size, int64_t length, bint pad_at_start) noexcept nogil:
    """Returns the number of ids, or BAD_INPUT for bad offsets or a bag that is too long."""
    cdef int64_t slot, sample, start, stop, place, count = 0, room = bags.end - bags.begin
    out.offsets[0] = 0
    for slot in range(length):
        start = bags.begin
        for sample in range(size):
            stop = bag_stop(&bags, sample, start)
            if stop < 0 or stop - start > length:
                return BAD_INPUT
            place = stop - length + slot if pad_at_start else start + slot
            if start <= place < stop:
                if count == room:  # the offsets have changed since the last slot
                    return BAD_INPUT
                out.ids[count] = id_at(&bags, place)
                if bags.weights != NULL:
                    out.weights[count] = bags.weights[place]
                count += 1
            out.offsets[slot * size + sample + 1] = count
            start = stop
    return count


cdef class Spreader:
    cdef list sequences  # of (the feature's index, the feature, its slots' keys)
    cdef Selection selection

    def __init__(self, features, tuple keys):
        self.sequences, origins = [], []
        for index, feature in enumerate(features):
            if feature.length is None:
                origins.append((0, index))
            else:
                self.sequences.append((index, feature, keys[len(origins):len(origins) + feature.length]))
                origins += [(len(self.sequences), slot) for slot in range(feature.length)]
        self.selection = Selection(keys, origins)

    cdef Jagged slots_of(self, Jagged batch, Py_ssize_t key, feature, tuple keys):
        cdef Bags bags
        batch.bags(key, &bags)
        cdef ndarray ids = new_vector(bags.end - bags.begin, cnp.NPY_INT64)
        cdef ndarray offsets = new_vector(len(keys) * batch.size + 1, cnp.NPY_INT64)
        cdef ndarray weights = None if bags.weights == NULL else new_vector(bags.end - bags.begin, cnp.NPY_FLOAT32)
        cdef int64_t count = spread_bags(
            clean_of(ids, offsets, weights), bags, batch.size, len(keys), feature.pad == "start"
        )
        if count < 0:
            faults.reject_long_sequence(feature.name, batch.alone(key).offsets, len(keys))
        cdef Jagged slots = blank(plain_type(batch))
        slots.hold(keys, shortened(ids, count), offsets, shortened(weights, count))
        return slots

    def __call__(self, Jagged batch not None):
        slots = [self.slots_of(batch, key, feature, keys) for key, feature, keys in self.sequences]
        return view((batch, *slots), self.selection, batch.size)
