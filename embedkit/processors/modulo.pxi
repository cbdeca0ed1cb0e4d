# Replaces each id by its remainder, and shares the input's offsets and weights.

cdef class ModuloKernel(ProcessorKernel):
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
