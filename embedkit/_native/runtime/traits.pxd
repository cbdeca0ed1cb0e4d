from libc.stdint cimport int64_t


cdef extern from "runtime/traits.h" nogil:
    enum:
        FLOAT32 "EK_FLOAT32"
        FLOAT16 "EK_FLOAT16"
        BFLOAT16 "EK_BFLOAT16"
        INT8 "EK_INT8"
        INT4 "EK_INT4"
        INT2 "EK_INT2"
        INT8_COMPACT "EK_INT8_COMPACT"
        FORMAT_COUNT "EK_FORMAT_COUNT"

    enum:
        UNSCALED "EK_UNSCALED"
        FLOAT32_TRAILER "EK_FLOAT32_TRAILER"
        FLOAT16_TRAILER "EK_FLOAT16_TRAILER"
        IN_CODES "EK_IN_CODES"

    ctypedef struct Traits "ek_traits":
        const char* name
        int bits
        int scaling
        int trailer_bytes
        int least_dim

    const Traits TRAITS "EK_TRAITS"[FORMAT_COUNT]
    void missing_case "ek_missing_case"()


cdef inline bint is_quantized(int format) noexcept nogil:
    return TRAITS[format].scaling != UNSCALED


cdef inline bint has_bias(int format) noexcept nogil:
    return TRAITS[format].trailer_bytes != 0


cdef inline int64_t bytes_of(int64_t columns, int format) noexcept nogil:
    """The bytes that this many columns take, which is also where the next column begins."""
    return (columns * TRAITS[format].bits) >> 3
