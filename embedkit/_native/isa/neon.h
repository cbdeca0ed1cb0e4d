/* The vocabulary of simd.pxd for 64-bit Arm. A vector is a pair of NEON registers. */
#include <arm_neon.h>

#define LANES 8
#define TILE_VECTORS 8
#define SUM_TILE_VECTORS 13
#define MASKED_TAILS 0
#define CODE_TILE_VECTORS 2
#define HAS_BYTE_DOT 1
#define BYTE_DOT_TOP 127

typedef struct { float32x4_t low, high; } vec;
typedef struct { uint32x4_t low, high; } mask;

#define UNARY(name, op) EK_INLINE vec name(vec a) { return (vec){op(a.low), op(a.high)}; }
#define BINARY(name, op) EK_INLINE vec name(vec a, vec b) { return (vec){op(a.low, b.low), op(a.high, b.high)}; }

UNARY(vsqrt, vsqrtq_f32)
UNARY(vrint, vrndnq_f32)
BINARY(vadd, vaddq_f32)
BINARY(vsub, vsubq_f32)
BINARY(vmul, vmulq_f32)
BINARY(vdiv, vdivq_f32)
BINARY(vmin, vminq_f32)
BINARY(vmax, vmaxq_f32)
BINARY(vmax_nan, vmaxq_f32)

EK_INLINE vec vsplat(float x) { return (vec){vdupq_n_f32(x), vdupq_n_f32(x)}; }

EK_INLINE vec vfma(vec a, vec b, vec c) {
    return (vec){vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}

EK_INLINE vec vfma_once(vec a, vec b, vec c) { return vfma(a, b, c); }

EK_INLINE mask vless(vec a, vec b) { return (mask){vcltq_f32(a.low, b.low), vcltq_f32(a.high, b.high)}; }
EK_INLINE mask vequal(vec a, vec b) { return (mask){vceqq_f32(a.low, b.low), vceqq_f32(a.high, b.high)}; }
EK_INLINE int vall(mask where) { return vminvq_u32(vandq_u32(where.low, where.high)) != 0; }

EK_INLINE vec vselect(mask where, vec yes, vec no) {
    return (vec){vbslq_f32(where.low, yes.low, no.low), vbslq_f32(where.high, yes.high, no.high)};
}

EK_INLINE uint32_t vbits(mask where) {
    return vaddvq_u32((where.low & (uint32x4_t){1, 2, 4, 8}) | (where.high & (uint32x4_t){16, 32, 64, 128}));
}

EK_INLINE vec vfold_four(const vec *a) {
    return (vec){vpaddq_f32(vpaddq_f32(a[0].low, a[1].low), vpaddq_f32(a[2].low, a[3].low)),
                 vpaddq_f32(vpaddq_f32(a[0].high, a[1].high), vpaddq_f32(a[2].high, a[3].high))};
}

EK_INLINE vec vsum_folded(const vec *a) { return (vec){vaddq_f32(a[0].low, a[0].high), vaddq_f32(a[1].low, a[1].high)}; }

EK_INLINE float vmin_across(vec a) { return vminvq_f32(vminq_f32(a.low, a.high)); }
EK_INLINE float vmax_across(vec a) { return vmaxvq_f32(vmaxq_f32(a.low, a.high)); }

EK_INLINE float half_to_float(uint16_t bits) { __fp16 h; memcpy(&h, &bits, 2); return h; }
EK_INLINE uint16_t float_to_half(float x) { __fp16 h = (__fp16)x; return u16_at(&h); }

/* Byte loads and stores, because rows may lie at any address. */
EK_INLINE vec vload_f32(const void *p) {
    return (vec){vreinterpretq_f32_u8(vld1q_u8(p)), vreinterpretq_f32_u8(vld1q_u8((const uint8_t *)p + 16))};
}

EK_INLINE vec vload_f16(const void *p) {
    float16x8_t h = vreinterpretq_f16_u8(vld1q_u8(p));
    return (vec){vcvt_f32_f16(vget_low_f16(h)), vcvt_high_f32_f16(h)};
}

EK_INLINE vec vload_bf16(const void *p) {
    uint16x8_t h = vreinterpretq_u16_u8(vld1q_u8(p));
    return (vec){vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(h), 16)),
                 vreinterpretq_f32_u32(vshll_high_n_u16(h, 16))};
}

EK_INLINE vec vload_u8(const void *p) {
    uint16x8_t h = vmovl_u8(vld1_u8(p));
    return (vec){vcvtq_f32_u32(vmovl_u16(vget_low_u16(h))), vcvtq_f32_u32(vmovl_high_u16(h))};
}

EK_INLINE vec vload_i8(const void *p) {
    int16x8_t h = vmovl_s8(vld1_s8(p));
    return (vec){vcvtq_f32_s32(vmovl_s16(vget_low_s16(h))), vcvtq_f32_s32(vmovl_high_s16(h))};
}

EK_INLINE float32x4_t spread_codes(uint32_t word, int bits, int first) {
    int32x4_t shifts = {-first * bits, -(first + 1) * bits, -(first + 2) * bits, -(first + 3) * bits};
    return vcvtq_f32_u32(vandq_u32(vshlq_u32(vdupq_n_u32(word), shifts), vdupq_n_u32((1u << bits) - 1)));
}

EK_INLINE vec vload_u4(const void *p) { return (vec){spread_codes(u32_at(p), 4, 0), spread_codes(u32_at(p), 4, 4)}; }
EK_INLINE vec vload_u2(const void *p) { return (vec){spread_codes(u32_at(p), 2, 0), spread_codes(u32_at(p), 2, 4)}; }
EK_INLINE vec vsplat_f32(const void *p) { return vsplat(f32_at(p)); }

EK_INLINE vec vload_half_pair(const void *p) {
    float32x4_t pair = vcvt_f32_f16(vreinterpret_f16_u32(vdup_n_u32(u32_at(p))));
    return (vec){pair, pair};
}

EK_INLINE vec vfirst(vec pair) { return vsplat(pair.low[0]); }
EK_INLINE vec vsecond(vec pair) { return vsplat(pair.low[1]); }

EK_INLINE void vstore_f32(void *p, vec a) {
    vst1q_u8(p, vreinterpretq_u8_f32(a.low));
    vst1q_u8((uint8_t *)p + 16, vreinterpretq_u8_f32(a.high));
}

EK_INLINE void vstore_f16(void *p, vec a) {
    vst1q_u8(p, vreinterpretq_u8_f16(vcvt_high_f16_f32(vcvt_f16_f32(a.low), a.high)));
}

EK_INLINE uint16x4_t round_to_bfloat(float32x4_t a) {
    uint32x4_t bits = vreinterpretq_u32_f32(a);
    uint32x4_t nudge = vaddq_u32(vandq_u32(vshrq_n_u32(bits, 16), vdupq_n_u32(1)), vdupq_n_u32(0x7FFF));
    uint32x4_t nan = vorrq_u32(vandq_u32(bits, vdupq_n_u32(0x80000000u)), vdupq_n_u32(0x7FC00000));
    return vshrn_n_u32(vbslq_u32(vceqq_f32(a, a), vaddq_u32(bits, nudge), nan), 16);
}

EK_INLINE void vstore_bf16(void *p, vec a) {
    vst1q_u8(p, vreinterpretq_u8_u16(vcombine_u16(round_to_bfloat(a.low), round_to_bfloat(a.high))));
}

EK_INLINE void vstore_i8(void *p, vec a) {
    vst1_s8(p, vmovn_s16(vmovn_high_s32(vmovn_s32(vcvtnq_s32_f32(a.low)), vcvtnq_s32_f32(a.high))));
}

EK_INLINE uint64_t join_codes(float32x4_t a, int bits) {
    int32x4_t shifts = {0, bits, 2 * bits, 3 * bits};
    return vaddvq_u32(vshlq_u32(vcvtnq_u32_f32(a), shifts));
}

EK_INLINE void vstore_codes(void *p, vec a, int bits) {
    uint64_t codes = join_codes(a.low, bits) | join_codes(a.high, bits) << 4 * bits;
    memcpy(p, &codes, bits);
}

typedef struct { int32x4_t low, high; } ints;

EK_INLINE ints iload(const void *p) {
    return (ints){vreinterpretq_s32_u8(vld1q_u8(p)), vreinterpretq_s32_u8(vld1q_u8((const uint8_t *)p + 16))};
}

EK_INLINE ints isplat(const void *p) { return (ints){vdupq_n_s32(u32_at(p)), vdupq_n_s32(u32_at(p))}; }
EK_INLINE ints ilow_halves(ints a) { return (ints){a.low & 0x0F0F0F0F, a.high & 0x0F0F0F0F}; }
EK_INLINE int32x4_t high_halves(int32x4_t a) { return vreinterpretq_s32_u8(vshrq_n_u8(vreinterpretq_u8_s32(a), 4)); }
EK_INLINE ints ihigh_halves(ints a) { return (ints){high_halves(a.low), high_halves(a.high)}; }
EK_INLINE vec vfrom_ints(ints a) { return (vec){vcvtq_f32_s32(a.low), vcvtq_f32_s32(a.high)}; }

#ifdef __ARM_FEATURE_DOTPROD
#define sdot vdotq_s32
#else
/* One build of the body serves CPUs with and without sdot. The assembler refuses its name for the baseline
 * architecture, so it is given as bits, with a symbol for each register's number. It is volatile so that the compiler
 * never moves it out of the branch that checked for it. */
__asm__(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
        ".equ .Lnumber_of_v\\n, \\n\n"
        ".endr");

EK_INLINE int32x4_t sdot(int32x4_t totals, int8x16_t a, int8x16_t b) {
    __asm__ volatile(".inst 0x4E809400 | (.Lnumber_of_%2 << 16) | (.Lnumber_of_%1 << 5) | .Lnumber_of_%0"
                     : "+w"(totals) : "w"(a), "w"(b));
    return totals;
}
#endif

EK_INLINE int32x4_t dot_eight(int32x4_t totals, int8x16_t a, int8x16_t b, int8x16_t c, int8x16_t d, int byte_dot) {
    if (byte_dot) return sdot(sdot(totals, a, b), c, d);
    int16x8_t low = vmlal_s8(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vget_low_s8(c), vget_low_s8(d));
    int16x8_t high = vmlal_high_s8(vmull_high_s8(a, b), c, d);
    return vpadalq_s16(totals, vpaddq_s16(low, high));
}

EK_INLINE ints idot_eight(ints totals, ints a, ints b, ints c, ints d, int byte_dot) {
#define DOT_HALF(half) \
    dot_eight(totals.half, (int8x16_t)a.half, (int8x16_t)b.half, (int8x16_t)c.half, (int8x16_t)d.half, byte_dot)
    return (ints){DOT_HALF(low), DOT_HALF(high)};
}

#include "defaults.h"
#include "prefixes.h"
