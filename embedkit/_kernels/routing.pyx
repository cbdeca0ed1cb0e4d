"""Splitting one key's bags among blocks of rows, and merging the blocks' results."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset
from numpy cimport ndarray

from .abi cimport MAX, MEAN, Bags
from .arrays cimport data_of, new_vector, shortened
from .compact cimport Clean, Filter, compact
from .jagged cimport Jagged

from . import checks

cnp.import_array()


cdef struct Cursor:  # one block's share of the output arrays
    int64_t id
    int64_t bag
    int64_t closed  # where its last bag ended


cdef inline int64_t block_of(int64_t id, const int64_t* starts, int64_t count) noexcept nogil:
    """A binary search without branches, which ids would mispredict."""
    cdef int64_t block = 0, half
    while count > 1:
        half = count >> 1
        block += half & -<int64_t>(starts[block + half] <= id)
        count -= half
    return block


cdef inline void close_bag(Cursor* cursor, int64_t sample, int64_t* offsets, int64_t* samples) noexcept nogil:
    """End the block's bag for this sample, unless it got no id. The next bag may overwrite both stores."""
    cdef int64_t next_bag = cursor.bag + 1
    offsets[next_bag] = cursor.id
    samples[next_bag] = sample
    cursor.bag += cursor.id != cursor.closed
    cursor.closed = cursor.id


cdef void distribute(
    Clean source, int64_t size, const int64_t* starts, const int64_t* blocks, Cursor* cursors, int64_t block_count,
    Clean out, int64_t* samples,
) noexcept nogil:
    cdef int64_t sample, i, id, block, place, start, stop = 0
    for sample in range(size):
        start, stop = stop, source.offsets[sample + 1]
        for i in range(start, stop):
            block = blocks[i]
            id, place = source.ids[i] - starts[block], cursors[block].id
            cursors[block].id = place + 1
            out.ids[place] = id
            if source.weights != NULL:
                out.weights[place] = source.weights[i]
        if stop - start < block_count:
            for i in range(start, stop):
                close_bag(&cursors[blocks[i]], sample, out.offsets, samples)
        else:
            for block in range(block_count):
                close_bag(&cursors[block], sample, out.offsets, samples)


cdef list split(Clean source, int64_t size, ndarray start_array):
    cdef const int64_t* starts = <const int64_t*>data_of(start_array)
    cdef int64_t i, block, count = source.offsets[size], block_count = start_array.shape[0], first_id = 0, first_bag = 0
    block_array, total_array = new_vector(count, cnp.NPY_INT64), np.zeros(block_count, np.int64)
    cursor_array = np.empty(block_count * sizeof(Cursor), np.uint8)
    cdef int64_t* blocks = <int64_t*>data_of(block_array)
    cdef int64_t* totals = <int64_t*>data_of(total_array)
    cdef Cursor* cursors = <Cursor*>data_of(cursor_array)
    with nogil:
        for i in range(count):
            blocks[i] = block_of(source.ids[i], starts, block_count)
        for i in range(count):  # apart, or each search would wait for the count before it
            totals[blocks[i]] += 1
        for block in range(block_count):
            cursors[block] = Cursor(id=first_id, bag=first_bag, closed=first_id)
            first_id += totals[block]
            first_bag += min(totals[block], size) + 2
    ids = new_vector(count, cnp.NPY_INT64)
    weights = None if source.weights == NULL else new_vector(count, cnp.NPY_FLOAT32)
    offsets, samples = new_vector(first_bag, cnp.NPY_INT64), new_vector(first_bag, cnp.NPY_INT64)
    cdef Clean out = Clean(<int64_t*>data_of(ids), <int64_t*>data_of(offsets), <float*>data_of(weights))
    cdef int64_t* sample_data = <int64_t*>data_of(samples)
    with nogil:
        distribute(source, size, starts, blocks, cursors, block_count, out, sample_data)
    parts = []
    first_id = first_bag = 0
    for block in range(block_count):
        out.offsets[first_bag] = 0
        for i in range(first_bag + 1, cursors[block].bag + 1):
            out.offsets[i] -= first_id
        its_ids, stop = slice(first_id, cursors[block].id), cursors[block].bag + 1
        its_weights = None if weights is None else weights[its_ids]
        parts.append((ids[its_ids], offsets[first_bag:stop], its_weights, samples[first_bag + 1:stop]))
        first_id += totals[block]
        first_bag += min(totals[block], size) + 2
    return parts


def route(Jagged batch not None, Py_ssize_t key, ndarray starts not None, int64_t rows, padding_id):
    """(parts, each sample's count of ids, the number of bad ids) for blocks that begin at `starts`.

    A part is (ids, offsets, weights, samples), and leaves out bags with no id in its block. With one
    block, it has every bag, and the samples and counts are None.
    """
    cdef Bags bags
    batch.bags(key, &bags)
    ids, offsets = new_vector(bags.end - bags.begin, cnp.NPY_INT64), new_vector(batch.size + 1, cnp.NPY_INT64)
    weights = None if bags.weights == NULL else new_vector(bags.end - bags.begin, cnp.NPY_FLOAT32)
    cdef Clean clean = Clean(<int64_t*>data_of(ids), <int64_t*>data_of(offsets), <float*>data_of(weights))
    cdef Filter rule
    rule.padded, rule.padding_id, rule.rows = padding_id is not None, padding_id or 0, rows
    cdef int64_t bad
    clean.offsets[0] = 0
    with nogil:
        bad = compact(clean, bags, batch.size, rule)
    if bad < 0:
        batch.reject_offsets(key)
    if starts.shape[0] > 1:
        return split(clean, batch.size, starts), offsets[1:] - offsets[:batch.size], bad
    cdef int64_t kept = clean.offsets[batch.size]
    return [(shortened(ids, kept), offsets, shortened(weights, kept), None)], None, bad


cdef struct Partial:
    const char* rows
    int64_t stride
    const int64_t* samples
    const int64_t* end


cdef void merge_sample(
    float* out, int64_t dim, int64_t sample, Partial* partials, int64_t count, int mode
) noexcept nogil:
    cdef const float* row
    cdef int64_t block, column
    cdef bint empty = True
    for block in range(count):
        if partials[block].samples == partials[block].end or partials[block].samples[0] != sample:
            continue  # so a block that saw no id adds no zero to a maximum
        row = <const float*>partials[block].rows
        partials[block].rows += partials[block].stride
        partials[block].samples += 1
        if empty:
            memcpy(out, row, 4 * dim)
        elif mode == MAX:
            for column in range(dim):
                out[column] = row[column] if (row[column] > out[column]) | (row[column] != row[column]) else out[column]
        else:
            for column in range(dim):
                out[column] += row[column]
        empty = False
    if empty:
        memset(out, 0, 4 * dim)


def merge(list results, ndarray count_array not None, pooling, ndarray out not None):
    """Combine (float32 rows, their samples) from each block into `out`. A mean divides by the whole bag's count."""
    cdef int mode = checks.POOLINGS.index(pooling)
    cdef int64_t block, sample, column, dim = out.shape[1], count = len(results)
    storage = np.empty(count * sizeof(Partial), np.uint8)
    cdef Partial* partials = <Partial*>data_of(storage)
    cdef ndarray rows, samples
    for block, (rows, samples) in enumerate(results):
        shape = (<object>rows).shape
        if rows.dtype != np.float32 or shape != (len(samples), dim) or (dim > 1 and rows.strides[1] != 4):
            raise ValueError(f"a shard returned {rows.dtype} of shape {shape} for {len(samples)} bags")
        partials[block].rows = <const char*>data_of(rows)
        partials[block].stride = rows.strides[0]
        partials[block].samples = <const int64_t*>data_of(samples)
        partials[block].end = partials[block].samples + samples.shape[0]
    cdef const int64_t* counts = <const int64_t*>data_of(count_array)
    cdef char* target = <char*>data_of(out)
    cdef float* row
    with nogil:
        for sample in range(out.shape[0]):
            row = <float*>(target + sample * out.strides[0])
            merge_sample(row, dim, sample, partials, count, mode)
            if mode == MEAN and counts[sample] > 1:
                for column in range(dim):
                    row[column] /= <float>counts[sample]
