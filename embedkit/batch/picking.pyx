"""New batches from the samples of others: `take` picks samples, and `concat` joins batches.

Taking makes two passes over each key. The first reads and checks the offsets of the chosen bags, and notes where
each bag starts. The second copies ids from those noted places, so offsets that change meanwhile cannot mislead it.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy
from numpy cimport ndarray

from .._native.runtime.abi cimport (
    BAD_INPUT, CACHE_LINE, SIGNED_IDS, UNSIGNED_IDS, Bags, bag_stop, id_at, prefetch, read_integer, unlikely,
)
from .._native.runtime.arrays cimport as_integers, bags_of, data_of, new_vector
from .jagged cimport Jagged, Origin, Selection, view

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.names import listing
from .builders import with_kinds
from .kinds import Kind

cnp.import_array()

cdef enum:
    BAGS_AHEAD = 16  # between the prefetch of a bag, or of its offsets, and its use
    SHORT_BAG_BYTES = 256  # up to here, copying whole cache lines is quicker than a call to memcpy


cdef struct Samples:  # checked places in a batch
    const int64_t* places
    int64_t count


cdef int64_t FIRST_PLACE = 0
cdef Samples ONLY_SAMPLE = Samples(places=&FIRST_PLACE, count=1)


cdef ndarray as_indices(samples, int64_t size):
    if type(samples) is slice:
        start, stop, step = samples.indices(size)
        return np.arange(start, stop, max(-size - 1, min(step, size + 1)), np.int64)  # a step may exceed 64 bits
    cdef ndarray given = samples if cnp.PyArray_CheckExact(samples) else coerce.array(samples, "samples")
    if cnp.PyArray_TYPE(given) == cnp.NPY_BOOL:
        raise TypeError("samples must be indices or a slice, not booleans; pass np.flatnonzero(mask)")
    cdef ndarray indices = as_integers(samples, "samples")
    if indices.ndim != 1:
        advice = "; for one sample, pass a list of one index" if indices.ndim == 0 else ""
        raise ValueError(f"samples must be 1-D, not of shape {(<object>indices).shape}{advice}")
    return indices


cdef int find_places(int64_t* places, ndarray indices, int64_t size) except -1:
    """Copy the indices, counting negative ones from the end, and raise for one outside the batch."""
    cdef const void* data = data_of(indices)
    cdef bint wide = cnp.PyArray_ITEMSIZE(indices) == 8
    cdef int64_t i, index, wrap = 0 if cnp.PyArray_ISUNSIGNED(indices) else size
    for i in range(indices.shape[0]):
        index = read_integer(data, i, wide)
        places[i] = index + (wrap & index >> 63)
        if unlikely(<uint64_t>places[i] >= <uint64_t>size):
            raise IndexError(f"samples[{i}] is {indices[i]}, but the batch has {size} samples")
    return 0


cdef int64_t find_bags(Bags bags, Samples samples, int64_t* starts, int64_t* offsets) noexcept nogil:
    """Note where each chosen bag starts, and continue `offsets` from `offsets[0]`.

    Returns whether every bag has exactly one id, or BAD_INPUT.
    """
    cdef int64_t i, start, stop, filled = offsets[0], other_lengths = 0, width = 8 if bags.wide_offsets else 4
    for i in range(samples.count):
        if i + BAGS_AHEAD < samples.count:
            prefetch(<uintptr_t>bags.offsets + samples.places[i + BAGS_AHEAD] * width)
        start = read_integer(bags.offsets, samples.places[i], bags.wide_offsets)
        stop = read_integer(bags.offsets, samples.places[i] + 1, bags.wide_offsets)
        if unlikely(start < bags.begin or stop < start or stop > bags.end):
            return BAD_INPUT
        filled += stop - start
        other_lengths |= stop - start - 1
        starts[i], offsets[i + 1] = start, filled
    return other_lengths == 0


cdef struct ChosenKey:
    Bags bags
    bint one_id_each


cdef inline void copy_chosen(
    char* target, const char* source, int64_t width, const ChosenKey* key, const int64_t* starts,
    const int64_t* offsets, int64_t count,
) noexcept nogil:
    """Copy the chosen bags' ids or weights, which have `width` bytes each."""
    cdef int64_t i, start, at, size, line
    cdef int64_t source_end = key.bags.end * width, target_end = offsets[count] * width
    if key.one_id_each:
        target += offsets[0] * width
        for i in range(count):
            if i + BAGS_AHEAD < count:
                prefetch(<uintptr_t>source + starts[i + BAGS_AHEAD] * width)
            memcpy(target + i * width, source + starts[i] * width, width)
        return
    for i in range(count):
        if i + BAGS_AHEAD < count:
            prefetch(<uintptr_t>source + starts[i + BAGS_AHEAD] * width)
            prefetch(<uintptr_t>source + starts[i + BAGS_AHEAD] * width + CACHE_LINE)
        start, at, size = starts[i] * width, offsets[i] * width, (offsets[i + 1] - offsets[i]) * width
        if size > SHORT_BAG_BYTES or size + CACHE_LINE > min(source_end - start, target_end - at):
            memcpy(target + at, source + start, size)
            continue
        # The last line may reach past the bag. It stays inside both arrays, and later bags overwrite the excess.
        line = 0
        while line < size:
            memcpy(target + at + line, source + start + line, CACHE_LINE)
            line += CACHE_LINE


cdef void copy_key(
    const Bags* target, const ChosenKey* key, const int64_t* starts, const int64_t* offsets, int64_t count
) noexcept nogil:
    if key.bags.wide_ids:
        copy_chosen(<char*>target.ids, <const char*>key.bags.ids, 8, key, starts, offsets, count)
    else:
        copy_chosen(<char*>target.ids, <const char*>key.bags.ids, 4, key, starts, offsets, count)
    if key.bags.weights != NULL:
        copy_chosen(<char*>target.weights, <const char*>key.bags.weights, 4, key, starts, offsets, count)


cdef Jagged take_keys(Jagged template, Jagged source, list source_keys, Samples samples):
    """The chosen samples of some keys of a `source` that is no view, under the keys of `template`.

    With `source_keys` None, all its keys are taken.
    """
    cdef Py_ssize_t key, key_count = len(template.keys)
    cdef int64_t found = 0, count = samples.count
    cdef ndarray ids, weights = None, offset_array = new_vector(key_count * count + 1, cnp.NPY_INT64)
    cdef int64_t* offsets = <int64_t*>data_of(offset_array)
    cdef Bags target
    cdef bint unsigned_ids = True, signed_ids = True
    cdef ChosenKey* keys = <ChosenKey*>PyMem_Malloc(key_count * (sizeof(ChosenKey) + 8 * count))
    if keys == NULL:
        raise MemoryError
    cdef int64_t* starts = <int64_t*>(keys + key_count)
    try:
        for key in range(key_count):
            source.bags(key if source_keys is None else <Py_ssize_t>source_keys[key], &keys[key].bags)
            unsigned_ids &= keys[key].bags.kind == UNSIGNED_IDS
            signed_ids &= keys[key].bags.kind == SIGNED_IDS
        offsets[0] = 0
        with nogil:
            for key in range(key_count):
                found = find_bags(keys[key].bags, samples, starts + key * count, offsets + key * count)
                if found < 0:
                    break
                keys[key].one_id_each = found
        if found < 0:
            source.reject_offsets(0)
        ids = new_vector(offsets[key_count * count], id_type(unsigned_ids, source.whole.wide_ids))
        if source.weight_array is not None:
            weights = new_vector(ids.shape[0], cnp.NPY_FLOAT32)
        target = bags_of(ids, offset_array, weights)
        with nogil:
            for key in range(key_count):
                copy_key(&target, keys + key, starts + key * count, offsets + key * count, count)
        kinds = None if signed_ids or unsigned_ids else bytes([keys[key].bags.kind for key in range(key_count)])
    finally:
        PyMem_Free(keys)
    return template.derive(ids, offset_array, weights, kinds)


cdef inline int id_type(bint unsigned_ids, bint wide) noexcept:
    return cnp.NPY_UINT64 if unsigned_ids else cnp.NPY_INT64 if wide else cnp.NPY_INT32


cdef Jagged template_for(Jagged batch, list places):
    """A view of some of a batch's keys, from which a batch with only those keys can be derived."""
    names = tuple([batch.keys[place] for place in places])
    return view((batch,), Selection(names, [(0, place) for place in places]), batch.size)


cdef class Source:
    """A batch with arrays of its own, and what a view uses of it."""

    cdef Jagged batch
    cdef Py_ssize_t index  # among the sources of the result
    cdef dict used  # {one of its keys: that key's place in its part of the result}
    cdef list first_uses  # for each of those keys, the first key of the view that shows it


cdef Jagged take_from_view(Jagged batch, Samples samples):
    cdef Selection selection = Selection.__new__(Selection, batch.keys, None)
    cdef dict sources = {}
    cdef Source source
    cdef Jagged owner
    cdef Origin origin
    cdef Py_ssize_t key, owner_key
    for key in range(len(batch.keys)):
        owner, owner_key = batch, key
        while owner.selection is not None:
            origin = owner.selection.origins[owner_key]
            owner, owner_key = <Jagged>owner.sources[origin.source], origin.key
        source = sources.get(<uintptr_t><void*>owner)
        if source is None:
            source = Source.__new__(Source)
            source.batch, source.index, source.used, source.first_uses = owner, len(sources), {}, []
            sources[<uintptr_t><void*>owner] = source
        if owner_key not in source.used:
            source.used[owner_key] = len(source.first_uses)
            source.first_uses.append(key)
        selection.origins[key] = Origin(source=source.index, key=source.used[owner_key])
    if len(source.used) == len(batch.keys) and source.batch.size == batch.size:  # one source has every key
        return take_keys(batch, source.batch, list(source.used), samples)
    parts = []
    for source in sources.values():
        parts.append(take_keys(
            template_for(batch, source.first_uses), source.batch, list(source.used),
            samples if source.batch.size == batch.size else ONLY_SAMPLE,
        ))
    return view(tuple(parts), selection, samples.count)


def take(Jagged batch not None, samples):
    """A batch with a copy of the samples at the given indices, or in the given slice."""
    cdef ndarray indices = as_indices(samples, batch.size)
    cdef int64_t* places = <int64_t*>PyMem_Malloc(8 * indices.shape[0])
    if places == NULL:
        raise MemoryError
    cdef Samples chosen = Samples(places=places, count=indices.shape[0])
    try:
        find_places(places, indices, batch.size)
        return take_keys(batch, batch, None, chosen) if batch.selection is None else take_from_view(batch, chosen)
    finally:
        PyMem_Free(places)


include "joining.pxi"
