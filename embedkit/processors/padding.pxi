# Copies the bags without their padding. The engine runs this ahead of a feature's own processors.

cdef class UnpadKernel(ProcessorKernel):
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
