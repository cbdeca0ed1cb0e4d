# The mapping between ids and rows. Its arrays never move, so a kernel that holds the hash table sees every change.
#
# Text that came from a file stays in that file's packed arrays. Each later text has a block of its own from Python's
# allocator, which reuses the space.

cdef struct Text:
    char* data
    int64_t size  # negative if the packed offsets are damaged


cdef struct Block:  # followed by the text
    int64_t size


cdef Block* new_block(Text text) except NULL:
    cdef Block* block = <Block*>PyMem_Malloc(sizeof(Block) + text.size)
    if block == NULL:
        raise MemoryError
    block.size = text.size
    memcpy(block + 1, text.data, text.size)
    return block


cdef void erase_block(Block* block) noexcept:
    if block != NULL:
        memset(block, 0, sizeof(Block) + block.size)
        PyMem_Free(block)


cdef inline Text packed_text(ndarray data, ndarray offsets, int64_t place) noexcept:
    cdef const int64_t* bounds = <const int64_t*>data_of(offsets) + place
    cdef int64_t start = bounds[0], stop = bounds[1]
    if not 0 <= start <= stop <= cnp.PyArray_SIZE(data):
        return Text(NULL, -1)
    return Text(<char*>data_of(data) + start, stop - start)


@cython.final
@cython.no_gc
cdef class Store:
    """The id of each row, and the hash table from ids to rows. It takes over the writable arrays that it is given."""

    cdef readonly IdMap id_map
    cdef readonly ndarray ids, occupied
    cdef readonly int64_t capacity, count, admitted, evicted
    cdef readonly int64_t high_ids  # how many ids have their top bit set, and so read differently when unsigned
    cdef readonly str form
    cdef readonly ndarray kind_cell  # one byte, from which a RemapKernel reads what `form` now takes
    cdef readonly Usage usage  # None until `attach`
    cdef readonly int64_t actions  # how many have run; a plan or an action is stale once this has moved
    cdef ndarray text, text_offsets
    cdef ndarray blocks  # a Block* for each row, or None
    cdef int64_t first_free  # no earlier row is free

    # A history is a line of changes. A copy or a forked child starts a branch of its own when it first changes.
    cdef readonly int64_t changes, last_freeing
    cdef readonly object branch
    cdef readonly dict earlier_branches  # for each, the number of changes at which this history left it
    cdef readonly ndarray freed_at  # for each row, the change that last freed it; or None
    cdef object branch_pid

    def __cinit__(
        self, ndarray slots, ndarray ids, ndarray occupied, ndarray text, ndarray text_offsets, str form not None,
        int64_t count, int64_t high_ids, branch,
    ):
        self.capacity = len(ids)
        checked_data(ids, cnp.NPY_INT64, self.capacity, "ids", True)
        checked_data(occupied, cnp.NPY_UINT8, self.capacity, "occupied", True)
        checked_data(slots, cnp.NPY_INT64, 2 * (2 * self.capacity + 1), "slots", True)
        if text is not None:
            checked_data(text, cnp.NPY_UINT8, -1, "text", True)
            checked_data(text_offsets, cnp.NPY_INT64, self.capacity + 1, "text_offsets")
        self.id_map, self.ids, self.occupied = IdMap(slots), ids, occupied
        self.text, self.text_offsets, self.kind_cell = text, text_offsets, np.zeros(1, np.uint8)
        self.set_form(form)
        self.count, self.high_ids, self.branch, self.earlier_branches = count, high_ids, branch, {}

    cdef void set_form(self, str form) noexcept:
        self.form = form
        (<uint8_t*>data_of(self.kind_cell))[0] = 0 if not form else 2 if form == "text" or form == "bytes" else 1

    def __dealloc__(self):
        cdef int64_t row
        if self.blocks is not None:
            for row in range(self.capacity):
                erase_block((<Block**>data_of(self.blocks))[row])

    @cython.critical_section
    def attach(self, Usage usage not None):
        """From now on, every action keeps `usage` in step with the rows. If two threads race, both get the first."""
        if usage.capacity != self.capacity:
            raise ValueError(f"a usage of {usage.capacity} rows does not fit {self.capacity} rows")
        if self.usage is None:
            self.usage = usage
        return self.usage

    @cython.critical_section
    def history(self):
        """What a copy needs in order to understand this one's stamps."""
        freed_at = None if self.freed_at is None else self.freed_at.copy()
        return self.branch, self.earlier_branches, self.changes, self.last_freeing, freed_at

    def inherit(self, branch, dict earlier_branches, int64_t changes, int64_t last_freeing, ndarray freed_at):
        """Take the `history()` of the store that this is a copy of."""
        if freed_at is not None:
            freed_at = np.array(freed_at)
            checked_data(freed_at, cnp.NPY_INT64, self.capacity, "freed_at", True)
        self.branch, self.earlier_branches = branch, earlier_branches
        self.changes, self.last_freeing, self.freed_at = changes, last_freeing, freed_at

    cdef inline Text text_of(self, int64_t row) noexcept:
        cdef Block* block = NULL if self.blocks is None else (<Block**>data_of(self.blocks))[row]
        if block != NULL:
            return Text(<char*>(block + 1), block.size)
        if self.text is None or not (<uint8_t*>data_of(self.occupied))[row]:
            return Text(<char*>b"", 0)
        return packed_text(self.text, self.text_offsets, row)

    @cython.critical_section
    def rows_of(self, ndarray ids):
        """The row of each of the contiguous int64 `ids`, or -1."""
        cdef const int64_t* bits = integers_in(ids, "ids")
        cdef int64_t i, row, count = cnp.PyArray_SIZE(ids), largest = -1
        cdef ndarray result = new_vector(count, cnp.NPY_INT64)
        cdef int64_t* rows = <int64_t*>data_of(result)
        cdef Slots table = self.id_map.table
        for i in range(count):
            if i + 2 * AHEAD < count:
                prefetch_far(<uintptr_t>first_slot(table, bits[i + 2 * AHEAD]))
            row = row_of(table, bits[i])
            rows[i], largest = max(row, -1), max(row, largest)
        if largest >= self.capacity:
            raise ValueError(f"the vocabulary is damaged: it has {self.capacity:,} rows, but gives row {largest}")
        return result

    @cython.critical_section
    def texts_of(self, ndarray wanted):
        """The text of these rows end to end, and its offsets. A free row's text is empty."""
        cdef const int64_t* rows = rows_in(wanted, self.capacity)
        cdef int64_t i, count = cnp.PyArray_SIZE(wanted)
        cdef ndarray offset_array = new_vector(count + 1, cnp.NPY_INT64)
        cdef int64_t* offsets = <int64_t*>data_of(offset_array)
        cdef Text text
        offsets[0] = 0
        for i in range(count):
            text = self.text_of(rows[i])
            if text.size < 0:
                raise ValueError(f"the vocabulary is damaged: the text of row {rows[i]} lies outside its array")
            offsets[i + 1] = offsets[i] + text.size
        cdef ndarray data = new_vector(offsets[count], cnp.NPY_UINT8)
        for i in range(count):
            text = self.text_of(rows[i])
            if text.size != offsets[i + 1] - offsets[i]:  # allocating can run Python code, and so another thread
                raise RuntimeError("the vocabulary changed while it was read")
            memcpy(<char*>data_of(data) + offsets[i], text.data, text.size)
        return data, offset_array

    def free_rows(self, int64_t wanted):
        """The lowest free rows, up to `wanted` of them."""
        wanted = max(0, min(wanted, self.capacity - self.count))
        cdef ndarray result = new_vector(wanted, cnp.NPY_INT64)
        cdef int64_t* rows = <int64_t*>data_of(result)
        cdef const uint8_t* taken = <const uint8_t*>data_of(self.occupied)
        cdef const uint8_t* place
        cdef int64_t found = 0, row = self.first_free
        while found < wanted and row < self.capacity:
            place = <const uint8_t*>memchr(taken + row, 0, self.capacity - row)
            if place == NULL:
                break
            rows[found] = place - taken
            row, found = rows[found] + 1, found + 1
        if found:
            self.first_free = rows[0]
        return result[:found]
