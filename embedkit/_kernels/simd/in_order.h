/* For vector units that gain nothing from loading int4 codes out of order. */
EK_INLINE vec vload_mixed_u4(const void *p, int which) { return vload_u4((const char *)p + 4 * which); }
EK_INLINE vec vmixed_scale(vec scale) { return scale; }
EK_INLINE vec vunmix(vec first, vec second, int which) { return which ? second : first; }
