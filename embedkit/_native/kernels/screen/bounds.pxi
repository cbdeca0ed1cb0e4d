# The bound that lets a search leave a row unscored, and its proof. A row is passed over only if the score that the
# scan would compute for it, with all its rounding, is less than the k-th best so far. So ties are always scored.
#
# Notation. x is a row as `unpack` gives it, q a query, n their width and |.| a Euclidean length. u = 2**-24 is the
# rounding error of float32, and g = 2 (n + 16) u. Since n <= MOST_SCREENED_DIM, g < 0.004. A float32 sum of n
# products, fused or not and in any order, errs by less than g/2 times the sum of their magnitudes, and underflow adds
# at most n 2**-125, even where the CPU flushes to zero.
#
# 1. Codes. Write x = s c + e, where c holds the row's codes less the middle of their range, and G q = d + f, where d
#    holds the query's codes. Nothing is assumed about how the scale s >= 0, the gain G > 0 and the codes were chosen,
#    because e and f are measured afterwards. Then G q.x = s c.d + d.e + f.x, so by Cauchy-Schwarz
#
#        G q.x  <=  s c.d + (G|q| + |f|) |e| + |f| |x|.
#
# 2. One product. For any r > 0, Cauchy-Schwarz in two dimensions gives A E + F L <= hypot(A, F / r) hypot(E, r L).
#    The first factor is the query's reach, and the second is the row's radius. The constant r is the "balance" below.
#
#        reach  = (1 + 2g) hypot(G|q| + F, F / r)        where F = |f| + g G|q|
#        radius = (1 + 2g) hypot(|e| + 4g |x| + TINY, r |x|)
#        bound  = s c.d + reach * radius
#
# 3. Rounding. c.d is an exact integer sum, rounded up if it ends in a half. Computing e and f errs by a few u of |x|
#    and G|q|, which one g |x| and the g G|q| cover. The lengths and hypots err by less than g together, which 1 + 2g
#    covers. Computing the bound errs by at most 4u (|s c.d| + reach * radius), and |s c.d| <= reach (|x| + |e|), so a
#    second g |x| and the rest of 1 + 2g cover that. Squares that underflow shorten a length by under 2**-55, which is
#    far less than TINY. So the bound as computed satisfies
#
#        bound / G  >=  q.x + 2g |q| |x| + |q| TINY / 2.                                                         (*)
#
# 4. Range. A query is screened only if its largest magnitude is from 2**-40 to 2**40. Any other has a gain of NaN,
#    which makes every comparison false. A row with |x| >= 2**36, an infinity or a NaN has an infinite radius, so its
#    bound is infinite or NaN, and less than nothing. For the rest, no sum in the bound or in the score overflows,
#    and |q| TINY / 2 >= 2**-91 exceeds all that underflow can add to a score.
#
# 5. Floors. Let w be the k-th best score, or NaN while there is none. A row is passed over if bound < G T, where:
#
#    dot      T = w. The computed score is at most q.x + (g/2) |q| |x| and its underflow, so by (*) it is below w.
#    cosine   The computed score is within g |q| of q.x / |x| before it is clamped, so T = w |x| will do, with a lower
#             limit on |x| if w > 0 and an upper limit otherwise. Or the bound is multiplied by the computed 1 / |x|,
#             which spends the other g |q|, and T = w; a zero row then has bound 0 and score 0. The clamp can raise a
#             score only to -1, so nothing is passed over while w = -1.
#    l2       The computed distance is at least (1 - g/2) (|q|**2 + |x|**2 - 2 q.x) less its underflow. That exceeds -w
#             if q.x < T = (|q|**2 + |x|**2 + (1 + g) w - TINY**2) / 2, with lower limits on both lengths. The term in
#             |x| may be subtracted from the bound instead, with a further g to cover the rounding of that.
#
#    G T is worked out in float64, whose errors vanish in the spare parts of g, and rounded to float32. Rounding keeps
#    order, and the bound is a float32, so a bound below the rounded floor is below the exact one.
#
# 6. Lengths alone. q.x <= |q| |x|, so `query.length` times a row's `most_length` also satisfies (*).

cdef extern from *:
    """
    #define TINY_LENGTH 0x1p-50f
    #define LONGEST_SCREENED_ROW 0x1p36f
    #define LEAST_SCREENED_QUERY 0x1p-40f
    #define MOST_SCREENED_QUERY 0x1p40f
    """
    const float TINY_LENGTH, LONGEST_SCREENED_ROW, LEAST_SCREENED_QUERY, MOST_SCREENED_QUERY


cdef struct Coding:  # what rows and queries must agree on
    int row_top  # a row's codes run from 0 to this
    int query_top  # a query's codes run from minus this to this
    float balance  # r in the proof
    float rounding  # g in the proof


cdef inline Coding coding_for(int row_top, int query_top, int64_t dim) noexcept nogil:
    """The bound is tightest where balance**2 = (|e| / |x|) (|f| / G|q|). These ratios are those of Gaussian values."""
    cdef double row_error = 1.5 / row_top, query_error = 0.75 / query_top
    return Coding(
        row_top=row_top, query_top=query_top, balance=sqrt(row_error * query_error), rounding=(dim + 16) / 8388608.0
    )


cdef inline vec radius_of(vec error, vec length, Coding coding) noexcept nogil:
    """From the computed |e| and |x| of LANES rows."""
    cdef vec first = vadd(vfma(length, vsplat(4 * coding.rounding), error), vsplat(TINY_LENGTH))
    cdef vec second = vmul(length, vsplat(coding.balance))
    cdef vec radius = vmul(vsqrt(vfma(first, first, vmul(second, second))), vsplat(1 + 2 * coding.rounding))
    return vselect(vless(length, vsplat(LONGEST_SCREENED_ROW)), radius, vsplat(INFINITY))


cdef inline vec distance_offset(vec length, Coding coding) noexcept nogil:
    """For L2, what to add to the bounds of LANES rows, in units of the gain: a little more than -|x|**2 / 2."""
    return vmul(vmul(length, length), vsplat(coding.rounding - 0.5))


cdef inline float least_length(float length, Coding coding) noexcept nogil:
    return max(<float>0, length * (1 - coding.rounding) - TINY_LENGTH)


cdef inline float most_length(float length, Coding coding) noexcept nogil:
    return (length + TINY_LENGTH) * (1 + 4 * coding.rounding) if length < LONGEST_SCREENED_ROW else INFINITY


cdef inline void measure_query(
    CodedQuery* query, double squares, double error_squares, Coding coding, float bound_factor
) noexcept nogil:
    """From the computed |G q|**2 and |f|**2."""
    cdef double length = sqrt(squares), error = sqrt(error_squares) + coding.rounding * length
    cdef double first = length + error, second = error / coding.balance
    query.reach = sqrt(first * first + second * second) * (1 + 2 * coding.rounding) * bound_factor
    query.length = length * (1 + coding.rounding)
    query.least_squares = squares / query.gain / query.gain * (1 - coding.rounding)


cdef inline float floor_of(
    const CodedQuery* query, double worst, double shortest, double longest, int metric, Coding coding
) noexcept nogil:
    """The bound that a row must reach to be scored, if its length is from `shortest` to `longest`."""
    cdef double needed = worst
    if metric == COSINE:
        needed = worst * (shortest if worst > 0 else longest) if worst > -1 else NAN
    elif metric == L2:
        needed = query.least_squares + shortest * shortest + worst * (1.0 + coding.rounding)
        needed = (needed - TINY_LENGTH * TINY_LENGTH) / 2
    return <float>(needed * query.gain)
