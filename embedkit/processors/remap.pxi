# Looks each id up in a hash table, whose slots are prefetched some ids ahead.

cdef enum:
    SLOTS_AHEAD = 16
    # Remap's `unknown`, when it is not a row.
    DROP = -1
    RAISE = -2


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


cdef class RemapKernel(ProcessorKernel):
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
