/* Plain forms of the operations that only some vector units have a quicker way to do. */
typedef uint64_t words;
EK_INLINE words wload(const void *ids, int64_t i, int wide) { return read_integer(ids, i, wide); }
EK_INLINE words wmul32(words a, uint32_t b) { return (uint64_t)(uint32_t)a * b; }
EK_INLINE words wzero(void) { return 0; }
EK_INLINE int wany_negative(words a) { return a >> 63; }

EK_INLINE vec vdecode_u4(const void *p, vec scale, vec bias) { return vfma_once(vload_u4(p), scale, bias); }
EK_INLINE vec vto_decoded_order(vec a) { return a; }
EK_INLINE vec vfrom_decoded_order(vec a) { return a; }

EK_INLINE vec vload_mixed_u4(const void *p, int which) { return vload_u4((const char *)p + LANES / 2 * which); }
EK_INLINE vec vmixed_scale(vec scale, int which) { return scale; }
EK_INLINE vec vunmix_u4(vec first, vec second, int which) { return which ? second : first; }
EK_INLINE vec vload_mixed_bf16(const void *p, int which) { return vload_bf16((const char *)p + 2 * LANES * which); }
EK_INLINE vec vunmix_bf16(vec first, vec second, int which) { return which ? second : first; }

EK_INLINE void vstore_four_codes(void *p, const vec *a, int bits) {
    for (int k = 0; k < 4; k++) vstore_codes((char *)p + k * LANES * bits / 8, a[k], bits);
}

EK_INLINE void vstore_four_i8(void *p, const vec *a) {
    for (int k = 0; k < 4; k++) vstore_i8((char *)p + k * LANES, a[k]);
}

EK_INLINE void vstream_f32(void *p, vec a) { vstore_f32(p, a); }
EK_INLINE void end_streaming(void) {}
