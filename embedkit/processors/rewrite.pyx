"""Kernels of the built-in processors. Each holds options for every key, or one set for all keys."""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from numpy cimport ndarray

from .._native.runtime.abi cimport BAD_INPUT, Bags, bag_start, bag_stop, id_at, one_id_each, prefetch
from .._native.runtime.arrays cimport data_of, new_vector, shortened
from ..batch.filtering cimport Clean, Filter, clean_of, compact
from ..batch.id_map cimport IdMap, Slots, find_slot, scatter
from ..batch.jagged cimport Cut, Jagged

cnp.import_array()

cdef enum:
    SLOTS_AHEAD = 16
    # Remap's `unknown`, when it is not a row.
    DROP = -1
    RAISE = -2


cdef class Rewrite:
    cdef list owners
    cdef void* options
    cdef bint per_key

    def __dealloc__(self):
        PyMem_Free(self.options)

    cdef void* allocate(self, list options, size_t size) except NULL:
        self.owners = options
        self.per_key = len(options) > 1
        self.options = PyMem_Calloc(len(options), size)
        if self.options == NULL:
            raise MemoryError
        return self.options

    def __call__(self, batch):
        if not isinstance(batch, Jagged):
            raise TypeError(f"a processor takes a Batch, not {type(batch).__name__}")
        return self.apply(<Jagged>batch)

    cdef Jagged apply(self, Jagged batch):
        raise NotImplementedError


cdef class TruncateKernel(Rewrite):
    def __cinit__(self, list options):
        cdef Cut* cuts = <Cut*>self.allocate(options, sizeof(Cut))
        for i, (length, from_end) in enumerate(options):
            cuts[i] = Cut(length=length, from_end=from_end)

    cdef Jagged apply(self, Jagged batch):
        cdef const Cut* cuts = <const Cut*>self.options
        return batch if batch.fits(cuts, self.per_key) else batch.copy(cuts, self.per_key)


cdef class UnpadKernel(Rewrite):
    def __cinit__(self, list options):
        cdef Filter* rules = <Filter*>self.allocate(options, sizeof(Filter))
        for i, padding_id in enumerate(options):
            rules[i].padded, rules[i].padding_id, rules[i].rows = padding_id is not None, padding_id or 0, -1

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef ndarray ids = new_vector(flat.whole.end, cnp.NPY_UINT64 if flat.whole.unsigned_ids else cnp.NPY_INT64)
        cdef ndarray offsets = new_vector(len(flat.keys) * flat.size + 1, cnp.NPY_INT64)
        cdef ndarray weights = None if flat.weight_array is None else new_vector(flat.whole.end, cnp.NPY_FLOAT32)
        cdef Clean out = clean_of(ids, offsets, weights)
        cdef Bags bags
        cdef Py_ssize_t key
        out.offsets[0] = 0
        for key in range(len(flat.keys)):
            flat.bags(key, &bags)
            if bags.begin < out.offsets[0] or compact(out, bags, flat.size, (<Filter*>self.options)[key]) < 0:
                flat.reject_offsets(key)
            out.offsets += flat.size
        return flat.derive(shortened(ids, out.offsets[0]), offsets, shortened(weights, out.offsets[0]))


cdef class UnweightKernel(Rewrite):
    def __cinit__(self, list options):
        self.owners = options

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat
        if not batch.has_weights():
            return batch
        flat = batch.flat()
        return flat.derive(flat.id_array, flat.offset_array, None)


cdef struct Positions:
    const float* weights
    int64_t count
    bint replace


cdef int64_t weigh_bags(float* weights, Bags bags, int64_t size, Positions positions) noexcept nogil:
    """Returns `size`, the first bag that is too long, or BAD_INPUT."""
    cdef int64_t bag, i, start = bags.begin, stop
    cdef float first
    if positions.count and one_id_each(&bags, 0, size, start):
        first = positions.weights[0]
        for i in range(start, start + size):
            weights[i] = first
        start += size
    else:
        for bag in range(size):
            stop = bag_stop(&bags, bag, start)
            if stop < 0:
                return BAD_INPUT
            if stop - start > positions.count:
                return bag
            for i in range(stop - start):
                weights[start + i] = positions.weights[i]
            start = stop
    if bags.weights != NULL and not positions.replace:
        for i in range(bags.begin, start):
            weights[i] *= bags.weights[i]
    return size


cdef class PositionKernel(Rewrite):
    def __cinit__(self, list options):
        cdef Positions* positions = <Positions*>self.allocate(options, sizeof(Positions))
        for i, (weights, replace) in enumerate(options):
            positions[i] = Positions(<const float*>cnp.PyArray_DATA(weights), len(weights), replace)

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef ndarray weights = new_vector(flat.whole.end, cnp.NPY_FLOAT32)
        cdef Positions positions
        cdef Bags bags
        cdef Py_ssize_t key
        cdef int64_t bag
        for key in range(len(flat.keys)):
            flat.bags(key, &bags)
            positions = (<Positions*>self.options)[key * self.per_key]
            bag = weigh_bags(<float*>cnp.PyArray_DATA(weights), bags, flat.size, positions)
            if bag < 0:
                flat.reject_offsets(key)
            if bag < flat.size:
                length = bag_start(&bags, bag + 1) - bag_start(&bags, bag)
                raise ValueError(
                    f"feature {flat.keys[key]!r}, sample {bag} has {length} ids, but "
                    f"there are only {positions.count} position weights; put Truncate({positions.count}) first"
                )
        return flat.derive(flat.id_array, flat.offset_array, weights)


cdef class ModuloKernel(Rewrite):
    def __cinit__(self, list options):
        cdef int64_t* buckets = <int64_t*>self.allocate(options, sizeof(int64_t))
        for i, count in enumerate(options):
            buckets[i] = count

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef ndarray result = new_vector(flat.whole.end, cnp.NPY_INT64)
        cdef int64_t* rows = <int64_t*>cnp.PyArray_DATA(result)
        cdef int64_t i, buckets, row
        cdef Bags bags
        cdef Py_ssize_t key
        for key in range(len(flat.keys)):
            flat.bags(key, &bags)
            buckets = (<int64_t*>self.options)[key * self.per_key]
            for i in range(bags.begin, bags.end):
                if bags.unsigned_ids:
                    rows[i] = <uint64_t>id_at(&bags, i) % <uint64_t>buckets
                else:
                    row = id_at(&bags, i) % buckets  # C's remainder takes the sign of the id
                    rows[i] = row + (buckets if row < 0 else 0)
        return flat.derive(result, flat.offset_array, flat.weight_array)


cdef struct Mapping:
    Slots table
    int64_t unknown


cdef struct Remapped:
    int64_t* rows
    float* weights
    int64_t* stops
    int64_t count
    int64_t unknown_at


cdef int64_t remap_bags(Remapped* out, Bags bags, int64_t size, Mapping mapping) noexcept nogil:
    """Returns `size`, the first bag with an id to raise for, or BAD_INPUT."""
    cdef int64_t bag, i, row, start = bags.begin, stop, count = out.count
    for bag in range(size):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        for i in range(start, stop):
            if i + SLOTS_AHEAD < bags.end:
                prefetch(<uintptr_t>&mapping.table.slots[scatter(id_at(&bags, i + SLOTS_AHEAD)) & mapping.table.mask])
            row = find_slot(mapping.table, id_at(&bags, i)).row
            if row < 0:
                row = mapping.unknown
                if row == RAISE:
                    out.unknown_at = i
                    return bag
            out.rows[count] = row
            if bags.weights != NULL:
                out.weights[count] = bags.weights[i]
            count += row >= 0
        out.stops[bag] = count
        start = stop
    out.count = count
    out.stops += size
    return size


cdef class RemapKernel(Rewrite):
    def __cinit__(self, list options):
        cdef Mapping* mappings = <Mapping*>self.allocate(options, sizeof(Mapping))
        for i, (id_map, unknown) in enumerate(options):
            mappings[i].table = (<IdMap?>id_map).table
            mappings[i].unknown = {"drop": DROP, "raise": RAISE}.get(unknown, unknown)

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef ndarray rows = new_vector(flat.whole.end, cnp.NPY_INT64)
        cdef ndarray offsets = new_vector(len(flat.keys) * flat.size + 1, cnp.NPY_INT64)
        cdef ndarray weights = None if flat.weight_array is None else new_vector(flat.whole.end, cnp.NPY_FLOAT32)
        cdef Remapped out = Remapped(
            rows=<int64_t*>cnp.PyArray_DATA(rows),
            weights=<float*>data_of(weights),
            stops=<int64_t*>cnp.PyArray_DATA(offsets) + 1, count=0, unknown_at=0,
        )
        cdef Bags bags
        cdef Py_ssize_t key
        cdef int64_t bag
        (out.stops - 1)[0] = 0
        for key in range(len(flat.keys)):
            flat.bags(key, &bags)
            if bags.begin < out.count:
                flat.reject_offsets(key)
            bag = remap_bags(&out, bags, flat.size, (<Mapping*>self.options)[key * self.per_key])
            if bag < 0:
                flat.reject_offsets(key)
            if bag < flat.size:
                raise IndexError(
                    f"feature {flat.keys[key]!r}, sample {bag}: id {flat.id_array[out.unknown_at]} is not in the map"
                )
        return flat.derive(shortened(rows, out.count), offsets, shortened(weights, out.count))
