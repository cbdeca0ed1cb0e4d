/* Partial loads and stores for vector units without byte masks, from plain loads and stores that overlap.
 * Their branches depend only on a row's width, so they are predicted. */
typedef uint64_t chunk_words __attribute__((vector_size(4 * LANES)));
typedef struct { chunk_words words; } chunk;
typedef struct { int64_t bytes; } prefix;

EK_INLINE prefix prefix_of(int64_t bytes) { return (prefix){bytes}; }

/* Up to eight of `count` bytes, which may be none. */
EK_INLINE uint64_t load_word(const uint8_t *p, int64_t count) {
    if (count >= 8) return u64_at(p);
    if (count >= 4) return u32_at(p) | (uint64_t)u32_at(p + count - 4) << 8 * (count - 4);
    if (count >= 2) return u16_at(p) | (uint64_t)p[count - 1] << 8 * (count - 1);
    return count == 1 ? p[0] : 0;
}

EK_INLINE chunk load_prefix(const void *p, prefix wanted, int size) {
    chunk bytes = {{0}};
    for (int at = 0; at < size; at += 8) bytes.words[at / 8] = load_word((const uint8_t *)p + at, wanted.bytes - at);
    return bytes;
}

EK_INLINE void store_prefix(void *p, chunk bytes, prefix wanted, int size) {
    const char *source = (const char *)&bytes;
#pragma GCC unroll 8
    for (int piece = size; piece; piece /= 2) {
        if (wanted.bytes < piece) continue;
        memcpy(p, source, piece);
        memcpy((char *)p + wanted.bytes - piece, source + wanted.bytes - piece, piece);
        return;
    }
}
