from libc.stdint cimport int64_t


cdef struct Team:  # who works on one call
    int threads
    int64_t parts
    bint interruptible  # whether Ctrl-C may leave the work half done


cdef struct Part:  # what a thread is given each time it asks for more work
    int64_t index
    int64_t count  # of parts in the call
    int thread  # from 0; no two parts with the same one run at once
    void* scratch  # this thread's own, aligned to a cache line, and as its last part left it


# Returns a count, or a negative status from abi.pxd.
ctypedef int64_t (*PartFunction)(const void* context, Part part) noexcept nogil

cpdef int check_threads(threads) except -1
cdef Team team_for(int requested, double nanoseconds) noexcept
cdef int64_t run_parts(PartFunction function, const void* context, Team team, int64_t scratch_bytes) except? -2


cdef inline (int64_t, int64_t) even_share(int64_t total, Part part) noexcept nogil:
    """This part's start and stop among `total` things of equal cost."""
    return total * part.index // part.count, total * (part.index + 1) // part.count
