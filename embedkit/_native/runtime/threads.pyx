"""The thread policy, and the only parallel loop. Without OpenMP everything runs serially."""

from cpython.exc cimport PyErr_CheckSignals
from cython.parallel cimport prange
from libc.stdint cimport uintptr_t
from libc.stdlib cimport free, malloc
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec
from posix.types cimport clockid_t

from .abi cimport CACHE_LINE, NO_KERNEL

from ..._checks.brevity import shown
from ..._checks.require import as_integer
from .quota import cpu_quota


cdef extern from "runtime/openmp.h" nogil:
    const bint EK_OPENMP
    const int EK_PAUSE_SOFT
    ctypedef int (*PauseFunction)(int kind) noexcept nogil
    PauseFunction find_pause_function()
    bint start_runtime_that_restarts()
    int omp_get_max_threads()
    int omp_get_num_procs()
    void omp_set_num_threads(int count)


cdef extern from "<pthread.h>" nogil:
    ctypedef void (*ForkHandler)() noexcept nogil
    int pthread_atfork(ForkHandler before, ForkHandler in_parent, ForkHandler in_child)


cdef enum:
    MOST_THREADS = 1024  # a larger request counts as this many, which bounds the number of parts
    PARTS_PER_THREAD = 4  # costs are estimates, so threads that finish early take more
    NANOSECONDS_PER_THREAD = 20_000  # less work than this does not repay waking a thread
    LONGEST_PART = 1_000_000  # nanoseconds, by an estimate that may be ten times too low
    PARTS_IN_FIRST_ROUND = 16  # for each thread
    MOST_PARTS = 1 << 20
    SHORT_ROUND = 50_000_000  # nanoseconds

include "contention.pxi"

cdef int quota = min(cpu_quota() or MOST_THREADS, MOST_THREADS)
openmp = EK_OPENMP


# With GNU's OpenMP, a child inherits the forking thread's pool without the threads in it, and would wait for them for
# ever. So the pool is ended before each fork. Where the runtime cannot do that, the child stays on one thread.
# LLVM's OpenMP makes a new pool in the child by itself, but forgets the thread limit, so that is carried over.
cdef bint runtime_restarts = start_runtime_that_restarts()
cdef PauseFunction pause = find_pause_function()
cdef bint pool_is_lost = False
cdef int64_t forks_behind_us = 0


cdef extern from *:
    """
    static _Thread_local int pool_was_ended;  /* two threads may fork at once, each with a pool of its own */
    static _Thread_local int limit_at_fork;
    """
    bint pool_was_ended
    int limit_at_fork


cdef void before_fork() noexcept nogil:
    global pool_was_ended, limit_at_fork
    if runtime_restarts:
        limit_at_fork = omp_get_max_threads()
    else:
        # Ending a lost pool would wait for its threads too.
        pool_was_ended = not pool_is_lost and pause != NULL and pause(EK_PAUSE_SOFT) == 0


cdef void in_forked_child() noexcept nogil:
    global pool_is_lost, forks_behind_us
    if runtime_restarts:
        omp_set_num_threads(limit_at_fork)
    else:
        pool_is_lost = not pool_was_ended
    forks_behind_us += 1


# Not os.register_at_fork, whose hooks do not run when a server such as uWSGI calls libc's fork.
if pthread_atfork(before_fork, NULL, in_forked_child) != 0:
    raise MemoryError


def fork_depth():
    """How many forks lie between the process that imported embedkit and this one. Unlike a pid, it never recurs."""
    return forks_behind_us


def thread_limit():
    """OpenMP's setting for the calling thread. threadpoolctl changes it, and a new thread does not inherit it."""
    return omp_get_max_threads()


def set_thread_limit(int limit):
    """Give the calling thread another's `thread_limit`. Only for threads that embedkit started."""
    omp_set_num_threads(limit)


cdef int usable_cpus() noexcept:
    """More threads than this gain nothing, and libgomp ends the process when it cannot start one."""
    return 1 if pool_is_lost else min(omp_get_num_procs(), quota)


cpdef int default_threads() noexcept:
    """The least of OpenMP's setting (OMP_NUM_THREADS, threadpoolctl), CPU affinity and the quota."""
    return min(omp_get_max_threads(), usable_cpus())


cpdef int check_threads(threads) except -1:
    """A user's `threads` argument as a count, with 0 for the default."""
    if threads is None:
        return 0
    count = threads if type(threads) is int else as_integer(threads)
    if count is None:
        raise TypeError(f"threads must be a positive integer or None, not {shown(threads)}")
    if count < 1:
        raise ValueError(f"threads must be a positive integer or None, not {shown(threads)}")
    return min(count, MOST_THREADS)


cdef Team team_for(int requested, double nanoseconds) noexcept:
    """As many threads as work of about this length repays, up to the result of `check_threads` and the CPUs.

    The parts follow the request even where the CPUs are fewer, so a request splits the work alike on any machine.
    """
    cdef double useful = nanoseconds / <double>NANOSECONDS_PER_THREAD
    cdef Team team = Team(threads=1, parts=1, interruptible=True)
    cdef int wanted
    if useful >= 2 and requested != 1 and EK_OPENMP and (requested or threads_pay()):
        wanted = <int>min(useful, <double>(requested or default_threads()))
        team.threads = min(wanted, usable_cpus()) if requested else wanted
        team.parts = 1 if wanted == 1 else wanted * PARTS_PER_THREAD
    if nanoseconds > <double>LONGEST_PART * PARTS_IN_FIRST_ROUND:
        team.parts = max(team.parts, <int64_t>min(nanoseconds / <double>LONGEST_PART, <double>MOST_PARTS))
    return team


cdef struct Call:
    PartFunction function
    const void* context
    Team team
    char* scratch
    int64_t scratch_bytes  # for each thread


cdef struct Round:
    int64_t next, last  # of its parts
    int64_t total  # of their counts
    int64_t failures  # a bit for each status
    int64_t cpu_time  # of all its threads, without their waits for each other


cdef void take_parts(const Call* call, Round* round, int thread) noexcept nogil:
    cdef Part part = Part(
        index=0, count=call.team.parts, thread=thread, scratch=call.scratch + thread * call.scratch_bytes
    )
    cdef int64_t result, total = 0
    while True:
        part.index = fetch_and_add(&round.next, 1)
        if part.index >= round.last:
            break
        result = call.function(call.context, part)
        total += max(result, 0)
        if result < 0:
            set_bits(&round.failures, 1 << -result)
    fetch_and_add(&round.total, total)


cdef void take_parts_timed(const Call* call, Round* round, int thread) noexcept nogil:
    cdef int64_t start = nanoseconds_on(CLOCK_THREAD_CPUTIME_ID)
    take_parts(call, round, thread)
    fetch_and_add(&round.cpu_time, nanoseconds_on(CLOCK_THREAD_CPUTIME_ID) - start)


cdef int64_t run_round(const Call* call, int64_t first, int64_t last) noexcept nogil:
    """Returns the sum of the parts' counts, or the status of one that failed."""
    cdef Round round = Round(next=first, last=last, total=0, failures=0, cpu_time=0)
    cdef int64_t start, status
    cdef int thread
    if call.team.threads == 1:  # entering a parallel region costs 2 µs, even alone
        take_parts(call, &round, 0)
    else:
        start = nanoseconds_on(CLOCK_MONOTONIC)
        # The count is per call: omp_set_num_threads would change PyTorch's too.
        for thread in prange(call.team.threads, schedule="static", num_threads=call.team.threads):
            take_parts_timed(call, &round, thread)
        settle_up(round.cpu_time, start)
    for status in range(NO_KERNEL, 0):
        if round.failures >> -status & 1:
            return status
    return round.total


cdef int64_t run_rounds(const Call* call) except? -2:
    """Python acts on Ctrl-C only between rounds. Each costs a wait for the GIL, so they grow while they are short."""
    cdef int64_t result, total = 0, first = 0, last, count = call.team.threads * PARTS_IN_FIRST_ROUND
    cdef int64_t start = 0
    while first < call.team.parts:
        last = min(first + count, call.team.parts) if call.team.interruptible else call.team.parts
        if first:
            PyErr_CheckSignals()
        if last < call.team.parts:
            start = nanoseconds_on(CLOCK_MONOTONIC)
        with nogil:
            result = run_round(call, first, last)
        if result < 0:
            return result
        if last < call.team.parts and nanoseconds_on(CLOCK_MONOTONIC) - start < SHORT_ROUND:
            count *= 2
        first, total = last, total + result
    return total


cdef int64_t run_parts(PartFunction function, const void* context, Team team, int64_t scratch_bytes) except? -2:
    """Run every part without the GIL. Returns the sum of their counts, or BAD_INPUT for the caller to explain."""
    cdef int64_t result, size = (scratch_bytes + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE
    cdef char* memory = <char*>malloc(team.threads * size + CACHE_LINE)
    if memory == NULL:
        raise MemoryError
    cdef Call call
    call.function, call.context, call.team, call.scratch_bytes = function, context, team, size
    call.scratch = memory + (CACHE_LINE - <uintptr_t>memory % CACHE_LINE)
    try:
        result = run_rounds(&call)
    finally:
        free(memory)
    if result == NO_KERNEL:
        raise NotImplementedError("embedkit has no kernel for this operation on this format")
    return result
