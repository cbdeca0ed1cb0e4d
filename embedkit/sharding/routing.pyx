"""Splitting one key's bags among blocks of rows, and merging the blocks' results."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy, memset
from numpy cimport ndarray

from .._native.runtime.abi cimport CACHE_LINE, MAX, MEAN, OUT_AHEAD, Bags, Rows, prefetch
from .._native.runtime.arrays cimport data_of, new_vector, rows_of, shortened
from .._native.runtime.traits cimport FLOAT32
from ..batch.filtering cimport Clean, Filter, clean_of, compact
from ..batch.jagged cimport Jagged

from .._checks import require
from .messages import RoutedBags, Routing

cnp.import_array()

cdef enum:
    # Loads go ahead of their stores in groups. One at a time, each would wait for the address of the
    # store before it on machines that disable speculative store bypass, as many virtual ones do.
    GROUP = 4


cdef inline void partition_group(
    int64_t* ids, int64_t* upper, int64_t* lower_before, int64_t first, int count, int64_t* lower, int64_t pivot
) noexcept nogil:
    cdef int64_t some[GROUP]
    cdef int k
    for k in range(count):
        some[k] = ids[first + k]
    for k in range(count):
        lower_before[first + k] = lower[0]
        ids[lower[0]] = some[k]
        upper[first + k - lower[0]] = some[k] - pivot
        lower[0] += some[k] < pivot


cdef void partition_ids(Clean source, Clean upper, int64_t* lower_before, int64_t count, int64_t pivot) noexcept nogil:
    """Each id is stored on both sides, and only its own side moves on: a branch would be mispredicted."""
    cdef int64_t i, lower = 0
    cdef float weight
    for i in range(count // GROUP):
        partition_group(source.ids, upper.ids, lower_before, i * GROUP, GROUP, &lower, pivot)
    for i in range(count - count % GROUP, count):
        partition_group(source.ids, upper.ids, lower_before, i, 1, &lower, pivot)
    lower_before[count] = lower
    if source.weights != NULL:
        for i in range(count):
            weight, lower = source.weights[i], lower_before[i]
            source.weights[lower] = upper.weights[i - lower] = weight


cdef int64_t drop_empty_bags(int64_t* offsets, int64_t* samples, int64_t count) noexcept nogil:
    cdef int64_t bag, stop, sample, start = 0, kept = 0
    for bag in range(count):
        stop, sample = offsets[bag + 1], samples[bag]
        offsets[kept + 1], samples[kept] = stop, sample
        kept += stop != start
        start = stop
    return kept


cdef finished(ndarray ids, ndarray offsets, ndarray weights, ndarray samples):
    cdef int64_t* stops = <int64_t*>data_of(offsets)
    cdef int64_t bags = drop_empty_bags(stops, <int64_t*>data_of(samples), samples.shape[0])
    cdef int64_t count = stops[bags]
    return RoutedBags(
        shortened(ids, count), shortened(offsets, bags + 1), shortened(weights, count), shortened(samples, bags)
    )


cdef list split(part, const int64_t* starts, int64_t block_count, int64_t* lower_before):
    """Halve the blocks until each has its own part. The lower half reuses the arrays of `part`."""
    if block_count == 1:
        return [part]
    cdef ndarray ids = part.ids, offsets = part.offsets, weights = part.weights, samples = part.samples
    cdef int64_t bag, half = block_count // 2, count = ids.shape[0], bags = samples.shape[0]
    upper_ids, upper_offsets = new_vector(count, cnp.NPY_INT64), new_vector(bags + 1, cnp.NPY_INT64)
    upper_weights = None if weights is None else new_vector(count, cnp.NPY_FLOAT32)
    cdef Clean lower = clean_of(ids, offsets, weights), upper = clean_of(upper_ids, upper_offsets, upper_weights)
    with nogil:
        partition_ids(lower, upper, lower_before, count, starts[half] - starts[0])
        for bag in range(bags + 1):
            upper.offsets[bag] = lower.offsets[bag] - lower_before[lower.offsets[bag]]
            lower.offsets[bag] -= upper.offsets[bag]
    upper_part = finished(upper_ids, upper_offsets, upper_weights, samples.copy())
    return (
        split(finished(ids, offsets, weights, samples), starts, half, lower_before)
        + split(upper_part, starts + half, block_count - half, lower_before)
    )


def route(Jagged batch not None, Py_ssize_t key, ndarray starts not None, int64_t rows, padding_id):
    """Split one key's bags among the blocks of rows that begin at `starts`, without padding and bad ids."""
    cdef Bags bags
    batch.bags(key, &bags)
    ids, offsets = new_vector(bags.end - bags.begin, cnp.NPY_INT64), new_vector(batch.size + 1, cnp.NPY_INT64)
    weights = None if bags.weights == NULL else new_vector(bags.end - bags.begin, cnp.NPY_FLOAT32)
    cdef Clean clean = clean_of(ids, offsets, weights)
    cdef Filter rule
    rule.padded, rule.padding_id, rule.rows = padding_id is not None, padding_id or 0, rows
    cdef int64_t bad
    clean.offsets[0] = 0
    with nogil:
        bad = compact(clean, bags, batch.size, rule)
    if bad < 0:
        batch.reject_offsets(key)
    cdef int64_t kept = clean.offsets[batch.size]
    ids, weights = shortened(ids, kept), shortened(weights, kept)
    if starts.shape[0] == 1:
        return Routing([RoutedBags(ids, offsets, weights, None)], None, bad)
    counts, scratch = offsets[1:] - offsets[:batch.size], new_vector(kept + 1, cnp.NPY_INT64)
    whole = RoutedBags(ids, offsets, weights, np.arange(batch.size, dtype=np.int64))
    blocks = split(whole, <const int64_t*>data_of(starts), starts.shape[0], <int64_t*>data_of(scratch))
    return Routing(blocks, counts, bad)


cdef void merge_rows(
    const Rows* out, const Rows* partial, const int64_t* samples, char* seen, bint maximum
) noexcept nogil:
    cdef int64_t i, column, dim = out.dim
    cdef const float* row
    cdef float* total
    cdef float value
    cdef uintptr_t later
    for i in range(partial.count):
        later = <uintptr_t>out.data + samples[min(i + OUT_AHEAD, partial.count - 1)] * out.stride
        for column in range((4 * dim + CACHE_LINE - 1) // CACHE_LINE):
            prefetch(later + column * CACHE_LINE)
        row, total = <const float*>(partial.data + i * partial.stride), <float*>(out.data + samples[i] * out.stride)
        if not seen[samples[i]]:  # so a block that saw no id adds no zero to a maximum
            seen[samples[i]] = True
            memcpy(total, row, 4 * dim)
        elif maximum:
            for column in range(dim):
                value = row[column]
                total[column] = value if (value > total[column]) | (value != value) else total[column]
        else:
            for column in range(dim):
                total[column] += row[column]


def merge(results, ndarray count_array not None, pooling, ndarray out_array not None):
    """Combine each block's PartialResult into `out`. A mean divides by the whole bag's count."""
    cdef int mode = require.POOLINGS.index(pooling)
    cdef Rows partial, out = rows_of(out_array, FLOAT32, out_array.shape[1])
    seen_array = np.zeros(out.count, np.uint8)
    cdef char* seen = <char*>data_of(seen_array)
    cdef const int64_t* samples
    cdef ndarray rows
    for rows, sample_array in results:
        shape = (<object>rows).shape
        if rows.dtype != np.float32 or shape != (len(sample_array), out.dim) or (out.dim > 1 and rows.strides[1] != 4):
            raise ValueError(f"a shard returned {rows.dtype} of shape {shape} for {len(sample_array)} bags")
        partial, samples = rows_of(rows, FLOAT32, out.dim), <const int64_t*>data_of(sample_array)
        with nogil:
            merge_rows(&out, &partial, samples, seen, mode == MAX)
    cdef const int64_t* counts = <const int64_t*>data_of(count_array)
    cdef int64_t sample, column
    cdef float* total
    with nogil:
        for sample in range(out.count):
            total = <float*>(out.data + sample * out.stride)
            if not seen[sample]:
                memset(total, 0, 4 * out.dim)
            elif mode == MEAN and counts[sample] > 1:
                for column in range(out.dim):
                    total[column] /= <float>counts[sample]
