# The vector vocabulary. Each header here implements it; setup.py picks one per module.
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t


cdef extern from * nogil:
    """
    #include "runtime/scalar.h"
    #include EMBEDKIT_SIMD_HEADER
    """
    ctypedef struct vec:  # eight float32 lanes
        pass

    const int TILE_VECTORS  # how many totals fit in registers
    const int SUM_TILE_VECTORS  # the same in a sum of floats or int8, which needs few others; up to WIDEST_TILE

    vec vsplat(float x)
    vec vsplat_f32(const void* p)
    vec vadd(vec a, vec b)
    vec vsub(vec a, vec b)
    vec vmul(vec a, vec b)
    vec vdiv(vec a, vec b)
    vec vfma(vec a, vec b, vec c)  # a * b + c, fused where that is fast
    vec vfma_once(vec a, vec b, vec c)  # always rounded once
    vec vmin(vec a, vec b)
    vec vmax(vec a, vec b)
    vec vmax_nan(vec a, vec b)  # NaN if either is
    vec vsqrt(vec a)
    vec vrint(vec a)  # ties to even, for lanes from 0 to 2**23
    float vmin_across(vec a)
    float vmax_across(vec a)

    vec vless(vec a, vec b)
    vec vequal(vec a, vec b)
    vec vselect(vec mask, vec yes, vec no)
    bint vall(vec mask)

    vec vload_f32(const void* p)
    vec vload_f16(const void* p)
    vec vload_bf16(const void* p)
    vec vload_u8(const void* p)
    vec vload_u4(const void* p)
    vec vload_u2(const void* p)  # reads four bytes; a row's scale follows its codes
    # Sixteen int4 codes as two vectors, in whatever lane order and powers of two load fastest.
    vec vload_mixed_u4(const void* p, int which)  # may read two bytes more
    vec vmixed_scale(vec scale)  # undoes the powers of two
    vec vunmix(vec first, vec second, int which)  # undoes the order
    vec vload_half_pair(const void* p)  # two float16 values, in a form that vadd and vmul keep
    vec vfirst(vec pair)
    vec vsecond(vec pair)
    void vstore_f32(void* p, vec a)
    void vstore_f16(void* p, vec a)
    void vstore_bf16(void* p, vec a)
    uint64_t vpack_codes(vec a, int bits)  # rounds, and makes negative lanes 0; the first goes lowest
    void vstore_four_codes(void* p, const vec* a, int bits)  # the same for four vectors

    ctypedef uint64_t words  # one or more 64-bit lanes, with C's operators
    words wload(const void* ids, int64_t i, bint wide)
    words wmul32(words a, uint32_t b)  # the low half of each lane, times b
    words wzero()
    bint wany_negative(words a)

    float half_to_float(uint16_t bits)
    uint16_t float_to_half(float x)
