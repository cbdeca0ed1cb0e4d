# The softmax loss and its gradients, for one block of up to BLOCK_QUERIES queries against all items.
#
#     logits         = items @ queries.T / temperature - log_q, with -inf for an item that is no negative
#     weights        = exp(logits - each query's largest), and for the positive minus the sum of the others
#     query gradient = weights.T @ items / temperature / each query's total
#     item gradient += weights @ (queries / temperature / each query's total)
#
# `weights` has a row for each item and a lane for each query, so maxima and sums never cross lanes. Items are taken a
# chunk at a time, which keeps a product's operands in the L1 cache.
#
# The positive is kept out of the sums, and handled in float64. Its weight is then not the difference of two nearly
# equal numbers, and a loss near zero keeps its precision.

cdef extern from "kernels/softmax/powers.h" nogil:
    vec vlow_bits_as_exponent(vec a)

cdef enum:
    CHUNK_ITEMS = 96  # a multiple of TILE_ROWS
    # A weight below exp(-50) counts as zero. Its products could be denormal, which some CPUs handle 100 times slower.
    LOWEST_EXPONENT = -50


cdef inline vec exponential(vec x) noexcept nogil:
    """For x up to 0. With x = n log 2 + r, it is 2**n times Taylor's series of exp(r)."""
    cdef mask negligible = vless(x, vsplat(LOWEST_EXPONENT))
    # Floats near 1.5 * 2**23 are whole numbers, so adding this rounds to n and leaves n + 127 in the lowest bits.
    cdef vec rounder = vsplat(12582912 + 127)
    x = vmax(x, vsplat(LOWEST_EXPONENT))
    cdef vec shifted = vfma(x, vsplat(1.4426950408889634), rounder), n = vsub(shifted, rounder)
    # log 2 is split in two, and the first part is short enough for its product with n to be exact.
    cdef vec r = vfma(n, vsplat(2.12194440e-4), vfma(n, vsplat(-0.693359375), x))
    cdef vec series = vfma(vfma(vsplat(1.0 / 720), r, vsplat(1.0 / 120)), r, vsplat(1.0 / 24))
    series = vfma(vfma(series, r, vsplat(1.0 / 6)), r, vsplat(0.5))
    series = vfma(vfma(series, r, vsplat(1)), r, vsplat(1))
    return vselect(negligible, vsplat(0), vmul(series, vlow_bits_as_exponent(shifted)))


cdef struct QueryBlock:
    int64_t first  # the number of its first query, and so of that query's positive
    int64_t count
    float* weights  # a row of BLOCK_QUERIES for each item. It holds the logits first
    float* queries  # divided by the temperature, and in the end by their totals; `source_pitch` floats apart
    uint64_t* spared  # for each group of items, a bit for each query that has it as another positive


cdef struct QueryTotals:  # one value for each query of a block
    float groups[BLOCK_QUERIES]  # of the positives
    float positives[BLOCK_QUERIES]  # logits
    float largest[BLOCK_QUERIES]  # logits
    double negatives[BLOCK_QUERIES]  # the sum of their weights


cdef inline QueryBlock query_block(const Softmax* call, int64_t index, float* memory) noexcept nogil:
    cdef int64_t first = index * BLOCK_QUERIES
    return QueryBlock(
        first=first, count=min(<int64_t>BLOCK_QUERIES, call.queries.count - first), weights=memory,
        queries=memory + call.item_count * BLOCK_QUERIES,
        spared=<uint64_t*>(memory + (call.item_count + source_pitch(call.queries.dim)) * BLOCK_QUERIES),
    )


cdef inline bint scale_values(float* target, const float* values, int64_t count, double factor) noexcept nogil:
    """Returns whether the results are finite. The factor is a float64, since it need not fit in a float32."""
    cdef uint32_t carries = 0
    cdef float value
    cdef int64_t i
    for i in range(count):
        value = <float>(values[i] * factor)
        target[i] = value
        carries |= (u32_at(&value) & 0x7F800000u) + 0x00800000u  # only a full exponent carries into the sign
    return not carries >> 31


cdef void load_queries(const Softmax* call, QueryBlock block, float* transposed) noexcept nogil:
    """Fill `block.queries` and their transpose. Both are padded with zeros to whole vectors."""
    cdef int64_t query, column, dim = call.queries.dim, pitch = source_pitch(dim)
    cdef const float* given
    cdef float* row
    cdef float* target
    if block.count % LANES:
        memset(transposed, 0, 4 * dim * BLOCK_QUERIES)
    if dim < pitch:
        memset(block.queries, 0, 4 * pitch * block.count)
    for query in range(block.count):
        given, row = <const float*>address_of(&call.queries, block.first + query), block.queries + query * pitch
        scale_values(row, given, dim, call.inverse_temperature)
        target = transposed + query
        for column in range(dim):
            target[0] = row[column]
            target += BLOCK_QUERIES


cdef inline int64_t group_of(const Softmax* call, int64_t item) noexcept nogil:
    return u32_at(call.groups + item) - FIRST_GROUP_BITS


cdef void find_other_positives(const Softmax* call, QueryBlock block) noexcept nogil:
    cdef int64_t query, other
    memset(block.spared, 0, 8 * call.item_count)
    for query in range(block.count):
        other = call.same_query[block.first + query]
        while other != block.first + query:
            block.spared[group_of(call, other)] |= <uint64_t>1 << query
            other = call.same_query[other]


cdef void spare_other_positives(const Softmax* call, QueryBlock block, int64_t first, int64_t last) noexcept nogil:
    """They get a logit that is finite, since the others are checked for that, but that has no probability."""
    cdef int64_t item, query
    cdef uint64_t queries
    for item in range(first, last):
        queries, query = block.spared[group_of(call, item)], 0
        while queries:
            if queries & 1:
                block.weights[item * BLOCK_QUERIES + query] = -1e38
            queries, query = queries >> 1, query + 1


cdef bint finish_logits(
    const Softmax* call, QueryBlock block, QueryTotals* totals, int64_t first, int64_t last
) noexcept nogil:
    """Turn the dot products of items first..last into logits, and note the largest. False if one is not finite."""
    cdef const float* log_q = call.log_q
    cdef const float* item_groups = call.groups
    cdef vec logits, largest, groups, zeros = vsplat(0)
    cdef float* place
    cdef int64_t item, query, k
    for item in range(max(first, block.first), min(last, block.first + block.count)):
        query = item - block.first
        totals.positives[query] = block.weights[item * BLOCK_QUERIES + query] - log_q[item]
        totals.largest[query] = max(totals.largest[query], totals.positives[query])
    if call.same_query != NULL:
        spare_other_positives(call, block, first, last)
    for k in range(vectors_in(block.count)):
        largest, groups = vload_f32(totals.largest + k * LANES), vload_f32(totals.groups + k * LANES)
        place = block.weights + first * BLOCK_QUERIES + k * LANES
        for item in range(first, last):
            logits = vsub(vload_f32(place), vsplat(log_q[item]))
            zeros = vadd(zeros, vsub(logits, logits))  # NaN once a logit is not finite
            logits = vselect(vequal(groups, vsplat(item_groups[item])), vsplat(-INFINITY), logits)
            largest = vmax(largest, logits)
            vstore_f32(place, logits)
            place += BLOCK_QUERIES
        vstore_f32(totals.largest + k * LANES, largest)
    return vall(vequal(zeros, zeros))


cdef void exponentiate(QueryBlock block, QueryTotals* totals, int64_t first, int64_t last) noexcept nogil:
    """Turn the logits of items first..last into weights, and add those to the totals."""
    cdef float sums[LANES]
    cdef vec weights, largest, total
    cdef float* place
    cdef int64_t _, k, lane
    for k in range(vectors_in(block.count)):
        largest, total = vload_f32(totals.largest + k * LANES), vsplat(0)
        place = block.weights + first * BLOCK_QUERIES + k * LANES
        for _ in range(first, last):
            weights = exponential(vsub(vload_f32(place), largest))
            total = vadd(total, weights)
            vstore_f32(place, weights)
            place += BLOCK_QUERIES
        vstore_f32(sums, total)
        for lane in range(LANES):
            totals.negatives[k * LANES + lane] += sums[lane]


cdef bint find_logits(const Softmax* call, QueryBlock block, QueryTotals* totals, float* transposed) noexcept nogil:
    cdef int64_t query, last, first = 0, pitch = source_pitch(call.queries.dim)
    cdef Product product = Product(
        out=NULL, left=NULL, right=transposed, pitch=BLOCK_QUERIES, left_row_step=pitch, left_column_step=1,
        depth=call.queries.dim, adds=False,
    )
    for query in range(BLOCK_QUERIES):
        totals.groups[query] = call.groups[block.first + query] if query < block.count else 0
        totals.largest[query], totals.negatives[query] = -INFINITY, 0
    load_queries(call, block, transposed)
    if call.same_query != NULL:
        find_other_positives(call, block)
    while first < call.item_count:
        last = min(first + CHUNK_ITEMS, call.item_count)
        product.out, product.left = block.weights + first * BLOCK_QUERIES, call.items + first * pitch
        multiply(&product, last - first, vectors_in(block.count))
        if not finish_logits(call, block, totals, first, last):
            return False
        first = last
    return True


cdef void sum_negatives(const Softmax* call, QueryBlock block, QueryTotals* totals, float* sums) noexcept nogil:
    """Make the weights, and give each query a row of `sums`: its negatives, each times its weight."""
    cdef int64_t last, first = 0, pitch = source_pitch(call.queries.dim)
    cdef Product product
    while first < call.item_count:
        last = min(first + CHUNK_ITEMS, call.item_count)
        exponentiate(block, totals, first, last)
        product = Product(
            out=sums, left=block.weights + first * BLOCK_QUERIES, right=call.items + first * pitch, pitch=pitch,
            left_row_step=1, left_column_step=BLOCK_QUERIES, depth=last - first, adds=first > 0,
        )
        multiply(&product, block.count, vectors_in(call.queries.dim))
        first = last


cdef bint finish_query(
    const Softmax* call, QueryBlock block, const QueryTotals* totals, int64_t query, float* sums
) noexcept nogil:
    """Add the positive's part, and write the query's loss and gradient. Returns whether the gradient is finite."""
    cdef int64_t k, dim = call.queries.dim, pitch = source_pitch(dim), number = block.first + query
    cdef double negatives = totals.negatives[query], margin = <double>totals.largest[query] - totals.positives[query]
    cdef double total = negatives + exp(-margin)
    cdef double importance = 1 if call.query_weights == NULL else call.query_weights[number]
    cdef vec weight = vsplat(<float>-negatives), share = vsplat(<float>(importance / total))
    cdef const float* positive = call.items + number * pitch
    cdef float* row = block.queries + query * pitch
    call.losses[number] = importance * (margin + log(total) if margin else log1p(negatives))
    block.weights[number * BLOCK_QUERIES + query] = <float>-negatives
    for k in range(vectors_in(dim)):
        vstore_f32(sums + k * LANES, vfma(weight, vload_f32(positive + k * LANES), vload_f32(sums + k * LANES)))
        vstore_f32(row + k * LANES, vmul(share, vload_f32(row + k * LANES)))
    return scale_values(call.grad_queries + number * dim, sums, dim, importance * call.inverse_temperature / total)


cdef int64_t softmax_queries(const Softmax* call, int64_t index, float* memory, void* scratch) noexcept nogil:
    cdef QueryBlock block = query_block(call, index, memory)
    cdef QueryTotals totals
    cdef float* sums = <float*>scratch  # the transposed queries lie here until the logits are made
    cdef int64_t query
    if not find_logits(call, block, &totals, <float*>scratch):
        return BAD_INPUT
    sum_negatives(call, block, &totals, sums)
    for query in range(block.count):
        if not finish_query(call, block, &totals, query, sums + query * source_pitch(call.queries.dim)):
            return BAD_INPUT
    return 0


cdef int64_t softmax_items(
    const Softmax* call, int64_t index, float* memory, int64_t first, int64_t last
) noexcept nogil:
    cdef QueryBlock block = query_block(call, index, memory)
    cdef int64_t item, end, dim = call.queries.dim, pitch = source_pitch(dim)
    cdef Product product
    while first < last:
        end = min(first + CHUNK_ITEMS, last)
        product = Product(
            out=call.item_sums + first * pitch, left=block.weights + first * BLOCK_QUERIES, right=block.queries,
            pitch=pitch, left_row_step=BLOCK_QUERIES, left_column_step=1, depth=block.count, adds=index > 0,
        )
        multiply(&product, end - first, vectors_in(dim))
        if block.first + block.count == call.queries.count:  # the last block completes the sums
            for item in range(first, end):
                if not scale_values(call.grad_items + item * dim, call.item_sums + item * pitch, dim, 1):
                    return BAD_INPUT
        first = end
    return 0
