# Text as bytes and as hashes, from Python's strings and from Arrow's buffers.

cdef enum:
    VIEW_BYTES = 16
    INLINE_BYTES = 12  # a view holds a text up to this long by itself


cdef inline const char* bytes_of_text(text, Py_ssize_t* size) noexcept:
    """The UTF-8 of a str, or the contents of bytes. NULL for anything else, or for a lone surrogate."""
    cdef const char* data = NULL
    if PyUnicode_Check(text):
        data = utf8_or_null(text, size)
        if data == NULL:
            PyErr_Clear()
    elif PyBytes_Check(text):
        data, size[0] = PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text)
    return data


def pack_texts(tuple texts not None):
    """(all their bytes, offsets), or the position of the first item that is not text."""
    cdef ndarray offset_array = new_vector(len(texts) + 1, cnp.NPY_INT64)
    cdef int64_t* offsets = <int64_t*>cnp.PyArray_DATA(offset_array)
    cdef Py_ssize_t i, size = 0
    cdef const char* text
    offsets[0] = 0
    for i in range(len(texts)):
        if bytes_of_text(texts[i], &size) == NULL:
            return i
        offsets[i + 1] = offsets[i] + size
    cdef ndarray data = new_vector(offsets[len(texts)], cnp.NPY_UINT8)
    for i in range(len(texts)):
        text = bytes_of_text(texts[i], &size)
        memcpy(<char*>cnp.PyArray_DATA(data) + offsets[i], text, size)
    return data, offset_array


def hash_packed(ndarray data not None, ndarray offsets not None, ndarray places not None):
    """The hash of `data[offsets[p]:offsets[p + 1]]` for each p of int64 `places`. All three are contiguous."""
    cdef ndarray result = new_vector(places.shape[0], cnp.NPY_INT64)
    cdef uint64_t* hashes = <uint64_t*>cnp.PyArray_DATA(result)
    cdef bint wide = cnp.PyArray_ITEMSIZE(offsets) == 8, sound = True
    cdef int64_t i, place, start = 0, stop = 0
    with nogil:
        for i in range(places.shape[0]):
            place = read_integer(cnp.PyArray_DATA(places), i, True)
            sound = 0 <= place < offsets.shape[0] - 1
            if sound:
                start = read_integer(cnp.PyArray_DATA(offsets), place, wide)
                stop = read_integer(cnp.PyArray_DATA(offsets), place + 1, wide)
                sound = 0 <= start <= stop <= data.shape[0]
            if not sound:
                break
            hashes[i] = xxh64(<const char*>cnp.PyArray_DATA(data) + start, stop - start, SEED)
    if not sound:
        raise ValueError("its text is damaged: an offset lies outside its buffer")
    return result


def hash_views(ndarray views not None, list buffers not None, ndarray places not None):
    """The same for Arrow's string views: a length, then the text, or else a prefix, a buffer's index and an offset."""
    cdef ndarray result = new_vector(places.shape[0], cnp.NPY_INT64), buffer
    cdef const char* view
    cdef const char* text
    cdef int64_t i, place, size, index, start
    for i in range(places.shape[0]):
        place = read_integer(cnp.PyArray_DATA(places), i, True)
        if not 0 <= place < views.shape[0] // VIEW_BYTES:
            raise ValueError("its text is damaged: a view lies outside its buffer")
        view = <const char*>cnp.PyArray_DATA(views) + VIEW_BYTES * place
        size, text = u32_at(view), view + 4
        if size > INLINE_BYTES:
            index, start = u32_at(view + 8), u32_at(view + 12)
            buffer = <ndarray?>buffers[index] if index < len(buffers) else None
            if buffer is None or start + size > buffer.shape[0]:
                raise ValueError("its text is damaged: a view points outside its buffer")
            text = <const char*>cnp.PyArray_DATA(buffer) + start
        (<uint64_t*>cnp.PyArray_DATA(result))[i] = xxh64(text, size, SEED)
    return result
