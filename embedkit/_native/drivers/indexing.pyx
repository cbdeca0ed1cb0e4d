"""The drivers that build an `Index`: measuring rows, ordering them by length, and coding them."""

import numpy as np

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint32_t

from ..isa.selected cimport kernels_for
from ..runtime.abi cimport Rows
from ..runtime.arrays cimport RowBlock, aligned_empty, data_of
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


cdef inline int64_t blocks_in(const Rows* table) noexcept nogil:
    return (table.count + SCORED_ROWS - 1) // SCORED_ROWS


cdef int64_t measure_part(const void* context, Part part) noexcept nogil:
    cdef const Building* call = <const Building*>context
    cdef int64_t first, last
    first, last = even_share(blocks_in(&call.table), part)
    return kernels_for(call.table.dim).search.find_lengths(&call.table, first, last, call.lengths, part.scratch)


cdef int64_t encode_part(const void* context, Part part) noexcept nogil:
    cdef const Building* call = <const Building*>context
    cdef int64_t first, last
    first, last = even_share(blocks_in(&call.table), part)
    return kernels_for(call.table.dim).search.encode_index(&call.table, first, last, &call.codes, part.scratch)


cdef Team team_for_blocks(const Rows* table, threads, double nanoseconds_a_value) except *:
    cdef Team team = team_for(check_threads(threads), table.count * (table.dim + 16) * nanoseconds_a_value)
    team.parts = min(team.parts, blocks_in(table))
    return team


def row_lengths(RowBlock table not None, ndarray out not None, threads):
    """Fill `out`, a contiguous float32 for each row."""
    cdef Building call
    call.table, call.lengths = table.rows, <float*>data_of(out)
    run_parts(measure_part, &call, team_for_blocks(&call.table, threads, 0.2), index_scratch_bytes(call.table.dim))


cdef inline int64_t bucket_of(uint32_t length_bits) noexcept nogil:
    """The longest rows come first, and NaN before those."""
    return BUCKETS - 1 - (length_bits >> IGNORED_BITS) % BUCKETS


def order_by_length(ndarray lengths not None):
    """Each row's place in the order, and the row at each place, as uint32. Ctrl-C can stop this counting sort."""
    cdef int64_t row, place, start, count = lengths.shape[0]
    cdef ndarray starts = np.zeros(BUCKETS + 1, np.int64)
    cdef ndarray places = np.empty(count, np.uint32), rows = np.empty(count, np.uint32)
    cdef const uint32_t* bits = <const uint32_t*>data_of(lengths)
    cdef int64_t* next_places = <int64_t*>data_of(starts)
    cdef uint32_t* place_data = <uint32_t*>data_of(places)
    cdef uint32_t* row_data = <uint32_t*>data_of(rows)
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
                place_data[row], row_data[place] = place, row
        PyErr_CheckSignals()
    return places, rows


cdef class RowCodes:
    """The codes of a table that will not change, at most MOST_CODED_DIM wide. `row_numbers` names each of its rows.

    The order of the rows affects only speed: the limits on their lengths are measured here, from the rows themselves.
    """

    def __init__(self, RowBlock table not None, ndarray row_numbers not None, threads):
        cdef Building call
        call.table = table.rows
        cdef int64_t block, blocks = blocks_in(&call.table)
        self.planes = aligned_empty((PLANES, blocks * record_bytes(call.table.dim)), np.dtype(np.uint8))
        self.planes[:, -record_bytes(call.table.dim):] = 0  # the last block may not be full
        self.lengths, self.row_numbers = np.empty((blocks, 2), np.float32), row_numbers
        self.codes = call.codes = IndexCodes(
            planes=<char*>data_of(self.planes), plane_bytes=self.planes.shape[1],
            lengths=<LengthRange*>data_of(self.lengths), row_numbers=<const uint32_t*>data_of(row_numbers),
        )
        run_parts(encode_part, &call, team_for_blocks(&call.table, threads, 2), index_scratch_bytes(call.table.dim))
        cdef LengthRange* lengths = self.codes.lengths
        for block in range(blocks - 1, 0, -1):
            lengths[block - 1].longest = max(lengths[block - 1].longest, lengths[block].longest)

    @property
    def nbytes(self):
        return self.planes.nbytes + self.lengths.nbytes + self.row_numbers.nbytes
