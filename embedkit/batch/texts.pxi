# Text as bytes and as hashes.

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


def hash_packed(ndarray data not None, ndarray offsets not None):
    """The hash of each `data[offsets[i]:offsets[i + 1]]`. Both arrays are contiguous."""
    cdef ndarray result = new_vector(offsets.shape[0] - 1, cnp.NPY_INT64)
    cdef uint64_t* hashes = <uint64_t*>cnp.PyArray_DATA(result)
    cdef bint wide = cnp.PyArray_ITEMSIZE(offsets) == 8, sound = True
    cdef int64_t i, start, stop
    with nogil:
        for i in range(result.shape[0]):
            start = read_integer(cnp.PyArray_DATA(offsets), i, wide)
            stop = read_integer(cnp.PyArray_DATA(offsets), i + 1, wide)
            sound = 0 <= start <= stop <= data.shape[0]
            if not sound:
                break
            hashes[i] = xxh64(<const char*>cnp.PyArray_DATA(data) + start, stop - start, SEED)
    if not sound:
        raise ValueError("its text is damaged: an offset lies outside its buffer")
    return result
