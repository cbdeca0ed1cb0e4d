# A quantized row's scale and bias: where they lie, and how they turn codes into values.
# `codes_end` is the number of bytes that a row's codes take.

cdef struct Factors:  # value = code * scale + bias
    vec scale
    vec bias


cdef inline Factors load_factors(const char* row, int64_t codes_end, int format) noexcept nogil:
    """Both in every lane. Those that the format lacks are 1 and 0."""
    cdef Factors factors
    cdef vec pair
    cdef int scaling = TRAITS[format].scaling
    factors.scale, factors.bias = vsplat(1), vsplat(0)
    if scaling == FLOAT32_TRAILER:
        factors.scale, factors.bias = vsplat_f32(row + codes_end), vsplat_f32(row + codes_end + 4)
    elif scaling == FLOAT16_TRAILER:
        pair = vload_half_pair(row + codes_end)
        factors.scale, factors.bias = vfirst(pair), vsecond(pair)
    elif scaling == IN_CODES:
        factors.scale = vsplat_f32(compact_scale(row))
    elif scaling != UNSCALED:
        missing_case()
    return factors


cdef inline void store_trailer(char* trailer, float scale, float bias, int format) noexcept nogil:
    cdef uint32_t halves
    if TRAITS[format].scaling == FLOAT32_TRAILER:
        memcpy(trailer, &scale, 4)
        memcpy(trailer + 4, &bias, 4)
    elif TRAITS[format].scaling == FLOAT16_TRAILER:
        halves = float_to_half(scale) | <uint32_t>float_to_half(bias) << 16
        memcpy(trailer, &halves, 4)
    else:
        missing_case()


cdef inline vec decode(vec loaded, Factors factors, int format) noexcept nogil:
    """The result of `load` as values. Every kernel that returns a single row rounds it in this way."""
    return vfma_once(loaded, factors.scale, factors.bias) if has_bias(format) else vmul(loaded, factors.scale)
