# What all the threads that use one model share: its counts, and the gate between its readers and its changes.

cdef extern from * nogil:
    """
    #define load_sequence(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define store_sequence(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define finish_reads() __atomic_thread_fence(__ATOMIC_ACQUIRE)
    #define hold_back_writes() __atomic_thread_fence(__ATOMIC_RELEASE)
    """
    int64_t load_sequence(const int64_t* place)
    void store_sequence(int64_t* place, int64_t value)
    void finish_reads()
    void hold_back_writes()


cdef class Counts:
    """What a model's features have been given. All the engines that select from one model add to the same counts.

    Whatever adds to them holds this object's critical section.
    """

    cdef readonly ndarray ids, unknown
    cdef readonly int64_t skipped

    def __init__(self, features):
        self.ids, self.unknown = np.zeros(features, np.int64), np.zeros(features, np.int64)

    def add_skipped(self, int64_t count):
        with cython.critical_section(self):
            self.skipped += count

    def add_unknown(self, Py_ssize_t place, int64_t count):
        if not 0 <= place < self.unknown.shape[0]:
            raise IndexError(f"there is no feature number {place}")
        with cython.critical_section(self):
            (<int64_t*>data_of(self.unknown))[place] += count


@cython.final
cdef class Gate:
    """Lets readers see all of a change or none of it, without taking a lock while nothing changes.

    `sequence` is odd during a change, and never the same after one. A reader notes it, reads, and looks again. If it
    has moved, the reader starts over while holding `lock`, which a writer holds too. So a writer waits only for readers
    that an earlier change has interrupted, and a reader is interrupted at most once.

    The fences keep the reads and the writes between the two uses of `sequence`, on CPUs that would reorder them.
    """

    cdef int64_t sequence
    cdef object locks

    def __init__(self):
        self.locks = PerProcess(RLock)

    @property
    def lock(self):
        return self.locks.get()

    def close(self):
        store_sequence(&self.sequence, (self.sequence + 2) | 1)
        hold_back_writes()

    def open(self):
        store_sequence(&self.sequence, (self.sequence | 1) + 1)

    cdef inline int64_t begin_reading(self) noexcept:
        return load_sequence(&self.sequence)

    cdef inline bint has_moved(self, int64_t before) noexcept:
        finish_reads()
        return load_sequence(&self.sequence) != before

    def read(self, function):
        """The result of `function()`, from a time without a change. It may be called twice."""
        cdef int64_t before = self.begin_reading()
        if not before & 1:
            try:
                result = function()
                if not self.has_moved(before):
                    return result
            except Exception:
                if not self.has_moved(before):
                    raise
        with self.lock:
            return function()
