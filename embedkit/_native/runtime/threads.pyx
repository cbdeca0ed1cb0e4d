"""The thread policy, and the only parallel loop. Without OpenMP everything runs serially."""

import operator
import os

from cython.parallel cimport prange, threadid
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc

from .abi cimport CACHE_LINE, NO_KERNEL, NO_MEMORY

from .quota import cpu_quota


cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define EK_OPENMP 1
    #define release_threads() omp_pause_resource_all(omp_pause_soft)
    #else
    #define EK_OPENMP 0
    #define omp_get_max_threads() 1
    #define omp_get_num_procs() 1
    #define release_threads() 0
    #endif
    """
    const bint EK_OPENMP
    int omp_get_max_threads()
    int omp_get_num_procs()
    int release_threads()


cdef enum:
    MOST_THREADS = 1024  # libgomp ends the process when it cannot start one
    PARTS_PER_THREAD = 4  # costs are estimates, so threads that finish early take more
    NANOSECONDS_PER_THREAD = 20_000  # less work than this does not repay waking a thread

cdef int quota = min(cpu_quota() or MOST_THREADS, MOST_THREADS)
openmp = EK_OPENMP


cpdef int default_threads() noexcept:
    """The least of OpenMP's setting (OMP_NUM_THREADS, threadpoolctl), CPU affinity and the quota."""
    return min(omp_get_max_threads(), omp_get_num_procs(), quota)


cpdef int check_threads(threads) except -1:
    """A user's `threads` argument as a count, with 0 for the default."""
    if threads is None:
        return 0
    if isinstance(threads, bool) or not hasattr(threads, "__index__"):
        raise TypeError(f"threads must be a positive integer or None, not {threads!r}")
    if threads < 1:
        raise ValueError(f"threads must be a positive integer or None, not {threads!r}")
    return min(operator.index(threads), MOST_THREADS)


cdef Team team_for(int requested, double nanoseconds) noexcept:
    """As many threads as work of about this length repays, up to the result of `check_threads`."""
    cdef double useful = nanoseconds / <double>NANOSECONDS_PER_THREAD
    cdef int threads = 1
    if useful >= 2 and requested != 1 and EK_OPENMP:
        threads = <int>min(useful, <double>(requested or default_threads()))
    return Team(threads=threads, parts=1 if threads == 1 else threads * PARTS_PER_THREAD)


cdef int64_t run_parts(PartFunction function, const void* context, Team team, int64_t scratch_bytes) noexcept nogil:
    """Run every part. Returns the sum of their counts, or the status of one that failed."""
    cdef int64_t index, result, total = 0, size = (scratch_bytes + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    cdef int64_t failures = 0  # a bit for each status, since prange can reduce by "or" but not by "min"
    cdef char* memory = <char*>malloc(team.threads * size + CACHE_LINE)
    if memory == NULL:
        return NO_MEMORY
    cdef char* scratch = memory + (CACHE_LINE - <uintptr_t>memory % CACHE_LINE)
    if team.threads == 1:  # entering a parallel region costs 2 µs, even alone
        for index in range(team.parts):
            result = function(context, Part(index=index, count=team.parts, scratch=scratch))
            total += max(result, 0)
            failures |= 1 << max(-result, 0)
    else:
        # The count is per call: omp_set_num_threads would change PyTorch's too.
        for index in prange(team.parts, schedule="dynamic", num_threads=team.threads):
            result = function(context, Part(index=index, count=team.parts, scratch=scratch + threadid() * size))
            total += max(result, 0)
            failures |= 1 << max(-result, 0)
    free(memory)
    for result in range(NO_KERNEL, 0):
        if failures >> -result & 1:
            return result
    return total


cdef int raise_for_status(int64_t status) except -1:
    """Raise for a failure that is not the input's fault. Only the caller can explain BAD_INPUT."""
    if status == NO_MEMORY:
        raise MemoryError
    if status == NO_KERNEL:
        raise NotImplementedError("embedkit has no kernel for this operation on this format")
    return 0


def _before_fork():
    # A child would wait forever for pool threads that it did not inherit.
    release_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
