# Strings that lie end to end: text `i` is `data[offsets[i]:offsets[i + 1]]`.

cdef struct Span:
    const char* start
    int64_t size


cdef inline Span text_at(ndarray data, ndarray offsets, int64_t place) except *:
    cdef const int64_t* bounds = <const int64_t*>data_of(offsets)
    if not (0 <= place < offsets.shape[0] - 1 and 0 <= bounds[place] <= bounds[place + 1] <= data.shape[0]):
        raise ValueError("the text is damaged: an offset lies outside its buffer")
    return Span(<const char*>data_of(data) + bounds[place], bounds[place + 1] - bounds[place])


def texts_at(ndarray data not None, ndarray offsets not None, ndarray places not None):
    """The (data, offsets) of the texts at `places`. `data` is uint8, the others are int64, and all are contiguous."""
    cdef ndarray new_offsets = new_vector(places.shape[0] + 1, cnp.NPY_INT64)
    cdef int64_t* bounds = <int64_t*>data_of(new_offsets)
    cdef const int64_t* wanted = <const int64_t*>data_of(places)
    cdef int64_t i
    cdef Span text
    bounds[0] = 0
    for i in range(places.shape[0]):
        bounds[i + 1] = bounds[i] + text_at(data, offsets, wanted[i]).size
    cdef ndarray new_data = new_vector(bounds[places.shape[0]], cnp.NPY_UINT8)
    for i in range(places.shape[0]):
        text = text_at(data, offsets, wanted[i])
        memcpy(<char*>data_of(new_data) + bounds[i], text.start, min(text.size, bounds[i + 1] - bounds[i]))
    return new_data, new_offsets


def first_unlike(ndarray data not None, ndarray offsets not None, ndarray others not None):
    """The first `i` whose text differs from text `others[i]`, or None. The arrays are as for `texts_at`."""
    cdef int64_t i
    cdef Span text, other
    for i in range(others.shape[0]):
        text, other = text_at(data, offsets, i), text_at(data, offsets, (<const int64_t*>data_of(others))[i])
        if text.size != other.size or memcmp(text.start, other.start, text.size):
            return i
    return None
