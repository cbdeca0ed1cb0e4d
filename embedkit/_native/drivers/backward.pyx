"""The driver for backward passes: `collect` checks and sorts a batch's terms, and `apply` updates the rows.

Threads collect whole tables, the one with the most ids first. They update ranges of distinct rows of about equal cost.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport sqrt
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t
from numpy cimport ndarray

from ..isa.selected cimport kernels
from ..runtime.abi cimport CACHE_LINE
from ..runtime.training_abi cimport (
    TERMS_AHEAD, Gradient, Term, Update, Use, backward_scratch_bytes, source_count, source_pitch,
)
from ..runtime.arrays cimport KeyedBags, aligned_empty, data_of, rows_of
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for
from ..runtime.traits cimport FLOAT32
from .lookup cimport describe

import numpy as np

from . import descriptors

cnp.import_array()

cdef enum:
    ROW_COST = 8  # updating a row takes about as long as adding this many terms
    NANOSECONDS_PER_TERM = 6
    PARTS_PER_THREAD = 16  # some rows are in cache and some are not, so costs are rough


cdef struct Table:
    Gradient gradient
    Update update
    bint skipped  # by the update that is running
    int64_t index  # in the caller's list
    int64_t cost_before  # of updating the tables before this one


cdef struct Tables:
    Table* tables
    int64_t count
    int64_t cost  # of updating them all


cdef int64_t collect_part(const void* context, Part part) noexcept nogil:
    return kernels.training.collect(&(<const Tables*>context).tables[part.index].gradient, part.scratch)


cdef inline int64_t cost_of_rows(const Gradient* gradient, int64_t rows) noexcept nogil:
    return (gradient.starts[rows] + ROW_COST * rows) * (source_pitch(gradient.table.dim) // 16) if rows else 0


cdef int64_t rows_within(const Gradient* gradient, int64_t cost) noexcept nogil:
    """The first distinct row before which this much has been spent."""
    cdef int64_t middle, low = 0, high = gradient.row_count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if cost_of_rows(gradient, middle) < cost else (low, middle)
    return low


cdef int64_t update_part(const void* context, Part part) noexcept nogil:
    cdef const Tables* call = <const Tables*>context
    cdef const Table* table
    cdef int64_t begin, end, index, first, last, status
    begin, end = even_share(call.cost, part)
    for index in range(call.count):
        table = call.tables + index
        if table.skipped:
            continue
        first = rows_within(&table.gradient, begin - table.cost_before)
        last = rows_within(&table.gradient, end - table.cost_before)
        if first >= last:
            continue
        status = kernels.training.update(&table.gradient, &table.update, first, last, part.scratch)
        if status < 0:
            return status
    return 0


cdef int describe_use(Use* described, use, bint skip_bad_ids) except -1:
    cdef ndarray grad = use.grad, weight_grads = use.weight_grads
    cdef KeyedBags batch = use.batch
    described.feature = describe(use.feature, skip_bad_ids)
    batch.bags(use.key, &described.bags)
    described.grad = rows_of(grad, FLOAT32, grad.shape[1])
    described.weight_grads = <float*>data_of(weight_grads)
    if (
        grad.shape[0] != batch.size or described.feature.column + described.feature.table.dim > grad.shape[1]
        or (weight_grads is not None and weight_grads.shape[0] != described.bags.end - described.bags.begin)
    ):
        raise ValueError("a gradient does not fit its bags")
    return 0


cdef Update describe_update(update) except *:
    cdef Update described
    cdef int which
    described.rule = descriptors.RULES.index(update.rule)
    described.rate, described.keep, described.eps, described.noise = update.rate, update.keep, update.eps, update.noise
    described.rows = <int64_t*>data_of(update.rows)
    for which in range(2):
        described.betas[which], described.one_minus_betas[which] = update.betas[which], 1 - update.betas[which]
        described.state[which] = <float*>data_of(update.state[which]) if which < len(update.state) else NULL
    return described


cdef inline int64_t whole_lines(int64_t size) noexcept:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef class Backward:
    """Holds one batch's gradient between the two calls, in memory that the next batch reuses. Not for two threads."""

    cdef Tables call
    cdef Use* uses
    cdef list described  # keeps alive what `uses` points into
    cdef readonly ndarray memory
    cdef int threads
    cdef int64_t widest
    cdef bint collected

    def __init__(self, threads):
        self.threads = check_threads(threads)
        self.memory = np.empty(0, np.uint8)

    def __dealloc__(self):
        PyMem_Free(self.call.tables)
        PyMem_Free(self.uses)

    cdef int describe_tables(self, list tables, bint skip_bad_ids) except -1:
        cdef Use* use
        cdef Gradient* gradient
        cdef Py_ssize_t index
        PyMem_Free(self.call.tables)
        PyMem_Free(self.uses)
        self.call.tables, self.call.count = <Table*>PyMem_Calloc(2 * len(tables), sizeof(Table)), len(tables)
        self.uses = use = <Use*>PyMem_Calloc(sum([len(table.uses) for table in tables]), sizeof(Use))
        if self.call.tables == NULL or self.uses == NULL:
            raise MemoryError
        cdef Table* unsorted = self.call.tables + len(tables)
        for index, table in enumerate(tables):
            gradient, unsorted[index].index = &unsorted[index].gradient, index
            gradient.uses, gradient.use_count, gradient.wanted = use, len(table.uses), table.wanted
            gradient.fixed = <const uint8_t*>data_of(table.fixed)
            for given in table.uses:
                describe_use(use, given, skip_bad_ids)
                gradient.table = use.feature.table
                gradient.term_count += use.bags.end - use.bags.begin
                use += 1
        order = sorted([(-unsorted[index].gradient.term_count, index) for index in range(len(tables))])
        for index in range(len(tables)):
            self.call.tables[index] = unsorted[<Py_ssize_t>order[index][1]]
        return 0

    cdef int64_t lay_out(self) except -1:
        """Point each table into `memory`, and return how many bytes that takes, whether or not it has them."""
        cdef char* memory = <char*>data_of(self.memory)
        cdef int64_t index, use, sources, term_bytes, size = 0
        cdef Gradient* gradient
        self.widest = 0
        for index in range(self.call.count):
            gradient, sources = &self.call.tables[index].gradient, 0
            for use in range(gradient.use_count):
                sources += source_count(gradient.uses + use)
            if max(gradient.table.count, gradient.term_count, sources) >= UINT32_MAX:
                raise ValueError("a backward pass takes tables of under 2**32 rows, and under 2**32 ids for each")
            term_bytes = whole_lines((gradient.term_count + TERMS_AHEAD) * sizeof(Term))
            gradient.terms, gradient.spare = <Term*>(memory + size), <Term*>(memory + size + term_bytes)
            gradient.sources = <float*>(memory + size + 2 * term_bytes)
            size += 2 * term_bytes + 4 * sources * source_pitch(gradient.table.dim)
            self.widest = max(self.widest, gradient.table.dim)
        return size

    def collect(self, list tables not None, bint skip_bad_ids):
        """Each table's number of distinct rows; or None for a bad id or offset, or a gradient that is not finite."""
        self.collected, self.described = False, tables
        self.describe_tables(tables, skip_bad_ids)
        cdef int64_t index, size = self.lay_out()
        if size > self.memory.shape[0]:
            self.memory = aligned_empty((size + size // 8,), self.memory.dtype)
            self.lay_out()
        cdef Team team = team_for(self.threads, size / 8.0)
        team.threads, team.parts = <int>max(1, min(<int64_t>team.threads, self.call.count)), self.call.count
        if run_parts(collect_part, &self.call, team, backward_scratch_bytes(self.widest)) < 0:
            return None
        self.collected, counts = True, [0] * len(tables)
        for index in range(self.call.count):
            counts[self.call.tables[index].index] = self.call.tables[index].gradient.row_count
        return counts

    def largest_sum(self):
        """A bound on every value of the collected gradients that were wanted."""
        cdef const Gradient* gradient
        cdef double largest = 0
        cdef int64_t index
        for index in range(self.call.count):
            gradient = &self.call.tables[index].gradient
            if gradient.row_count and gradient.largest_weight:
                largest = max(largest, sqrt(gradient.largest_square) * gradient.largest_weight * gradient.term_count)
        return largest

    def apply(self, list updates not None):
        """Run a `TableUpdate`, or for None nothing, on each table's gradient. Ctrl-C does not interrupt it."""
        cdef Table* table
        cdef int64_t index
        if not self.collected:
            raise ValueError("there is no collected gradient to apply")
        self.call.cost = 0
        for index in range(self.call.count):
            table = self.call.tables + index
            table.cost_before, table.skipped = self.call.cost, updates[table.index] is None
            if not table.skipped:
                self.call.cost += cost_of_rows(&table.gradient, table.gradient.row_count)
                table.update = describe_update(updates[table.index])
        cdef Team team = team_for(self.threads, self.call.cost * (NANOSECONDS_PER_TERM / 4.0))
        team.parts, team.interruptible = 1 if team.parts == 1 else team.threads * PARTS_PER_THREAD, False
        run_parts(update_part, &self.call, team, backward_scratch_bytes(self.widest))

    def release(self):
        """Let go of the batches and gradients that were collected."""
        self.collected, self.described = False, None


def run_together(list actions not None):
    """Call each action. Python runs signal handlers only between bytecodes, so Ctrl-C cannot part compiled actions."""
    for action in actions:
        action()
