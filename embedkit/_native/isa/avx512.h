/* The vocabulary of simd.pxd for x86-64 with AVX-512 F, BW, DQ and VL, which all its servers have. */
#include <immintrin.h>

#define LANES 16
#define TILE_VECTORS 16
#define SUM_TILE_VECTORS 16
#define MASKED_TAILS 1
#define CODE_TILE_VECTORS 4
#define HAS_BYTE_DOT 1
#define BYTE_DOT_TOP 255

typedef __m512 vec;
typedef __mmask16 mask;

#define NEAREST (_MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
/* A vector of integers whose lane j is f(j). */
#define BY_LANE(f) _mm512_setr_epi32(f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
                                     f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15))

EK_INLINE vec vsplat(float x) { return _mm512_set1_ps(x); }
/* Opaque, or GCC multiplies two splats as scalars and then pays for a shuffle. */
EK_INLINE vec vsplat_f32(const void *p) { vec a = vsplat(f32_at(p)); __asm__("" : "+v"(a)); return a; }
EK_INLINE vec vadd(vec a, vec b) { return _mm512_add_ps(a, b); }
EK_INLINE vec vsub(vec a, vec b) { return _mm512_sub_ps(a, b); }
EK_INLINE vec vmul(vec a, vec b) { return _mm512_mul_ps(a, b); }
EK_INLINE vec vdiv(vec a, vec b) { return _mm512_div_ps(a, b); }
EK_INLINE vec vfma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
EK_INLINE vec vfma_once(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
EK_INLINE vec vmin(vec a, vec b) { return _mm512_min_ps(a, b); }
EK_INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
EK_INLINE vec vsqrt(vec a) { return _mm512_sqrt_ps(a); }
EK_INLINE vec vrint(vec a) { return _mm512_roundscale_ps(a, NEAREST); }
EK_INLINE float vmin_across(vec a) { return _mm512_reduce_min_ps(a); }
EK_INLINE float vmax_across(vec a) { return _mm512_reduce_max_ps(a); }

EK_INLINE mask vless(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ); }
EK_INLINE mask vequal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
EK_INLINE vec vselect(mask where, vec yes, vec no) { return _mm512_mask_blend_ps(where, no, yes); }
EK_INLINE int vall(mask where) { return where == 0xFFFF; }
EK_INLINE uint32_t vbits(mask where) { return where; }

/* A blend does the work of a second shuffle, and more of the CPU's units can do one. */
EK_INLINE vec fold_two(vec a, vec b) { return vadd(_mm512_mask_blend_ps(0xCCCC, a, b), _mm512_shuffle_ps(a, b, 0x4E)); }
EK_INLINE vec fold_quads(vec a, vec b) { return vadd(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD)); }

EK_INLINE vec vfold_four(const vec *a) {
    vec first = fold_two(a[0], a[1]), second = fold_two(a[2], a[3]);
    return vadd(_mm512_shuffle_ps(first, second, 0x88), _mm512_shuffle_ps(first, second, 0xDD));
}

EK_INLINE vec vsum_folded(const vec *a) { return fold_quads(fold_quads(a[0], a[1]), fold_quads(a[2], a[3])); }

/* maxps returns its second operand when either is NaN, so only a NaN in `b` needs help. */
EK_INLINE vec vmax_nan(vec a, vec b) { return _mm512_mask_max_ps(b, vequal(b, b), b, a); }

EK_INLINE float half_to_float(uint16_t h) { return _cvtsh_ss(h); }
EK_INLINE uint16_t float_to_half(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

EK_INLINE vec vload_f32(const void *p) { return _mm512_loadu_ps(p); }
EK_INLINE vec vload_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
EK_INLINE vec vload_u8(const void *p) { return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(p))); }
EK_INLINE vec vload_i8(const void *p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(p))); }

EK_INLINE vec vload_bf16(const void *p) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)), 16));
}

/* vpermps reads only the low four bits of each lane, so one lookup both masks a code and converts it. */
EK_INLINE vec low_codes(__m512i lanes, int bits) {
#define CODE(j) ((j) & ((1 << bits) - 1))
    return _mm512_permutexvar_ps(lanes, _mm512_cvtepi32_ps(BY_LANE(CODE)));
}

EK_INLINE vec vload_u4(const void *p) {
#define BYTE_OF_CODE(j) ((j) / 2)
#define NIBBLE_SHIFT(j) ((j) % 2 * 4)
    __m512i bytes = _mm512_shuffle_epi8(_mm512_set1_epi64(u64_at(p)), BY_LANE(BYTE_OF_CODE));
    return low_codes(_mm512_srlv_epi32(bytes, BY_LANE(NIBBLE_SHIFT)), 4);
}

/* The sixteen values are worked out once for a row, and then looked up. A broadcast load is free, and gives even
 * lanes the first eight codes and odd lanes the rest. */
EK_INLINE vec vdecode_u4(const void *p, vec scale, vec bias) {
#define WORD_SHIFT(j) ((j) / 2 * 4)
    vec values = vfma(_mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15), scale, bias);
    return _mm512_permutexvar_ps(_mm512_srlv_epi32(_mm512_set1_epi64(u64_at(p)), BY_LANE(WORD_SHIFT)), values);
}

#define DECODED_COLUMN(j) ((j) / 2 + (j) % 2 * 8)
#define DECODED_LANE(j) ((j) % 8 * 2 + (j) / 8)
EK_INLINE vec vto_decoded_order(vec a) { return _mm512_permutexvar_ps(BY_LANE(DECODED_COLUMN), a); }
EK_INLINE vec vfrom_decoded_order(vec a) { return _mm512_permutexvar_ps(BY_LANE(DECODED_LANE), a); }

EK_INLINE vec vload_u2(const void *p) {
#define PAIR_SHIFT(j) (2 * (j))
    return low_codes(_mm512_srlv_epi32(_mm512_set1_epi32(u32_at(p)), BY_LANE(PAIR_SHIFT)), 2);
}

/* Even columns and then odd ones. Both vectors come from one load, and high codes are masked in place. */
EK_INLINE vec vload_mixed_u4(const void *p, int which) {
    __m512i bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(p));
    return which ? _mm512_cvtepi32_ps(_mm512_and_si512(bytes, _mm512_set1_epi32(0xF0))) : low_codes(bytes, 4);
}

EK_INLINE vec vmixed_scale(vec scale, int which) { return which ? vmul(scale, vsplat(0x1p-4f)) : scale; }

EK_INLINE vec vunmix_u4(vec even, vec odd, int which) {
#define FIRST_HALF(j) ((j) % 2 * 16 + (j) / 2)
#define SECOND_HALF(j) (FIRST_HALF(j) + 8)
    return _mm512_permutex2var_ps(even, which ? BY_LANE(SECOND_HALF) : BY_LANE(FIRST_HALF), odd);
}

EK_INLINE vec vload_mixed_bf16(const void *p, int which) {
    __m512i pairs = _mm512_loadu_si512(p);
    return _mm512_castsi512_ps(which ? _mm512_and_si512(pairs, _mm512_set1_epi32(~0xFFFF)) : _mm512_slli_epi32(pairs, 16));
}

EK_INLINE vec vunmix_bf16(vec even, vec odd, int which) { return vunmix_u4(even, odd, which); }

EK_INLINE vec vload_half_pair(const void *p) { return _mm512_cvtph_ps(_mm256_set1_epi32(u32_at(p))); }
EK_INLINE vec vfirst(vec pair) { return _mm512_moveldup_ps(pair); }
EK_INLINE vec vsecond(vec pair) { return _mm512_movehdup_ps(pair); }

EK_INLINE void vstore_f32(void *p, vec a) { _mm512_storeu_ps(p, a); }
EK_INLINE void vstream_f32(void *p, vec a) { _mm512_stream_ps(p, a); }
EK_INLINE void end_streaming(void) { _mm_sfence(); }
EK_INLINE void vstore_f16(void *p, vec a) { _mm256_storeu_si256(p, _mm512_cvtps_ph(a, NEAREST)); }
EK_INLINE void vstore_i8(void *p, vec a) { _mm_storeu_si128(p, _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(a))); }

/* The instruction for this is not on every server, and flushes subnormal values. */
EK_INLINE void vstore_bf16(void *p, vec a) {
    __m512i bits = _mm512_castps_si512(a), top = _mm512_srli_epi32(bits, 16);
    __m512i nudge = _mm512_add_epi32(_mm512_and_si512(top, _mm512_set1_epi32(1)), _mm512_set1_epi32(0x7FFF));
    __m512i nan = _mm512_or_si512(_mm512_and_si512(top, _mm512_set1_epi32(0x8000)), _mm512_set1_epi32(0x7FC0));
    __m512i rounded = _mm512_mask_srli_epi32(nan, vequal(a, a), _mm512_add_epi32(bits, nudge), 16);
    _mm256_storeu_si256(p, _mm512_cvtepi32_epi16(rounded));
}

EK_INLINE void vstore_codes(void *p, vec a, int bits) {
    __m128i codes = _mm512_cvtepi32_epi8(_mm512_max_epi32(_mm512_cvtps_epi32(a), _mm512_setzero_si512()));
    for (int joined = bits; joined < 8; joined *= 2) {
        codes = _mm_maddubs_epi16(codes, _mm_set1_epi16(1 | 1 << (8 + joined)));
        codes = _mm_packus_epi16(codes, codes);
    }
    memcpy(p, &codes, 2 * bits);
}

/* Packing works within each quarter of a register, so one permutation afterwards restores the order. */
EK_INLINE __m512i four_to_bytes(const vec *a, int is_signed) {
#define PACKED_WORD(j) ((j) % 4 * 4 + (j) / 4)
    __m512i first = _mm512_packs_epi32(_mm512_cvtps_epi32(a[0]), _mm512_cvtps_epi32(a[1]));
    __m512i second = _mm512_packs_epi32(_mm512_cvtps_epi32(a[2]), _mm512_cvtps_epi32(a[3]));
    __m512i bytes = is_signed ? _mm512_packs_epi16(first, second) : _mm512_packus_epi16(first, second);
    return _mm512_permutexvar_epi32(BY_LANE(PACKED_WORD), bytes);
}

EK_INLINE void vstore_four_i8(void *p, const vec *a) { _mm512_storeu_si512(p, four_to_bytes(a, 1)); }

EK_INLINE void vstore_four_codes(void *p, const vec *a, int bits) {
    __m512i codes = four_to_bytes(a, 0);
    if (bits == 8) { _mm512_storeu_si512(p, codes); return; }
    codes = _mm512_maddubs_epi16(codes, _mm512_set1_epi16(1 | 1 << (8 + bits)));
    if (bits == 4) { _mm256_storeu_si256(p, _mm512_cvtepi16_epi8(codes)); return; }
    _mm_storeu_si128(p, _mm512_cvtepi32_epi8(_mm512_madd_epi16(codes, _mm512_set1_epi32(1 | 16 << 16))));
}

typedef struct { __m512i bytes; } chunk;
typedef struct { __mmask64 bytes; } prefix;

EK_INLINE prefix prefix_of(int64_t bytes) { return (prefix){~0ULL >> (64 - bytes)}; }

EK_INLINE chunk load_prefix(const void *p, prefix wanted, int size) {
    if (size == 64) return (chunk){_mm512_maskz_loadu_epi8(wanted.bytes, p)};
    if (size == 32) return (chunk){_mm512_zextsi256_si512(_mm256_maskz_loadu_epi8(wanted.bytes, p))};
    return (chunk){_mm512_zextsi128_si512(_mm_maskz_loadu_epi8(wanted.bytes, p))};
}

EK_INLINE void store_prefix(void *p, chunk whole, prefix wanted, int size) {
    if (size == 64) _mm512_mask_storeu_epi8(p, wanted.bytes, whole.bytes);
    else if (size == 32) _mm256_mask_storeu_epi8(p, wanted.bytes, _mm512_castsi512_si256(whole.bytes));
    else _mm_mask_storeu_epi8(p, wanted.bytes, _mm512_castsi512_si128(whole.bytes));
}

typedef int32_t ints __attribute__((vector_size(64)));

EK_INLINE ints iload(const void *p) { return (ints)_mm512_loadu_si512(p); }
EK_INLINE ints isplat(const void *p) { return (ints)_mm512_set1_epi32(u32_at(p)); }
EK_INLINE ints ilow_halves(ints a) { return a & 0x0F0F0F0F; }
EK_INLINE ints ihigh_halves(ints a) { return ilow_halves(a >> 4); }
EK_INLINE vec vfrom_ints(ints a) { return _mm512_cvtepi32_ps((__m512i)a); }

/* VNNI is written in assembly, so that one build of the body serves CPUs with and without it. It is volatile so that
 * the compiler never moves it out of the branch that checked for it. */
EK_INLINE ints idot_eight(ints totals, ints a, ints b, ints c, ints d, int byte_dot) {
    if (byte_dot) {
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(totals) : "v"(a), "v"(b));
        __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(totals) : "v"(c), "v"(d));
        return totals;
    }
    __m512i fours = _mm512_add_epi16(_mm512_maddubs_epi16((__m512i)a, (__m512i)b),
                                     _mm512_maddubs_epi16((__m512i)c, (__m512i)d));
    return totals + (ints)_mm512_madd_epi16(fours, _mm512_set1_epi16(1));
}

typedef uint64_t words __attribute__((vector_size(64)));

/* Opaque, so that memory is read once, as by read_integer. */
EK_INLINE words wload(const void *ids, int64_t i, int wide) {
    __m512i a = wide ? _mm512_loadu_si512((const int64_t *)ids + i)
                     : _mm512_cvtepi32_epi64(_mm256_loadu_si256((const void *)((const int32_t *)ids + i)));
    __asm__ volatile("" : "+v"(a));
    return (words)a;
}

EK_INLINE words wmul32(words a, uint32_t b) { return (words)_mm512_mul_epu32((__m512i)a, _mm512_set1_epi64(b)); }
EK_INLINE words wzero(void) { return (words){0}; }
EK_INLINE int wany_negative(words a) { return _mm512_movepi64_mask((__m512i)a) != 0; }
