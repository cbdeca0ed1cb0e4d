# What the pooling loops are given: a run of bags whose ids have been checked and turned into addresses.

cdef struct Run:  # consecutive bags, or a piece of one long bag
    const uintptr_t* rows
    const uintptr_t* upcoming  # the rows to prefetch meanwhile
    const float* weights  # ones, unless `weighted`
    const int32_t* stops  # bag b is rows[stops[b - 1]:stops[b]]
    int64_t bag_count
    int64_t pooled_before  # ids in the earlier pieces, whose result is in `out`
    char* out
    int64_t out_stride
    int64_t dim
    # In bytes, from a row's start:
    int64_t last  # the last vector, which overlaps the one before it in a ragged row
    int64_t out_last  # the same in the output
    int64_t codes_end
    int64_t last_byte  # or 0, if the loops' usual prefetches reach it in every row
    bint weighted
    bint divide
    bint singles  # every bag has one id


cdef inline float identity(bint maximum) noexcept nogil:
    """What leaves any value as it is, a negative zero included."""
    return -INFINITY if maximum else -0.0


cdef inline vec decode(const char* p, vec scale, vec bias, int format) noexcept nogil:
    """One vector of a row, rounded as `unpack` rounds it."""
    return vfma_once(load(p, format), scale, bias) if format >= INT8 else vmul(load(p, format), scale)


cdef inline void load_factors(
    vec* scale, vec* bias, const Run* run, int64_t i, int format, bint weighted
) noexcept nogil:
    cdef const char* codes_end = <const char*>run.rows[i] + run.codes_end
    # Floats are always multiplied, so that a signalling NaN comes out of every loop alike.
    scale[0] = vsplat_f32(run.weights + i) if weighted or format < INT8 else vsplat(1)
    bias[0] = vsplat(0)
    if format >= INT8:
        bias[0] = vmul(scale[0], load_bias(codes_end, format))
        scale[0] = vmul(scale[0], load_scale(codes_end, format))
