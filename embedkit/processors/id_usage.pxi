# When each row was last seen, and how often each id without a row has been seen.
#
# Counts are kept beside their exact ids, in buckets of one cache line. A bucket is ordered from the most recent
# sighting to the least, and a newcomer pushes the last one out, which is how counts fade.

cdef enum:
    WAYS = 5
    CALL_BITS = 48
    BLOCK_ROWS = 512  # that share a floor


cdef struct Moment:  # compared by `time`, and then by `order`
    double time
    int64_t order  # above CALL_BITS, what rounding an integer time to a double lost; below, the number of the call


cdef struct Bucket:
    int64_t ids[WAYS]
    int32_t counts[WAYS]  # 0 in an empty place
    int32_t unused


cdef struct Search:  # a pass, in order of rows, over those that were seen no later than `cut`
    Moment cut
    int64_t last_tie  # of the rows seen exactly at `cut`, the last that belongs to the pass
    int64_t next_row


cdef struct Progress:
    int64_t calls
    int64_t clock  # 0 until a call has had a time, and then which clock that was on
    Moment latest
    Search search


cdef inline int64_t lost_part(Moment moment) noexcept:
    return moment.order >> CALL_BITS


cdef inline Moment in_call(Moment moment, int64_t call) noexcept:
    return Moment(moment.time, lost_part(moment) * (<int64_t>1 << CALL_BITS) + call)


cdef inline bint is_before(Moment first, Moment second) noexcept:
    return first.time < second.time or (first.time == second.time and first.order < second.order)


cdef inline Moment later_of(Moment first, Moment second) noexcept:
    return second if is_before(first, second) else first


cdef Moment moment_of(time) except *:
    """The start of an int or float time, before any call at that time."""
    cdef double rounded = time
    cdef int64_t lost = time - int(rounded) if isinstance(time, int) else 0
    return Moment(rounded + 0.0, lost * (<int64_t>1 << CALL_BITS))


cdef inline void drop_count(Bucket* bucket, int64_t id) noexcept:
    cdef int way, later
    for way in range(WAYS):
        if bucket.ids[way] == id and bucket.counts[way]:
            for later in range(way + 1, WAYS):
                bucket.ids[later - 1], bucket.counts[later - 1] = bucket.ids[later], bucket.counts[later]
            bucket.ids[WAYS - 1] = bucket.counts[WAYS - 1] = 0
            return


cdef inline void put_count(Bucket* bucket, int64_t id, int32_t count) noexcept:
    cdef int way
    drop_count(bucket, id)
    for way in range(WAYS - 1, 0, -1):
        bucket.ids[way], bucket.counts[way] = bucket.ids[way - 1], bucket.counts[way - 1]
    bucket.ids[0], bucket.counts[0] = id, count


cdef inline int64_t count_in(const Bucket* bucket, int64_t id) noexcept:
    cdef int way
    for way in range(WAYS):
        if bucket.ids[way] == id and bucket.counts[way] > 0:
            return bucket.counts[way]
    return 0


@cython.final
@cython.no_gc
cdef class Usage:
    """The state of a `Vocabulary`'s policy, in three int64 arrays. No value in them can lead outside them.

    `last_seen` may have spare rows. Methods that take `occupied` look only at the rows that it covers.
    """

    cdef readonly ndarray last_seen, counts, progress
    cdef ndarray marks  # a bit for each row, which is clear between calls
    cdef ndarray floors  # for each block, a time before which none of its ids was last seen
    cdef Moment* seen
    cdef Bucket* buckets
    cdef Progress* state
    cdef int64_t room, bucket_count

    def __cinit__(self, ndarray last_seen not None, ndarray counts not None, ndarray progress not None):
        self.room, self.bucket_count = len(last_seen), len(counts)
        self.seen = <Moment*>integers_in(last_seen, "last_seen", 2 * self.room)
        self.buckets = <Bucket*>integers_in(counts, "counts", 8 * self.bucket_count)
        self.state = <Progress*>integers_in(progress, "progress", sizeof(Progress) // 8)
        self.last_seen, self.counts, self.progress = last_seen, counts, progress
        self.marks = np.zeros(self.room // 8 + 1, np.uint8)
        self.forget_floors()

    cpdef forget_floors(self):
        self.floors = np.full(self.room // BLOCK_ROWS + 1, -np.inf)

    cdef const uint8_t* flags_in(self, ndarray occupied) except? NULL:
        return <const uint8_t*>checked_data(occupied, cnp.NPY_UINT8, min(len(occupied), self.room), "occupied")

    cdef inline Bucket* bucket_of(self, int64_t id) noexcept:
        return self.buckets + ((scatter(id) >> 32) * <uint64_t>self.bucket_count >> 32)

    @property
    def clock(self):
        return self.state.clock

    @clock.setter
    def clock(self, int64_t clock):
        self.state.clock = clock

    @property
    def calls(self):
        return self.state.calls

    @property
    def latest(self):
        """The latest time so far: an int if it is whole, so that it is exact."""
        time = self.state.latest.time
        return int(time) + lost_part(self.state.latest) if time.is_integer() else time

    @property
    def search(self):
        """The pass over the oldest rows, as (time, order, last tie, next row)."""
        cdef Search search = self.state.search
        return search.cut.time, search.cut.order, search.last_tie, search.next_row

    def totals(self, ndarray ids, ndarray sightings):
        """The counts that these distinct ids would have with these further sightings."""
        cdef const int64_t* bits = integers_in(ids, "ids")
        cdef int64_t i, count = cnp.PyArray_SIZE(ids)
        cdef const int64_t* more = <const int64_t*>checked_data(sightings, cnp.NPY_INT64, count, "sightings")
        cdef ndarray result = new_vector(count, cnp.NPY_INT64)
        cdef int64_t* totals = <int64_t*>data_of(result)
        if not self.bucket_count:
            return sightings
        for i in range(count):
            if i + AHEAD < count:
                prefetch_far(<uintptr_t>self.bucket_of(bits[i + AHEAD]))
            totals[i] = more[i] + count_in(self.bucket_of(bits[i]), bits[i])
        return result

    def victims(self, tuple search, int64_t wanted, ndarray spared, ndarray occupied, int64_t reach):
        """Up to `wanted` more rows of a pass, within `reach` rows and not `spared`, and the pass as it then stands."""
        cdef Moment cut = Moment(search[0], search[1])
        cdef int64_t i, found = 0, last_tie = search[2], row = max(<int64_t>search[3], 0)
        cdef const int64_t* kept = integers_in(spared, "spared")
        cdef const uint8_t* taken = self.flags_in(occupied)
        cdef int64_t size = occupied.shape[0], end = size if reach >= size - row else row + reach
        cdef uint8_t* marks = <uint8_t*>data_of(self.marks)
        cdef ndarray result = new_vector(wanted, cnp.NPY_INT64)
        cdef int64_t* rows = <int64_t*>data_of(result)
        cdef Moment seen
        for i in range(cnp.PyArray_SIZE(spared)):
            if 0 <= kept[i] < size:
                marks[kept[i] >> 3] |= 1 << (kept[i] & 7)
        while found < wanted and row < end:
            seen, rows[found] = self.seen[row], row
            # Without branches, because one row in four passes and nothing predicts which.
            found += (
                ((seen.time < cut.time) | ((seen.time == cut.time) & (seen.order < cut.order + (row <= last_tie))))
                & (taken[row] != 0)
                & (marks[row >> 3] >> (row & 7) & 1 == 0)
            )
            row += 1
        for i in range(cnp.PyArray_SIZE(spared)):
            if 0 <= kept[i] < size:
                marks[kept[i] >> 3] = 0
        return result[:found], (cut.time, cut.order, last_tie, row)

    def seen_before(self, time, ndarray occupied, int64_t size):
        """Of the first `size` rows, those that were last seen before `time`. With no `occupied`, all have ids."""
        cdef Moment limit = moment_of(time)
        cdef const uint8_t* taken = NULL
        cdef double* floors = <double*>data_of(self.floors)
        cdef int64_t[BLOCK_ROWS] old
        cdef int64_t block, row, count
        cdef bytearray found = bytearray()
        if occupied is not None:
            taken, size = self.flags_in(occupied[:size]), min(size, occupied.shape[0])
        size = min(size, self.room)
        for block in range((size + BLOCK_ROWS - 1) // BLOCK_ROWS if self.state.clock else 0):
            if floors[block] > limit.time:
                continue
            floors[block], count = INFINITY, 0
            for row in range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, size)):
                if taken == NULL or taken[row]:
                    floors[block], old[count] = min(floors[block], self.seen[row].time), row
                    count += is_before(self.seen[row], limit)
            found += (<char*>old)[:8 * count]
        return np.frombuffer(found, np.int64)

    # The other methods are actions: they cannot fail, given contiguous int64 arrays.

    def start_clock(self, int64_t clock, time, ndarray occupied):
        """Ids that were there before the first call count as seen just before it, so they do not expire at once."""
        cdef const uint8_t* taken = self.flags_in(occupied)
        cdef int64_t row
        self.state.clock, self.state.latest = clock, moment_of(time)
        for row in range(occupied.shape[0]):
            if taken[row]:
                self.seen[row] = in_call(self.state.latest, self.seen[row].order)
        self.state.search.next_row = self.room
        self.floors.fill(-INFINITY)

    def see(self, time, ndarray known_rows, ndarray new_rows):
        """Count a call at this time. It saw the ids of `known_rows`, and brought those of `new_rows`."""
        cdef const int64_t* rows = integers_in(known_rows, "rows")
        cdef int64_t i, count = cnp.PyArray_SIZE(known_rows)
        self.state.calls += 1
        cdef Moment now = in_call(moment_of(time), self.state.calls)
        self.state.latest = later_of(self.state.latest, now)
        for i in range(count):
            if i + 2 * AHEAD < count:
                prefetch_far(<uintptr_t>self.seen + rows[i + 2 * AHEAD] * sizeof(Moment))
            if 0 <= rows[i] < self.room:  # a late event must not make a row look older
                self.seen[rows[i]] = in_call(later_of(self.seen[rows[i]], now), self.state.calls)
        rows = integers_in(new_rows, "rows")
        cdef double* floors = <double*>data_of(self.floors)
        for i in range(cnp.PyArray_SIZE(new_rows)):
            if 0 <= rows[i] < self.room:
                self.seen[rows[i]] = now
                floors[rows[i] // BLOCK_ROWS] = min(floors[rows[i] // BLOCK_ROWS], now.time)

    def go_on_from(self, tuple search):
        self.state.search = Search(Moment(search[0], search[1]), search[2], search[3])

    def set_counts(self, ndarray id_array, ndarray count_array):
        """Set these ids' counts, or with None erase them."""
        cdef const int64_t* ids = integers_in(id_array, "ids")
        cdef int64_t i, size = cnp.PyArray_SIZE(id_array) if self.bucket_count else 0
        cdef const int64_t* counts = NULL
        if count_array is not None:
            counts = integers_in(count_array, "counts", len(id_array))
        for i in range(size):
            if i + AHEAD < size:
                prefetch_far(<uintptr_t>self.bucket_of(ids[i + AHEAD]))
            if counts == NULL:
                drop_count(self.bucket_of(ids[i]), ids[i])
            else:
                put_count(self.bucket_of(ids[i]), ids[i], <int32_t>counts[i])
