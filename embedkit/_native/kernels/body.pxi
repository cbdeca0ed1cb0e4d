# The kernel body. Each isa_*.pyx includes it, and is compiled with its own flags and header.
# Functions marked inline always are, so a constant argument yields a specialized loop.
from cpython.pycapsule cimport PyCapsule_New
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, NAN
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy, memset

from .abi cimport *
from .simd cimport *

include "elements.pxi"
include "convert.pxi"
include "runs.pxi"
include "tiles.pxi"
include "sweeps.pxi"
include "loops.pxi"
include "locate.pxi"
include "pool.pxi"
include "unary.pxi"
include "range_search.pxi"
include "quantize.pxi"

cdef Kernels exported = Kernels(pool=pool, pool_unary=pool_unary, quantize=quantize, convert=convert)
kernels = PyCapsule_New(&exported, "embedkit.kernels", NULL)
