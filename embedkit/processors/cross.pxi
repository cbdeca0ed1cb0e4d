# Every combination of one id from each key, hashed to a row. The first key changes slowest.
#
# A sample's combinations are built in place, a key at a time: each partial hash so far is the seed for every id of
# the next key. Working from the last one backwards overwrites only what has been used.
#
# Each key is read where it lies. So a shared bag, which counts for every sample, is never copied for each of them.

MOST_IN_A_CROSS = 1_000_000  # combinations in one sample
MOST_IN_CROSSES = 100_000_000  # in one batch


cdef struct Factor:  # one key of a cross
    Bags bags
    const int64_t* offsets  # a checked copy, which nobody can change between counting combinations and making them
    int64_t step  # from one sample's offset to the next; 0 for a shared key


cdef inline int64_t length_in(const Factor* factor, int64_t sample) noexcept nogil:
    return factor.offsets[sample * factor.step + 1] - factor.offsets[sample * factor.step]


cdef inline int64_t widen_cross(
    int64_t* hashes, float* weights, int64_t count, const Bags* bags, int64_t start, int64_t length
) noexcept nogil:
    cdef int64_t i, j, id
    for i in range(count - 1, -1, -1):
        for j in range(length - 1, -1, -1):
            id = id_at(bags, start + j)
            hashes[i * length + j] = xxh64(<const char*>&id, 8, hashes[i])
            if weights != NULL:
                weights[i * length + j] = weights[i] if bags.weights == NULL else weights[i] * bags.weights[start + j]
    return count * length


cdef void cross_bags(Clean out, const Factor* factors, int64_t keys, int64_t size, int64_t buckets) noexcept nogil:
    """`out.offsets` come from `count_combinations`."""
    cdef int64_t sample, key, i, count, first
    cdef const Factor* factor
    for sample in range(size):
        first, count = out.offsets[sample], 1
        if first == out.offsets[sample + 1]:
            continue
        out.ids[first] = SEED
        if out.weights != NULL:
            out.weights[first] = 1
        for key in range(keys):
            factor = factors + key
            count = widen_cross(
                out.ids + first, out.weights + first if out.weights != NULL else NULL, count,
                &factor.bags, factor.offsets[sample * factor.step], length_in(factor, sample),
            )
        for i in range(first, first + count):
            out.ids[i] = remainder(out.ids[i], buckets)


cdef int64_t count_combinations(int64_t* offsets, const Factor* factors, int64_t keys, int64_t size) except -1:
    """Fill the result's offsets and return the last, or raise if a limit is passed."""
    cdef int64_t sample, key, count, most = MOST_IN_A_CROSS
    offsets[0] = 0
    for sample in range(size):
        count = 1
        for key in range(keys):  # capped so that it cannot overflow. A later empty bag still makes it 0
            count = min(count * min(length_in(factors + key, sample), most + 1), most + 1)
        if count > most:
            lengths, rest = a_few([str(length_in(factors + key, sample)) for key in range(keys)])
            raise ValueError(
                f"sample {sample} crosses bags of {' and '.join(lengths)} ids{rest and f'{rest} bags'}, past the limit "
                f"of {most:,} combinations; shorten the bags"
            )
        offsets[sample + 1] = offsets[sample] + count
    if offsets[size] > MOST_IN_CROSSES:
        raise ValueError(
            f"the batch has {offsets[size]:,} combinations, past the limit of {MOST_IN_CROSSES:,}; split it"
        )
    return offsets[size]


cdef Jagged factor_from(Factor* factor, int64_t* offsets, Jagged batch, Py_ssize_t key, ProcessorKernel bucketize):
    """Describe one key in `factor`, with `offsets` as the room for its copy. Returns the batch that owns its ids."""
    cdef Jagged owner = batch
    cdef Py_ssize_t place = key
    cdef int64_t bag
    while owner.selection is not None:
        owner, place = owner.sources[owner.selection.origins[place].source], owner.selection.origins[place].key
    if bucketize is not None:
        owner = bucketize.apply(view((owner,), Selection((batch.keys[key],), [(0, place)]), owner.size))
        place = 0
    owner.bags(place, &factor.bags)
    if factor.bags.kind != TEXT:
        require_kind(batch, key, &factor.bags, False, "Cross")
    factor.offsets, factor.step = offsets, owner.size == batch.size
    offsets[0] = factor.bags.begin
    for bag in range(owner.size):
        offsets[bag + 1] = bag_stop(&factor.bags, bag, offsets[bag])
        if offsets[bag + 1] < 0:
            owner.reject_offsets(place)
    return owner


cdef class CrossKernel(ProcessorKernel):
    """Its options are (buckets, {key: the kernel that bucketizes that key})."""

    cdef dict bucketizers

    def __cinit__(self, list options):
        (<int64_t*>self.allocate(options, sizeof(int64_t)))[0], self.bucketizers = options[0]

    cdef Jagged apply(self, Jagged batch):
        cdef Py_ssize_t key, keys = len(batch.keys)
        cdef int64_t size = batch.size, stride = max(size, 1) + 1, buckets = (<int64_t*>self.options)[0]
        for name in self.bucketizers:
            if name not in batch.keys:
                raise ValueError(f"it has edges for {shown(name)}, but crosses {listing(batch.keys, near=name)}")
        cdef ndarray factor_room = new_vector(keys * sizeof(Factor), cnp.NPY_UINT8)
        cdef ndarray offset_room = new_vector(keys * stride, cnp.NPY_INT64)
        cdef Factor* factors = <Factor*>data_of(factor_room)
        cdef int64_t* copies = <int64_t*>data_of(offset_room)
        cdef list owners = []  # keeps the factors' ids alive
        cdef bint weighted = False
        for key in range(keys):
            bucketize = self.bucketizers.get(batch.keys[key])
            owners.append(factor_from(factors + key, copies + key * stride, batch, key, bucketize))
            weighted |= factors[key].bags.weights != NULL
        cdef ndarray offsets = new_vector(size + 1, cnp.NPY_INT64)
        cdef int64_t count = count_combinations(<int64_t*>data_of(offsets), factors, keys, size)
        cdef ndarray rows = new_vector(count, cnp.NPY_INT64)
        cdef ndarray weights = new_vector(count, cnp.NPY_FLOAT32) if weighted else None
        cdef Clean out = clean_of(rows, offsets, weights)
        with nogil:
            cross_bags(out, factors, keys, size, buckets)
        if weighted and not np.isfinite(weights).all():
            sample = np.searchsorted(offsets, np.isfinite(weights).argmin(), side="right") - 1
            raise ValueError(f"sample {sample}: a product of weights is too large for float32; weights must be finite")
        cdef Jagged result = blank(plain_type(batch))
        result.hold(batch.keys[:1], rows, offsets, weights)
        return result
