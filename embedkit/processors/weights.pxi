# Kernels that change only weights, and so share their input's ids and offsets.

cdef class UnweightKernel(ProcessorKernel):
    def __cinit__(self, list options):
        self.allocate(options, 1)

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat
        if not batch.has_weights():
            return batch
        flat = batch.flat()
        return flat.derive(flat.id_array, flat.offset_array, None, flat.key_kinds)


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


cdef int64_t first_infinite(const float* weights, int64_t start, int64_t stop) noexcept nogil:
    """The first place from `start` that holds an infinity, or `stop`."""
    cdef int64_t i
    cdef bint found = False
    for i in range(start, stop):  # with no early exit, so that it vectorizes
        found |= fabsf(weights[i]) > FLT_MAX
    if not found:
        return stop
    while fabsf(weights[start]) <= FLT_MAX:
        start += 1
    return start


cdef class PositionKernel(ProcessorKernel):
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
        cdef int64_t bag, place
        for key in range(len(flat.keys)):
            flat.bags(key, &bags)
            positions = (<Positions*>self.options)[key * self.per_key]
            bag = weigh_bags(<float*>cnp.PyArray_DATA(weights), bags, flat.size, positions)
            if bag < 0:
                flat.reject_offsets(key)
            if bag < flat.size:
                length = bag_start(&bags, bag + 1) - bag_start(&bags, bag)
                raise ValueError(
                    f"feature {shown(flat.keys[key])}, sample {bag} has {length} ids, but "
                    f"there are only {positions.count} position weights; put Truncate({positions.count}) first"
                )
            if bags.weights != NULL and not positions.replace:
                place = first_infinite(<float*>cnp.PyArray_DATA(weights), bags.begin, bags.end)
                if place < bags.end:
                    offsets = flat.offset_array[key * flat.size:(key + 1) * flat.size]
                    faults.reject_product(flat.keys[key], offsets, place, flat.weight_array)
        return flat.derive(flat.id_array, flat.offset_array, weights, flat.key_kinds)
