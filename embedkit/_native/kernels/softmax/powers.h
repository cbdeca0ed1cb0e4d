/* The one operation that an exponential needs beyond the vocabulary of simd.pxd. */
typedef uint32_t lane_bits __attribute__((vector_size(4 * LANES)));

/* In each lane, the float whose exponent field is the lowest eight bits of that lane. The ninth must be zero. */
EK_INLINE vec vlow_bits_as_exponent(vec a) {
    lane_bits bits;
    memcpy(&bits, &a, sizeof bits);
    bits <<= 23;
    memcpy(&a, &bits, sizeof bits);
    return a;
}
