# The kernels of the ready models.
from ..runtime.models_abi cimport *

include "solve.pxi"
include "squares.pxi"
include "interactions.pxi"

cdef ModelKernels model_kernels = ModelKernels(solve=solve_rows, rotate=rotate, add_gram=add_gram, interact=interact)
