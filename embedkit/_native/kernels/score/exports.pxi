# The scoring kernels.
from ..runtime.ranks cimport holds_row, rank_of, score_of
from ..runtime.search_abi cimport *

include "dots.pxi"
include "extremes.pxi"
include "score.pxi"
include "selection.pxi"
include "search.pxi"

cdef SearchKernels search_kernels = SearchKernels(score=score_ids, scan=scan_rows)
