# Replaces each value by the number of edges that it has reached, found by bisection, and leaves NaN out.
# Integers are compared as integers, since a float64 would round a time in nanoseconds.

ctypedef fused value_type:
    double
    int64_t
    uint64_t


cdef struct Edges:
    const void* values
    int64_t count


cdef struct Buckets:  # the edges, for each kind of value. An integer reaches an edge when it reaches its ceiling
    Edges for_numbers
    Edges for_signed
    Edges for_unsigned
    const int64_t* near_misses  # the bits of two numbers for each bucket, from rounded_edges.py; or NULL


cdef inline int64_t edges_reached(const value_type* edges, int64_t count, value_type value) noexcept nogil:
    cdef int64_t half, low = 0
    while count > 1:  # no branch depends on the value, so none is mispredicted
        half = count >> 1
        low += half if edges[low + half - 1] <= value else 0
        count -= half
    return low + (count == 1 and edges[low] <= value)


cdef inline int64_t bucket_of(const Buckets* buckets, int64_t bits, int kind) noexcept nogil:
    """Negative for NaN."""
    cdef double number
    if kind == UNSIGNED_IDS:
        return edges_reached(<const uint64_t*>buckets.for_unsigned.values, buckets.for_unsigned.count, <uint64_t>bits)
    if kind != NUMBERS:
        return edges_reached(<const int64_t*>buckets.for_signed.values, buckets.for_signed.count, bits)
    memcpy(&number, &bits, 8)
    if number != number:
        return -1
    return edges_reached(<const double*>buckets.for_numbers.values, buckets.for_numbers.count, number)


cdef int64_t bucketize_bags(Clean out, Bags bags, int64_t size, const Buckets* buckets, int64_t* met) noexcept nogil:
    """If a number is among the near misses, `met` gets its index there."""
    cdef int64_t bag, i, bits, bucket, start = bags.begin, stop, count = out.offsets[0]
    cdef const int64_t* misses = buckets.near_misses if bags.kind == NUMBERS else NULL
    for bag in range(size):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        for i in range(start, stop):
            bits = id_at(&bags, i)
            out.ids[count] = bucket = bucket_of(buckets, bits, bags.kind)
            if misses != NULL and bucket >= 0:
                if unlikely(bits == misses[2 * bucket] or bits == misses[2 * bucket + 1]):
                    met[0] = 2 * bucket + (bits != misses[2 * bucket])
            if bags.weights != NULL:
                out.weights[count] = bags.weights[i]
            count += bucket >= 0
        out.offsets[bag + 1] = count
        start = stop
    return size


cdef Edges edges_of(ndarray values):
    cdef Edges edges
    edges.values, edges.count = data_of(values), values.shape[0]
    return edges


cdef class BucketizeKernel(ProcessorKernel):
    def __cinit__(self, list options):
        cdef Buckets* buckets = <Buckets*>self.allocate(options, sizeof(Buckets))
        for i, (numbers, signed_ids, unsigned_ids, near_misses) in enumerate(options):
            buckets[i].for_numbers = edges_of(numbers)
            buckets[i].for_signed, buckets[i].for_unsigned = edges_of(signed_ids), edges_of(unsigned_ids)
            buckets[i].near_misses = <const int64_t*>data_of(near_misses)

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, False)
        cdef Bags bags
        cdef Py_ssize_t key
        cdef int64_t met
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            if bags.kind != NUMBERS:
                require_kind(flat, key, &bags, False, "Bucketize")
            met = -1
            if bucketize_bags(out.rest, bags, flat.size, <Buckets*>self.options + key * self.per_key, &met) < 0:
                flat.reject_offsets(key)
            if met >= 0:
                edges, _, _, near_misses = self.owners[key * self.per_key]
                warn_of_near_miss(flat.keys[key], float(edges[met // 2]), near_misses[met // 2], met % 2)
        return out.finish()
