# The first half of a backward pass, which checks everything and changes no table. For each feature of a table:
#
#     make a term for each id, and check the ids                                         (ids.pxi)
#     copy the feature's columns of the gradient into `sources`, checking that they are finite
#     if asked, give each weight its gradient:  the id's row, dotted with its source
#
#     ids      7 2 | 7        terms    (row 7, source 0)  (row 2, source 0)  (row 7, source 1)
#     sample    0    1        sorted   (2, 0) | (7, 0) (7, 1)                                   (sort.pxi)
#
# A source is one bag's gradient, divided by the bag's length for a mean. For a max it is one id's: the bag's
# gradient in the columns where that id was the first to give the maximum, and zero elsewhere.
# The copy lies close together, where the columns of a wide gradient would push each other out of the cache.

cdef enum:
    MOST_PREFETCHED_BYTES = 1024  # of a row; beyond that the hardware prefetcher has caught on


cdef inline void prefetch_columns(uintptr_t start, int64_t dim, int format) noexcept nogil:
    """Whole vectors, since a masked access waits for all of its lines. `start` need not begin a line."""
    cdef int64_t line, size = min(vectors_in(dim) * vector_bytes(format), <int64_t>MOST_PREFETCHED_BYTES)
    for line in range((size + CACHE_LINE - 1) // CACHE_LINE):
        prefetch_far(start + line * CACHE_LINE)
    prefetch_far(start + size - 1)


cdef inline float sum_of_lanes(vec values) noexcept nogil:
    cdef float lanes[LANES]
    cdef int lane
    vstore_f32(lanes, values)
    if LANES == 16:
        for lane in range(8):
            lanes[lane] += lanes[lane + LANES // 2]
    for lane in range(4):
        lanes[lane] += lanes[lane + 4]
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3])


cdef inline float padded_dot(const float* first, const float* second, int64_t dim) noexcept nogil:
    """Of rows that have zeros from `dim` to the end of their last vector."""
    cdef vec total = vsplat(0)
    cdef int64_t k
    for k in range(vectors_in(dim)):
        total = vfma(vload_f32(first + k * LANES), vload_f32(second + k * LANES), total)
    return sum_of_lanes(total)


cdef inline Rows one_row(void* data, int64_t dim, int format) noexcept nogil:
    return Rows(data=<char*>data, count=1, dim=dim, stride=0, row_bytes=0, format=format)


cdef inline void read_row(float* values, const Rows* table, int64_t row) noexcept nogil:
    cdef Rows source = one_row(<void*>address_of(table, row), table.dim, table.format)
    cdef Rows target = one_row(values, table.dim, FLOAT32)
    convert(&source, &target)


cdef inline float largest_weight(const Bags* bags) noexcept nogil:
    """Magnitudes are in the order of their bits, and a loop over integers vectorizes."""
    cdef uint32_t largest = 0
    cdef int64_t i
    if bags.weights == NULL:
        return 1
    for i in range(bags.begin, bags.end):
        largest = max(largest, u32_at(bags.weights + i) & 0x7FFFFFFFu)
    return f32_at(&largest)


cdef bint make_terms(Gradient* gradient, Term* terms, const Use* use, uint32_t first_source) noexcept nogil:
    """One for each id, whose source is its bag. Returns False for a bad id or offset."""
    cdef Bags bags = use.bags
    cdef Rows numbers = Rows(data=NULL, count=use.feature.table.count, dim=0, stride=1, row_bytes=0, format=FLOAT32)
    cdef CheckedIds checked
    cdef int64_t bag, i, start = bags.begin, stop
    for bag in range(use.grad.count):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return False
        for i in range(start, stop):
            terms[i - bags.begin] = Term(
                row=<uint32_t>numbers.count, source=<uint32_t>(first_source + bag),
                weight=1 if bags.weights == NULL else bags.weights[i],
            )
        start = stop
    if start != bags.end:
        return False
    gradient.largest_weight = max(gradient.largest_weight, largest_weight(&bags))
    start, checked.skipped = bags.begin, 0
    while start < bags.end:
        stop = min(start + MOST_CHECKED, bags.end)
        if not check_ids(&checked, &numbers, use.feature.rule, &bags, start, stop - start):
            return False
        for i in range(checked.count):
            terms[start - bags.begin + checked.positions[i]].row = <uint32_t>checked.addresses[i]
        start = stop
    return True


cdef inline bint copy_gradient(
    float* source, vec* largest_squares, const char* grad, int64_t dim, int64_t divisor
) noexcept nogil:
    """Returns whether it is finite. The last vector is filled up with zeros."""
    cdef RowEnd end = row_end(dim, FLOAT32, True)
    cdef vec values, zeros = vsplat(0)
    cdef int64_t k
    for k in range(vectors_in(dim)):
        values = vload_f32(grad + k * VECTOR_BYTES) if (k + 1) * LANES <= dim else load_end(grad, end, FLOAT32)
        zeros = vfma(values, vsplat(0), zeros)
        largest_squares[0] = vmax(largest_squares[0], vmul(values, values))
        vstore_f32(source + k * LANES, vdiv(values, vsplat(<float>divisor)) if divisor > 1 else values)
    return vall(vequal(zeros, zeros))


cdef void share_out_maximum(
    float* sources, Term* terms, int64_t count, const Rows* table, const float* grad, float* scratch
) noexcept nogil:
    """Fill a source for each of a bag's terms. As in the lookup, a NaN beats any number."""
    cdef int64_t i, column, dim = table.dim, pitch = source_pitch(dim)
    cdef float* values = scratch
    cdef float* best = scratch + pitch
    cdef uint32_t* winners = <uint32_t*>(scratch + 2 * pitch)
    cdef bint first = True, wins
    cdef float value
    memset(sources, 0, 4 * pitch * count)
    for i in range(count):
        if terms[i].row == table.count:
            continue
        read_row(values, table, terms[i].row)
        for column in range(dim):
            value = values[column] * terms[i].weight
            wins = first | (value > best[column]) | ((value != value) & (best[column] == best[column]))
            best[column] = value if wins else best[column]
            winners[column] = <uint32_t>i if wins else winners[column]
        first = False
    if not first:
        for column in range(dim):
            sources[winners[column] * pitch + column] = grad[column]


cdef bint make_sources(Gradient* gradient, Term* terms, const Use* use, uint32_t first, float* scratch) noexcept nogil:
    """Returns whether the gradient is finite."""
    cdef const Rows* table = &use.feature.table
    cdef int64_t pitch = source_pitch(table.dim), count = use.bags.end - use.bags.begin, bag, i, start, stop = 0, kept
    cdef int mode = use.feature.mode
    cdef float* sources = gradient.sources + first * pitch
    cdef vec squares = vsplat(gradient.largest_square)
    cdef const char* grad = use.grad.data + 4 * use.feature.column
    for bag in range(use.grad.count):
        prefetch_columns(<uintptr_t>grad + 2 * OUT_AHEAD * use.grad.stride, table.dim, FLOAT32)
        prefetch_columns(<uintptr_t>(sources + (bag + 2 * OUT_AHEAD) * pitch), table.dim, FLOAT32)
        start, kept = stop, 0
        while mode != SUM and stop < count and terms[stop].source == first + bag:
            kept += terms[stop].row != table.count
            stop += 1
        if mode != MAX:
            if not copy_gradient(sources + bag * pitch, &squares, grad, table.dim, kept):
                return False
        elif copy_gradient(scratch, &squares, grad, table.dim, 1):
            share_out_maximum(sources + start * pitch, terms + start, stop - start, table, scratch, scratch + pitch)
            for i in range(start, stop):
                terms[i].source = <uint32_t>(first + i)
        else:
            return False
        grad += use.grad.stride
    gradient.largest_square = vmax_across(squares)
    return True


cdef void find_weight_grads(const Use* use, const Term* terms, const float* sources, float* values) noexcept nogil:
    cdef const Rows* table = &use.feature.table
    cdef int64_t i, pitch = source_pitch(table.dim), count = use.bags.end - use.bags.begin
    memset(values, 0, 4 * pitch)
    for i in range(count):
        prefetch_columns(address_of(table, terms[min(i + 16, count - 1)].row), table.dim, table.format)
        use.weight_grads[i] = 0
        if terms[i].row != table.count:
            read_row(values, table, terms[i].row)
            use.weight_grads[i] = padded_dot(values, sources + terms[i].source * pitch, table.dim)


cdef void leave_out_fixed_rows(Gradient* gradient) noexcept nogil:
    """This comes last, because a fixed row still counts in a mean, can be a maximum and gives its weight a gradient."""
    cdef uint32_t row, left_out = <uint32_t>gradient.table.count
    cdef int64_t i
    for i in range(gradient.term_count):
        row = gradient.terms[i].row
        if row != left_out and gradient.fixed[row >> 3] >> (row & 7) & 1:
            gradient.terms[i].row = left_out


cdef int64_t collect(Gradient* gradient, void* scratch) noexcept nogil:
    cdef Term* terms = gradient.terms
    cdef const Use* use
    cdef uint32_t first_source = gradient.first_source
    cdef int64_t index
    for index in range(gradient.use_count):
        use = gradient.uses + index
        if not make_terms(gradient, terms, use, first_source):
            return BAD_INPUT
        if not make_sources(gradient, terms, use, first_source, <float*>scratch):
            return BAD_INPUT
        if use.weight_grads != NULL:
            find_weight_grads(use, terms, gradient.sources, <float*>scratch)
        terms += use.bags.end - use.bags.begin
        first_source += <uint32_t>source_count(use)
    if gradient.wanted and gradient.fixed != NULL:
        leave_out_fixed_rows(gradient)
    return 0
