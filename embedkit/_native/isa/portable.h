/* The vocabulary of simd.pxd for any CPU, in the generic vectors of GCC and Clang. */
#include <math.h>

typedef float f32x4 __attribute__((vector_size(16)));
typedef int32_t i32x4 __attribute__((vector_size(16)));
typedef uint32_t u32x4 __attribute__((vector_size(16)));
typedef uint16_t u16x4 __attribute__((vector_size(8)));
typedef double f64x4 __attribute__((vector_size(32)));
typedef struct { f32x4 low, high; } vec;
#define TILE_VECTORS 4
#define SUM_TILE_VECTORS 4

#define AS(type, x) __builtin_convertvector(x, type)
#define PICK(mask, yes, no) (((u32x4)(mask) & (u32x4)(yes)) | (~(u32x4)(mask) & (u32x4)(no)))
#define BINARY(name, expression) \
    EK_INLINE f32x4 name##_half(f32x4 a, f32x4 b) { return (f32x4)(expression); } \
    EK_INLINE vec name(vec a, vec b) { return (vec){name##_half(a.low, b.low), name##_half(a.high, b.high)}; }

BINARY(vadd, a + b)
BINARY(vsub, a - b)
BINARY(vmul, a * b)
BINARY(vdiv, a / b)
BINARY(vmin, PICK(a < b, a, b))
BINARY(vmax, PICK(a > b, a, b))
BINARY(vmax_nan, PICK((b > a) | (b != b), b, a))
BINARY(vless, a < b)
BINARY(vequal, a == b)

EK_INLINE vec vsplat(float x) { return (vec){{x, x, x, x}, {x, x, x, x}}; }
EK_INLINE vec vfma(vec a, vec b, vec c) { return vadd(vmul(a, b), c); }

/* fmaf is a slow library call without the instruction. A double holds the product exactly. */
EK_INLINE vec vfma_once(vec a, vec b, vec c) {
    return (vec){AS(f32x4, AS(f64x4, a.low) * AS(f64x4, b.low) + AS(f64x4, c.low)),
                 AS(f32x4, AS(f64x4, a.high) * AS(f64x4, b.high) + AS(f64x4, c.high))};
}

EK_INLINE f32x4 roots(f32x4 a) { return (f32x4){sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])}; }
EK_INLINE vec vsqrt(vec a) { return (vec){roots(a.low), roots(a.high)}; }
EK_INLINE vec vrint(vec a) { return vsub(vadd(a, vsplat(0x1p23f)), vsplat(0x1p23f)); }

EK_INLINE vec vselect(vec mask, vec yes, vec no) {
    return (vec){(f32x4)PICK(mask.low, yes.low, no.low), (f32x4)PICK(mask.high, yes.high, no.high)};
}

EK_INLINE int vall(vec mask) {
    u32x4 both = (u32x4)mask.low & (u32x4)mask.high;
    return (both[0] & both[1] & both[2] & both[3]) != 0;
}

EK_INLINE float vmin_across(vec a) {
    f32x4 x = vmin_half(a.low, a.high);
    x = vmin_half(x, (f32x4){x[2], x[3], x[2], x[3]});
    return x[0] < x[1] ? x[0] : x[1];
}

EK_INLINE float vmax_across(vec a) { return -vmin_across((vec){-a.low, -a.high}); }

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

EK_INLINE u32x4 load_words(const void *p, int half) {
    u16x4 words;
    memcpy(&words, (const char *)p + 8 * half, 8);
    return AS(u32x4, words);
}

EK_INLINE void store_words(void *p, u32x4 low, u32x4 high) {
    u16x4 words[2] = {AS(u16x4, low), AS(u16x4, high)};
    memcpy(p, words, 16);
}

/* Baseline CPUs cannot shift each lane by its own count: mask in place, then scale down. */
EK_INLINE f32x4 spread_codes(uint32_t word, int bits) {
    int top = (1 << bits) - 1;
    i32x4 codes = (i32x4)(u32x4){word, word, word >> 2 * bits, word >> 2 * bits};
    codes &= (i32x4){top, top << bits, top, top << bits};
    return AS(f32x4, codes) * (f32x4){1, 1.0f / (top + 1), 1, 1.0f / (top + 1)};
}

EK_INLINE vec vload_f32(const void *p) {
    vec a;
    memcpy(&a.low, p, 16);
    memcpy(&a.high, (const char *)p + 16, 16);
    return a;
}

EK_INLINE vec vload_f16(const void *p) { return (vec){widen_halves(load_words(p, 0)), widen_halves(load_words(p, 1))}; }
EK_INLINE vec vload_bf16(const void *p) { return (vec){(f32x4)(load_words(p, 0) << 16), (f32x4)(load_words(p, 1) << 16)}; }
EK_INLINE vec vload_u8(const void *p) { return (vec){spread_codes(u32_at(p), 8), spread_codes(u32_at((const char *)p + 4), 8)}; }
EK_INLINE vec vload_u4(const void *p) { return (vec){spread_codes(u32_at(p), 4), spread_codes(u32_at(p) >> 16, 4)}; }
EK_INLINE vec vload_u2(const void *p) { return (vec){spread_codes(u32_at(p), 2), spread_codes(u32_at(p) >> 8, 2)}; }
EK_INLINE vec vsplat_f32(const void *p) { return vsplat(f32_at(p)); }

EK_INLINE vec vload_half_pair(const void *p) {
    f32x4 pair = widen_halves((u32x4){u32_at(p) & 0xFFFF, u32_at(p) >> 16});
    return (vec){pair, pair};
}

EK_INLINE vec vfirst(vec pair) { return vsplat(pair.low[0]); }
EK_INLINE vec vsecond(vec pair) { return vsplat(pair.low[1]); }

EK_INLINE void vstore_f32(void *p, vec a) {
    memcpy(p, &a.low, 16);
    memcpy((char *)p + 16, &a.high, 16);
}

EK_INLINE void vstore_f16(void *p, vec a) { store_words(p, round_to_halves(a.low), round_to_halves(a.high)); }
EK_INLINE void vstore_bf16(void *p, vec a) { store_words(p, round_to_bfloats(a.low), round_to_bfloats(a.high)); }

EK_INLINE uint64_t join_codes(f32x4 a, int bits) {
    u32x4 codes = (u32x4)(a + 0x1p23f) & (u32x4)(a > 0) & 0xFF;
    return codes[0] | codes[1] << bits | codes[2] << 2 * bits | codes[3] << 3 * bits;
}

EK_INLINE uint64_t vpack_codes(vec a, int bits) {
    return join_codes(a.low, bits) | join_codes(a.high, bits) << 4 * bits;
}

#include "defaults.h"
