# Finding a column's values. Every layer of Arrow (a table, a slice, nulls, a dictionary, runs, lists) turns places in
# one array into places in another. A cursor follows them down to an array of plain values.

cdef enum:
    NULL_PLACE = -1


cdef inline int64_t integer_at(const char* data, int64_t place, char format) noexcept nogil:
    """A buffer need not be aligned. An unsigned value from 2**63 up comes out negative, and so out of range."""
    if format == b"i":
        return <int32_t>u32_at(data + 4 * place)
    if format == b"l" or format == b"L":
        return <int64_t>u64_at(data + 8 * place)
    if format == b"I":
        return u32_at(data + 4 * place)
    if format == b"s":
        return <int16_t>u16_at(data + 2 * place)
    if format == b"S":
        return u16_at(data + 2 * place)
    return <int8_t>data[place] if format == b"c" else <uint8_t>data[place]


cdef const char* buffer_of(const ArrowArray* array, int64_t index) except NULL:
    """An empty array may leave its buffers out."""
    if array.length == 0:
        return NO_BYTES
    if index >= array.n_buffers or array.buffers == NULL or array.buffers[index] == NULL:
        reject_damage("a buffer is missing")
    return array.buffers[index]


cdef const ArrowArray* checked(const ArrowArray* array) except NULL:
    if array == NULL or not (0 <= array.length <= LONGEST and 0 <= array.offset <= LONGEST):
        reject_damage("an array is missing, or its length is out of range")
    return array


cdef const ArrowArray* child_of(const ArrowArray* array, int64_t field) except NULL:
    return checked(array.children[field] if field < array.n_children and array.children != NULL else NULL)


cdef struct Lists:
    const char* starts  # NULL if every list has `size` values
    const char* sizes  # NULL if a list ends where the next one starts
    int64_t size
    char format  # of `starts` and `sizes`


cdef Lists lists_of(const ArrowSchema* schema, const ArrowArray* array) except *:
    cdef const char* format = schema.format
    cdef Lists lists = Lists(starts=NULL, sizes=NULL, size=0, format=b"i")
    if format[1] == b"w":
        lists.size = size_after_colon(format)
        if lists.size and array.offset + array.length > LONGEST // lists.size:
            reject_damage("its lists are longer than their values")
        return lists
    lists.starts = buffer_of(array, 1)
    if format[1] == b"v":
        lists.sizes = buffer_of(array, 2)
    if format[1 + (format[1] == b"v")] == b"L":
        lists.format = b"l"
    return lists


cdef inline (int64_t, int64_t) span_of(const Lists* lists, int64_t place) noexcept nogil:
    """Where a list starts, and its length."""
    if lists.starts == NULL:
        return place * lists.size, lists.size
    cdef int64_t start = integer_at(lists.starts, place, lists.format)
    if lists.sizes != NULL:
        return start, integer_at(lists.sizes, place, lists.format)
    return start, integer_at(lists.starts, place + 1, lists.format) - start


cdef int64_t rebased(index_type width, const char* starts, int64_t count, int64_t* offsets) noexcept nogil:
    """Copy the offsets of adjoining lists, counted from the first. Returns the first, or -1 unless they rise."""
    cdef index_type start
    cdef int64_t i, first, signs
    memcpy(&start, starts, sizeof(width))
    first = signs = start
    for i in range(count + 1):
        memcpy(&start, starts + i * sizeof(width), sizeof(width))
        offsets[i] = start - first
    for i in range(count):
        signs |= offsets[i + 1] | (offsets[i + 1] - offsets[i])
    return first if signs >= 0 and offsets[0] == 0 else -1


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(4)
cdef class Cursor:
    """`count` places in an array's buffers: those from `first` on, which need no copy, or else those in `listed`."""

    cdef Chunk chunk
    cdef const ArrowSchema* schema
    cdef const ArrowArray* array
    cdef int64_t first, count
    cdef ndarray listed
    cdef int64_t* places  # the data of `listed`, or NULL
    cdef bint has_nulls

    cdef inline int64_t place(self, int64_t i) noexcept nogil:
        return self.first + i if self.places == NULL else self.places[i]

    cdef int start_list(self, int64_t count) except -1:
        self.listed, self.count = new_vector(count, cnp.NPY_INT64), count
        self.places = <int64_t*>data_of(self.listed)
        return 0

    cdef int list_places(self) except -1:
        cdef int64_t i
        if self.places == NULL:
            self.start_list(self.count)
            for i in range(self.count):
                self.places[i] = self.first + i
        return 0

    cdef int enter(self, const ArrowSchema* schema, const ArrowArray* array) except -1:
        """Take the places as indexes into this array, and go on through any encoding."""
        cdef int64_t i
        self.schema, self.array = schema, checked(array)
        if self.places == NULL:
            if self.count > array.length - self.first:
                reject_damage("an array is shorter than what points into it")
            self.first += array.offset
        else:
            for i in range(self.count):
                if self.places[i] >= array.length:
                    reject_damage("an index lies outside its array")
                self.places[i] += 0 if self.places[i] == NULL_PLACE else array.offset
        if starts_with(schema.format, "+r"):
            return self.follow_runs()
        if schema.format[0] == b"n":
            self.mark_nulls(NULL)
        elif array.null_count and array.n_buffers > 0 and array.buffers != NULL and array.buffers[0] != NULL:
            self.mark_nulls(array.buffers[0])
        return 0 if schema.dictionary == NULL else self.follow_dictionary()

    cdef int enter_child(self, int64_t field) except -1:
        return self.enter(field_of(self.schema, field), child_of(self.array, field))

    cdef int mark_nulls(self, const char* validity) except -1:
        """Without `validity`, all are null."""
        cdef int64_t i, place
        for i in range(self.count):
            place = self.place(i)
            if place != NULL_PLACE and (validity == NULL or not validity[place >> 3] >> (place & 7) & 1):
                self.list_places()
                self.places[i], self.has_nulls = NULL_PLACE, True
        return 0

    cdef int follow_dictionary(self) except -1:
        cdef const char* indexes = buffer_of(self.array, 1)
        cdef char format = self.schema.format[0]
        cdef int64_t i
        if not is_letter(self.schema.format, "lLiIcCsS"):
            reject_damage("a dictionary's indexes are not integers")
        self.list_places()
        for i in range(self.count):
            if self.places[i] != NULL_PLACE:
                self.places[i] = integer_at(indexes, self.places[i], format)
                if self.places[i] < 0:
                    reject_damage("an index lies outside its array")
        return self.enter(self.schema.dictionary, self.array.dictionary)

    cdef int follow_runs(self) except -1:
        """Each place lies in the first run that ends after it."""
        cdef const ArrowArray* ends = child_of(self.array, 0)
        cdef const char* format = field_of(self.schema, 0).format
        cdef const char* data = buffer_of(ends, 1)
        cdef int64_t i, low, high, middle
        if format == NULL or not is_letter(format, "sil"):
            reject_damage("the ends of its runs are not integers")
        self.list_places()
        for i in range(self.count):
            if self.places[i] == NULL_PLACE:
                continue
            low, high = 0, ends.length
            while low < high:
                middle = (low + high) // 2
                if integer_at(data, ends.offset + middle, format[0]) > self.places[i]:
                    high = middle
                else:
                    low = middle + 1
            if low == ends.length:
                reject_damage("its runs end before it does")
            self.places[i] = low
        return self.enter_child(1)

    cdef ndarray open_bags(self):
        """Move from the samples to their values. Returns the offsets, or None if each sample has one value."""
        if is_list(self.schema.format):
            return self.open_lists()
        if not self.has_nulls:
            return None
        cdef ndarray result = new_vector(self.count + 1, cnp.NPY_INT64)
        cdef int64_t* offsets = <int64_t*>data_of(result)
        cdef int64_t i
        offsets[0] = 0
        for i in range(self.count):
            offsets[i + 1] = offsets[i] + (self.places[i] != NULL_PLACE)
        self.drop_nulls()
        return result

    cdef ndarray open_lists(self):
        cdef Lists lists = lists_of(self.schema, self.array)
        cdef ndarray result = new_vector(self.count + 1, cnp.NPY_INT64)
        cdef int64_t* offsets = <int64_t*>data_of(result)
        cdef int64_t i, place, size, start = 0, first = 0, total = 0, limit = child_of(self.array, 0).length
        cdef bint end_to_end = True
        if self.places == NULL and lists.starts != NULL and lists.sizes == NULL and self.count:
            if lists.format == b"i":
                first = rebased(<int32_t>0, lists.starts + 4 * self.first, self.count, offsets)
            else:
                first = rebased(<int64_t>0, lists.starts + 8 * self.first, self.count, offsets)
            if not 0 <= first <= limit - offsets[self.count]:
                reject_damage("a list lies outside its values")
            self.first, self.count = first, offsets[self.count]
            self.enter_child(0)
            return result
        offsets[0] = 0
        for i in range(self.count):
            place, size = self.place(i), 0
            if place != NULL_PLACE:
                start, size = span_of(&lists, place)
            if size:
                if start < 0 or not 0 <= size <= limit - start or total > LONGEST:
                    reject_damage("a list lies outside its values")
                first = first if total else start
                end_to_end &= start == first + total
                total += size
            offsets[i + 1] = total
        if end_to_end:
            self.first, self.count, self.listed, self.places = first, total, None, NULL
        else:
            self.list_values(&lists, offsets)
        self.has_nulls = False
        self.enter_child(0)
        return result

    cdef int list_values(self, const Lists* lists, const int64_t* offsets) except -1:
        """The lists have gaps between them, or come in another order."""
        self.list_places()
        cdef ndarray samples = self.listed
        cdef int64_t i, value, start
        self.start_list(offsets[samples.shape[0]])
        for i in range(samples.shape[0]):
            if offsets[i] < offsets[i + 1]:
                start = min(max(span_of(lists, (<int64_t*>data_of(samples))[i])[0], 0), LONGEST)
                for value in range(offsets[i], offsets[i + 1]):
                    self.places[value] = start + value - offsets[i]
        return 0

    cdef void drop_nulls(self) noexcept:
        cdef int64_t i, kept = 0
        if self.has_nulls:
            for i in range(self.count):
                self.places[kept] = self.places[i]
                kept += self.places[i] != NULL_PLACE
            self.count, self.has_nulls = kept, False

    cdef null_mask(self):
        self.list_places()
        return self.listed[:self.count] == NULL_PLACE
