# The values at a cursor's places: numbers where they lie or gathered, and text as hashes or as bytes.

cdef enum:
    VIEW_BYTES = 16
    INLINE_BYTES = 12  # a view holds a text up to this long by itself
    MANY_TEXTS = 2000  # hashing fewer is over before another thread could use the GIL


cdef int type_number(char letter) noexcept:
    cdef const char* letters = "lLiIcCsSefg"
    cdef int[11] numbers = [
        cnp.NPY_INT64, cnp.NPY_UINT64, cnp.NPY_INT32, cnp.NPY_UINT32, cnp.NPY_INT8, cnp.NPY_UINT8, cnp.NPY_INT16,
        cnp.NPY_UINT16, cnp.NPY_FLOAT16, cnp.NPY_FLOAT32, cnp.NPY_FLOAT64,
    ]
    return numbers[strchr(letters, letter) - letters]


cdef ndarray numbers_at(Cursor cursor, int number, int64_t words):
    """`words` numbers for each value. Those that lie end to end are not copied."""
    cdef const char* data = buffer_of(cursor.array, 1)
    cdef cnp.npy_intp length = cursor.count * words
    cdef int64_t i, size = cnp.PyArray_DescrFromType(number).itemsize * words
    cdef ndarray values
    if cursor.places == NULL:
        values = cnp.PyArray_New(ndarray, 1, &length, number, NULL, <void*>(data + cursor.first * size), 0, 0, None)
        Py_INCREF(cursor.chunk)
        cnp.PyArray_SetBaseObject(values, cursor.chunk)
        return values
    values = new_vector(length, number)
    cdef char* target = <char*>data_of(values)
    for i in range(cursor.count):
        if cursor.places[i] == NULL_PLACE:
            memset(target + i * size, 0, size)
        elif size == 8:  # a constant size makes the copy one move
            memcpy(target + i * 8, data + cursor.places[i] * 8, 8)
        else:
            memcpy(target + i * size, data + cursor.places[i] * size, size)
    return values


cdef struct Texts:
    const char* index  # offsets or views; NULL if every text has `size` bytes
    char format  # of the offsets, or "v" for views
    const char* data
    int64_t size  # of one text, or of all the data behind offsets
    const char** buffers  # those that views point into
    const char* buffer_sizes
    int64_t buffer_count


cdef Texts texts_of(const char* format, const ArrowArray* array) except *:
    cdef Texts texts
    memset(&texts, 0, sizeof(Texts))
    if format[0] == b"w":
        texts.size = size_after_colon(format)
        if texts.size and array.offset + array.length > LONGEST // texts.size:
            reject_damage("its length is out of range")
        texts.data = buffer_of(array, 1) if texts.size else NO_BYTES
        return texts
    texts.index = buffer_of(array, 1)
    if format[0] == b"v":
        texts.format, texts.buffers, texts.buffer_count = b"v", array.buffers + 2, array.n_buffers - 3
        texts.buffer_sizes = buffer_of(array, array.n_buffers - 1) if texts.buffer_count > 0 else NULL
        return texts
    texts.format = b"l" if is_letter(format, "UZ") else b"i"
    texts.size = integer_at(texts.index, array.offset + array.length, texts.format) if array.length else 0
    texts.data = buffer_of(array, 2) if texts.size else NO_BYTES
    return texts


cdef inline const char* text_at(const Texts* texts, int64_t place, int64_t* size) noexcept nogil:
    """NULL if it lies outside its buffer. A view is a length, then the text, or a prefix, a buffer and an offset."""
    cdef int64_t start, buffer
    if texts.index == NULL:
        size[0] = texts.size
        return texts.data + place * texts.size
    if texts.format != b"v":
        start = integer_at(texts.index, place, texts.format)
        size[0] = integer_at(texts.index, place + 1, texts.format) - start
        return texts.data + start if 0 <= start <= texts.size and 0 <= size[0] <= texts.size - start else NULL
    cdef const char* view = texts.index + VIEW_BYTES * place
    size[0] = u32_at(view)
    if size[0] <= INLINE_BYTES:
        return view + 4
    buffer, start = u32_at(view + 8), u32_at(view + 12)
    if buffer >= texts.buffer_count or texts.buffers[buffer] == NULL:
        return NULL
    return texts.buffers[buffer] + start if start + size[0] <= integer_at(texts.buffer_sizes, buffer, b"l") else NULL


cdef int reject_text() except -1:
    raise ValueError("its text is damaged: an offset lies outside its buffer")


cdef bint hash_texts(const Texts* texts, Cursor cursor, uint64_t* hashes) noexcept nogil:
    cdef int64_t i, place, size = 0
    cdef const char* text
    for i in range(cursor.count):
        place = cursor.place(i)
        text = NO_BYTES if place == NULL_PLACE else text_at(texts, place, &size)
        if text == NULL:
            return False
        hashes[i] = 0 if place == NULL_PLACE else xxh64(text, size, SEED)
    return True


cdef ndarray hashes_at(Cursor cursor):
    cdef Texts texts = texts_of(cursor.schema.format, cursor.array)
    cdef ndarray result = new_vector(cursor.count, cnp.NPY_INT64)
    cdef uint64_t* hashes = <uint64_t*>data_of(result)
    cdef bint sound
    if cursor.count < MANY_TEXTS:
        sound = hash_texts(&texts, cursor, hashes)
    else:
        with nogil:
            sound = hash_texts(&texts, cursor, hashes)
    if not sound:
        reject_text()
    return result


cdef tuple packed_texts_at(Cursor cursor):
    """The bytes of the texts, none of which is null, and their lengths."""
    cdef Texts texts = texts_of(cursor.schema.format, cursor.array)
    cdef ndarray length_array = new_vector(cursor.count, cnp.NPY_INT64)
    cdef int64_t* lengths = <int64_t*>data_of(length_array)
    cdef int64_t i, size = 0, total = 0
    cdef const char* text
    for i in range(cursor.count):
        if text_at(&texts, cursor.place(i), lengths + i) == NULL:
            reject_text()
        total += lengths[i]
    cdef ndarray data = new_vector(total, cnp.NPY_UINT8)
    cdef char* target = <char*>data_of(data)
    for i in range(cursor.count):
        text = text_at(&texts, cursor.place(i), &size)
        if text == NULL or size != lengths[i]:
            reject_text()
        memcpy(target, text, size)
        target += size
    return data, length_array


cdef ndarray values_at(Cursor cursor):
    """A time is its stored integer, and a decimal is a row of 32-bit words."""
    cdef const char* format = cursor.schema.format
    cdef cnp.npy_intp count = cursor.count
    if format[0] == b"n":
        return cnp.PyArray_ZEROS(1, &count, cnp.NPY_INT32, 0)
    if is_text(format):
        return hashes_at(cursor)
    if format[0] == b"t":
        return numbers_at(cursor, cnp.NPY_INT32 if starts_with(format, "tdD") else cnp.NPY_INT64, 1)
    if format[0] == b"d":
        words = decimal_bits(format) // 32
        return numbers_at(cursor, cnp.NPY_INT32, words).reshape(count, words)
    return numbers_at(cursor, type_number(format[0]), 1)


cdef int64_t decimal_bits(const char* format) except -1:
    """The format is "d:precision,scale", and then the bits unless there are 128."""
    cdef const char* comma = strchr(format, b",")
    comma = NULL if comma == NULL else strchr(comma + 1, b",")
    cdef int64_t bits = 128 if comma == NULL else strtoll(comma + 1, NULL, 10)
    if bits not in (32, 64, 128, 256):
        reject_damage("its decimals have no known width")
    return bits
