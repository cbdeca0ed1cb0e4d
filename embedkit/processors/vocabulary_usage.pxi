# When each row was last seen, and how often each id without a row has been seen.
#
# Counts are kept beside their exact ids, in buckets of one cache line. A bucket is ordered from the most recent
# sighting to the least, and a newcomer pushes the last one out, which is how counts fade.

cdef enum:
    WAYS = 5
    CALL_BITS = 48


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
    int64_t has_clock  # whether any call has given a time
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
    """The state of an `Admissions`, in three int64 arrays. No value in them can lead outside them."""

    cdef readonly ndarray last_seen, counts, progress
    cdef ndarray marks  # a bit for each row, which is clear between calls
    cdef Moment* seen
    cdef Bucket* buckets
    cdef Progress* state
    cdef int64_t capacity, bucket_count

    def __cinit__(self, ndarray last_seen not None, ndarray counts not None):
        self.capacity, self.bucket_count = len(last_seen), len(counts)
        self.seen = <Moment*>checked_data(last_seen, cnp.NPY_INT64, 2 * self.capacity, "last_seen", True)
        self.buckets = <Bucket*>checked_data(counts, cnp.NPY_INT64, 8 * self.bucket_count, "counts", True)
        self.last_seen, self.counts, self.progress = last_seen, counts, np.zeros(sizeof(Progress) // 8, np.int64)
        self.marks = np.zeros(self.capacity // 8 + 1, np.uint8)
        self.state = <Progress*>data_of(self.progress)
        self.state.search.next_row = self.capacity

    cdef inline Bucket* bucket_of(self, int64_t id) noexcept:
        return self.buckets + ((scatter(id) >> 32) * <uint64_t>self.bucket_count >> 32)

    cdef inline void forget_count(self, int64_t id) noexcept:
        if self.bucket_count:
            drop_count(self.bucket_of(id), id)

    @property
    def search(self):
        """The pass over the oldest rows, as (time, order, last tie, next row)."""
        cdef Search search = self.state.search
        return search.cut.time, search.cut.order, search.last_tie, search.next_row

    def shift_times(self, double change, ndarray occupied):
        """Add `change` to every time, which keeps the rows' order and their ages."""
        cdef const uint8_t* taken = <const uint8_t*>checked_data(occupied, cnp.NPY_UINT8, self.capacity, "occupied")
        cdef int64_t row
        for row in range(self.capacity):
            if taken[row]:
                self.seen[row].time += change
        self.state.latest.time += change
        self.state.search.cut.time += change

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

    def victims(self, tuple search, int64_t wanted, ndarray spared, ndarray occupied):
        """Up to `wanted` more rows of a pass, leaving out the `spared` rows, and the pass as it then stands."""
        cdef Moment cut = Moment(search[0], search[1])
        cdef int64_t i, found = 0, last_tie = search[2], row = max(<int64_t>search[3], 0)
        cdef const int64_t* kept = integers_in(spared, "spared")
        cdef const uint8_t* taken = <const uint8_t*>checked_data(occupied, cnp.NPY_UINT8, self.capacity, "occupied")
        cdef uint8_t* marks = <uint8_t*>data_of(self.marks)
        cdef ndarray result = new_vector(wanted, cnp.NPY_INT64)
        cdef int64_t* rows = <int64_t*>data_of(result)
        cdef Moment seen
        for i in range(cnp.PyArray_SIZE(spared)):
            if 0 <= kept[i] < self.capacity:
                marks[kept[i] >> 3] |= 1 << (kept[i] & 7)
        while found < wanted and row < self.capacity:
            seen, rows[found] = self.seen[row], row
            # Without branches, because one row in four passes and nothing predicts which.
            found += (
                ((seen.time < cut.time) | ((seen.time == cut.time) & (seen.order < cut.order + (row <= last_tie))))
                & (taken[row] != 0)
                & (marks[row >> 3] >> (row & 7) & 1 == 0)
            )
            row += 1
        for i in range(cnp.PyArray_SIZE(spared)):
            if 0 <= kept[i] < self.capacity:
                marks[kept[i] >> 3] = 0
        return result[:found], (cut.time, cut.order, last_tie, row)

    def seen_before(self, time, ndarray occupied):
        """The occupied rows that were last seen before `time`."""
        cdef Moment limit = moment_of(time)
        cdef const uint8_t* taken = <const uint8_t*>checked_data(occupied, cnp.NPY_UINT8, self.capacity, "occupied")
        cdef ndarray mask = np.zeros(self.capacity, np.bool_)
        cdef uint8_t* is_old = <uint8_t*>data_of(mask)
        cdef int64_t row
        if self.state.has_clock:
            for row in range(self.capacity):
                is_old[row] = taken[row] != 0 and is_before(self.seen[row], limit)
        return np.flatnonzero(mask)


def tally_unknown(ndarray ids, ndarray rows, ndarray counted):
    """Group the ids whose rows are negative. `counted` says, for each id, whether it is a sighting; None means all.

    Returns their positions, the place of each among the distinct ones, the distinct ids in order of appearance,
    and the number of sightings of each.
    """
    cdef const int64_t* bits = integers_in(ids, "ids")
    cdef int64_t i, missing = 0, distinct = 0, size = cnp.PyArray_SIZE(ids)
    cdef const int64_t* known = <const int64_t*>checked_data(rows, cnp.NPY_INT64, size, "rows")
    cdef const uint8_t* counts = NULL
    if counted is not None:
        counts = <const uint8_t*>checked_data(counted, cnp.NPY_BOOL, size, "counted")
    cdef ndarray position_array = new_vector(size, cnp.NPY_INT64)
    cdef int64_t* positions = <int64_t*>data_of(position_array)
    for i in range(size):
        positions[missing] = i
        missing += known[i] < 0
    cdef ndarray place_array = new_vector(missing, cnp.NPY_INT64), id_array = new_vector(missing, cnp.NPY_INT64)
    cdef ndarray sighting_array = new_vector(missing, cnp.NPY_INT64)
    cdef int64_t* places = <int64_t*>data_of(place_array)
    cdef int64_t* unknown = <int64_t*>data_of(id_array)
    cdef int64_t* sightings = <int64_t*>data_of(sighting_array)
    cdef IdMap met = id_map.empty(2 * missing)
    cdef Slot* slot
    for i in range(missing):
        if i + AHEAD < missing:
            prefetch_far(<uintptr_t>first_slot(met.table, bits[positions[i + AHEAD]]))
        slot = find_slot(met.table, bits[positions[i]], MOST_PROBES)
        if slot == NULL:
            raise ValueError(f"{MOST_PROBES} of these ids fall in one place of the hash table")
        if slot.row < 0:
            slot[0] = Slot(id=bits[positions[i]], row=distinct)
            unknown[distinct], sightings[distinct] = slot.id, 0
            distinct += 1
        places[i] = slot.row
        sightings[slot.row] += counts == NULL or counts[positions[i]] != 0
    return position_array[:missing], place_array, id_array[:distinct], sighting_array[:distinct]
