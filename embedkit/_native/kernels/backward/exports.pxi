# The training kernels.
from ..runtime.training_abi cimport *

include "terms.pxi"
include "sort.pxi"
include "rounding.pxi"
include "update.pxi"

cdef TrainingKernels training_kernels = TrainingKernels(collect=collect, update=update)
