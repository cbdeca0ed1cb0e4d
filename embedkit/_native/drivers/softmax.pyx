"""The driver for the softmax loss.

Queries are taken in blocks, and only a few blocks' weights exist at a time. One thread finishes each block before the
next. Several threads work in rounds: they share out some blocks, and then share out the items, adding those blocks'
parts to each item's gradient in order. Both ways make the same additions, so they give the same bits.
"""

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset
from numpy cimport ndarray

from ..isa.selected cimport kernels
from ..runtime.abi cimport CACHE_LINE, Rows, address_of, read_integer
from ..runtime.arrays cimport data_of, new_vector, rows_of
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for
from ..runtime.training_abi cimport (
    BLOCK_QUERIES, FIRST_GROUP_BITS, Softmax, softmax_block_floats, softmax_scratch_bytes, source_pitch,
)
from ..runtime.traits cimport FLOAT32

cnp.import_array()

cdef enum:
    CACHED_BYTES = 1 << 19  # of weights that one thread makes in a round, if one block is no larger
    MOST_ROUND_BYTES = 1 << 28  # of weights in a round, if one block is no larger

MOST_ITEMS = 1 << 30  # so that every group's bits are those of a finite float32


cdef struct Round:
    Softmax call
    int64_t first  # block
    int64_t count  # of blocks
    float* memory
    int64_t block_floats


cdef int64_t whole_block(const void* context, Part part) noexcept nogil:
    cdef const Round* work = <const Round*>context
    cdef int64_t status = kernels.training.softmax_queries(&work.call, part.index, work.memory, part.scratch)
    return status or kernels.training.softmax_items(&work.call, part.index, work.memory, 0, work.call.item_count)


cdef int64_t queries_part(const void* context, Part part) noexcept nogil:
    cdef const Round* work = <const Round*>context
    cdef float* memory = work.memory + part.index * work.block_floats
    return kernels.training.softmax_queries(&work.call, work.first + part.index, memory, part.scratch)


cdef int64_t items_part(const void* context, Part part) noexcept nogil:
    cdef const Round* work = <const Round*>context
    cdef int64_t index, first, last, status = 0
    first, last = even_share(work.call.item_count, part)
    for index in range(work.count):
        status = status or kernels.training.softmax_items(
            &work.call, work.first + index, work.memory + index * work.block_floats, first, last
        )
    return status


cdef bint run_blocks(Round* work, int64_t blocks, int64_t blocks_at_once, Team team) except -1:
    """Returns whether all logits and gradients were finite."""
    cdef int64_t scratch_bytes = softmax_scratch_bytes(work.call.queries.dim)
    if team.threads == 1:
        return run_parts(whole_block, work, Team(threads=1, parts=blocks, interruptible=True), scratch_bytes) == 0
    cdef Team query_team = team
    work.first = 0
    while work.first < blocks:
        work.count = query_team.parts = min(blocks_at_once, blocks - work.first)
        if run_parts(queries_part, work, query_team, scratch_bytes) or run_parts(items_part, work, team, 0):
            return False
        work.first += work.count
        PyErr_CheckSignals()
    return True


cdef void pad_items(float* padded, Rows items) noexcept nogil:
    cdef int64_t item, pitch = source_pitch(items.dim)
    if items.dim < pitch:
        memset(padded, 0, 4 * pitch * items.count)
    for item in range(items.count):
        memcpy(padded + item * pitch, <const void*>address_of(&items, item), 4 * items.dim)


cdef void find_groups(uint32_t* groups, const void* ids, bint wide, int64_t count, int32_t* slots) noexcept nogil:
    """Give items with the same id the same group, whose bits are those of a positive float32.

    `slots` is room for a hash table of up to 8 * `count` entries, each the first item with some id.
    """
    cdef int64_t item, id, slot, bits = 2
    if ids == NULL:
        for item in range(count):
            groups[item] = <uint32_t>(FIRST_GROUP_BITS + item)
        return
    while <int64_t>1 << bits < 4 * count:
        bits += 1
    memset(slots, 0xFF, <size_t>4 << bits)
    cdef uint64_t hashed
    for item in range(count):
        id = read_integer(ids, item, wide)
        hashed = <uint64_t>id * 0x9E3779B97F4A7C15ULL
        slot = (hashed ^ hashed >> 32) * 0x9E3779B97F4A7C15ULL >> (64 - bits)
        while slots[slot] >= 0 and read_integer(ids, slots[slot], wide) != id:
            slot = (slot + 1) & ((<int64_t>1 << bits) - 1)
        if slots[slot] < 0:
            slots[slot] = <int32_t>item
        groups[item] = FIRST_GROUP_BITS + slots[slot]


cdef ndarray new_matrix(int64_t rows, int64_t columns):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    return cnp.PyArray_SimpleNew(2, shape, cnp.NPY_FLOAT32)


def loss_and_gradients(
    ndarray queries not None, ndarray items not None, ndarray ids, ndarray log_q, ndarray same_query,
    ndarray weights, double temperature, threads,
):
    """(loss, grad_queries, grad_items), or None if a logit or a gradient is not finite.

    The caller checks the shapes. There is at least one query, and the rows of both matrices are contiguous float32.
    """
    cdef int64_t query_count = queries.shape[0], item_count = items.shape[0], dim = items.shape[1]
    cdef int64_t blocks = (query_count + BLOCK_QUERIES - 1) // BLOCK_QUERIES, blocks_at_once = 1
    cdef Team team = team_for(check_threads(threads), <double>query_count * item_count * (dim + 16) / 40)
    cdef Round work
    work.block_floats = softmax_block_floats(item_count, dim)
    if team.threads > 1:
        blocks_at_once = team.threads * max(1, CACHED_BYTES // (4 * work.block_floats))
        blocks_at_once = max(1, min(blocks_at_once, blocks, MOST_ROUND_BYTES // (4 * work.block_floats)))

    # One allocation holds the padded items, their sums, the blocks, the losses, the groups and zeros for log_q.
    cdef int64_t item_floats = item_count * source_pitch(dim), round_floats = blocks_at_once * work.block_floats
    cdef ndarray memory = new_vector(2 * item_floats + round_floats + 4 * item_count + CACHE_LINE, cnp.NPY_FLOAT32)
    cdef float* padded_items = <float*>((<uintptr_t>data_of(memory) | (CACHE_LINE - 1)) + 1)
    work.memory = padded_items + 2 * item_floats
    cdef double* losses = <double*>(work.memory + round_floats)
    cdef float* groups = <float*>(losses + query_count)
    cdef float* zeros = groups + item_count

    cdef ndarray grad_queries = new_matrix(query_count, dim), grad_items = new_matrix(item_count, dim)
    work.call = Softmax(
        queries=rows_of(queries, FLOAT32, dim), items=padded_items, item_count=item_count,
        log_q=zeros, groups=groups, inverse_temperature=1 / temperature, item_sums=padded_items + item_floats,
        same_query=<const int32_t*>data_of(same_query), query_weights=<const float*>data_of(weights),
        losses=losses, grad_queries=<float*>data_of(grad_queries), grad_items=<float*>data_of(grad_items),
    )
    if log_q is not None:
        work.call.log_q = <const float*>data_of(log_q)
    cdef Rows given_items = rows_of(items, FLOAT32, dim)
    cdef const void* id_data = data_of(ids)
    cdef bint wide_ids = ids is not None and cnp.PyArray_ITEMSIZE(ids) == 8
    with nogil:
        memset(zeros, 0, 4 * item_count)
        pad_items(padded_items, given_items)
        find_groups(<uint32_t*>groups, id_data, wide_ids, item_count, <int32_t*>work.memory)  # no block uses it yet
    if not run_blocks(&work, blocks, blocks_at_once, team):
        return None
    cdef double loss = 0
    cdef int64_t query
    for query in range(query_count):
        loss += losses[query]
    return loss, grad_queries, grad_items
