/* Scalar helpers that Cython cannot spell, shared by every instruction set and by the drivers. */
#ifndef EMBEDKIT_SCALAR_H
#define EMBEDKIT_SCALAR_H
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "embedkit's row layouts need a little-endian CPU"
#endif

#define EK_INLINE static inline __attribute__((always_inline))
#define ek_unlikely(condition) __builtin_expect(!!(condition), 0)

EK_INLINE uint16_t u16_at(const void *p) { uint16_t x; memcpy(&x, p, 2); return x; }
EK_INLINE uint32_t u32_at(const void *p) { uint32_t x; memcpy(&x, p, 4); return x; }
EK_INLINE uint64_t u64_at(const void *p) { uint64_t x; memcpy(&x, p, 8); return x; }
EK_INLINE float f32_at(const void *p) { float x; memcpy(&x, p, 4); return x; }

/* Volatile, so that the value checked is the value used while another thread rewrites the array. */
EK_INLINE int64_t read_integer(const void *array, int64_t index, int wide) {
    return wide ? ((const volatile int64_t *)array)[index] : ((const volatile int32_t *)array)[index];
}

/* Addresses are integers here: a prefetch may name one outside any array. */
EK_INLINE void prefetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }

/* Only as far as the L2 cache, which can wait for several times as many lines at once as the L1 can. */
EK_INLINE void prefetch_far(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

#endif
