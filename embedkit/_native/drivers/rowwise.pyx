"""The drivers for kernels that turn each row into another: quantizing and converting."""

from libc.stdint cimport int64_t

from ..runtime.abi cimport INT8, NO_MEMORY, Rows
from ..runtime.arrays cimport RowBlock
from ..isa.selected cimport kernels
from ..runtime.threads cimport PARTS_PER_THREAD, check_threads, run_parts, threads_for

cdef enum:
    SEARCH_COST = 50  # times that of plain packing


cdef struct Job:
    Rows source
    Rows target
    int64_t parts
    bint optimize


cdef inline Rows share(Rows rows, int64_t part, int64_t parts) noexcept nogil:
    cdef int64_t first = rows.count * part // parts
    rows.count = rows.count * (part + 1) // parts - first
    rows.data += first * rows.stride
    return rows


cdef int64_t run_part(void* context, int64_t part) noexcept nogil:
    cdef const Job* job = <const Job*>context
    cdef Rows source = share(job.source, part, job.parts), target = share(job.target, part, job.parts)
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
    cdef int count = threads_for(check_threads(threads), nanoseconds)
    cdef int64_t done
    with nogil:
        job.parts = 1 if count == 1 else count * PARTS_PER_THREAD
        done = run_parts(run_part, &job, job.parts, count)
        if 0 <= done < job.source.count and job.parts > 1:
            job.parts = 1  # only a single pass knows which bad row comes first
            done = run_part(&job, 0)
    if done == NO_MEMORY:
        raise MemoryError
    return done if done < job.source.count else None
