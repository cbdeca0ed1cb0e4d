# The vector vocabulary that the kernel body is written in. Each header here implements all of it, and setup.py
# compiles the body once with each. Pointers need no alignment.
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t


cdef extern from * nogil:
    """
    #include "runtime/scalar.h"
    #include EMBEDKIT_SIMD_HEADER
    """
    enum:
        LANES  # float32 values in a vector: 8 or 16
        TILE_VECTORS  # how many totals fit in registers in any loop
        SUM_TILE_VECTORS  # the same in a sum of floats, which needs few other registers; at most WIDEST_TILE
        MASKED_TAILS  # whether partial loads and stores are quick enough to end every row with
        CODE_TILE_VECTORS  # how many vectors of rows meet four queries at once in a screening tile
        HAS_BYTE_DOT  # whether some CPUs with this instruction set can sum four products of bytes in one instruction
        BYTE_DOT_TOP  # the largest unsigned byte that such an instruction takes

    ctypedef struct vec:
        pass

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
    vec vrint(vec a)  # ties to even, for magnitudes up to 2**22
    float vmin_across(vec a)
    float vmax_across(vec a)

    # A mask holds one truth value for each lane.
    ctypedef struct mask:
        pass

    mask vless(vec a, vec b)
    mask vequal(vec a, vec b)
    vec vselect(mask where, vec yes, vec no)
    bint vall(mask where)
    uint32_t vbits(mask where)  # bit j is lane j

    # The sums of the lanes of LANES vectors, in two steps. Every vector's lanes are added in the same order.
    vec vfold_four(const vec* a)  # in each quad of lanes, that quad's sum in a[0], a[1], a[2] and a[3]
    vec vsum_folded(const vec* folded)  # from LANES / 4 of those, the whole sums in order

    # Each of these reads or writes LANES columns.
    vec vload_f32(const void* p)
    vec vload_f16(const void* p)
    vec vload_bf16(const void* p)
    vec vload_u8(const void* p)
    vec vload_i8(const void* p)
    vec vload_u4(const void* p)
    vec vload_u2(const void* p)  # may read two bytes more, which a row's trailer provides
    void vstore_f32(void* p, vec a)
    void vstream_f32(void* p, vec a)  # aligned; where the CPU can, it does not first fetch the line
    void end_streaming()  # makes those stores visible to other threads
    void vstore_f16(void* p, vec a)
    void vstore_bf16(void* p, vec a)
    void vstore_codes(void* p, vec a, int bits)  # rounds, and makes negative lanes 0; the first goes lowest
    void vstore_four_codes(void* p, const vec* a, int bits)  # the same for four vectors
    void vstore_i8(void* p, vec a)  # rounds lanes from -128 to 127
    void vstore_four_i8(void* p, const vec* a)

    # Partial loads and stores move only the first bytes of a vector's worth of columns, and touch no others.
    # They go through a `chunk`, which the loads and stores above can be pointed at. `size` is a constant: the
    # bytes of a whole vector in that format.
    ctypedef struct chunk:
        pass

    ctypedef struct prefix:
        pass

    prefix prefix_of(int64_t bytes)
    chunk load_prefix(const void* p, prefix wanted, int size)  # the rest is zero
    void store_prefix(void* p, chunk bytes, prefix wanted, int size)

    # 2 * LANES int4 codes as two vectors, in whatever lane order and times whatever powers of two load fastest.
    vec vload_mixed_u4(const void* p, int which)  # may read two bytes more
    vec vmixed_scale(vec scale, int which)  # divides each lane by its power of two
    vec vunmix_u4(vec first, vec second, int which)  # restores the order
    # The same for bfloat16 values, which keep their size.
    vec vload_mixed_bf16(const void* p, int which)
    vec vunmix_bf16(vec first, vec second, int which)

    # vfma_once of vload_u4 and factors that are alike in every lane, but in whatever lane order is fastest.
    vec vdecode_u4(const void* p, vec scale, vec bias)
    vec vto_decoded_order(vec a)
    vec vfrom_decoded_order(vec a)

    # A float16 scale and bias as one vector, in a form that vadd and vmul keep.
    vec vload_half_pair(const void* p)
    vec vfirst(vec pair)
    vec vsecond(vec pair)

    # LANES 32-bit lanes, each of which is one integer or four bytes.
    ctypedef struct ints:
        pass

    ints iload(const void* p)
    ints isplat(const void* p)  # four bytes, in every lane
    ints ilow_halves(ints a)  # of each byte
    ints ihigh_halves(ints a)
    vec vfrom_ints(ints a)
    # Adds to each lane its eight products of bytes: unsigned a with signed b, and unsigned c with signed d. `byte_dot`
    # is a constant, true only on a CPU that has the instruction. Without it, the unsigned bytes must be below 128, and
    # any four of the products must sum to less than 2**15 in magnitude.
    ints idot_eight(ints totals, ints a, ints b, ints c, ints d, bint byte_dot)

    # One or more 64-bit lanes, with C's operators.
    ctypedef uint64_t words
    words wload(const void* ids, int64_t i, bint wide)
    words wmul32(words a, uint32_t b)  # the low half of each lane, times b
    words wzero()
    bint wany_negative(words a)

    float half_to_float(uint16_t bits)
    uint16_t float_to_half(float x)
