"""The storage behind `Batch`: bags of ids under keys, in TorchRec's layout."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport INT64_MAX
from libc.string cimport memcpy

from .._native.runtime.abi cimport UNSIGNED_IDS, bag_start, bag_stop, id_at, lengths_within, unlikely
from .._native.runtime.arrays cimport (
    as_integers, as_offsets, bags_of, check_one_apart, new_vector, safe_to_keep, shortened, weights_for,
)

import numpy as np

from .._checks import faults, require
from .._checks.names import listing

cnp.import_array()


@cython.final
@cython.internal
cdef class RecentKeys:
    """Keys that were checked lately. A server sends the same ones every time, and perhaps others as `shared`."""

    cdef tuple latest, previous


cdef RecentKeys recent = RecentKeys()


cdef tuple as_keys(keys):
    cdef tuple latest, previous, known
    if type(keys) in (list, tuple, dict):
        given = tuple(keys)
        with cython.critical_section(recent):
            latest, previous = recent.latest, recent.previous
        if given == latest:
            return latest
        if given == previous:
            return previous
    known = require.keys(keys)
    with cython.critical_section(recent):
        recent.latest, recent.previous = known, recent.latest
    return known


cdef class Selection:
    """Where each key of a view comes from: (index of the source batch, index of its key)."""

    def __cinit__(self, tuple keys not None, list origins):
        """With no `origins`, the caller fills them in."""
        self.keys = keys
        self.origins = <Origin*>PyMem_Calloc(len(keys), sizeof(Origin))
        if self.origins == NULL:
            raise MemoryError
        for i, (source, key) in enumerate((origins or [])[:len(keys)]):
            self.origins[i] = Origin(source=source, key=key)

    def __dealloc__(self):
        PyMem_Free(self.origins)


cdef Jagged blank(cls):
    return Jagged.__new__(cls)


cdef plain_type(Jagged batch):
    """The class for results made from `batch`. A view's own class may promise something that they do not keep."""
    while batch.selection is not None:
        batch = <Jagged>batch.sources[0]
    return type(batch)


cdef Jagged view(tuple sources, Selection selection, int64_t size):
    cdef Jagged batch = blank(plain_type(<Jagged>sources[0]))
    batch.keys = selection.keys
    batch.size = size
    batch.sources = sources
    batch.selection = selection
    return batch


cdef enum:
    SIGNED_ARRAY = 1
    UNSIGNED_ARRAY = 2


cdef int id_types(Jagged batch) noexcept:
    """A bit for each type of array among a batch's sources. Keys with kinds of their own count as both."""
    cdef int found = 0
    if batch.selection is not None:
        for source in batch.sources:
            found |= id_types(<Jagged>source)
        return found
    if batch.key_kinds is not None:
        return SIGNED_ARRAY | UNSIGNED_ARRAY
    return UNSIGNED_ARRAY if batch.whole.kind == UNSIGNED_IDS else SIGNED_ARRAY


cdef read_only(ndarray array):
    if array is None:
        return None
    cdef ndarray alias = array.view()
    cnp.PyArray_CLEARFLAGS(alias, cnp.NPY_ARRAY_WRITEABLE)
    return alias


cdef inline int64_t append_ids(
    const Bags* target, int64_t filled, const Bags* bags, int64_t start, int64_t stop
) noexcept nogil:
    cdef int64_t i, count = stop - start, size = 8 if bags.wide_ids else 4
    cdef float* weights = <float*>target.weights
    if target.wide_ids == bags.wide_ids:
        memcpy(<char*>target.ids + filled * size, <const char*>bags.ids + start * size, count * size)
    else:
        for i in range(count):
            (<int64_t*>target.ids)[filled + i] = id_at(bags, start + i)
    if weights != NULL and bags.weights != NULL:
        memcpy(weights + filled, bags.weights + start, count * 4)
    elif weights != NULL:
        for i in range(count):
            weights[filled + i] = 1
    return filled + count


cdef int64_t append_bags(
    const Bags* target, int64_t* stops, int64_t filled, Bags bags, int64_t size, Cut cut
) noexcept nogil:
    """Copy one key's bags, in stretches that end only where ids are cut. Returns the ids filled."""
    cdef int64_t bag, start = bags.begin, stop, pending = bags.begin
    for bag in range(size):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return stop
        if stop - start > cut.length:
            filled = append_ids(target, filled, &bags, pending, start if cut.from_end else start + cut.length)
            pending = stop - cut.length if cut.from_end else stop
        stops[bag] = filled + stop - pending
        start = stop
    return append_ids(target, filled, &bags, pending, start)


cdef class Jagged(KeyedBags):
    def __init__(self, keys, ids, offsets, weights=None):
        if self.keys is not None:
            raise TypeError("a batch cannot be rebuilt in place; use replace()")
        cdef tuple names = as_keys(keys)
        cdef ndarray id_array = safe_to_keep(as_integers(ids, "ids"), "ids")
        cdef ndarray weight_array = safe_to_keep(weights_for(weights, id_array), "weights")
        if offsets is None and id_array.ndim == 2:
            offsets = np.arange(id_array.shape[0] + 1) * id_array.shape[1]
            id_array = id_array.reshape(-1)
            weight_array = None if weight_array is None else weight_array.reshape(-1)
        elif offsets is None or id_array.ndim != 1:
            faults.reject_layout(id_array, offsets)
        cdef ndarray offset_array = safe_to_keep(as_offsets(offsets, id_array.shape[0], "offsets", "ids"), "offsets")
        if (offset_array.shape[0] - 1) % len(names):
            faults.reject_bag_count(offset_array.shape[0] - 1, len(names), "keys")
        self.hold(names, id_array, offset_array, weight_array)

    cdef void hold(self, tuple keys, ndarray ids, ndarray offsets, ndarray weights) noexcept:
        self.keys = keys
        self.size = (offsets.shape[0] - 1) // len(keys)
        self.id_array = ids
        self.offset_array = offsets
        self.weight_array = weights
        self.whole = bags_of(ids, offsets, weights)

    cdef Jagged derive(self, ndarray ids, ndarray offsets, ndarray weights, bytes kinds):
        """The same keys over arrays that a kernel made, which need no check."""
        cdef Jagged batch = blank(plain_type(self))
        batch.hold(self.keys, ids, offsets, weights)
        batch.key_kinds = kinds
        return batch

    cdef Jagged alone(self, Py_ssize_t key):
        return view((self,), Selection((self.keys[key],), [(0, key)]), self.size).flat()

    cdef Jagged repeated(self, Py_ssize_t key):
        """A view's key whose source has one sample, with that bag in every sample."""
        cdef Origin origin = self.selection.origins[key]
        cdef Jagged one
        cdef dict copies
        with cython.critical_section(self):
            if self.repeated_keys is None:
                self.repeated_keys = {}
            copies = self.repeated_keys
        if key not in copies:
            one = (<Jagged>self.sources[origin.source]).alone(origin.key)
            weights = None if one.weight_array is None else np.tile(one.weight_array, self.size)
            offsets = np.arange(self.size + 1) * len(one.id_array)
            # Not an assignment: another thread may already be reading a copy of its own from here.
            copies.setdefault(key, one.derive(np.tile(one.id_array, self.size), offsets, weights, one.key_kinds))
        return copies[key]

    cdef int bags(self, Py_ssize_t key, Bags* bags) except -1:
        cdef Origin origin
        if self.selection is not None:
            origin = self.selection.origins[key]
            if unlikely((<Jagged>self.sources[origin.source]).size != self.size):
                return self.repeated(key).bags(0, bags)
            return (<Jagged>self.sources[origin.source]).bags(origin.key, bags)
        bags[0] = self.whole
        if self.key_kinds is not None:
            bags.kind = (<const char*>self.key_kinds)[key]
        bags.offsets = <const char*>bags.offsets + key * self.size * (8 if bags.wide_offsets else 4)
        bags.begin = bag_start(bags, 0)
        bags.end = bag_start(bags, self.size)
        if (
            not 0 <= bags.begin <= bags.end <= self.whole.end
            or (key == 0 and bags.begin != 0)
            or (key == len(self.keys) - 1 and bags.end != self.whole.end)
        ):
            self.reject_offsets(key)
        return 0

    cdef int reject_offsets(self, Py_ssize_t key) except -1:
        """Raise for offsets that were changed after the batch was built."""
        cdef Origin origin
        if self.selection is not None:
            origin = self.selection.origins[key]
            return (<Jagged>self.sources[origin.source]).reject_offsets(origin.key)
        faults.reject_offsets(self.offset_array, self.whole.end)

    cdef int check_out_apart(self, ndarray out) except -1:
        if self.selection is None:
            check_one_apart(out, self.id_array)
            check_one_apart(out, self.offset_array)
            return check_one_apart(out, self.weight_array)
        for source in self.sources:
            (<Jagged>source).check_out_apart(out)
        return 0

    cdef bint has_weights(self) noexcept:
        """False if no key has weights. A view is judged by its sources."""
        if self.selection is not None:
            for source in self.sources:
                if (<Jagged>source).has_weights():
                    return True
        return self.weight_array is not None

    cdef bint has_kinds(self) noexcept:
        """False if every key holds ids, and one integer type holds them all. A view is judged by its sources."""
        if self.selection is None:
            return self.key_kinds is not None
        return id_types(self) == SIGNED_ARRAY | UNSIGNED_ARRAY

    cdef bint fits(self, const Cut* cuts, bint cut_per_key) except -1:
        """Whether `copy` would cut nothing."""
        cdef Py_ssize_t key
        cdef int64_t length
        cdef Bags bags
        for key in range(len(self.keys)):
            self.bags(key, &bags)
            length = cuts[key * cut_per_key].length
            if bags.end - bags.begin > length and not lengths_within(&bags, 0, self.size, 0, length):
                return False
        return True

    cdef Jagged flat(self):
        cdef Cut everything = Cut(length=INT64_MAX, from_end=False)
        if self.selection is None:
            return self
        with cython.critical_section(self):
            if self.flattened is None:
                self.flattened = self.copy(&everything, False)
            return self.flattened

    cdef Jagged copy(self, const Cut* cuts, bint cut_per_key):
        """A batch with arrays of its own. Unweighted keys beside weighted ones get weights of 1."""
        cdef Py_ssize_t key, key_count = len(self.keys)
        cdef int64_t count = 0, filled = 0
        cdef bint wide = False, unsigned_ids = True, weighted = False, has_kinds = self.has_kinds()
        cdef bytearray kinds = bytearray(key_count) if has_kinds else None
        cdef Bags bags, target
        for key in range(key_count):
            self.bags(key, &bags)
            count += bags.end - bags.begin
            wide |= bags.wide_ids
            unsigned_ids &= bags.kind == UNSIGNED_IDS
            if has_kinds:
                kinds[key] = bags.kind
            weighted |= bags.weights != NULL
        ids = new_vector(count, cnp.NPY_UINT64 if unsigned_ids else cnp.NPY_INT64 if wide else cnp.NPY_INT32)
        weights = new_vector(count, cnp.NPY_FLOAT32) if weighted else None
        offsets = new_vector(key_count * self.size + 1, cnp.NPY_INT64)
        target = bags_of(ids, offsets, weights)
        cdef int64_t* stops = <int64_t*>target.offsets + 1
        (stops - 1)[0] = 0
        for key in range(key_count):
            self.bags(key, &bags)
            if bags.end - bags.begin > count - filled:
                self.reject_offsets(key)
            filled = append_bags(&target, stops + key * self.size, filled, bags, self.size, cuts[key * cut_per_key])
            if filled < 0:
                self.reject_offsets(key)
        has_kinds = has_kinds and not unsigned_ids and any(kinds)
        return self.derive(
            shortened(ids, filled), offsets, shortened(weights, filled), bytes(kinds) if has_kinds else None
        )

    @property
    def ids(self):
        """Every bag's ids, end to end; read-only."""
        return read_only(self.flat().id_array)

    @property
    def offsets(self):
        """Bag `b` is `ids[offsets[b]:offsets[b + 1]]`; read-only."""
        return read_only(self.flat().offset_array)

    @property
    def weights(self):
        """One float32 for each id, read-only; None in an unweighted batch."""
        return read_only(self.flat().weight_array)

    def __rewrap__(self, result):
        """A view of a special class may turn a kernel's plain result into its own class again."""
        return result

    cpdef _place_of(self, key):
        """The index of `key` among the keys, or None."""
        cdef dict places
        with cython.critical_section(self):
            if self.key_places is None:
                self.key_places = {name: place for place, name in enumerate(self.keys)}
            places = self.key_places
        return places.get(key) if isinstance(key, str) else None

    def __getitem__(self, key):
        place = self._place_of(key)
        if place is None:
            raise KeyError(f"the batch has no key {key!r:.200}; it has {listing(self.keys, near=key)}")
        return self.alone(place)


def kind_codes(Jagged batch not None):
    """Each key's `Kind` as a byte, or None if the type of `ids` says it all."""
    return batch.flat().key_kinds if batch.has_kinds() else None


def view_as(cls, Jagged batch not None):
    """A view of all of a batch, as an instance of the subclass `cls`."""
    cdef Jagged same = blank(cls)
    cdef Py_ssize_t key
    same.keys, same.size = batch.keys, batch.size
    if batch.selection is not None:
        same.sources, same.selection = batch.sources, batch.selection
        return same
    same.sources, same.flattened, same.selection = (batch,), batch, Selection.__new__(Selection, batch.keys, None)
    for key in range(len(batch.keys)):
        same.selection.origins[key].key = key
    return same


def with_keys_from(Jagged batch not None, list others not None):
    """A view of `batch` in which each of `others`, a batch of one key, replaces the key of that name."""
    cdef Jagged whole = view_as(plain_type(batch), batch), other
    cdef Selection selection = Selection.__new__(Selection, batch.keys, None)
    cdef Py_ssize_t index
    memcpy(selection.origins, whole.selection.origins, len(batch.keys) * sizeof(Origin))
    for index in range(len(others)):
        other = others[index]
        selection.origins[<Py_ssize_t>batch._place_of(other.keys[0])] = Origin(source=len(whole.sources) + index, key=0)
    return view(whole.sources + tuple(others), selection, batch.size)


def renamed(Jagged batch not None, tuple keys not None, list places not None):
    """A view whose key `keys[i]` is the batch's key number `places[i]`."""
    return view((batch,), Selection(keys, [(0, range(len(batch.keys))[place]) for place in places]), batch.size)


def each_key(Jagged batch not None):
    """A view of each key by itself."""
    cdef Py_ssize_t key
    cdef Selection selection
    cdef tuple sources = (batch,) if batch.selection is None else batch.sources
    views = []
    for key in range(len(batch.keys)):
        selection = Selection.__new__(Selection, (batch.keys[key],), None)
        selection.origins[0] = Origin(0, key) if batch.selection is None else batch.selection.origins[key]
        views.append(view(sources, selection, batch.size))
    return views


def side_by_side(tuple keys not None, list batches not None):
    """A view whose key `keys[i]` is the first key of `batches[i]`. All have the same number of samples."""
    cdef Selection selection = Selection.__new__(Selection, keys, None)
    cdef Py_ssize_t key
    if len(batches) != len(keys) or len({(<Jagged?>batch).size for batch in batches}) != 1:
        raise ValueError("there must be a batch for each key, and all of one size")
    for key in range(len(keys)):
        selection.origins[key].source = key
    return view(tuple(batches), selection, (<Jagged>batches[0]).size)
