# Recording which rows a change has touched, for `versions.Tracker`.

cdef enum:
    STAMPS_AHEAD = 64  # between a stamp's prefetch and its store
    BLOCK_BITS = 8

STAMP_BLOCK = 1 << BLOCK_BITS  # the rows that share a peak, which is their latest stamp


@cython.final
cdef class Stamping:
    """An action that gives `stamp` to the places in `changed`, by name.

    `arrays_for(name, rows)` gives (stamps, peaks) with room for that many rows. It is asked only if `known` lacks room.
    """

    cdef list parts
    cdef uint32_t stamp

    def __cinit__(self, dict changed not None, uint32_t stamp, dict known not None, arrays_for):
        cdef ndarray places, stamps, peaks
        cdef int64_t i, rows
        self.parts, self.stamp = [], stamp
        for name, given in changed.items():
            places, rows = cnp.PyArray_FROM_OTF(given, cnp.NPY_INT64, cnp.NPY_ARRAY_IN_ARRAY), 0
            for i in range(cnp.PyArray_SIZE(places)):
                rows = max(rows, (<const int64_t*>data_of(places))[i] + 1)
            arrays = known.get(name)
            stamps, peaks = arrays if arrays is not None and len(arrays[0]) >= rows else arrays_for(name, rows)
            self.parts.append((places, stamps, peaks))

    def __call__(self):
        cdef ndarray places, stamps, peaks
        cdef const int64_t* rows
        cdef int64_t i, count, room
        for places, stamps, peaks in self.parts:
            rows, count = <const int64_t*>data_of(places), cnp.PyArray_SIZE(places)
            room = min(stamps.shape[0], peaks.shape[0] << BLOCK_BITS)
            for i in range(count):
                if i + STAMPS_AHEAD < count:
                    prefetch_far(<uintptr_t>data_of(stamps) + 4 * rows[i + STAMPS_AHEAD])
                if 0 <= rows[i] < room:
                    (<uint32_t*>data_of(stamps))[rows[i]] = self.stamp
                    (<uint32_t*>data_of(peaks))[rows[i] >> BLOCK_BITS] = self.stamp
