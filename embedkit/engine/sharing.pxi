# What all the threads that use one model share: its counts, and the gate through which it is read and changed.

cdef extern from * nogil:
    """
    #define load_sequence(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define store_sequence(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    #define store_in_order(place, value) __atomic_store_n(place, value, __ATOMIC_SEQ_CST)
    #define finish_reads() __atomic_thread_fence(__ATOMIC_ACQUIRE)
    #define hold_back_writes() __atomic_thread_fence(__ATOMIC_RELEASE)
    #define add_atomically(place, amount) __atomic_add_fetch(place, amount, __ATOMIC_SEQ_CST)
    static _Thread_local int64_t own_commits, own_forks;
    """
    int64_t load_sequence(const int64_t* place)
    void store_sequence(int64_t* place, int64_t value)
    void store_in_order(int64_t* place, int64_t value)
    void finish_reads()
    void hold_back_writes()
    int64_t add_atomically(int64_t* place, int64_t amount)
    int64_t own_commits, own_forks  # this thread's shares of `commits` and `forks`


cdef extern from "<pthread.h>" nogil:
    ctypedef void (*ForkHandler)() noexcept nogil
    int pthread_atfork(ForkHandler before, ForkHandler in_parent, ForkHandler in_child)


# A commit may let go of the GIL, so `os.fork` waits for those in progress, or a child would start with half of one.
cdef int64_t commits = 0, forks = 0


cdef void begin_commit() noexcept:
    global own_commits
    own_commits += 1
    add_atomically(&commits, 1)
    while add_atomically(&forks, 0) > own_forks and own_commits == 1 and not own_forks:
        add_atomically(&commits, -1)
        with nogil:
            usleep(50)
        add_atomically(&commits, 1)


cdef void end_commit() noexcept:
    global own_commits
    own_commits -= 1
    add_atomically(&commits, -1)


def _hold_commits():
    global own_forks
    own_forks += 1
    add_atomically(&forks, 1)
    with nogil:
        while add_atomically(&commits, 0) > own_commits:
            usleep(50)


def _release_commits():
    global own_forks
    own_forks -= 1
    add_atomically(&forks, -1)


cdef void forget_other_threads() noexcept nogil:
    global commits, forks
    commits, forks = own_commits, own_forks


os.register_at_fork(before=_hold_commits, after_in_parent=_release_commits, after_in_child=_release_commits)
if pthread_atfork(NULL, NULL, forget_other_threads) != 0:
    raise MemoryError


@cython.final
cdef class Epoch:
    """Counts events of one kind in the whole process, so that what was compiled before one can find that out.

    It is not kept for each model, since a user may put one table or processor in several.
    """

    cdef int64_t count

    @property
    def value(self):
        return load_sequence(&self.count)

    def advance(self):
        add_atomically(&self.count, 1)


cdef Epoch moves = Epoch(), swaps = Epoch()
table_moves = moves  # a table has grown or become writable
processor_swaps = swaps  # a processor has taken another's attributes
outdatings = Epoch()  # a prepared batch may be out of date: parameters have changed, or an id has lost its row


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


cdef object MOVED = object()  # in place of the result of a read that a commit has interrupted


@cython.final
cdef class Gate:
    """The only way to change a model. It lets readers see all of a change or none, without taking a lock.

    `sequence` is odd during a change, and never the same after one. A reader notes it, reads, and looks again. If it
    has moved, the reader starts over, this time with a pin, and a commit waits until no other thread has one. No new
    pin is given while a commit waits: such a reader just tries again without. So readers never wait for each other,
    and a commit waits only for those that an earlier one has interrupted, and that had begun before it came.

    The fences keep the reads and the writes between the two uses of `sequence`, on CPUs that would reorder them.
    """

    cdef int64_t sequence
    cdef readonly int64_t writes  # how many have ended
    cdef int64_t writing_in  # the `fork_depth` of the process in which a write is under way, or -1
    cdef int64_t waiting_in  # the same for a commit that wants no new pins
    cdef object locks, pins  # each pin has its thread's identifier

    def __init__(self):
        self.locks, self.pins, self.writing_in, self.waiting_in = PerProcess(RLock), PerProcess(dict), -1, -1

    @property
    def lock(self):
        """While it is held, no other thread writes. It is reentrant, so that a signal handler can save the model."""
        return self.locks.get()

    def write(self, stage):
        """Call `stage()`, which gives (actions, whether readers must see them whole, a result), and run the actions.

        Python runs signal handlers only between bytecodes. There are none here or in the actions, so Ctrl-C can neither
        come between two actions nor leave a lock held.
        """
        cdef list actions
        with self.locks.get():
            if self.writing_in == fork_depth():
                raise RuntimeError("a step or another change cannot begin inside another")
            self.writing_in = fork_depth()
            try:
                actions, whole, result = stage()
                if whole:
                    self.wait_for_pins()
                self.commit(actions, whole)
            finally:
                self.writing_in = -1
                store_in_order(&self.waiting_in, -1)
        return result

    cdef int wait_for_pins(self) except -1:
        cdef dict pins = self.pins.get()
        store_in_order(&self.waiting_in, <int64_t>fork_depth())
        while set(pins.copy().values()) - {get_ident()}:
            with nogil:
                usleep(50)
            PyErr_CheckSignals()
        return 0

    cdef int commit(self, list actions, bint whole) except -1:
        begin_commit()
        if whole:
            store_sequence(&self.sequence, (self.sequence + 2) | 1)
            hold_back_writes()
        try:
            for action in actions:
                action()
        finally:
            self.writes += 1
            if whole:
                store_sequence(&self.sequence, self.sequence + 1)
            end_commit()
        return 0

    cdef inline int64_t begin_reading(self) noexcept:
        return load_sequence(&self.sequence)

    cdef inline bint has_moved(self, int64_t before) noexcept:
        finish_reads()
        return load_sequence(&self.sequence) != before

    cdef void wait_out_commit(self) noexcept:
        """In a forked child, the sequence may be odd with no commit under way."""
        cdef int64_t depth = fork_depth()
        with nogil:
            while load_sequence(&self.sequence) & 1 and load_sequence(&self.waiting_in) == depth:
                usleep(20)

    cdef read_again(self, function):
        cdef dict pins = self.pins.get()
        cdef int64_t before
        while True:
            pin = object()
            try:
                pins[pin] = get_ident()
                if add_atomically(&self.waiting_in, 0) != fork_depth():
                    return function()
            finally:
                pins.pop(pin, None)
            self.wait_out_commit()
            before = self.begin_reading()
            if (result := self.attempt(function, before)) is not MOVED:
                return result

    cdef attempt(self, function, int64_t before):
        if before & 1:
            return MOVED
        try:
            result = function()
        except Exception:
            if not self.has_moved(before):
                raise
            return MOVED
        return MOVED if self.has_moved(before) else result

    def read(self, function):
        """The result of `function()`, from a time without a change. It may be called more than once."""
        result = self.attempt(function, self.begin_reading())
        return self.read_again(function) if result is MOVED else result
