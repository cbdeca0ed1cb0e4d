# The kernel body. Each module in isa/ includes it, and is compiled with its own flags and header.
# Functions marked inline always are, so a constant argument yields a specialized loop.
from cpython.pycapsule cimport PyCapsule_New
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, NAN, sqrt
from libc.stdint cimport int32_t, int64_t, uint16_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from ..runtime.abi cimport *
from ..runtime.kernel_table cimport Kernels
from ..runtime.traits cimport *
from .simd cimport *

include "formats/elements.pxi"
include "formats/compact.pxi"
include "formats/factors.pxi"
include "formats/tags.pxi"
include "formats/convert.pxi"
include "ids.pxi"
include "backward/exports.pxi"
include "pool/runs.pxi"
include "pool/tiles.pxi"
include "pool/sweeps.pxi"
include "pool/loops.pxi"
include "pool/pool.pxi"
include "pool/unary.pxi"
include "quantize/ranges.pxi"
include "quantize/grids.pxi"
include "quantize/range_search.pxi"
include "quantize/compact.pxi"
include "quantize/quantize.pxi"
include "score/exports.pxi"
include "models/exports.pxi"

cdef Kernels exported = Kernels(
    lanes=LANES, pool=pool, pool_unary=pool_unary, quantize=quantize, convert=convert, training=training_kernels,
    search=search_kernels, models=model_kernels,
)
kernels = PyCapsule_New(&exported, "embedkit.kernels", NULL)
