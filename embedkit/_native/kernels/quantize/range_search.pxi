# Searching for the grid with the least L2 error, for a group of rows at once, one row in each lane:
#
#     start with the grid that spans the row's range
#     walk inwards: narrow the range by a step at whichever end costs less, many times
#     refit: with the best grid's codes, fit a scale and a bias by least squares, a few times
#
# Every grid that is tried becomes the best of the rows that it improves.

cdef enum:
    RANGE_BINS = 200  # PyTorch's step, so that the walk below passes every range that it tries
    REFITS = 3


cdef struct Search:
    const float* columns  # the group, transposed
    int64_t dim
    int format
    Factors best
    vec best_error


cdef vec try_grid(Search* search, const Factors* grid) noexcept nogil:
    """Each row's L2 error on `grid`, which becomes the best of the rows that it improves."""
    cdef vec inverse = inverse_scale(grid[0]), error = vsplat(0), values, miss
    cdef mask better
    cdef int64_t column
    for column in range(search.dim):
        values = vload_f32(search.columns + column * LANES)
        miss = whole_codes(values, grid.bias, inverse, search.format)
        miss = vsub(values, vadd(vmul(miss, grid.scale), grid.bias))
        error = vadd(error, vmul(miss, miss))
    error = vsqrt(error)
    better = vless(error, search.best_error)
    search.best_error = vselect(better, error, search.best_error)
    search.best.scale = vselect(better, grid.scale, search.best.scale)
    search.best.bias = vselect(better, grid.bias, search.best.bias)
    return error


cdef void walk_inwards(Search* search, vec low, vec high) noexcept nogil:
    """Trim whichever end of the range costs less, a step at a time. Fewer bits want more trimming."""
    cdef int bits = TRAITS[search.format].bits, steps = 2 if bits >= 8 else 34 if bits >= 4 else 100, _step
    cdef vec step = vdiv(vsub(high, low), vsplat(RANGE_BINS)), raised_error
    cdef mask raise_low
    cdef Factors raised, lowered
    for _step in range(steps):
        raised = grid_between(vadd(low, step), high, search.format)
        lowered = grid_between(low, vsub(high, step), search.format)
        raised_error = try_grid(search, &raised)
        raise_low = vless(raised_error, try_grid(search, &lowered))
        low = vselect(raise_low, vadd(low, step), low)
        high = vselect(raise_low, high, vsub(high, step))


cdef void refit(Search* search) noexcept nogil:
    """Hold the codes still and fit the scale and bias to them by least squares."""
    cdef Factors grid = search.best
    cdef vec inverse = inverse_scale(grid), count = vsplat(<float>search.dim), values, codes, slope
    cdef vec code_sum = vsplat(0), square_sum = vsplat(0), value_sum = vsplat(0), product_sum = vsplat(0)
    cdef int64_t column
    for column in range(search.dim):
        values = vload_f32(search.columns + column * LANES)
        codes = whole_codes(values, grid.bias, inverse, search.format)
        values = vsub(values, grid.bias)
        code_sum = vadd(code_sum, codes)
        square_sum = vadd(square_sum, vmul(codes, codes))
        value_sum = vadd(value_sum, values)
        product_sum = vadd(product_sum, vmul(codes, values))
    # Equal codes give a NaN slope, whose error is never the best.
    slope = vdiv(
        vsub(vmul(count, product_sum), vmul(code_sum, value_sum)),
        vsub(vmul(count, square_sum), vmul(code_sum, code_sum)),
    )
    grid.scale = as_stored(slope, search.format)
    grid.bias = vadd(grid.bias, vdiv(vsub(value_sum, vmul(grid.scale, code_sum)), count))
    grid.bias = as_stored(grid.bias, search.format)
    try_grid(search, &grid)


cdef Factors search_grid(const float* columns, int64_t dim, vec low, vec high, int format) noexcept nogil:
    cdef Factors whole = grid_between(low, high, format)
    cdef Search search
    cdef int _round
    search.columns = columns
    search.dim = dim
    search.format = format
    search.best = whole
    search.best_error = vsplat(FLT_MAX)
    try_grid(&search, &whole)
    walk_inwards(&search, low, high)
    for _round in range(REFITS):
        refit(&search)
    return search.best
