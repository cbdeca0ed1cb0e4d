"""The loops over whole matrices that a step across ranks needs."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy
from numpy cimport ndarray

from .._native.runtime.abi cimport Rows, f32_at, u32_at
from .._native.runtime.arrays cimport data_of, rows_of
from .._native.runtime.traits cimport BFLOAT16, FLOAT16, FLOAT32

cnp.import_array()

include "../_native/kernels/backward/rounding.pxi"


cdef Rows float_rows(ndarray matrix) except *:
    if matrix.ndim != 2 or cnp.PyArray_TYPE(matrix) != cnp.NPY_FLOAT32 or (
        matrix.shape[0] and matrix.shape[1] > 1 and matrix.strides[1] != 4
    ):
        raise ValueError("expected a float32 matrix with contiguous rows")
    return rows_of(matrix, FLOAT32, matrix.shape[1])


def copy_columns(ndarray source_array not None, ndarray target_array not None, span_array):
    """Each span is (first column in the source, first column in the target, width)."""
    cdef Rows source = float_rows(source_array), target = float_rows(target_array)
    cdef ndarray own_spans = np.array(span_array, np.int64, order="C").reshape(-1, 3)
    cdef const int64_t* spans = <const int64_t*>data_of(own_spans)
    cdef const int64_t* span
    cdef int64_t row, i, count = own_spans.shape[0]
    cdef bint fits = source.count == target.count
    for i in range(count):
        span = spans + 3 * i
        fits &= span[2] >= 0 and 0 <= span[0] <= source.dim - span[2] and 0 <= span[1] <= target.dim - span[2]
    if not fits:
        raise ValueError("the columns to copy lie outside their matrices")
    with nogil:
        for row in range(source.count):
            for i in range(count):
                span = spans + 3 * i
                memcpy(
                    target.data + row * target.stride + 4 * span[1], source.data + row * source.stride + 4 * span[0],
                    4 * span[2],
                )


def all_finite(ndarray matrix not None):
    """In one pass, and with no array of booleans."""
    cdef Rows rows = float_rows(matrix)
    cdef int64_t row, column
    cdef uint32_t carries = 0
    with nogil:
        for row in range(rows.count):
            for column in range(rows.dim):
                carries |= (u32_at(rows.data + row * rows.stride + 4 * column) & 0x7F800000u) + 0x00800000u
    return not carries >> 31  # only a full exponent carries into the sign


def round_rows(ndarray values not None, row_numbers, uint64_t seed, bint to_bfloat16):
    """Round in place as a step would round these rows of a 16-bit table."""
    cdef Rows rows = float_rows(values)
    cdef ndarray numbers = np.array(row_numbers, np.int64).reshape(rows.count)
    cdef const int64_t* number = <const int64_t*>data_of(numbers)
    cdef int64_t i
    with nogil:
        for i in range(rows.count):
            round_stochastically(
                <float*>(rows.data + i * rows.stride), rows.dim, row_noise(seed, number[i]),
                BFLOAT16 if to_bfloat16 else FLOAT16,
            )
