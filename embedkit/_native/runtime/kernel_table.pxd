# The entry points that each instruction set's module exports.
from libc.stdint cimport int64_t

from .abi cimport Bags, Pooling, Rows, Unary
from .models_abi cimport ModelKernels
from .search_abi cimport SearchKernels
from .training_abi cimport TrainingKernels


cdef struct Kernels:  # each returns a count, or a negative status
    int lanes
    TrainingKernels training
    SearchKernels search
    ModelKernels models
    # Bags first..last into the same rows of `out`. Counts the ids that it skipped.
    # With `stream`, whole cache lines of `out` may be written around the caches.
    int64_t (*pool)(
        const Pooling*, const Bags*, int64_t first, int64_t last, const Rows* out, bint stream, void* scratch
    ) noexcept nogil
    int64_t (*pool_unary)(const Unary*, const Bags*, int64_t first, int64_t last) noexcept nogil
    # Counts the leading rows that were packed: all of them, unless one cannot be.
    int64_t (*quantize)(const Rows* source, const Rows* target, bint optimize, void* scratch) noexcept nogil
    # From any format to float32, from float32 to a 16-bit float, or from int8_compact to int8. Counts the rows.
    int64_t (*convert)(const Rows* source, const Rows* target) noexcept nogil
