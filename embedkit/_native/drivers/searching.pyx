"""The driver for `top_k`. A score depends only on its row and its query, so work can be split anywhere.

A step is one kernel call, for a group of queries and a span of rows. Many queries are divided between the threads by
group. With few, the threads divide the spans instead, and each keeps heaps of its own until the results are sorted.

What a step costs depends on the scores, which no estimate foresees. So the threads watch the clock, and return to
Python after each turn, for it to act on Ctrl-C.
"""

import math

import numpy as np

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t, uint64_t
from numpy cimport ndarray
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from ..isa.selected cimport kernels_for
from ..runtime.arrays cimport RowBlock, data_of
from ..runtime.ranks cimport holds_row, row_of, score_of
from ..runtime.search_abi cimport (
    L2, MOST_SCREENED_DIM, SCORED_ROWS, SearchFunction, SearchKernels, TopK, score_scratch_bytes, screen_scratch,
)
from ..runtime.search_tuning cimport *
from ..runtime.threads cimport Part, Team, check_threads, run_parts, team_for
from .indexing cimport RowCodes
from .scoring cimport padded, queries_of

from ..isa import selected


cdef extern from * nogil:
    """
    #define take_next(counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)
    """
    int64_t take_next(int64_t* counter)

cnp.import_array()

cdef enum:  # the paths, in the order of search.probe.PATHS
    SCAN
    SCREEN
    CODES

cdef enum:
    SCATTERED_SPANS = 16  # at least, where their order is scattered
    SPANS_FOR_A_THREAD = 4  # at least, so that a thread that finishes early can take more
    ROWS_IN_A_STEP = 1 << 15
    # These keep a step under about a tenth of a second, even if every row enters the heaps.
    PRODUCTS_IN_A_STEP = 1 << 29
    SCORES_IN_A_STEP = 1 << 23
    SMALL_HEAP = 256  # ranks; entering a larger heap costs cache misses, up to LARGE_HEAP_COST times as much
    LARGE_HEAP_COST = 256
    RANKS_SORTED_AT_ONCE = 1 << 20
    TURN_NANOSECONDS = 40_000_000

MOST_ROWS = 1 << 32  # a rank has this many row numbers
cdef bint BYTE_DOT = selected.byte_dot is not None


cdef struct Worker:  # a thread's progress, which lasts from one turn to the next
    int64_t step
    int64_t last_step  # of the job in hand
    int64_t scored


cdef struct Searching:
    TopK task
    SearchFunction kernel
    int64_t query_count
    int64_t groups
    int64_t span_rows
    int64_t spans
    int64_t first_span
    int64_t span_stride  # from one step's span to the next, modulo `spans`
    bint own_heaps  # whether each worker has heaps of its own, and takes one step at a time instead of a whole group
    int64_t next_job
    Worker* workers


cdef inline int64_t divided_up(int64_t total, int64_t size) noexcept nogil:
    return (total + size - 1) // size


cdef inline int64_t clock_nanoseconds() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return <int64_t>now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef int64_t run_step(const Searching* call, const TopK* task, int64_t step, void* scratch) noexcept nogil:
    cdef int64_t group = step // call.spans
    cdef int64_t start = (call.first_span + step % call.spans * call.span_stride) % call.spans * call.span_rows
    cdef int64_t first = call.query_count * group // call.groups, last = call.query_count * (group + 1) // call.groups
    cdef int64_t stop = min(start + call.span_rows, task.table.count)
    return call.kernel(task, first, last, start, stop, scratch)


cdef int64_t take_turn(const void* context, Part part) noexcept nogil:
    """Returns 1 if the time ran out, 0 if the work did, or a kernel's negative status."""
    cdef Searching* call = <Searching*>context
    cdef Worker* worker = call.workers + part.index
    cdef TopK task = call.task
    cdef int64_t status, job_steps = 1 if call.own_heaps else call.spans
    cdef int64_t deadline = clock_nanoseconds() + TURN_NANOSECONDS
    if call.own_heaps:
        task.heaps += part.index * task.k
    while True:
        if worker.step == worker.last_step:
            worker.step = worker.last_step = take_next(&call.next_job) * job_steps
            if worker.step >= call.groups * call.spans:
                return 0
            worker.last_step += job_steps
        status = run_step(call, &task, worker.step, part.scratch)
        if status < 0:
            return status
        worker.step, worker.scored = worker.step + 1, worker.scored + status
        if clock_nanoseconds() > deadline:
            return 1


cdef int path_for(int64_t queries, int64_t rows, int64_t k, bint indexed, bint byte_dot) noexcept:
    cdef bint enough_rows = rows >= max(<int64_t>LEAST_ROWS_TO_SCREEN, k * LEAST_ROWS_TO_SCREEN_FOR_EACH_PLACE)
    cdef int64_t least_queries = LEAST_QUERIES_TO_SCREEN if byte_dot else LEAST_QUERIES_TO_SCREEN_WITHOUT_BYTE_DOT
    if not enough_rows:
        return SCAN
    if indexed:
        return SCREEN if queries >= LEAST_QUERIES_TO_RECODE else CODES
    return SCREEN if queries >= least_queries else SCAN


cdef void plan_spans(Searching* call, int threads) except *:
    cdef int64_t queries = divided_up(call.query_count, call.groups)
    cdef int64_t heap_cost = min(1 + call.task.k // SMALL_HEAP, <int64_t>LARGE_HEAP_COST)
    cdef int64_t scores = min(SCORES_IN_A_STEP // heap_cost, PRODUCTS_IN_A_STEP // call.task.table.dim)
    cdef int64_t rows = min(scores // queries, <int64_t>ROWS_IN_A_STEP)
    if call.own_heaps:
        rows = min(rows, call.task.table.count // (SPANS_FOR_A_THREAD * threads))
    # An index's rows come longest first. By distance, each would often beat all before it, so the spans are scattered.
    cdef bint scatter = call.task.index.planes != NULL and call.task.metric == L2
    if scatter:
        rows = min(rows, call.task.table.count // SCATTERED_SPANS)
    call.span_rows = max(1, rows // SCORED_ROWS) * SCORED_ROWS
    call.spans = divided_up(call.task.table.count, call.span_rows)
    call.first_span, call.span_stride = 0, 1
    if scatter:
        call.first_span, call.span_stride = call.spans // 2, call.spans * 5 // 8
        while math.gcd(call.span_stride, call.spans) != 1:
            call.span_stride += 1


cdef class BestRows:
    """The best k rows for each query, among the stretches of a table that have been searched so far.

    `excluded` is None, or private int64 arrays: each query's rows in rising order, and their offsets. `allowed` is
    None, or contiguous booleans of shape (table_rows,) or (queries, table_rows). `listed` is None, or the only rows
    to search, as distinct uint32. With that or with `codes`, the whole table must be one stretch.
    The last three arguments are those of a `search.probe.Probe`.
    """

    cdef Searching call
    cdef ndarray queries, allowed, listed, ranks
    cdef tuple excluded
    cdef RowCodes codes
    cdef Team team
    cdef int64_t scratch_bytes, places, rows_needed
    cdef readonly int64_t scored

    def __init__(
        self, ndarray queries not None, int64_t k, int metric, int64_t table_rows, tuple excluded, ndarray allowed,
        ndarray listed, threads, RowCodes codes, path=None, bint byte_dot=True, float bound_factor=1,
    ):
        cdef int64_t count = queries.shape[0], dim = queries.shape[1]
        cdef TopK* task = &self.call.task
        self.queries, self.excluded, self.allowed = padded(queries), excluded, allowed
        task.queries, task.k, task.metric = queries_of(self.queries), k, metric
        if excluded is not None:
            task.excluded = <const int64_t*>data_of(excluded[0])
            task.excluded_offsets = <const int64_t*>data_of(excluded[1])
        if allowed is not None and allowed.ndim == 2 and count > 1:
            task.allowed_by_query, task.allowed_stride = <const char*>data_of(allowed), table_rows
        else:
            task.allowed = <const char*>data_of(allowed)
        self.rows_needed = 0
        if listed is not None:
            table_rows, codes, self.rows_needed = len(listed), None, int(listed.max(initial=0)) + 1
        task.byte_dot, task.bound_factor = BYTE_DOT and byte_dot, bound_factor
        self.call.query_count = count
        if dim > MOST_SCREENED_DIM or (path == CODES and codes is None):
            path = SCAN
        elif path is None:
            path = path_for(count, table_rows, k, codes is not None, task.byte_dot)
        if path == CODES:
            if codes.count != table_rows:
                raise ValueError("the table has grown since its rows were coded")
            self.codes, task.index, listed, self.rows_needed = codes, codes.codes, codes.row_numbers, table_rows
        self.listed, task.listed, self.places = listed, <const uint32_t*>data_of(listed), table_rows
        self.share_work(path, table_rows, dim, check_threads(threads))
        task.heap_stride = k * (self.team.threads if self.call.own_heaps else 1)
        self.ranks = np.zeros((count, task.heap_stride), np.uint64)
        task.heaps = <uint64_t*>data_of(self.ranks)

    cdef void share_work(self, int path, int64_t rows, int64_t dim, int threads) noexcept:
        """Choose the kernel, the team and the groups of queries."""
        cdef Searching* call = &self.call
        cdef const SearchKernels* kernels = &kernels_for(dim).search
        cdef int64_t count = call.query_count, group = QUERIES_IN_A_SCAN, least_for_a_thread
        cdef double passes  # the cost, in scans for one query
        if path == SCAN:
            call.kernel, least_for_a_thread, passes = kernels.scan, QUERIES_FOR_A_SCANNING_THREAD, 1 + count / 3.0
        elif path == SCREEN:
            call.kernel, least_for_a_thread, passes = kernels.screen, QUERIES_FOR_A_SCREENING_THREAD, 3 + count / 12.0
            group = QUERIES_IN_A_SCREEN
        else:
            call.kernel, least_for_a_thread, passes = kernels.search_index, QUERIES_FOR_AN_INDEX_THREAD, count / 5.0
        self.team = team_for(threads, rows * (1 + dim / 24.0) * passes)
        self.team.parts = self.team.threads
        call.own_heaps = self.team.threads > 1 and count < least_for_a_thread * self.team.threads
        cdef int64_t sharers = 1 if call.own_heaps else self.team.threads
        group = min(group, PRODUCTS_IN_A_STEP // (SCORED_ROWS * dim), RANKS_IN_A_GROUP // max(call.task.k, 1))
        group = max(group, 1)
        call.groups = min(count, divided_up(count, group * sharers) * sharers)
        if path == SCAN:
            self.scratch_bytes = score_scratch_bytes(call.task.queries, True)
        else:
            self.scratch_bytes = screen_scratch(call.task.queries, min(group, count)).end

    def search(self, RowBlock stretch not None, int64_t first_row):
        if not cnp.PyArray_SIZE(self.ranks):
            return
        cdef Searching* call = &self.call
        call.task.table, call.task.first_row = stretch.rows, first_row
        if self.listed is not None:
            if first_row or stretch.rows.count < self.rows_needed:
                raise ValueError("the listed rows lie outside the table")
            call.task.table.count = self.places
        plan_spans(call, self.team.threads)
        cdef bytearray workers = bytearray(self.team.threads * sizeof(Worker))
        call.workers, call.next_job = <Worker*><char*>workers, 0
        while run_parts(take_turn, call, self.team, self.scratch_bytes):
            PyErr_CheckSignals()
        for thread in range(self.team.threads):
            self.scored += call.workers[thread].scored

    def results(self, int64_t places):
        """The rows and their scores, best first, in this many columns."""
        cdef int64_t count = self.call.query_count, k = self.call.task.k, stride = self.call.task.heap_stride
        cdef int64_t query, place, first = 0, last, at_once = 1 + RANKS_SORTED_AT_ONCE // max(places, stride)
        cdef ndarray rows = np.empty((count, places), np.int64), scores = np.empty((count, places), np.float32)
        cdef const uint64_t* ranks = self.call.task.heaps
        cdef int64_t* row_data = <int64_t*>data_of(rows)
        cdef float* score_data = <float*>data_of(scores)
        cdef uint64_t rank
        while first < count:
            last = min(first + at_once, count)
            self.ranks[first:last].sort()
            for query in range(first, last):
                for place in range(places):
                    rank = ranks[(query + 1) * stride - 1 - place] if place < k else 0
                    row_data[query * places + place] = row_of(rank) if holds_row(rank) else -1
                    score_data[query * places + place] = score_of(rank) if holds_row(rank) else -INFINITY
            PyErr_CheckSignals()
            first = last
        return rows, scores
