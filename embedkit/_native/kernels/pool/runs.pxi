# What the pooling loops are given: a run of bags whose ids have been checked and turned into addresses.
#
#     rows    a b c | d | | e f        four bags, the third empty
#     stops        3   4 4     6       bag b is rows[stops[b - 1]:stops[b]], and fills row b of `out`

cdef struct Run:
    const uintptr_t* rows
    const uintptr_t* upcoming  # upcoming[i] is the row to prefetch while rows[i] is read
    const float* weights  # ones, unless `weighted`
    const int32_t* stops
    int64_t bag_count
    char* out  # float32
    int64_t out_stride
    int64_t dim
    int64_t codes_end  # bytes in a row before its trailer
    int64_t last_byte  # of a row; or 0, if the loops' usual prefetches reach it in every row
    bint far  # the table `is_far`
    bint stream  # each row of `out` is whole cache lines, to be written around the caches
    bint weighted
    bint divide  # each total by its bag's length, for a mean
    bint singles  # every bag has one id


cdef inline float identity(bint maximum) noexcept nogil:
    """What leaves any value as it is, a negative zero included."""
    return -INFINITY if maximum else -0.0


cdef inline void prefetch_row(uintptr_t row, int lines, bint far) noexcept nogil:
    cdef int line
    if far:
        for line in range(lines):
            prefetch_far(row + line * CACHE_LINE)
    else:
        for line in range(lines):
            prefetch(row + line * CACHE_LINE)


cdef inline Factors weighted_factors(const Run* run, int64_t i, int format, bint weighted) noexcept nogil:
    """The factors that give row i times its weight."""
    cdef Factors factors = load_factors(<const char*>run.rows[i], run.codes_end, format)
    cdef vec weight
    # Floats are always multiplied, so that a signalling NaN comes out of every loop alike.
    if not is_quantized(format):
        factors.scale = vsplat_f32(run.weights + i)
    elif weighted:
        weight = vsplat_f32(run.weights + i)
        factors.scale, factors.bias = vmul(weight, factors.scale), vmul(weight, factors.bias)
    return factors
