"""The drivers for kernels that turn each row into another: quantizing and converting."""

from libc.stdint cimport int64_t

from ..runtime.abi cimport INT8, Rows
from ..runtime.arrays cimport RowBlock
from ..isa.selected cimport kernels
from ..runtime.threads cimport Part, Team, check_threads, even_share, raise_for_status, run_parts, team_for

cdef enum:
    SEARCH_COST = 50  # times that of plain packing


cdef struct Job:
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
    cdef const Job* job = <const Job*>context
    cdef Rows source = share(job.source, part), target = share(job.target, part)
    if target.format >= INT8:
        return kernels.quantize(&source, &target, job.optimize)
    kernels.convert(&source, &target)
    return source.count


def transform(RowBlock source not None, RowBlock target not None, bint optimize, threads):
    """Fill `target` from `source`. Returns the first row that cannot be quantized, or None."""
    cdef Job job
    job.source = source.rows
    job.target = target.rows
    job.optimize = optimize
    cdef double nanoseconds = job.source.count * (job.source.dim / 8.0) * (SEARCH_COST if optimize else 1)
    cdef Team team = team_for(check_threads(threads), nanoseconds)
    cdef int64_t done
    with nogil:
        done = run_parts(run_part, &job, team, 0)
        if 0 <= done < job.source.count and team.parts > 1:
            # Only a single pass knows which bad row comes first.
            done = run_parts(run_part, &job, Team(threads=1, parts=1), 0)
    raise_for_status(done)
    return done if done < job.source.count else None
