"""The driver for backward passes: `collect` checks and sorts a batch's terms, and `apply` updates the rows.

Threads collect whole tables, the one with the most ids first, and share a table that is too large for one of them
(backward_split.pxi). They update stretches of distinct rows of about equal cost.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.math cimport sqrt
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from numpy cimport ndarray

from ..isa.selected cimport kernels
from ..runtime.abi cimport CACHE_LINE, bag_stop, id_at
from ..runtime.training_abi cimport (
    TERMS_AHEAD, Gradient, Term, Update, Use, backward_scratch_bytes, source_count, source_pitch,
)
from ..runtime.arrays cimport KeyedBags, aligned_empty, data_of, new_vector, rows_of
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for
from ..runtime.traits cimport FLOAT32
from .lookup cimport describe

import numpy as np

from ..runtime.pages import HUGE_PAGE, zeros_on_huge_pages
from .descriptors import RULES

cnp.import_array()

cdef enum:
    ROW_COST = 8  # updating a row takes about as long as adding this many terms
    NANOSECONDS_PER_TERM = 6
    BYTES_PER_NANOSECOND = 8  # that collecting writes
    PARTS_PER_THREAD = 16  # some rows are in cache and some are not, so costs are rough

include "backward_split.pxi"


cdef struct Table:
    Gradient gradient
    Split* split  # NULL if one thread collects all of it
    Gradient* ranges  # its sorted terms, by rising row: `gradient` itself, or the ranges of `split`
    int range_count
    Update update
    bint skipped  # by the update that is running
    int64_t index  # in the caller's list
    int64_t source_count


cdef struct Tables:
    Table* tables
    int64_t count
    int64_t cost  # of updating them all
    Piece* pieces  # of all the tables that are split
    int64_t piece_count
    Split* splits
    int64_t split_count
    int most_ranges  # that any of the splits has


cdef int64_t collect_part(const void* context, Part part) noexcept nogil:
    """Whole tables come first. The pieces are small, so they even out the threads' work at the end."""
    cdef const Tables* call = <const Tables*>context
    if part.index >= call.count:
        return collect_piece(call.pieces + part.index - call.count, part.scratch)
    cdef Table* table = call.tables + part.index
    if table.split != NULL:
        return 0
    cdef int64_t status = kernels.training.collect(&table.gradient, part.scratch)
    if status == 0 and table.gradient.wanted:
        kernels.training.sort(&table.gradient)
    return status


cdef int64_t sort_part(const void* context, Part part) noexcept nogil:
    cdef const Tables* call = <const Tables*>context
    cdef Split* split = call.splits + part.index // call.most_ranges
    if split.whole.wanted and part.index % call.most_ranges < split.range_count:
        sort_range(split, <int>(part.index % call.most_ranges))
    return 0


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
    cdef const Gradient* gradient
    cdef int64_t begin, end, index, which, first, last, status, spent = 0
    begin, end = even_share(call.cost, part)
    for index in range(call.count):
        table = call.tables + index
        if table.skipped:
            continue
        for which in range(table.range_count):
            gradient = table.ranges + which
            first, last = rows_within(gradient, begin - spent), rows_within(gradient, end - spent)
            spent += cost_of_rows(gradient, gradient.row_count)
            if first >= last:
                continue
            status = kernels.training.update(gradient, &table.update, first, last, part.scratch)
            if status < 0:
                return status
    return 0


cdef int describe_use(Use* described, use, bint skip_bad_ids) except -1:
    cdef ndarray grad, weight_grads
    cdef KeyedBags batch
    feature, batch, key, grad, weight_grads = use
    described.feature = describe(feature, skip_bad_ids)
    batch.bags(key, &described.bags)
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
    rule, state, described.noise, rows = update
    name, _, described.rate, described.keep, described.eps, betas, described.l2 = rule
    described.rule, described.rows = RULES.index(name), <int64_t*>data_of(rows)
    for which in range(2):
        described.betas[which], described.one_minus_betas[which] = betas[which], 1 - <double>betas[which]
        described.state[which] = <float*>data_of(state[which]) if which < len(state) else NULL
    return described


cdef void* zeroed(size_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Calloc(count, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef inline double largest_term(const Gradient* gradient) noexcept:
    return sqrt(gradient.largest_square) * gradient.largest_weight


cdef inline int64_t whole_lines(int64_t size) noexcept:
    return (size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE


cdef inline int64_t bytes_written(const Table* table) noexcept:
    """By collecting and sorting a table, which takes time in proportion."""
    cdef const Gradient* gradient = &table.gradient
    return 2 * gradient.term_count * sizeof(Term) + 4 * table.source_count * source_pitch(gradient.table.dim)


cdef class Backward:
    """Holds one batch's gradient between the two calls, in memory that the next batch reuses. Not for two threads."""

    cdef Tables call
    cdef Use* uses
    cdef list described  # keeps alive what `uses` points into
    cdef readonly ndarray memory
    cdef int threads
    cdef int64_t widest
    cdef int64_t batch_count  # that it has been given
    cdef double largest
    cdef bint collected

    def __init__(self, threads):
        self.threads = check_threads(threads)
        self.memory = np.empty(0, np.uint8)

    def __dealloc__(self):
        PyMem_Free(self.call.tables)
        PyMem_Free(self.call.pieces)
        PyMem_Free(self.call.splits)
        PyMem_Free(self.uses)

    cdef int describe_tables(self, list tables, bint skip_bad_ids) except -1:
        cdef Use* use
        cdef Gradient* gradient
        cdef Py_ssize_t index
        PyMem_Free(self.call.tables)
        PyMem_Free(self.uses)
        self.call.tables, self.call.count = <Table*>PyMem_Calloc(2 * len(tables), sizeof(Table)), len(tables)
        self.uses = use = <Use*>PyMem_Calloc(sum([len(table[0]) for table in tables]), sizeof(Use))
        if self.call.tables == NULL or self.uses == NULL:
            raise MemoryError
        cdef Table* unsorted = self.call.tables + len(tables)
        for index, (uses, wanted, fixed) in enumerate(tables):
            gradient, unsorted[index].index = &unsorted[index].gradient, index
            gradient.uses, gradient.use_count, gradient.wanted = use, len(uses), wanted
            gradient.fixed = <const uint8_t*>data_of(fixed)
            for given in uses:
                describe_use(use, given, skip_bad_ids)
                gradient.table = use.feature.table
                gradient.term_count += use.bags.end - use.bags.begin
                unsorted[index].source_count += source_count(use)
                use += 1
            if max(gradient.table.count, gradient.term_count, unsorted[index].source_count) >= UINT32_MAX:
                raise ValueError("a backward pass takes tables of under 2**32 rows, and under 2**32 ids for each")
        order = sorted([(-unsorted[index].gradient.term_count, index) for index in range(len(tables))])
        for index in range(len(tables)):
            self.call.tables[index] = unsorted[<Py_ssize_t>order[index][1]]
            self.call.tables[index].ranges, self.call.tables[index].range_count = &self.call.tables[index].gradient, 1
        return 0

    cdef int choose_splits(self, int64_t total_bytes, int threads) except -1:
        """Split each table that is clearly more than one thread's share. Fewer than `threads` tables can be."""
        cdef Table* table
        cdef Split* split
        cdef int64_t index, most_pieces = 0
        PyMem_Free(self.call.splits)
        PyMem_Free(self.call.pieces)
        self.call.pieces, self.call.splits = NULL, NULL
        self.call.piece_count = self.call.split_count = self.call.most_ranges = 0
        for index in range(self.call.count):
            table = self.call.tables + index
            if 4 * threads * bytes_written(table) <= 5 * total_bytes:
                continue
            if self.call.splits == NULL:
                self.call.splits = <Split*>zeroed(threads, sizeof(Split))
            table.split = split = self.call.splits + self.call.split_count
            plan_split(split, &table.gradient, self.threads or threads)
            table.ranges, table.range_count = split.ranges, split.range_count
            self.call.split_count += 1
            self.call.most_ranges = max(self.call.most_ranges, split.range_count)
            most_pieces += split.wanted_pieces + table.gradient.use_count
        if most_pieces:
            self.call.pieces = <Piece*>zeroed(most_pieces, sizeof(Piece))
        return 0

    cdef int64_t lay_out(self) noexcept:
        """Point each table into `memory`, and return how many bytes that takes, whether or not it has them."""
        cdef char* memory = <char*>data_of(self.memory)
        cdef int64_t index, term_bytes, spare_bytes, size = 0
        cdef Table* table
        cdef Gradient* gradient
        self.widest = 0
        for index in range(self.call.count):
            table = self.call.tables + index
            gradient = &table.gradient
            term_bytes = spare_bytes = whole_lines((gradient.term_count + TERMS_AHEAD) * sizeof(Term))
            if table.range_count > 1:
                spare_bytes = whole_lines(terms_in_ranges(table.split) * sizeof(Term))
            gradient.terms, gradient.spare = <Term*>(memory + size), <Term*>(memory + size + term_bytes)
            gradient.sources = <float*>(memory + size + term_bytes + spare_bytes)
            size += term_bytes + spare_bytes + 4 * table.source_count * source_pitch(gradient.table.dim)
            self.widest = max(self.widest, gradient.table.dim)
        return size

    cdef int make_room(self) except -1:
        """Huge pages are slower to get than what malloc has at hand, so they wait until a second batch comes."""
        cdef int64_t size = self.lay_out()
        self.batch_count += 1
        if size > self.memory.shape[0] or (self.batch_count == 2 and size >= HUGE_PAGE):
            shape, dtype = (max(size + size // 8, self.memory.shape[0]),), self.memory.dtype
            self.memory = aligned_empty(shape, dtype) if self.batch_count == 1 else zeros_on_huge_pages(shape, dtype)
            self.lay_out()
        return 0

    cdef bint run_collection(self, Team team) except -1:
        """Collect and sort every table. Returns False for bad input."""
        cdef int64_t index
        cdef int threads = team.threads
        for index in range(self.call.split_count):
            if not cut_into_pieces(self.call.splits + index, self.call.pieces + self.call.piece_count):
                return False
            self.call.piece_count += self.call.splits[index].piece_count
        team.parts = self.call.count + self.call.piece_count
        team.threads = <int>max(1, min(<int64_t>threads, team.parts))
        if run_parts(collect_part, &self.call, team, backward_scratch_bytes(self.widest)) < 0:
            return False
        if self.call.split_count:
            for index in range(self.call.split_count):
                place_ranges(self.call.splits + index)
            team.parts = self.call.split_count * self.call.most_ranges
            team.threads = <int>min(<int64_t>threads, team.parts)
            run_parts(sort_part, &self.call, team, 0)
            for index in range(self.call.split_count):
                number_rows(self.call.splits + index)
        return True

    def collect(self, list tables not None, bint skip_bad_ids):
        """Each table's number of distinct rows; or None for a bad id or offset, or a gradient that is not finite."""
        self.collected, self.described = False, tables
        self.describe_tables(tables, skip_bad_ids)
        cdef int64_t index, total_bytes = 0
        for index in range(self.call.count):
            total_bytes += bytes_written(self.call.tables + index)
        cdef Team team = team_for(self.threads, total_bytes / <double>BYTES_PER_NANOSECOND)
        self.choose_splits(total_bytes, team.threads)
        self.make_room()
        if not self.run_collection(team):
            return None
        cdef const Gradient* gradient
        self.collected, self.largest, counts = True, 0, [0] * len(tables)
        for index in range(self.call.count):
            gradient = &self.call.tables[index].gradient
            counts[self.call.tables[index].index] = gradient.row_count
            if gradient.row_count and gradient.largest_weight:
                self.largest = max(self.largest, largest_term(gradient) * gradient.term_count)
        return counts

    def largest_sum(self):
        """A bound on every value of the collected gradients that were wanted."""
        return self.largest

    def steep_rows(self, Py_ssize_t wanted, double least):
        """The distinct rows of one table whose gradients may hold a value above `least`, and a bound for each."""
        cdef const Table* table
        cdef const Gradient* share
        cdef int64_t index, which, j
        cdef double term, bound
        if not (self.collected and 0 <= wanted < self.call.count):
            raise ValueError("there is no such collected gradient")
        for index in range(self.call.count):
            table = self.call.tables + index
            if table.index == wanted:
                break
        term = largest_term(&table.gradient)
        cdef bytearray rows = bytearray(), bounds = bytearray()
        for which in range(table.range_count):
            share = table.ranges + which
            for j in range(share.row_count):
                bound = term * (share.starts[j + 1] - share.starts[j])
                if bound > least:
                    rows += (<char*>(share.rows + j))[:4]
                    bounds += (<char*>&bound)[:8]
        return np.frombuffer(rows, np.uint32), np.frombuffer(bounds, np.float64)

    def apply(self, list updates not None):
        """Run a `TableUpdate`, or for None nothing, on each table's gradient. Ctrl-C does not interrupt it."""
        cdef Table* table
        cdef int64_t index, which
        if not self.collected:
            raise ValueError("there is no collected gradient to apply")
        self.call.cost = 0
        for index in range(self.call.count):
            table = self.call.tables + index
            table.skipped = updates[table.index] is None
            if not table.skipped:
                for which in range(table.range_count):
                    self.call.cost += cost_of_rows(table.ranges + which, table.ranges[which].row_count)
                table.update = describe_update(updates[table.index])
        cdef Team team = team_for(self.threads, self.call.cost * (NANOSECONDS_PER_TERM / 4.0))
        team.parts, team.interruptible = 1 if team.parts == 1 else team.threads * PARTS_PER_THREAD, False
        run_parts(update_part, &self.call, team, backward_scratch_bytes(self.widest))

    def touched_rows(self):
        """For each table of the collected gradient, its distinct rows in rising order."""
        cdef const Table* table
        cdef const Gradient* share
        cdef int64_t index, which, j
        cdef int64_t* target
        if not self.collected:
            raise ValueError("there is no collected gradient")
        results = [None] * self.call.count
        for index in range(self.call.count):
            table = self.call.tables + index
            results[table.index] = new_vector(table.gradient.row_count, cnp.NPY_INT64)
            target = <int64_t*>data_of(results[table.index])
            for which in range(table.range_count):
                share = table.ranges + which
                for j in range(share.row_count):
                    target[j] = share.rows[j]
                target += share.row_count
        return results

    def release(self):
        """Let go of the batches and gradients that were collected."""
        self.collected, self.described = False, None


def run_together(list actions not None):
    """Call each action. Python runs signal handlers only between bytecodes, so Ctrl-C cannot part compiled actions."""
    for action in actions:
        action()
