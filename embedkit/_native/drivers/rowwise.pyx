"""The drivers for kernels that turn each row into another: quantizing and converting."""

from libc.stdint cimport int64_t

from ..runtime.abi cimport Rows, quantize_scratch_bytes
from ..runtime.traits cimport is_quantized
from ..runtime.arrays cimport RowBlock
from ..isa.selected cimport kernels
from ..runtime.threads cimport Part, Team, check_threads, even_share, run_parts, team_for

cdef enum:
    SEARCH_COST = 50  # times that of plain packing


cdef struct Transform:
    Rows source
    Rows target
    bint optimize


cdef inline Rows share(Rows rows, Part part) noexcept nogil:
    cdef int64_t first, last
    first, last = even_share(rows.count, part)
    rows.count = last - first
    rows.data += first * rows.stride
    return rows


cdef int64_t run_part(const void* context, Part part) noexcept nogil:
    cdef const Transform* call = <const Transform*>context
    cdef Rows source = share(call.source, part), target = share(call.target, part)
    if is_quantized(target.format) and not is_quantized(source.format):
        return kernels.quantize(&source, &target, call.optimize, part.scratch)
    return kernels.convert(&source, &target)


def transform(RowBlock source not None, RowBlock target not None, bint optimize, threads):
    """Fill `target` from `source`. Returns the first row that cannot be quantized, or None."""
    cdef Transform call
    call.source = source.rows
    call.target = target.rows
    call.optimize = optimize
    cdef double nanoseconds = call.source.count * (call.source.dim / 8.0) * (SEARCH_COST if optimize else 1)
    cdef Team team = team_for(check_threads(threads), nanoseconds)
    cdef int64_t done, scratch_bytes = quantize_scratch_bytes(call.source.dim, optimize, kernels.lanes)
    done = run_parts(run_part, &call, team, scratch_bytes)
    if done < call.source.count and team.parts > 1:
        # Only a single pass knows which bad row comes first, and it needs no search.
        call.optimize = False
        done = run_parts(run_part, &call, Team(threads=1, parts=1, interruptible=False), scratch_bytes)
    return done if done < call.source.count else None
