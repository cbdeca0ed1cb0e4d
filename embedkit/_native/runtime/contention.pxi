# Whether threads are paying. A team waits for its last member, and on a busy machine that one may be off its core for
# milliseconds. So each caller keeps an account of the time that its teams have saved, and works alone for a while
# once they have lost more than they saved. No result depends on this.

cdef extern from * nogil:
    """
    #define fetch_and_add(place, amount) __atomic_fetch_add(place, amount, __ATOMIC_RELAXED)
    #define set_bits(place, bits) __atomic_fetch_or(place, bits, __ATOMIC_RELAXED)
    static _Thread_local int64_t time_saved, alone_until;
    """
    int64_t fetch_and_add(int64_t* place, int64_t amount)
    void set_bits(int64_t* place, int64_t bits)
    int64_t time_saved, alone_until


cdef enum:  # in nanoseconds
    MOST_SAVED = 20_000_000  # more would be slow to spend when a machine becomes busy
    BEARABLE_LOSS = 500_000  # several times what waking a thread costs
    LONGEST_ALONE = 1_000_000_000
    ALONE_FOR_EACH_LOST = 40  # so trying again wastes about a fortieth of the time


cdef inline int64_t nanoseconds_on(clockid_t clock) noexcept nogil:
    cdef timespec now
    clock_gettime(clock, &now)
    return <int64_t>now.tv_sec * 1_000_000_000 + now.tv_nsec


cdef inline bint threads_pay() noexcept nogil:
    return alone_until == 0 or nanoseconds_on(CLOCK_MONOTONIC) >= alone_until


cdef void settle_up(int64_t cpu_time, int64_t start) noexcept nogil:
    """Account for a team that began at `start`, and whose work would have taken one thread `cpu_time`."""
    global time_saved, alone_until
    cdef int64_t now = nanoseconds_on(CLOCK_MONOTONIC)
    time_saved = min(time_saved + cpu_time - (now - start), <int64_t>MOST_SAVED)
    if time_saved < -<int64_t>BEARABLE_LOSS:
        alone_until, time_saved = now + min(-time_saved * ALONE_FOR_EACH_LOST, <int64_t>LONGEST_ALONE), 0
