# Replaces each id by its remainder, and shares the input's offsets and weights.

cdef inline int64_t remainder(int64_t id, int64_t buckets) noexcept nogil:
    """As Python's, where C's takes the sign of the id."""
    cdef int64_t row = id % buckets
    return row + (buckets if row < 0 else 0)


cdef class ModuloKernel(ProcessorKernel):
    cdef bint takes_text

    def __cinit__(self, list options):
        cdef int64_t* buckets = <int64_t*>self.allocate(options, sizeof(int64_t))
        for i, count in enumerate(options):
            buckets[i] = count

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef ndarray result = new_vector(flat.whole.end, cnp.NPY_INT64)
        cdef int64_t* rows = <int64_t*>cnp.PyArray_DATA(result)
        cdef int64_t i, buckets
        cdef Bags bags
        cdef Py_ssize_t key
        for key in range(len(flat.keys)):
            flat.bags(key, &bags)
            require_kind(flat, key, &bags, self.takes_text, "Hash" if self.takes_text else "Modulo")
            buckets = (<int64_t*>self.options)[key * self.per_key]
            for i in range(bags.begin, bags.end):
                if bags.kind == UNSIGNED_IDS:
                    rows[i] = <uint64_t>id_at(&bags, i) % <uint64_t>buckets
                else:
                    rows[i] = remainder(id_at(&bags, i), buckets)
        return flat.derive(result, flat.offset_array, flat.weight_array, None)


cdef class HashKernel(ModuloKernel):
    """A batch already holds text as its hash."""

    def __cinit__(self, list options):
        self.takes_text = True
