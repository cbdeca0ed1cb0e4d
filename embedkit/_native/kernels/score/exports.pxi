# The scoring kernels.
from ..runtime.ranks cimport holds_row, rank_of, score_of
from ..runtime.search_abi cimport *
from ..runtime.search_tuning cimport *

include "dots.pxi"
include "extremes.pxi"
include "score.pxi"
include "selection.pxi"
include "search.pxi"
include "../screen/bounds.pxi"
include "../screen/codes.pxi"
include "../screen/many_queries.pxi"
include "../screen/index_build.pxi"
include "../screen/index_search.pxi"

cdef SearchKernels search_kernels = SearchKernels(
    score=score_ids, scan=scan_rows, screen=screen_rows, search_index=search_index, find_lengths=find_lengths,
    encode_index=encode_index,
)
