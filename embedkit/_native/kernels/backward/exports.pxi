# The training kernels.
from libc.math cimport exp, log, log1p

from ..runtime.training_abi cimport *

include "terms.pxi"
include "sort.pxi"
include "rounding.pxi"
include "update.pxi"
include "../softmax/products.pxi"
include "../softmax/softmax.pxi"

cdef TrainingKernels training_kernels = TrainingKernels(
    collect=collect, sort=sort_gradient, update=update, softmax_queries=softmax_queries, softmax_items=softmax_items
)
