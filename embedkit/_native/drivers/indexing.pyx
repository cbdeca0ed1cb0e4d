"""The drivers of an index: measuring rows, ordering them by length, coding them, and coding them again."""

import numpy as np

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memcpy

from ..isa.selected cimport kernels_for
from ..runtime.abi cimport Rows
from ..runtime.arrays cimport RowBlock, aligned_empty, data_of, new_vector
from ..runtime.search_abi cimport MOST_SCREENED_DIM, PLANES, SCORED_ROWS, LengthRange, index_scratch_bytes, record_bytes
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for

cnp.import_array()

cdef enum:
    # Rows are ordered by their length's exponent and first nine bits. A finer order would not tighten any bound much.
    IGNORED_BITS = 14
    BUCKETS = 1 << (31 - IGNORED_BITS)
    ROWS_BETWEEN_SIGNALS = 1 << 20

MOST_CODED_DIM = MOST_SCREENED_DIM


cdef struct Building:
    Rows table
    float* lengths
    IndexCodes codes
    const uint32_t* rows  # to code, with a place for each
    const uint32_t* places  # NULL if the rows come in the order of their places
    int64_t count


cdef inline int64_t blocks_in(const Rows* table) noexcept nogil:
    return (table.count + SCORED_ROWS - 1) // SCORED_ROWS


cdef int64_t measure_part(const void* context, Part part) noexcept nogil:
    cdef const Building* call = <const Building*>context
    cdef int64_t first, last
    first, last = even_share(blocks_in(&call.table), part)
    return kernels_for(call.table.dim).search.find_lengths(&call.table, first, last, call.lengths, part.scratch)


cdef int64_t encode_part(const void* context, Part part) noexcept nogil:
    cdef const Building* call = <const Building*>context
    cdef uint32_t in_order[SCORED_ROWS]
    cdef int64_t i, first, last, number, start, status = 0
    first, last = even_share((call.count + SCORED_ROWS - 1) // SCORED_ROWS, part)
    for number in range(first, last):
        start = number * SCORED_ROWS
        for i in range(SCORED_ROWS):
            in_order[i] = <uint32_t>(start + i)
        status = status or kernels_for(call.table.dim).search.encode_index(
            &call.table, call.rows + start, call.places + start if call.places else <const uint32_t*>in_order,
            min(call.count - start, <int64_t>SCORED_ROWS), &call.codes, part.scratch,
        )
    return status


cdef Team team_for_blocks(const Rows* table, threads, double nanoseconds_a_value) except *:
    cdef Team team = team_for(check_threads(threads), table.count * (table.dim + 16) * nanoseconds_a_value)
    team.parts = min(team.parts, blocks_in(table))
    return team


cdef ndarray row_lengths(RowBlock table, threads):
    cdef ndarray out = new_vector(table.rows.count, cnp.NPY_FLOAT32)
    cdef Building call
    call.table, call.lengths = table.rows, <float*>data_of(out)
    run_parts(measure_part, &call, team_for_blocks(&call.table, threads, 0.2), index_scratch_bytes(call.table.dim))
    return out


cdef inline int64_t bucket_of(uint32_t length_bits) noexcept nogil:
    """The longest rows come first, and NaN before those."""
    return BUCKETS - 1 - (length_bits >> IGNORED_BITS) % BUCKETS


cdef int order_by_length(ndarray lengths, uint32_t* row_data) except -1:
    """Fill in the row at each place. Ctrl-C can stop this counting sort."""
    cdef int64_t row, place, start, count = lengths.shape[0]
    cdef ndarray starts = np.zeros(BUCKETS + 1, np.int64)
    cdef const uint32_t* bits = <const uint32_t*>data_of(lengths)
    cdef int64_t* next_places = <int64_t*>data_of(starts)
    for start in range(0, count, ROWS_BETWEEN_SIGNALS):
        with nogil:
            for row in range(start, min(start + ROWS_BETWEEN_SIGNALS, count)):
                next_places[bucket_of(bits[row]) + 1] += 1
        PyErr_CheckSignals()
    np.cumsum(starts, out=starts)
    for start in range(0, count, ROWS_BETWEEN_SIGNALS):
        with nogil:
            for row in range(start, min(start + ROWS_BETWEEN_SIGNALS, count)):
                place = next_places[bucket_of(bits[row])]
                next_places[bucket_of(bits[row])] = place + 1
                row_data[place] = row
        PyErr_CheckSignals()
    return 0


cdef class RowCodes:
    """Codes for the first `count` rows of a table that is at most MOST_CODED_DIM wide, with room for more.

    Each row has a place, and the longest come first. That order affects only speed, since each block's limits on its
    rows' lengths are measured from the rows themselves. So a row keeps its place when it changes, and new rows go last.
    """

    def __cinit__(self, int64_t room, int64_t dim):
        cdef int64_t blocks = (room + SCORED_ROWS - 1) // SCORED_ROWS
        self.dim, self.planes = dim, aligned_empty((PLANES, blocks * record_bytes(dim)), np.dtype(np.uint8))
        self.planes.fill(0)
        self.lengths = np.tile(np.float32([np.inf, 0, 0]), (blocks, 1))
        self.row_numbers = np.arange(room, dtype=np.uint32)
        self.codes = IndexCodes(
            planes=<char*>data_of(self.planes), plane_bytes=self.planes.shape[1],
            lengths=<LengthRange*>data_of(self.lengths),
        )

    @staticmethod
    def of(RowBlock table not None, threads):
        cdef RowCodes made = RowCodes(table.rows.count, table.rows.dim)
        order_by_length(row_lengths(table, threads), <uint32_t*>data_of(made.row_numbers))
        cdef Building call = Building(
            table=table.rows, lengths=NULL, codes=made.codes, rows=<const uint32_t*>data_of(made.row_numbers),
            places=NULL, count=table.rows.count,
        )
        run_parts(encode_part, &call, team_for_blocks(&call.table, threads, 2), index_scratch_bytes(made.dim))
        made.count = table.rows.count
        made.carry_lengths_back()
        return made

    def with_room(self, int64_t rows):
        """These codes if they have room for so many rows, and otherwise a copy that has, and half as many again."""
        if rows <= len(self.row_numbers):
            return self
        cdef RowCodes longer = RowCodes(min(max(rows, len(self.row_numbers) * 3 // 2), 2**32), self.dim)
        longer.planes[:, :self.planes.shape[1]], longer.count = self.planes, self.count
        longer.lengths[:len(self.lengths)], longer.row_numbers[:len(self.row_numbers)] = self.lengths, self.row_numbers
        return longer

    def recode(self, RowBlock table not None, rows):
        """Code these distinct rows again. They include those that the table has gained."""
        cdef ndarray own_rows = np.array(rows, np.uint32)
        if table.rows.dim != self.dim or not max(self.count, own_rows.max(initial=0) + 1) <= table.rows.count:
            raise ValueError("these are not the rows of the table that was coded")
        if self.places is None:  # an index that never changes does without them
            order = np.empty_like(self.row_numbers)
            order[self.row_numbers] = np.arange(len(order), dtype=np.uint32)
            self.places = order
        cdef ndarray places = self.places[own_rows]
        cdef Building call = Building(
            table=table.rows, lengths=NULL, codes=self.codes, rows=<const uint32_t*>data_of(own_rows),
            places=<const uint32_t*>data_of(places), count=len(own_rows),
        )
        # One thread, because any two of the rows may share a block.
        run_parts(encode_part, &call, Team(threads=1, parts=1, interruptible=False), index_scratch_bytes(self.dim))
        self.count = min(table.rows.count, len(self.row_numbers))
        self.carry_lengths_back()

    cdef void carry_lengths_back(self) noexcept:
        cdef float longest = 0
        cdef int64_t block
        for block in range(self.lengths.shape[0] - 1, -1, -1):
            longest = max(longest, self.codes.lengths[block].longest)
            self.codes.lengths[block].longest_onward = longest

    @property
    def nbytes(self):
        arrays = self.planes, self.lengths, self.row_numbers, self.places
        return sum([array.nbytes for array in arrays if array is not None])


@cython.final
cdef class StaleRows:
    """The rows whose codes are out of date, each once. A commit adds to them, while a search may be taking them."""

    cdef ndarray flags, queue
    cdef int64_t queued
    cdef ndarray taken  # from the queue, and not yet reported as `done`

    def __cinit__(self):
        self.flags, self.queue, self.taken = np.zeros(0, np.uint8), np.zeros(0, np.uint32), np.zeros(0, np.uint32)

    @cython.critical_section
    def __len__(self):
        return self.queued + self.taken.shape[0]

    def make_room(self, int64_t rows):
        """Before a commit, since `add` must not fail."""
        if rows <= self.flags.shape[0]:
            return
        cdef ndarray flags = np.zeros(rows + rows // 2, np.uint8), queue = np.zeros(rows + rows // 2, np.uint32)
        with cython.critical_section(self):
            memcpy(data_of(flags), data_of(self.flags), self.flags.shape[0])
            memcpy(data_of(queue), data_of(self.queue), 4 * self.queued)
            self.flags, self.queue = flags, queue

    @cython.critical_section
    def add(self, ndarray rows not None):
        """An action. `rows` are contiguous int64."""
        cdef uint8_t* flags = <uint8_t*>data_of(self.flags)
        cdef int64_t i, row
        for i in range(rows.shape[0]):
            row = (<const int64_t*>data_of(rows))[i]
            if 0 <= row < self.flags.shape[0] and not flags[row]:
                flags[row], (<uint32_t*>data_of(self.queue))[self.queued] = 1, <uint32_t>row
                self.queued += 1

    def take(self, int64_t most):
        """Up to this many, which are given again until `done` is called. One that changes meanwhile is queued anew."""
        cdef ndarray rows = new_vector(min(most, self.queued), cnp.NPY_UINT32)
        cdef int64_t i
        with cython.critical_section(self):
            if not self.taken.shape[0]:
                self.queued, self.taken = self.queued - rows.shape[0], rows
                memcpy(data_of(rows), <uint32_t*>data_of(self.queue) + self.queued, 4 * rows.shape[0])
                for i in range(rows.shape[0]):
                    (<uint8_t*>data_of(self.flags))[(<uint32_t*>data_of(rows))[i]] = 0
            return self.taken

    def done(self):
        cdef ndarray nothing = new_vector(0, cnp.NPY_UINT32)
        with cython.critical_section(self):
            self.taken = nothing
