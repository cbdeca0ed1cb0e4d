# What the kernels of the ready models and their drivers agree on. Matrices are float32. In least squares, their rows
# are `source_pitch` floats apart, and padded with zeros.
from libc.stdint cimport int32_t, int64_t

from .abi cimport Rows
from .training_abi cimport source_pitch


cdef enum:
    MULTIPLIED_ROWS = 48  # at a time, in a product with a square matrix


cdef struct Solve:  # one side's least squares. kernels/models/solve.pxi explains it
    float* rows  # the starting values, and then the results
    const float* priors  # one for each row; or NULL
    const int64_t* offsets  # checked. Row r has the pairs from offsets[r] to offsets[r + 1]
    const int32_t* others  # for each pair, a row of `fixed`
    const float* extras  # for each pair, its confidence less one
    const float* fixed
    int64_t fixed_count
    const float* gram  # of the whole fixed side; or NULL if that is diagonal
    const float* diagonal  # of that Gram matrix
    float inverse_population  # one over the rows that went into it
    float regularization
    float tolerance  # of the squared residual, as a share of the first
    int steps
    int64_t dim


cdef struct Interactions:  # a factorization machine's pooled features: `count` times `dim` factors and a weight
    Rows pooled
    int64_t count
    int64_t dim
    float* logits  # to fill, unless `slopes` is given
    const float* slopes  # the loss's gradient for each logit; or NULL
    Rows grad  # to fill from the slopes, like `pooled`


cdef struct ModelKernels:
    int64_t (*solve)(const Solve*, int64_t first, int64_t last, void* scratch) noexcept nogil
    # Replaces `count` rows with their products with a square matrix.
    void (*rotate)(float* rows, int64_t count, const float* square, int64_t dim, void* scratch) noexcept nogil
    # Adds the rows' Gram matrix to `gram`. Values below the diagonal may be left out.
    void (*add_gram)(float* gram, const float* rows, int64_t count, int64_t dim) noexcept nogil
    void (*interact)(const Interactions*, int64_t first, int64_t last, void* scratch) noexcept nogil


cdef inline int64_t solve_scratch_bytes(int64_t dim) noexcept nogil:
    return 4 * 5 * source_pitch(dim)


cdef inline int64_t rotation_scratch_bytes(int64_t dim) noexcept nogil:
    return 4 * MULTIPLIED_ROWS * source_pitch(dim)
