# Changes that are staged first and run later. Staging does all that can fail, and running only moves memory.

@cython.final
@cython.no_gc
cdef class Edit:
    """An action that makes distinct rows as a change says. Whoever builds it has checked the ids and their text."""

    cdef Store store
    cdef int64_t staged_at, size
    cdef ndarray row_array, id_array, occupied_array  # private copies, without the rows that need no change
    cdef Block** blocks  # the new text of each of those rows, until the store takes it; NULL for integers
    cdef str form
    cdef object branch, branch_pid
    cdef dict earlier_branches
    cdef ndarray uncounted  # ids whose counts are erased, or None

    def __cinit__(
        self, Store store not None, ndarray rows, ndarray occupied, ndarray ids, ndarray text, ndarray text_offsets,
        str form not None, ndarray uncounted=None,
    ):
        self.store, self.staged_at, self.form = store, store.actions, form
        if uncounted is not None:
            integers_in(uncounted, "the forgotten ids")
            self.uncounted = uncounted.copy()
        self.copy_differences(rows, occupied, ids, text, text_offsets)
        self.branch, self.earlier_branches, self.branch_pid = store.branch, store.earlier_branches, os.getpid()
        if self.branch_pid != store.branch_pid:
            self.branch = os.urandom(8)
            self.earlier_branches = store.earlier_branches | {store.branch: store.changes}

    def __dealloc__(self):
        cdef int64_t i
        if self.blocks != NULL:
            for i in range(self.size):
                erase_block(self.blocks[i])
            PyMem_Free(self.blocks)
        if self.id_array is not None:
            memset(data_of(self.id_array), 0, 8 * self.size)

    cdef int copy_differences(
        self, ndarray row_array, ndarray occupied_array, ndarray id_array, ndarray text, ndarray text_offsets
    ) except -1:
        cdef Store store = self.store
        cdef const int64_t* rows = rows_in(row_array, store.capacity)
        cdef int64_t i, row, count = cnp.PyArray_SIZE(row_array)
        cdef const uint8_t* occupied = <const uint8_t*>checked_data(occupied_array, cnp.NPY_BOOL, count, "occupied")
        cdef const int64_t* ids = <const int64_t*>checked_data(id_array, cnp.NPY_INT64, count, "ids")
        cdef const uint8_t* was_occupied = <const uint8_t*>data_of(store.occupied)
        cdef const int64_t* old_ids = <const int64_t*>data_of(store.ids)
        cdef bint frees = False
        cdef Text new_text = Text(NULL, 0), old_text
        self.row_array, self.id_array = new_vector(count, cnp.NPY_INT64), new_vector(count, cnp.NPY_INT64)
        self.occupied_array = new_vector(count, cnp.NPY_UINT8)
        if text is not None:
            checked_data(text, cnp.NPY_UINT8, -1, "text")
            checked_data(text_offsets, cnp.NPY_INT64, count + 1, "text_offsets")
            if store.blocks is None:
                store.blocks = untouched_zeros(store.capacity)
            self.blocks = <Block**>PyMem_Calloc(count + 1, sizeof(Block*))
            if self.blocks == NULL:
                raise MemoryError
        for i in range(count):
            if i + AHEAD < count:
                prefetch_far(<uintptr_t>(old_ids + rows[i + AHEAD]))
                prefetch_far(<uintptr_t>first_slot(store.id_map.table, ids[i + AHEAD]))
            row = rows[i]
            if not occupied[i] and not was_occupied[row]:
                continue
            if occupied[i] and text is not None:
                new_text = packed_text(text, text_offsets, i)
                if new_text.size < 0:
                    raise ValueError(f"the text of row {row} lies outside its array")
            if occupied[i] and was_occupied[row] and ids[i] == old_ids[row]:
                old_text = store.text_of(row)
                if text is None or (
                    old_text.size == new_text.size and memcmp(old_text.data, new_text.data, new_text.size) == 0
                ):
                    continue
            if occupied[i] and find_slot(store.id_map.table, ids[i], MOST_PROBES) == NULL:
                raise ValueError(f"the id for row {row} and {MOST_PROBES} others fall in one place of the hash table")
            if occupied[i] and text is not None:
                self.blocks[self.size] = new_block(new_text)
            (<int64_t*>data_of(self.row_array))[self.size] = row
            (<int64_t*>data_of(self.id_array))[self.size] = ids[i]
            (<uint8_t*>data_of(self.occupied_array))[self.size] = occupied[i] != 0
            self.size += 1
            frees |= was_occupied[row] != 0
        if frees and store.freed_at is None:
            store.freed_at = untouched_zeros(store.capacity)
        return 0

    def __call__(self):
        self.require_fresh()
        cdef Usage usage = self.store.usage
        cdef Moment now = Moment(0, 0)
        if usage is not None:  # an id that arrives without a sighting counts as seen at the latest time that is known
            usage.state.calls += self.size > 0
            now = in_call(usage.state.latest, usage.state.calls)
        with cython.critical_section(self.store):
            self.run(now)

    cdef int require_fresh(self) except -1:
        if self.staged_at != self.store.actions:
            raise RuntimeError("the vocabulary has changed since this action was staged")
        return 0

    cdef void run(self, Moment now) noexcept:
        cdef Store store = self.store
        cdef int64_t i
        store.actions += 1
        store.set_form(self.form)
        if self.size:
            store.changes += 1
            store.branch, store.earlier_branches, store.branch_pid = self.branch, self.earlier_branches, self.branch_pid
            self.vacate()  # all rows first, because an id may move from one of them to another
            self.fill(now)
        if self.uncounted is not None and store.usage is not None:
            for i in range(cnp.PyArray_SIZE(self.uncounted)):
                store.usage.forget_count((<int64_t*>data_of(self.uncounted))[i])

    cdef void vacate(self) noexcept:
        cdef Store store = self.store
        cdef Slots table = store.id_map.table
        cdef const int64_t* rows = <const int64_t*>data_of(self.row_array)
        cdef int64_t* ids = <int64_t*>data_of(store.ids)
        cdef uint8_t* occupied = <uint8_t*>data_of(store.occupied)
        cdef int64_t* freed_at = <int64_t*>data_of(store.freed_at)
        cdef Block** blocks = <Block**>data_of(store.blocks)
        cdef int64_t i, row
        cdef uintptr_t ahead
        cdef Text text
        if freed_at == NULL:  # staging allocates it if any of these rows is occupied
            return
        for i in range(self.size):
            if i + AHEAD < self.size:
                ahead = <uintptr_t>first_slot(table, ids[rows[i + AHEAD]])
                prefetch_far(ahead)
                prefetch_far(ahead + 3 * sizeof(Slot))  # removal reads on to the next empty slot
                prefetch_far(<uintptr_t>(freed_at + rows[i + AHEAD]))
            row = rows[i]
            if not occupied[row]:
                continue
            remove_id(table, ids[row])
            if blocks != NULL and blocks[row] != NULL:
                erase_block(blocks[row])
                blocks[row] = NULL
            elif store.text is not None:
                text = store.text_of(row)
                if text.size > 0:
                    memset(text.data, 0, text.size)
            if store.usage is not None:
                store.usage.seen[row] = Moment(0, 0)
            store.count -= 1
            store.high_ids -= ids[row] < 0
            store.evicted += 1
            ids[row] = occupied[row] = 0
            freed_at[row] = store.last_freeing = store.changes

    cdef void fill(self, Moment now) noexcept:
        cdef Store store = self.store
        cdef Usage usage = store.usage
        cdef Slots table = store.id_map.table
        cdef const int64_t* rows = <const int64_t*>data_of(self.row_array)
        cdef const int64_t* ids = <const int64_t*>data_of(self.id_array)
        cdef const uint8_t* occupied = <const uint8_t*>data_of(self.occupied_array)
        cdef bint counts = usage is not None and usage.bucket_count > 0
        cdef int64_t i, row
        cdef Slot* slot
        for i in range(self.size):
            if i + AHEAD < self.size:
                prefetch_far(<uintptr_t>first_slot(table, ids[i + AHEAD]))
                if counts:
                    prefetch_far(<uintptr_t>usage.bucket_of(ids[i + AHEAD]))
            row, slot = rows[i], find_slot(table, ids[i], MOST_PROBES) if occupied[i] else NULL
            # Staging found a slot for each id, so only ids that were made to collide can lack one. They stay unknown.
            if slot == NULL:
                store.first_free = min(store.first_free, row)
                continue
            slot[0] = Slot(id=ids[i], row=row)
            (<int64_t*>data_of(store.ids))[row] = ids[i]
            (<uint8_t*>data_of(store.occupied))[row] = 1
            if self.blocks != NULL:
                (<Block**>data_of(store.blocks))[row] = self.blocks[i]
                self.blocks[i] = NULL
            if usage is not None:
                usage.seen[row] = now
                usage.forget_count(ids[i])
            store.count += 1
            store.high_ids += ids[i] < 0
            store.admitted += 1


@cython.final
@cython.no_gc
cdef class Sighting:
    """An action for one call's ids. It marks `seen_rows` as seen, runs an edit, and keeps the others' counts."""

    cdef Edit edit
    cdef Usage usage
    cdef Moment now
    cdef Search search
    cdef ndarray seen_rows, waiting_ids, waiting_counts

    def __cinit__(
        self, Edit edit not None, now, tuple search, ndarray seen_rows, ndarray waiting_ids, ndarray waiting_counts
    ):
        self.edit, self.usage, self.now = edit, edit.store.usage, moment_of(now)
        if self.usage is None:
            raise ValueError("this vocabulary keeps no record of its use")
        integers_in(seen_rows, "seen_rows")
        integers_in(waiting_ids, "waiting_ids")
        checked_data(waiting_counts, cnp.NPY_INT64, cnp.PyArray_SIZE(waiting_ids), "waiting_counts")
        self.seen_rows, self.waiting_ids, self.waiting_counts = seen_rows, waiting_ids, waiting_counts
        self.search = Search(Moment(search[0], search[1]), search[2], search[3])

    def __call__(self):
        self.edit.require_fresh()
        cdef Store store = self.edit.store
        cdef Progress* state = self.usage.state
        cdef int64_t held = store.count
        state.search = self.search
        if not state.has_clock:
            self.start_clock()
        state.calls += 1
        cdef Moment now = in_call(self.now, state.calls)
        state.latest = later_of(state.latest, now)
        self.mark_seen(now)
        with cython.critical_section(store):
            self.edit.run(now)
        self.keep_counts()
        # If the clock went back, rows that were free have just joined the pass, which may now exceed a quarter.
        if store.count > held and not is_before(state.search.cut, now):
            state.search.next_row = store.capacity

    cdef void start_clock(self) noexcept:
        """Ids that were there before the first call count as seen just before it, so they do not expire at once."""
        cdef Store store = self.edit.store
        cdef const uint8_t* occupied = <const uint8_t*>data_of(store.occupied)
        cdef Moment* seen = self.usage.seen
        cdef int64_t row
        if store.count:
            for row in range(store.capacity):
                if occupied[row]:
                    seen[row] = in_call(self.now, seen[row].order)
        self.usage.state.has_clock, self.usage.state.latest = True, self.now
        self.usage.state.search.next_row = store.capacity

    cdef void mark_seen(self, Moment now) noexcept:
        cdef const int64_t* rows = <const int64_t*>data_of(self.seen_rows)
        cdef int64_t i, count = cnp.PyArray_SIZE(self.seen_rows)
        cdef int64_t calls = self.usage.state.calls, capacity = self.usage.capacity
        cdef Moment* seen = self.usage.seen
        for i in range(count):
            if i + 2 * AHEAD < count:
                prefetch_far(<uintptr_t>seen + rows[i + 2 * AHEAD] * sizeof(Moment))
            if 0 <= rows[i] < capacity:  # a late event must not make a row look older
                seen[rows[i]] = in_call(later_of(seen[rows[i]], now), calls)

    cdef void keep_counts(self) noexcept:
        cdef const int64_t* ids = <const int64_t*>data_of(self.waiting_ids)
        cdef const int64_t* counts = <const int64_t*>data_of(self.waiting_counts)
        cdef int64_t i, size = cnp.PyArray_SIZE(self.waiting_ids)
        if not self.usage.bucket_count:
            return
        for i in range(size):
            if i + AHEAD < size:
                prefetch_far(<uintptr_t>self.usage.bucket_of(ids[i + AHEAD]))
            put_count(self.usage.bucket_of(ids[i]), ids[i], <int32_t>counts[i])
