# A grid is the values that a row's codes can stand for, which its Factors decide. Each vector here holds one
# row in each lane. No fused multiply-add is used: every instruction set must choose the same grids.

cdef inline float top_code(int format) noexcept nogil:
    return (1 << TRAITS[format].bits) - 1


cdef inline vec as_stored(vec values, int format) noexcept nogil:
    """Scales or biases, rounded as the format's trailer rounds them."""
    cdef uint16_t halves[LANES]
    if TRAITS[format].scaling != FLOAT16_TRAILER:
        return values
    vstore_f16(halves, values)
    return vload_f16(halves)


cdef inline vec one_if_zero(vec values) noexcept nogil:
    return vselect(vequal(values, vsplat(0)), vsplat(1), values)


cdef inline vec inverse_scale(Factors grid) noexcept nogil:
    return vdiv(vsplat(1), one_if_zero(grid.scale))


cdef inline Factors grid_between(vec low, vec high, int format) noexcept nogil:
    cdef Factors grid
    grid.bias = as_stored(low, format)
    grid.scale = as_stored(vdiv(vsub(high, grid.bias), vsplat(top_code(format))), format)
    if TRAITS[format].scaling == FLOAT16_TRAILER:
        grid.scale = one_if_zero(grid.scale)
    return grid


cdef inline vec unrounded_codes(vec values, vec bias, vec inverse, int format) noexcept nogil:
    """Negative ones are left for `store`, which clamps them for free."""
    return vmin(vmul(vsub(values, bias), inverse), vsplat(top_code(format)))


cdef inline vec whole_codes(vec values, vec bias, vec inverse, int format) noexcept nogil:
    return vrint(vmax(unrounded_codes(values, bias, inverse, format), vsplat(0)))
