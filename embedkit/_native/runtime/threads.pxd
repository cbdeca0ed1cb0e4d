from libc.stdint cimport int64_t

ctypedef int64_t (*Part)(void* job, int64_t part) noexcept nogil

cdef enum:
    PARTS_PER_THREAD = 4  # costs are estimates, so threads that finish early take more

cpdef int check_threads(threads) except -1
cdef int threads_for(int requested, double nanoseconds) except -1
cdef int64_t run_parts(Part part, void* job, int64_t parts, int threads) noexcept nogil
