"""The thread policy, and the only parallel loop. Without OpenMP everything runs serially."""

import operator
import os

from cython.parallel cimport prange

from .abi cimport BAD_INPUT, NO_MEMORY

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


cdef int threads_for(int requested, double nanoseconds) except -1:
    cdef double useful = nanoseconds / <double>NANOSECONDS_PER_THREAD
    if useful < 2 or requested == 1 or not EK_OPENMP:
        return 1
    return <int>min(useful, <double>(requested or default_threads()))


cdef int64_t run_parts(Part part, void* job, int64_t parts, int threads) noexcept nogil:
    """Run every part. Returns the sum of their counts, or the status of a part that failed."""
    cdef int64_t index, result, total = 0, bad_inputs = 0, failures = 0
    if threads == 1:  # entering a parallel region costs 2 µs, even alone
        for index in range(parts):
            result = part(job, index)
            if result < 0:
                return result
            total += result
        return total
    # The count is per call: omp_set_num_threads would change PyTorch's too.
    for index in prange(parts, schedule="dynamic", num_threads=threads):
        result = part(job, index)
        total += max(result, 0)
        bad_inputs += result == BAD_INPUT
        failures += result == NO_MEMORY
    return BAD_INPUT if bad_inputs else NO_MEMORY if failures else total


def _before_fork():
    # A child would wait forever for pool threads that it did not inherit.
    release_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
