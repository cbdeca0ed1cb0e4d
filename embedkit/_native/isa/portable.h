/* The vocabulary of simd.pxd for any CPU, in the generic vectors of GCC and Clang.
 *
 * A vector is several quads of four floats, which every CPU's registers hold. -DPORTABLE_LANES=16 gives the
 * kernel body the shape that it has with AVX-512, so that any machine can test that shape. */
#include <math.h>

#ifndef PORTABLE_LANES
#define PORTABLE_LANES 8
#endif
#define LANES PORTABLE_LANES
#define TILE_VECTORS 4
#define SUM_TILE_VECTORS 4
#define MASKED_TAILS (LANES > 8)
#define CODE_TILE_VECTORS 1
#define HAS_BYTE_DOT 0
#define BYTE_DOT_TOP 127

typedef float f32x4 __attribute__((vector_size(16)));
typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef uint32_t u32x4 __attribute__((vector_size(16)));
typedef uint16_t u16x4 __attribute__((vector_size(8)));
typedef double f64x4 __attribute__((vector_size(32)));
typedef struct { f32x4 quads[LANES / 4]; } vec;
typedef struct { i32x4 quads[LANES / 4]; } mask;

#define AS(type, x) __builtin_convertvector(x, type)
#define PICK(where, yes, no) (((u32x4)(where) & (u32x4)(yes)) | (~(u32x4)(where) & (u32x4)(no)))
#define EACH_QUAD for (int q = 0; q < LANES / 4; q++)
/* A function's body that returns a `type` whose quad q is `expression`. */
#define QUADWISE(type, expression) { type result; EACH_QUAD result.quads[q] = (expression); return result; }
#define BINARY(name, expression) \
    EK_INLINE f32x4 name##_quad(f32x4 a, f32x4 b) { return (f32x4)(expression); } \
    EK_INLINE vec name(vec a, vec b) QUADWISE(vec, name##_quad(a.quads[q], b.quads[q]))

BINARY(vadd, a + b)
BINARY(vsub, a - b)
BINARY(vmul, a * b)
BINARY(vdiv, a / b)
BINARY(vmin, PICK(a < b, a, b))
BINARY(vmax, PICK(a > b, a, b))
BINARY(vmax_nan, PICK((b > a) | (b != b), b, a))

EK_INLINE vec vsplat(float x) QUADWISE(vec, ((f32x4){x, x, x, x}))
EK_INLINE vec vsplat_f32(const void *p) { return vsplat(f32_at(p)); }
EK_INLINE vec vfma(vec a, vec b, vec c) { return vadd(vmul(a, b), c); }

/* fmaf is a slow library call without the instruction. A double holds the product exactly. */
EK_INLINE vec vfma_once(vec a, vec b, vec c)
    QUADWISE(vec, AS(f32x4, AS(f64x4, a.quads[q]) * AS(f64x4, b.quads[q]) + AS(f64x4, c.quads[q])))

EK_INLINE f32x4 roots(f32x4 a) { return (f32x4){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])}; }
EK_INLINE vec vsqrt(vec a) QUADWISE(vec, roots(a.quads[q]))

/* Floats next to this one are whole numbers, so adding it does the rounding. */
#define ROUNDER 0x1.8p23f
EK_INLINE vec vrint(vec a) { return vsub(vadd(a, vsplat(ROUNDER)), vsplat(ROUNDER)); }

EK_INLINE mask vless(vec a, vec b) QUADWISE(mask, a.quads[q] < b.quads[q])
EK_INLINE mask vequal(vec a, vec b) QUADWISE(mask, a.quads[q] == b.quads[q])
EK_INLINE vec vselect(mask where, vec yes, vec no) QUADWISE(vec, (f32x4)PICK(where.quads[q], yes.quads[q], no.quads[q]))

EK_INLINE int vall(mask where) {
    i32x4 all = where.quads[0];
    EACH_QUAD all &= where.quads[q];
    return (all[0] & all[1] & all[2] & all[3]) != 0;
}

EK_INLINE uint32_t vbits(mask where) {
    i32x4 bits = {0};
    EACH_QUAD bits |= where.quads[q] & ((i32x4){1, 2, 4, 8} << 4 * q);
    return bits[0] | bits[1] | bits[2] | bits[3];
}

EK_INLINE f32x4 add_pairs(f32x4 a, f32x4 b) { return (f32x4){a[0], a[2], b[0], b[2]} + (f32x4){a[1], a[3], b[1], b[3]}; }

EK_INLINE vec vfold_four(const vec *a)
    QUADWISE(vec, add_pairs(add_pairs(a[0].quads[q], a[1].quads[q]), add_pairs(a[2].quads[q], a[3].quads[q])))

EK_INLINE f32x4 add_quads(vec a) {
    f32x4 sum = a.quads[0];
    for (int q = 1; q < LANES / 4; q++) sum += a.quads[q];
    return sum;
}

EK_INLINE vec vsum_folded(const vec *a) QUADWISE(vec, add_quads(a[q]))

EK_INLINE float vmin_across(vec a) {
    f32x4 x = a.quads[0];
    for (int q = 1; q < LANES / 4; q++) x = vmin_quad(x, a.quads[q]);
    x = vmin_quad(x, (f32x4){x[2], x[3], x[2], x[3]});
    return x[0] < x[1] ? x[0] : x[1];
}

EK_INLINE vec negated(vec a) QUADWISE(vec, -a.quads[q])
EK_INLINE float vmax_across(vec a) { return -vmin_across(negated(a)); }

EK_INLINE f32x4 widen_halves(u32x4 h) {
    u32x4 magnitude = h & 0x7FFF;
    u32x4 normal = (magnitude << 13) + (112u << 23) + ((u32x4)((i32x4)magnitude >= 0x7C00) & 112u << 23);
    f32x4 subnormal = AS(f32x4, (i32x4)magnitude) * 0x1p-24f;
    return (f32x4)(PICK((i32x4)magnitude < 0x400, subnormal, normal) | (h & 0x8000) << 16);
}

EK_INLINE u32x4 round_to_halves(f32x4 a) {
    u32x4 magnitude = (u32x4)a & 0x7FFFFFFF;
    u32x4 normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so this sum does the rounding. */
    u32x4 subnormal = (u32x4)((f32x4)magnitude + 0.5f) - 0x3F000000;
    u32x4 beyond = ((u32x4)(a != a) & 0x200) | 0x7C00;
    u32x4 finite = PICK((i32x4)magnitude < 113 << 23, subnormal, normal);
    return PICK((i32x4)magnitude < 143 << 23, finite, beyond) | ((u32x4)a >> 16 & 0x8000);
}

EK_INLINE u32x4 round_to_bfloats(f32x4 a) {
    u32x4 bits = (u32x4)a;
    return PICK(a == a, bits + 0x7FFF + (bits >> 16 & 1), (bits & 0x80000000u) | 0x7FC00000) >> 16;
}

EK_INLINE float half_to_float(uint16_t h) { return widen_halves((u32x4){h})[0]; }
EK_INLINE uint16_t float_to_half(float x) { return (uint16_t)round_to_halves((f32x4){x})[0]; }

EK_INLINE f32x4 load_floats(const void *p, int quad) {
    f32x4 floats;
    memcpy(&floats, (const char *)p + 16 * quad, 16);
    return floats;
}

EK_INLINE u32x4 load_halves(const void *p, int quad) {
    u16x4 halves;
    memcpy(&halves, (const char *)p + 8 * quad, 8);
    return AS(u32x4, halves);
}

EK_INLINE void store_halves(void *p, int quad, u32x4 wide) {
    u16x4 halves = AS(u16x4, wide);
    memcpy((char *)p + 8 * quad, &halves, 8);
}

/* Baseline CPUs cannot shift each lane by its own count: mask in place, then scale down. */
EK_INLINE f32x4 load_codes(const void *p, int quad, int bits, uint32_t flipped_bits) {
    int top = (1 << bits) - 1, first_bit = 4 * bits * quad;
    uint32_t word = (u32_at((const char *)p + first_bit / 32 * 4) ^ flipped_bits) >> first_bit % 32;
    i32x4 codes = (i32x4)(u32x4){word, word, word >> 2 * bits, word >> 2 * bits};
    codes &= (i32x4){top, top << bits, top, top << bits};
    return AS(f32x4, codes) * (f32x4){1, 1.0f / (top + 1), 1, 1.0f / (top + 1)};
}

EK_INLINE vec vload_f32(const void *p) QUADWISE(vec, load_floats(p, q))
EK_INLINE vec vload_f16(const void *p) QUADWISE(vec, widen_halves(load_halves(p, q)))
EK_INLINE vec vload_bf16(const void *p) QUADWISE(vec, (f32x4)(load_halves(p, q) << 16))
EK_INLINE vec vload_u8(const void *p) QUADWISE(vec, load_codes(p, q, 8, 0))
EK_INLINE vec vload_i8(const void *p) QUADWISE(vec, load_codes(p, q, 8, 0x80808080u) - 128)
EK_INLINE vec vload_u4(const void *p) QUADWISE(vec, load_codes(p, q, 4, 0))
EK_INLINE vec vload_u2(const void *p) QUADWISE(vec, load_codes(p, q, 2, 0))

EK_INLINE vec vload_half_pair(const void *p) {
    f32x4 pair = widen_halves((u32x4){u32_at(p) & 0xFFFF, u32_at(p) >> 16});
    QUADWISE(vec, pair)
}

EK_INLINE vec vfirst(vec pair) { return vsplat(pair.quads[0][0]); }
EK_INLINE vec vsecond(vec pair) { return vsplat(pair.quads[0][1]); }

EK_INLINE void vstore_f32(void *p, vec a) { EACH_QUAD memcpy((char *)p + 16 * q, &a.quads[q], 16); }
EK_INLINE void vstore_f16(void *p, vec a) { EACH_QUAD store_halves(p, q, round_to_halves(a.quads[q])); }
EK_INLINE void vstore_bf16(void *p, vec a) { EACH_QUAD store_halves(p, q, round_to_bfloats(a.quads[q])); }

/* After the addition, a lane's lowest byte is its rounded value in two's complement. */
EK_INLINE void store_codes(void *p, int quad, f32x4 a, int bits) {
    u32x4 codes = (u32x4)(a + ROUNDER) & 0xFF;
    uint32_t word = codes[0] | codes[1] << bits | codes[2] << 2 * bits | codes[3] << 3 * bits;
    memcpy((char *)p + quad * bits / 2, &word, bits / 2);
}

EK_INLINE void vstore_codes(void *p, vec a, int bits) { EACH_QUAD store_codes(p, q, vmax(a, vsplat(0)).quads[q], bits); }
EK_INLINE void vstore_i8(void *p, vec a) { EACH_QUAD store_codes(p, q, a.quads[q], 8); }

typedef int16_t i16x8 __attribute__((vector_size(16)));
typedef uint16_t u16x8 __attribute__((vector_size(16)));
typedef struct { i32x4 quads[LANES / 4]; } ints;

EK_INLINE ints iload(const void *p) QUADWISE(ints, (i32x4)load_floats(p, q))
EK_INLINE ints isplat(const void *p) QUADWISE(ints, (i32x4)((u32x4){0} + u32_at(p)))
EK_INLINE ints ilow_halves(ints a) QUADWISE(ints, a.quads[q] & 0x0F0F0F0F)
EK_INLINE ints ihigh_halves(ints a) QUADWISE(ints, a.quads[q] >> 4 & 0x0F0F0F0F)
EK_INLINE vec vfrom_ints(ints a) QUADWISE(vec, AS(f32x4, a.quads[q]))

/* In each 16-bit lane, the sum of its two products of an unsigned and a signed byte, modulo 2**16. */
EK_INLINE u16x8 byte_products(i32x4 a, i32x4 b) {
    u16x8 even = (u16x8)((i16x8)((u16x8)b << 8) >> 8), odd = (u16x8)((i16x8)b >> 8);
    return ((u16x8)a & 0xFF) * even + ((u16x8)a >> 8) * odd;
}

EK_INLINE i32x4 add_halves(u16x8 a) { return ((i32x4)((u32x4)a << 16) >> 16) + ((i32x4)a >> 16); }

EK_INLINE ints idot_eight(ints totals, ints a, ints b, ints c, ints d, int byte_dot)
    QUADWISE(ints, totals.quads[q] +
                       add_halves(byte_products(a.quads[q], b.quads[q]) + byte_products(c.quads[q], d.quads[q])))

#include "defaults.h"
#include "prefixes.h"
