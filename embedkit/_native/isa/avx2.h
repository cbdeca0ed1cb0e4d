/* The vocabulary of simd.pxd for x86-64 with AVX2, FMA and F16C. */
#include <immintrin.h>

#define LANES 8
#define TILE_VECTORS 8
#define SUM_TILE_VECTORS 13
#define MASKED_TAILS 0
#define CODE_TILE_VECTORS 2
#define HAS_BYTE_DOT 0
#define BYTE_DOT_TOP 127

typedef __m256 vec;
typedef __m256 mask;

EK_INLINE vec vsplat(float x) { return _mm256_set1_ps(x); }
/* Opaque, or GCC multiplies two splats as scalars and then pays for a shuffle. */
EK_INLINE vec vsplat_f32(const void *p) { vec a = vsplat(f32_at(p)); __asm__("" : "+x"(a)); return a; }
EK_INLINE vec vadd(vec a, vec b) { return _mm256_add_ps(a, b); }
EK_INLINE vec vsub(vec a, vec b) { return _mm256_sub_ps(a, b); }
EK_INLINE vec vmul(vec a, vec b) { return _mm256_mul_ps(a, b); }
EK_INLINE vec vdiv(vec a, vec b) { return _mm256_div_ps(a, b); }
EK_INLINE vec vfma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
EK_INLINE vec vfma_once(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
EK_INLINE vec vmin(vec a, vec b) { return _mm256_min_ps(a, b); }
EK_INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
EK_INLINE vec vsqrt(vec a) { return _mm256_sqrt_ps(a); }
EK_INLINE vec vrint(vec a) { return _mm256_round_ps(a, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
EK_INLINE mask vless(vec a, vec b) { return _mm256_cmp_ps(a, b, _CMP_LT_OQ); }
EK_INLINE mask vequal(vec a, vec b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
EK_INLINE vec vselect(mask where, vec yes, vec no) { return _mm256_blendv_ps(no, yes, where); }
EK_INLINE int vall(mask where) { return _mm256_movemask_ps(where) == 0xFF; }
EK_INLINE uint32_t vbits(mask where) { return _mm256_movemask_ps(where); }

/* A blend does the work of a second shuffle, and more of the CPU's units can do one. */
EK_INLINE vec fold_two(vec a, vec b) { return vadd(_mm256_blend_ps(a, b, 0xCC), _mm256_shuffle_ps(a, b, 0x4E)); }

EK_INLINE vec vfold_four(const vec *a) {
    vec first = fold_two(a[0], a[1]), second = fold_two(a[2], a[3]);
    return vadd(_mm256_shuffle_ps(first, second, 0x88), _mm256_shuffle_ps(first, second, 0xDD));
}

EK_INLINE vec vsum_folded(const vec *a) {
    return vadd(_mm256_blend_ps(a[0], a[1], 0xF0), _mm256_permute2f128_ps(a[0], a[1], 0x21));
}

/* maxps returns its second operand when either is NaN, so only a NaN in `b` needs help. */
EK_INLINE vec vmax_nan(vec a, vec b) {
    return _mm256_or_ps(_mm256_max_ps(b, a), _mm256_cmp_ps(b, b, _CMP_UNORD_Q));
}

EK_INLINE float vmin_across(vec a) {
    __m128 x = _mm_min_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    x = _mm_min_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_min_ss(x, _mm_movehdup_ps(x)));
}

EK_INLINE float vmax_across(vec a) {
    __m128 x = _mm_max_ps(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
    x = _mm_max_ps(x, _mm_movehl_ps(x, x));
    return _mm_cvtss_f32(_mm_max_ss(x, _mm_movehdup_ps(x)));
}

EK_INLINE float half_to_float(uint16_t h) { return _cvtsh_ss(h); }
EK_INLINE uint16_t float_to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

EK_INLINE vec vload_f32(const void *p) { return _mm256_loadu_ps(p); }
EK_INLINE vec vload_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }

/* A broadcast load is free, and leaves one shuffle inside each half to do. */
EK_INLINE vec vload_bf16(const void *p) {
    const __m256i spread = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                             -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(p)), spread));
}

EK_INLINE vec vload_u8(const void *p) { return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(p))); }
EK_INLINE vec vload_i8(const void *p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(p))); }

EK_INLINE vec spread_codes(uint32_t word, int bits) {
    __m256i shifts = _mm256_setr_epi32(0, bits, 2 * bits, 3 * bits, 4 * bits, 5 * bits, 6 * bits, 7 * bits);
    __m256i codes = _mm256_srlv_epi32(_mm256_set1_epi32((int)word), shifts);
    return _mm256_cvtepi32_ps(_mm256_and_si256(codes, _mm256_set1_epi32((1 << bits) - 1)));
}

EK_INLINE vec vload_u4(const void *p) { return spread_codes(u32_at(p), 4); }
EK_INLINE vec vload_u2(const void *p) { return spread_codes(u32_at(p), 2); }
EK_INLINE vec vdecode_u4(const void *p, vec scale, vec bias) { return vfma_once(vload_u4(p), scale, bias); }
EK_INLINE vec vto_decoded_order(vec a) { return a; }
EK_INLINE vec vfrom_decoded_order(vec a) { return a; }

/* Masking in place needs no shift. Even lanes take four codes of the first eight, odd lanes of the next. */
EK_INLINE vec vload_mixed_u4(const void *p, int which) {
    int64_t codes;
    memcpy(&codes, (const char *)p + 2 * which, 8);
    __m256i masks = _mm256_setr_epi32(0xF, 0xF, 0xF0, 0xF0, 0xF00, 0xF00, 0xF000, 0xF000);
    return _mm256_cvtepi32_ps(_mm256_and_si256(_mm256_set1_epi64x(codes), masks));
}

EK_INLINE vec vmixed_scale(vec scale, int which) {
    return vmul(scale, _mm256_setr_ps(1, 1, 0x1p-4f, 0x1p-4f, 0x1p-8f, 0x1p-8f, 0x1p-12f, 0x1p-12f));
}

EK_INLINE vec vunmix_u4(vec first, vec second, int which) {
    vec pairs = which ? _mm256_shuffle_ps(first, second, 0xDD) : _mm256_shuffle_ps(first, second, 0x88);
    return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(pairs), 0xD8));
}

/* Even columns and then odd ones. */
EK_INLINE vec vload_mixed_bf16(const void *p, int which) {
    __m256i pairs = _mm256_loadu_si256(p);
    return _mm256_castsi256_ps(which ? _mm256_and_si256(pairs, _mm256_set1_epi32(~0xFFFF)) : _mm256_slli_epi32(pairs, 16));
}

EK_INLINE vec vunmix_bf16(vec even, vec odd, int which) {
    vec low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
    return which ? _mm256_permute2f128_ps(low, high, 0x31) : _mm256_permute2f128_ps(low, high, 0x20);
}

EK_INLINE vec vload_half_pair(const void *p) {
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_castps_si256(vsplat_f32(p))));
}

EK_INLINE vec vfirst(vec pair) { return _mm256_moveldup_ps(pair); }
EK_INLINE vec vsecond(vec pair) { return _mm256_movehdup_ps(pair); }

EK_INLINE __m128i narrow_lanes(__m256i x) {
    return _mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
}

EK_INLINE void vstore_f32(void *p, vec a) { _mm256_storeu_ps(p, a); }
EK_INLINE void vstream_f32(void *p, vec a) { _mm256_stream_ps(p, a); }
EK_INLINE void end_streaming(void) { _mm_sfence(); }
EK_INLINE void vstore_f16(void *p, vec a) { _mm_storeu_si128(p, _mm256_cvtps_ph(a, _MM_FROUND_TO_NEAREST_INT)); }

EK_INLINE void vstore_bf16(void *p, vec a) {
    __m256i bits = _mm256_castps_si256(a), top = _mm256_srli_epi32(bits, 16);
    __m256i nudge = _mm256_add_epi32(_mm256_and_si256(top, _mm256_set1_epi32(1)), _mm256_set1_epi32(0x7FFF));
    __m256i rounded = _mm256_srli_epi32(_mm256_add_epi32(bits, nudge), 16);
    __m256i nan = _mm256_or_si256(_mm256_and_si256(top, _mm256_set1_epi32(0x8000)), _mm256_set1_epi32(0x7FC0));
    __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(a, a, _CMP_UNORD_Q));
    _mm_storeu_si128(p, narrow_lanes(_mm256_blendv_epi8(rounded, nan, is_nan)));
}

EK_INLINE void vstore_codes(void *p, vec a, int bits) {
    __m128i codes = narrow_lanes(_mm256_cvtps_epi32(a));
    if (bits == 8) { _mm_storel_epi64(p, _mm_packus_epi16(codes, codes)); return; }
    codes = _mm_madd_epi16(codes, _mm_set1_epi32(1 | 1 << (16 + bits)));
    if (bits == 2) codes = _mm_madd_epi16(_mm_packus_epi32(codes, codes), _mm_set1_epi32(1 | 16 << 16));
    int packed = _mm_cvtsi128_si32(_mm_shuffle_epi8(codes, _mm_set1_epi32(0x0C080400)));
    memcpy(p, &packed, bits);
}

EK_INLINE void vstore_i8(void *p, vec a) {
    __m256i wide = _mm256_cvtps_epi32(a);
    __m128i codes = _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    _mm_storel_epi64(p, _mm_packs_epi16(codes, codes));
}

/* Packing works within each half of a register, so one permutation afterwards restores the order. */
EK_INLINE __m256i four_to_bytes(const vec *a, int is_signed) {
    __m256i first = _mm256_packs_epi32(_mm256_cvtps_epi32(a[0]), _mm256_cvtps_epi32(a[1]));
    __m256i second = _mm256_packs_epi32(_mm256_cvtps_epi32(a[2]), _mm256_cvtps_epi32(a[3]));
    __m256i bytes = is_signed ? _mm256_packs_epi16(first, second) : _mm256_packus_epi16(first, second);
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

EK_INLINE void vstore_four_i8(void *p, const vec *a) { _mm256_storeu_si256(p, four_to_bytes(a, 1)); }

EK_INLINE void vstore_four_codes(void *p, const vec *a, int bits) {
    __m256i codes = four_to_bytes(a, 0);
    if (bits == 8) { _mm256_storeu_si256(p, codes); return; }
    codes = _mm256_maddubs_epi16(codes, _mm256_set1_epi16(1 | 1 << (8 + bits)));
    __m128i pairs = _mm_packus_epi16(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
    if (bits == 4) { _mm_storeu_si128(p, pairs); return; }
    pairs = _mm_maddubs_epi16(pairs, _mm_set1_epi16(1 | 16 << 8));
    _mm_storel_epi64(p, _mm_packus_epi16(pairs, pairs));
}

typedef int32_t ints __attribute__((vector_size(32)));

EK_INLINE ints iload(const void *p) { return (ints)_mm256_loadu_si256(p); }
EK_INLINE ints isplat(const void *p) { return (ints)_mm256_set1_epi32(u32_at(p)); }
EK_INLINE ints ilow_halves(ints a) { return a & 0x0F0F0F0F; }
EK_INLINE ints ihigh_halves(ints a) { return ilow_halves(a >> 4); }
EK_INLINE vec vfrom_ints(ints a) { return _mm256_cvtepi32_ps((__m256i)a); }

EK_INLINE ints idot_eight(ints totals, ints a, ints b, ints c, ints d, int byte_dot) {
    __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)a, (__m256i)b),
                                     _mm256_maddubs_epi16((__m256i)c, (__m256i)d));
    return totals + (ints)_mm256_madd_epi16(fours, _mm256_set1_epi16(1));
}

typedef uint64_t words __attribute__((vector_size(32)));

/* Opaque, so that memory is read once, as by read_integer. */
EK_INLINE words wload(const void *ids, int64_t i, int wide) {
    __m256i a = wide ? _mm256_loadu_si256((const void *)((const int64_t *)ids + i))
                     : _mm256_cvtepi32_epi64(_mm_loadu_si128((const void *)((const int32_t *)ids + i)));
    __asm__ volatile("" : "+x"(a));
    return (words)a;
}

EK_INLINE words wmul32(words a, uint32_t b) { return (words)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b)); }
EK_INLINE words wzero(void) { return (words){0}; }
EK_INLINE int wany_negative(words a) { return _mm256_movemask_pd((__m256d)a) != 0; }

#include "prefixes.h"
