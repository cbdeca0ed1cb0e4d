# Every combination of one id from each key, hashed to a row. The first key changes slowest.
#
# A sample's combinations are built in place, a key at a time: each partial hash so far is the seed for every id of
# the next key. Working from the last one backwards overwrites only what has been used.

MOST_IN_A_CROSS = 1_000_000  # combinations in one sample
MOST_IN_CROSSES = 100_000_000  # in one batch


cdef inline int64_t widen_cross(
    int64_t* hashes, float* weights, int64_t count, const Bags* bags, int64_t start, int64_t length
) noexcept nogil:
    cdef int64_t i, j, id
    for i in range(count - 1, -1, -1):
        for j in range(length - 1, -1, -1):
            id = id_at(bags, start + j)
            hashes[i * length + j] = xxh64(<const char*>&id, 8, hashes[i])
            if weights != NULL:
                weights[i * length + j] = weights[i] * bags.weights[start + j]
    return count * length


cdef void cross_bags(
    Clean out, Bags bags, const int64_t* offsets, int64_t keys, int64_t size, int64_t buckets
) noexcept nogil:
    """`offsets` are those of all the keys, and `out.offsets` were worked out from them."""
    cdef int64_t sample, key, i, count, first
    cdef const int64_t* bag
    for sample in range(size):
        first, count = out.offsets[sample], 1
        if first == out.offsets[sample + 1]:
            continue
        out.ids[first] = SEED
        if out.weights != NULL:
            out.weights[first] = 1
        for key in range(keys):
            bag = offsets + key * size + sample
            count = widen_cross(
                out.ids + first, out.weights + first if out.weights != NULL else NULL, count,
                &bags, bag[0], bag[1] - bag[0],
            )
        for i in range(first, first + count):
            out.ids[i] = remainder(out.ids[i], buckets)


cdef ndarray offsets_of_cross(ndarray lengths):
    """From the lengths of each key's bags, of shape (keys, samples)."""
    with np.errstate(over="ignore"):
        counts = np.prod(lengths * lengths.all(axis=0), axis=0, dtype=np.float64)
    if counts.max(initial=0) > MOST_IN_A_CROSS:
        sample = counts.argmax()
        raise ValueError(
            f"sample {sample} crosses bags of {' and '.join(map(str, lengths[:, sample]))} ids, past the limit of "
            f"{MOST_IN_A_CROSS:,} combinations; shorten the bags"
        )
    if counts.sum() > MOST_IN_CROSSES:
        raise ValueError(
            f"the batch has {counts.sum():,.0f} combinations, past the limit of {MOST_IN_CROSSES:,}; split it"
        )
    return np.concatenate([[0], counts.cumsum()]).astype(np.int64)


cdef class CrossKernel(ProcessorKernel):
    def __cinit__(self, list options):
        (<int64_t*>self.allocate(options, sizeof(int64_t)))[0] = options[0]

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat(), result = blank(plain_type(batch))
        cdef Py_ssize_t key, keys = len(flat.keys)
        cdef Bags bags
        for key in range(keys):
            flat.bags(key, &bags)
            if bags.kind != TEXT:
                require_kind(flat, key, &bags, False, "Cross")
        # A copy, which nobody can change between counting the combinations and making them.
        cdef ndarray given = as_offsets(flat.offset_array.astype(np.int64), flat.whole.end, "offsets", "ids")
        cdef ndarray offsets = offsets_of_cross(np.diff(given).reshape(keys, flat.size))
        cdef int64_t count = offsets[flat.size], buckets = (<int64_t*>self.options)[0]
        cdef ndarray rows = new_vector(count, cnp.NPY_INT64)
        cdef ndarray weights = None if flat.weight_array is None else new_vector(count, cnp.NPY_FLOAT32)
        cdef Clean out = clean_of(rows, offsets, weights)
        cdef const int64_t* starts = <const int64_t*>data_of(given)
        with nogil:
            cross_bags(out, flat.whole, starts, keys, flat.size, buckets)
        if weights is not None and not np.isfinite(weights).all():
            sample = np.searchsorted(offsets, np.isfinite(weights).argmin(), side="right") - 1
            raise ValueError(f"sample {sample}: a product of weights is too large for float32; weights must be finite")
        result.hold(flat.keys[:1], rows, offsets, weights)
        return result
