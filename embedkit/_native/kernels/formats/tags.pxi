# A format as a type. Cython copies a function for each member of a fused type, which is the only way to get
# functions that are specialized for a format and yet not inlined. A tag's size carries its format as a constant.

cdef struct Float32:
    char size[FLOAT32 + 1]

cdef struct Float16:
    char size[FLOAT16 + 1]

cdef struct BFloat16:
    char size[BFLOAT16 + 1]

cdef struct Int8:
    char size[INT8 + 1]

cdef struct Int4:
    char size[INT4 + 1]

cdef struct Int2:
    char size[INT2 + 1]

cdef struct Int8Compact:
    char size[INT8_COMPACT + 1]

ctypedef fused Tag:
    Float32
    Float16
    BFloat16
    Int8
    Int4
    Int2
    Int8Compact


cdef inline int format_of(Tag* _tag) noexcept nogil:
    return sizeof(Tag) - 1
