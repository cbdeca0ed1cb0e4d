"""The driver for unary lookups. A part is a range of samples, for every table and task."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from numpy cimport ndarray

from ..runtime.abi cimport BAD_INPUT, Bags, Rows, Unary, bag_stop
from ..runtime.arrays cimport bags_of, float_format
from ..isa.selected cimport kernels
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for

cnp.import_array()


cdef struct UnaryLookup:
    Bags bags
    Bags tables  # table t's rows are this "bag" t
    Rows weights
    int64_t weights_task_stride
    char* out
    int64_t out_strides[3]
    int64_t task_count
    int64_t sample_count
    int64_t table_count


cdef int64_t run_part(const void* context, Part part) noexcept nogil:
    cdef const UnaryLookup* call = <const UnaryLookup*>context
    cdef int64_t first, last, status
    first, last = even_share(call.sample_count, part)
    cdef int64_t table, task, first_row = 0, last_row
    cdef Bags bags = call.bags
    cdef Unary unary
    unary.weights = call.weights
    unary.out_stride = call.out_strides[1]
    for table in range(call.table_count):
        last_row = bag_stop(&call.tables, table, first_row)
        if last_row < 0:
            return BAD_INPUT
        unary.weights.count = last_row - first_row
        bags.offsets = <const char*>call.bags.offsets + table * call.sample_count * (8 if bags.wide_offsets else 4)
        for task in range(call.task_count):
            unary.weights.data = call.weights.data + task * call.weights_task_stride + first_row * call.weights.stride
            unary.out = call.out + task * call.out_strides[0] + table * call.out_strides[2]
            status = kernels.pool_unary(&unary, &bags, first, last)
            if status < 0:
                return status
        first_row = last_row
    return 0


def pool(ndarray weights, ndarray table_offsets, ndarray ids, ndarray offsets, ndarray out, threads):
    """Fill `out` from checked arrays. Returns False for an id outside its table."""
    cdef UnaryLookup call
    cdef int axis
    call.bags = bags_of(ids, offsets, None)
    call.tables = bags_of(ids, table_offsets, None)
    call.tables.end = weights.shape[1]
    call.weights = Rows(
        data=<char*>cnp.PyArray_DATA(weights), count=0, dim=1, stride=weights.strides[1],
        row_bytes=cnp.PyArray_ITEMSIZE(weights), format=float_format(weights),
    )
    call.weights_task_stride = weights.strides[0]
    call.out = <char*>cnp.PyArray_DATA(out)
    for axis in range(3):
        call.out_strides[axis] = out.strides[axis]
    call.task_count, call.sample_count, call.table_count = out.shape[0], out.shape[1], out.shape[2]
    cdef double nanoseconds = call.task_count * <double>ids.shape[0] + cnp.PyArray_SIZE(out)
    cdef Team team = team_for(check_threads(threads), nanoseconds)
    return run_parts(run_part, &call, team, 0) >= 0
