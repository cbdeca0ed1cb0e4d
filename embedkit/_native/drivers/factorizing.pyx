"""The drivers of the ready models. No result depends on the number of threads."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t
from numpy cimport ndarray

from ..isa.selected cimport kernels
from ..runtime.arrays cimport aligned_empty, as_offsets, data_of, new_vector, rows_of
from ..runtime.models_abi cimport Interactions, Solve, rotation_scratch_bytes, solve_scratch_bytes
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for
from ..runtime.training_abi cimport source_pitch
from ..runtime.traits cimport FLOAT32

cnp.import_array()

cdef enum:
    PAIRS_FOR_A_ROW = 6  # a row costs about as much as this many pairs
    PARTS_PER_THREAD = 16
    GRAM_PIECES = 16  # at most. Each has its own sum, so their number must not follow the threads
    ROWS_IN_A_GRAM_PIECE = 2048  # at least

cdef object FLOATS = np.dtype(np.float32)


def padded(values):
    """A float32 copy of a matrix, laid out for `solve`, `rotate` and `gram`."""
    cdef ndarray copy = aligned_empty((len(values), source_pitch(values.shape[1])), FLOATS)
    copy[:, :values.shape[1]], copy[:, values.shape[1]:] = values, 0
    return copy


cdef void* checked(ndarray array, int type_number, tuple shape) except? NULL:
    """The memory of a contiguous array of this type and shape, or NULL for None."""
    if array is not None and not (
        cnp.PyArray_TYPE(array) == type_number and cnp.PyArray_ISCARRAY_RO(array) and (<object>array).shape == shape
    ):
        raise ValueError(f"expected a contiguous array of shape {shape}, and of the kernel's type")
    return data_of(array)


cdef float* rows_in(ndarray matrix, int64_t count, int64_t dim) except? NULL:
    return <float*>checked(matrix, cnp.NPY_FLOAT32, (count, source_pitch(dim)))


cdef struct Solving:
    Solve task
    int64_t count


cdef int64_t row_after(const Solving* call, int64_t cost) noexcept nogil:
    """The first row before which this much has been spent."""
    cdef int64_t middle, low = 0, high = call.count
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if call.task.offsets[middle] + PAIRS_FOR_A_ROW * middle < cost else (low, middle)
    return low


cdef int64_t solve_part(const void* context, Part part) noexcept nogil:
    cdef const Solving* call = <const Solving*>context
    cdef int64_t begin, end
    begin, end = even_share(call.task.offsets[call.count] + PAIRS_FOR_A_ROW * call.count, part)
    return kernels.models.solve(&call.task, row_after(call, begin), row_after(call, end), part.scratch)


def solve(
    ndarray rows not None, offsets, ndarray others not None, ndarray extras not None, ndarray fixed not None,
    gram, *, int64_t population, float regularization, int steps, float tolerance=0, ndarray priors=None, threads=None,
):
    """Improve padded `rows` in place. `gram` is that of `population` rows like `fixed`, or only its diagonal."""
    cdef int64_t dim = len(gram), count = len(rows), pairs = len(others)
    cdef ndarray own_offsets = as_offsets(np.array(offsets, np.int64), pairs, "offsets", "pairs")
    cdef ndarray square = None if gram.ndim == 1 else padded(gram)
    cdef ndarray diagonal = padded((gram if square is None else np.diagonal(gram))[None])
    if not (rows.flags.writeable and regularization > 0 and len(fixed) < 2**31):
        raise ValueError("a solve needs writable rows, a regularization above 0 and under 2**31 fixed rows")
    cdef Solving call = Solving(count=count, task=Solve(
        rows=rows_in(rows, count, dim), priors=rows_in(priors, count, dim),
        offsets=<const int64_t*>checked(own_offsets, cnp.NPY_INT64, (count + 1,)),
        others=<const int32_t*>checked(others, cnp.NPY_INT32, (pairs,)),
        extras=<const float*>checked(extras, cnp.NPY_FLOAT32, (pairs,)),
        fixed=rows_in(fixed, len(fixed), dim), fixed_count=len(fixed), gram=rows_in(square, dim, dim),
        diagonal=rows_in(diagonal, 1, dim), inverse_population=1.0 / max(population, 1), regularization=regularization,
        tolerance=tolerance, steps=steps, dim=dim,
    ))
    cdef double passes = (pairs + count * (PAIRS_FOR_A_ROW if square is None else dim)) * (1.0 + min(steps, 10))
    cdef Team team = team_for(check_threads(threads), passes * (1 + dim / 32.0))
    if team.parts > 1:
        team.parts = max(team.parts, team.threads * PARTS_PER_THREAD)
    if run_parts(solve_part, &call, team, solve_scratch_bytes(dim)) < 0:
        raise IndexError("a pair names a row that is not there")


cdef struct Multiplying:
    float* rows
    int64_t count
    int64_t dim
    float* squares  # the one to multiply by, or a Gram matrix for each part


cdef int64_t rotate_part(const void* context, Part part) noexcept nogil:
    cdef const Multiplying* call = <const Multiplying*>context
    cdef int64_t first, last
    first, last = even_share(call.count, part)
    cdef float* rows = call.rows + first * source_pitch(call.dim)
    kernels.models.rotate(rows, last - first, call.squares, call.dim, part.scratch)
    return 0


def rotate(ndarray rows not None, square, threads=None):
    """Replace padded `rows` with `rows @ square`."""
    cdef int64_t dim = len(square), count = len(rows)
    cdef ndarray right = padded(square)
    if not rows.flags.writeable:
        raise ValueError("the rows must be writable")
    cdef Multiplying call = Multiplying(rows_in(rows, count, dim), count, dim, rows_in(right, dim, dim))
    cdef Team team = team_for(check_threads(threads), count * dim * (dim / 50.0))
    run_parts(rotate_part, &call, team, rotation_scratch_bytes(dim))


cdef int64_t gram_part(const void* context, Part part) noexcept nogil:
    cdef const Multiplying* call = <const Multiplying*>context
    cdef int64_t first, last, pitch = source_pitch(call.dim)
    first, last = even_share(call.count, part)
    cdef float* piece = call.squares + part.index * call.dim * pitch
    kernels.models.add_gram(piece, call.rows + first * pitch, last - first, call.dim)
    return 0


def gram(ndarray rows not None, int64_t dim, threads=None):
    """`rows.T @ rows` of padded rows, as float64."""
    cdef int64_t count = len(rows)
    cdef Team team = team_for(check_threads(threads), count * dim * (dim / 80.0))
    team.parts = min(1 + count // ROWS_IN_A_GRAM_PIECE, <int64_t>GRAM_PIECES)
    cdef ndarray pieces = aligned_empty((team.parts, dim, source_pitch(dim)), FLOATS)
    pieces.fill(0)
    cdef Multiplying call = Multiplying(rows_in(rows, count, dim), count, dim, <float*>data_of(pieces))
    run_parts(gram_part, &call, team, 0)
    upper = np.triu(pieces.sum(axis=0, dtype=np.float64)[:, :dim])
    return upper + np.triu(upper, 1).T


cdef int64_t interact_part(const void* context, Part part) noexcept nogil:
    cdef const Interactions* task = <const Interactions*>context
    cdef int64_t first, last
    first, last = even_share(task.pooled.count, part)
    kernels.models.interact(task, first, last, part.scratch)
    return 0


cdef int run_interactions(Interactions* task, ndarray pooled, int64_t dim, threads) except -1:
    if dim < 1 or pooled.ndim != 2:
        raise ValueError(f"each feature needs {dim} factors and a weight")
    checked(pooled, cnp.NPY_FLOAT32, (<object>pooled).shape)
    task.pooled, task.count, task.dim = rows_of(pooled, FLOAT32, pooled.shape[1]), pooled.shape[1] // (dim + 1), dim
    cdef Team team = team_for(check_threads(threads), cnp.PyArray_SIZE(pooled) / 4.0)
    return run_parts(interact_part, task, team, 4 * source_pitch(dim))


def logits(ndarray pooled not None, int64_t dim, threads=None):
    """A factorization machine's logit for each sample. Columns after the last whole feature are left out."""
    cdef ndarray result = new_vector(len(pooled), cnp.NPY_FLOAT32)
    cdef Interactions task
    task.logits, task.slopes = <float*>data_of(result), NULL
    run_interactions(&task, pooled, dim, threads)
    return result


def logit_gradients(ndarray pooled not None, int64_t dim, ndarray slopes not None, threads=None):
    """The gradient of `pooled`, given that of its logits. The columns that those leave out are left unset."""
    cdef ndarray grad = np.empty_like(pooled, order="C")
    cdef Interactions task
    task.slopes = <const float*>checked(slopes, cnp.NPY_FLOAT32, (len(pooled),))
    task.grad = rows_of(grad, FLOAT32, grad.shape[1])
    run_interactions(&task, pooled, dim, threads)
    return grad


def grouped(ndarray groups not None, int64_t count):
    """A stable counting sort of int32 numbers below `count`: the order of their places, and each number's offset."""
    cdef int64_t place, size = len(groups)
    cdef const int32_t* numbers = <const int32_t*>checked(groups, cnp.NPY_INT32, (size,))
    cdef ndarray offset_array = np.zeros(count + 1, np.int64), order = new_vector(size, cnp.NPY_INT64)
    np.cumsum(np.bincount(groups, minlength=count), out=offset_array[1:])  # this refuses a number out of range
    cdef ndarray next_array = offset_array.copy()
    cdef int64_t* next_places = <int64_t*>data_of(next_array)
    cdef int64_t* places = <int64_t*>data_of(order)
    with nogil:
        for place in range(size):
            places[next_places[numbers[place]]] = place
            next_places[numbers[place]] += 1
    return order, offset_array
