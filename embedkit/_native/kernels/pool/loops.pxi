# Choosing the loop for a run: tiles if a row fits in registers, and sweeps if not.
#
# Each format and kind of loop is a function of its own, because in one large function GCC keeps the totals in
# memory between a bag's steps.

cdef void sum_tiles(const Run* run, Tag* tag) noexcept nogil:
    pool_tiles(run, format_of(tag), maximum=False, weighted=False)


cdef void weighted_tiles(const Run* run, Tag* tag) noexcept nogil:
    pool_tiles(run, format_of(tag), maximum=False, weighted=True)


cdef void max_tiles(const Run* run, Tag* tag) noexcept nogil:
    pool_tiles(run, format_of(tag), maximum=True, weighted=True)


cdef void sum_sweeps(const Run* run, Tag* tag) noexcept nogil:
    pool_sweeps(run, format_of(tag), maximum=False)


cdef void max_sweeps(const Run* run, Tag* tag) noexcept nogil:
    pool_sweeps(run, format_of(tag), maximum=True)


cdef inline bint fits_in_tile(int64_t dim, int format, bint maximum) noexcept nogil:
    return dim <= most_vectors(format, maximum) * LANES


cdef inline void pool_format(const Run* run, bint maximum, Tag* tag) noexcept nogil:
    if not fits_in_tile(run.dim, format_of(tag), maximum):
        if maximum:
            max_sweeps(run, tag)
        else:
            sum_sweeps(run, tag)
    elif maximum and not run.singles:
        max_tiles(run, tag)
    elif run.weighted:
        weighted_tiles(run, tag)
    else:
        sum_tiles(run, tag)


cdef int pool_run(const Run* run, int format, bint maximum) noexcept nogil:
    if format == FLOAT32:
        pool_format(run, maximum, <Float32*>NULL)
    elif format == FLOAT16:
        pool_format(run, maximum, <Float16*>NULL)
    elif format == BFLOAT16:
        pool_format(run, maximum, <BFloat16*>NULL)
    elif format == INT8:
        pool_format(run, maximum, <Int8*>NULL)
    elif format == INT4:
        pool_format(run, maximum, <Int4*>NULL)
    elif format == INT2:
        pool_format(run, maximum, <Int2*>NULL)
    elif format == INT8_COMPACT:
        pool_format(run, maximum, <Int8Compact*>NULL)
    else:
        return NO_KERNEL
    return 0


cdef inline int64_t last_byte(const Rows* table, bint maximum) noexcept nogil:
    """A row's last byte, if in some row it lies beyond the lines that its loop prefetches anyway."""
    cdef uint64_t bits = table.stride | CACHE_LINE
    cdef uint64_t alignment = bits & (~bits + 1)  # the largest power of two, up to a line, that divides the stride
    cdef int64_t worst_start = CACHE_LINE - alignment + (<uintptr_t>table.data & (alignment - 1))
    cdef int64_t lines = bytes_of(table.dim, table.format) // CACHE_LINE
    if fits_in_tile(table.dim, table.format, maximum):
        lines = lines_of(vectors_in(table.dim), table.format)
    return table.row_bytes - 1 if worst_start + table.row_bytes > lines * CACHE_LINE else 0
