# Replaces each value by the number of edges that it has reached, found by bisection, and leaves NaN out.
# Integers are compared as integers, since a float64 would round a time in nanoseconds.

ctypedef fused value_type:
    double
    int64_t
    uint64_t


cdef struct Edges:
    const void* values
    int64_t count


cdef struct Buckets:
    Edges by_kind[<int>KIND_COUNT]  # an integer reaches an edge when it reaches its ceiling


cdef inline int64_t edges_reached(const value_type* edges, int64_t count, value_type value) noexcept nogil:
    cdef int64_t half, low = 0
    while count > 1:  # no branch depends on the value, so none is mispredicted
        half = count >> 1
        low += half if edges[low + half - 1] <= value else 0
        count -= half
    return low + (count == 1 and edges[low] <= value)


cdef inline int64_t bucket_of(Edges edges, int64_t bits, int kind) noexcept nogil:
    """Negative for NaN."""
    cdef double number
    if kind == UNSIGNED_IDS:
        return edges_reached(<const uint64_t*>edges.values, edges.count, <uint64_t>bits)
    if kind < NUMBERS:
        return edges_reached(<const int64_t*>edges.values, edges.count, bits)
    memcpy(&number, &bits, 8)
    return -1 if number != number else edges_reached(<const double*>edges.values, edges.count, number)


cdef int64_t bucketize_bags(Clean out, Bags bags, int64_t size, Edges edges) noexcept nogil:
    cdef int64_t bag, i, bucket, start = bags.begin, stop, count = out.offsets[0]
    for bag in range(size):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        for i in range(start, stop):
            out.ids[count] = bucket = bucket_of(edges, id_at(&bags, i), bags.kind)
            if bags.weights != NULL:
                out.weights[count] = bags.weights[i]
            count += bucket >= 0
        out.offsets[bag + 1] = count
        start = stop
    return size


cdef class BucketizeKernel(ProcessorKernel):
    def __cinit__(self, list options):
        """Each option has an array of edges for each kind."""
        cdef Buckets* buckets = <Buckets*>self.allocate(options, sizeof(Buckets))
        for i, by_kind in enumerate(options):
            for kind in range(KIND_COUNT):
                buckets[i].by_kind[kind].values = data_of(by_kind[kind])
                buckets[i].by_kind[kind].count = len(by_kind[kind])

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, False)
        cdef Bags bags
        cdef Py_ssize_t key
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            if bags.kind < NUMBERS:
                require_kind(flat, key, &bags, False, "Bucketize")
            edges = (<Buckets*>self.options)[key * self.per_key].by_kind[bags.kind]
            if bucketize_bags(out.rest, bags, flat.size, edges) < 0:
                flat.reject_offsets(key)
        return out.finish()
