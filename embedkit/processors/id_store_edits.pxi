# A change to a store. Building it does all that can fail, and calling it only moves memory.

cdef struct Entry:
    int64_t place, row
    int64_t id, old_id
    Block* block  # its text, until the store takes that
    bint occupied, was_occupied


cdef Block* new_block(Text text) except NULL:
    if text.size < 0:
        raise ValueError("a text lies outside its array")
    cdef Block* block = <Block*>PyMem_Malloc(sizeof(Block) + text.size)
    if block == NULL:
        raise MemoryError
    block.size = text.size
    memcpy(block + 1, text.data, text.size)
    return block


@cython.final
@cython.no_gc
cdef class Edit:
    """An action that sets the entries at distinct places. Whoever builds it has checked the ids and their text."""

    cdef Store store
    cdef Entry* entries  # only those that differ from the store's
    cdef int64_t count, staged_at
    cdef str form
    cdef readonly int64_t size, largest_row  # of the store afterwards
    cdef readonly int64_t admitted  # how many ids arrive
    cdef readonly ndarray places  # of the entries that change
    cdef readonly ndarray freed_rows  # of the ids that leave

    def __cinit__(
        self, Store store not None, ndarray place_array, ndarray occupied_array, ndarray id_array, ndarray row_array,
        ndarray text, ndarray text_offsets, str form not None,
    ):
        cdef const int64_t* places = integers_in(place_array, "places")
        cdef int64_t i, given = cnp.PyArray_SIZE(place_array), freed = 0
        cdef const uint8_t* occupied = <const uint8_t*>checked_data(occupied_array, cnp.NPY_BOOL, given, "occupied")
        cdef const int64_t* ids = integers_in(id_array, "ids", given)
        cdef const int64_t* rows = integers_in(row_array, "rows", given)
        cdef bint has_text = form in ("text", "bytes"), frees = False, has_own_rows = False
        cdef Entry entry
        if has_text:
            checked_data(text, cnp.NPY_UINT8, -1, "text")
            integers_in(text_offsets, "text_offsets", given + 1)
        self.store, self.staged_at, self.form = store, store.edits, form
        self.size, self.largest_row = store.size, store.largest_row
        self.places, self.freed_rows = new_vector(given, cnp.NPY_INT64), new_vector(given, cnp.NPY_INT64)
        self.entries = <Entry*>PyMem_Calloc(given + 1, sizeof(Entry))
        if self.entries == NULL:
            raise MemoryError
        for i in range(given):
            if not 0 <= places[i] < store.size + given or rows[i] < 0:
                raise ValueError(f"{store.size:,} entries cannot take entry {places[i]} with row {rows[i]}")
            entry.place, entry.row, entry.block = places[i], rows[i], NULL
            entry.occupied, entry.was_occupied = occupied[i] != 0, store.is_occupied(entry.place)
            entry.id, entry.old_id = ids[i] if entry.occupied else 0, store.id_at(entry.place)
            if entry.place < store.size and (
                entry.occupied == entry.was_occupied and entry.id == entry.old_id
                and entry.row == store.row_at(entry.place)
            ):
                continue
            if entry.occupied and has_text:
                entry.block = new_block(packed_text(text, text_offsets, i))
            if entry.was_occupied:
                (<int64_t*>data_of(self.freed_rows))[freed] = store.row_at(entry.place)
                freed += 1
            (<int64_t*>data_of(self.places))[self.count] = entry.place
            self.entries[self.count] = entry
            self.count += 1
            self.admitted += entry.occupied
            self.size, self.largest_row = max(self.size, entry.place + 1), max(self.largest_row, entry.row)
            frees |= entry.was_occupied or not entry.occupied
            has_own_rows |= entry.row != entry.place
        self.places, self.freed_rows = self.places[:self.count], self.freed_rows[:freed]
        if self.count or form != store.form:
            store.make_room(self.size, form, frees, has_own_rows)

    def __dealloc__(self):
        cdef int64_t i
        if self.entries != NULL:
            for i in range(self.count):
                erase_block(self.entries[i].block)
            memset(self.entries, 0, self.count * sizeof(Entry))  # a forgotten id leaves no trace
            PyMem_Free(self.entries)

    def __call__(self):
        cdef Store store = self.store
        cdef IdMap rebuilt
        if self.staged_at != store.edits:
            raise RuntimeError("the vocabulary has changed since this edit was staged")
        with cython.critical_section(store):
            store.edits += self.count > 0 or self.form != store.form
            store.set_form(self.form)
            self.vacate()  # all entries first, because an id may move from one of them to another
            all_fit = self.fill()
        if not all_fit:  # ids were made to collide, so the table needs another salt
            rebuilt = IdMap(np.empty((len(store.id_map.slots), 2), np.int64))
            ids, rows = store.pairs()
            rebuilt.fill(ids, rows, False)
            with cython.critical_section(store):
                store.id_map = rebuilt

    cdef void vacate(self) noexcept:
        cdef Store store = self.store
        cdef Block** blocks = <Block**>data_of(store.blocks)
        cdef Entry* entry
        cdef int64_t i
        cdef uintptr_t ahead
        cdef Text text
        for i in range(self.count):
            if i + AHEAD < self.count and self.entries[i + AHEAD].was_occupied:
                ahead = <uintptr_t>first_slot(store.id_map.table, self.entries[i + AHEAD].old_id)
                prefetch_far(ahead)
                prefetch_far(ahead + 3 * sizeof(Slot))  # removal reads on to the next empty slot
            entry = self.entries + i
            if not entry.was_occupied:
                continue
            store.id_map.remove(entry.old_id)
            store.count -= 1
            if blocks != NULL and blocks[entry.place] != NULL:
                erase_block(blocks[entry.place])
                blocks[entry.place] = NULL
            elif blocks != NULL:
                text = store.text_at(entry.place)
                if text.size > 0:  # a text that a damaged file has misplaced has no address
                    memset(text.data, 0, text.size)

    cdef bint fill(self) noexcept:
        """Returns whether the hash table had a slot for every id."""
        cdef Store store = self.store
        cdef Slots table = store.id_map.table
        cdef Entry* entry
        cdef Slot* slot
        cdef int64_t i
        cdef bint all_fit = True
        store.size, store.largest_row = self.size, self.largest_row
        store.count += self.admitted
        for i in range(self.count):
            if i + AHEAD < self.count:
                prefetch_far(<uintptr_t>first_slot(table, self.entries[i + AHEAD].id))
            entry = self.entries + i
            if store.kind == INTEGER_IDS:
                (<int64_t*>data_of(store.ids))[entry.place] = entry.id
            elif store.kind == TEXT_IDS:
                (<Block**>data_of(store.blocks))[entry.place], entry.block = entry.block, NULL
            if store.occupied is not None:
                (<uint8_t*>data_of(store.occupied))[entry.place] = entry.occupied
            if store.rows is not None:
                (<int64_t*>data_of(store.rows))[entry.place] = entry.row
            if not entry.occupied:
                store.first_free = min(store.first_free, entry.place)
            elif all_fit:
                slot = find_slot(table, entry.id)
                all_fit = slot != NULL
                if all_fit:
                    slot[0] = Slot(id=entry.id, row=entry.row)
        return all_fit
