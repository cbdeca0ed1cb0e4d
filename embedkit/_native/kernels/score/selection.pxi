# Keeping a query's best k rows, given the scores of a block. Nothing here knows how they were worked out.
#
# The best so far are a heap of ranks (runtime/ranks.pxd), with the worst of them on top. Nearly every score is below
# that one, which vector comparisons show; only the others are looked at one by one.
#
# A heap fills from its last place to its first, which takes linear time. Until it is full, its first place holds the
# number of ranks in it. That number is below every rank, and its score reads as NaN.

cdef extern from * nogil:
    int lowest_set_bit "__builtin_ctzll"(uint64_t bits)
    int set_bits "__builtin_popcountll"(uint64_t bits)


cdef inline void sift_down(uint64_t* heap, int64_t size, int64_t place, uint64_t rank) noexcept nogil:
    """Overwrite heap[place] with `rank`, and restore the order below it.

    No branch depends on the ranks, because such a branch would be mispredicted in most calls. So the walk always goes
    to the bottom, and carries the larger of two ranks down at each level.
    """
    cdef int64_t child, rightmost = 2 * place + 2
    cdef uint64_t lesser
    while rightmost < size:
        child = 2 * place + 1
        child += heap[child + 1] < heap[child]
        lesser = heap[child]
        heap[place] = min(rank, lesser)
        place, rank, rightmost = child, max(rank, lesser), 2 * rightmost + 2
    # The last level may be incomplete. A place without children stands in for its own child.
    heap[place] = rank
    child = min(2 * place + 1, size - 1)
    child += heap[min(child + 1, size - 1)] < heap[child]
    child = place + (child - place) * (2 * place + 1 < size)
    lesser = heap[child]
    heap[place], heap[child] = min(rank, lesser), max(rank, lesser)


cdef inline uint64_t* heap_of(const TopK* task, int64_t query) noexcept nogil:
    return task.heaps + query * task.heap_stride


cdef inline float worst_kept(const TopK* task, int64_t query) noexcept nogil:
    """The k-th best score so far. It is NaN until there are k, and nothing is less than NaN."""
    return score_of(heap_of(task, query)[0])


cdef inline int64_t row_number(const TopK* task, int64_t place) noexcept nogil:
    """The number by which the caller knows the row at this place in `task.table`."""
    return task.first_row + place if task.listed == NULL else task.listed[place]


cdef inline uint64_t lowest_bits(int64_t count) noexcept nogil:
    """A bit for each row of a block of 1 to SCORED_ROWS."""
    return ~0ULL >> (SCORED_ROWS - count)


cdef inline bint is_excluded(const TopK* task, int64_t query, int64_t row) noexcept nogil:
    if task.allowed_by_query != NULL and not task.allowed_by_query[query * task.allowed_stride + row]:
        return True
    if task.excluded == NULL:
        return False
    cdef int64_t middle, low = task.excluded_offsets[query], high = task.excluded_offsets[query + 1]
    while low < high:
        middle = (low + high) >> 1
        if task.excluded[middle] == row:
            return True
        if task.excluded[middle] < row:
            low = middle + 1
        else:
            high = middle
    return False


cdef inline void offer_row(const TopK* task, int64_t query, float score, int64_t place) noexcept nogil:
    cdef uint64_t* heap = heap_of(task, query)
    cdef int64_t heap_place = 0, row = row_number(task, place)
    cdef uint64_t rank = rank_of(score, row)
    if rank <= heap[0] or score != score or is_excluded(task, query, row):
        return
    if not holds_row(heap[0]):
        heap_place = task.k - 1 - <int64_t>heap[0]
        heap[0] += 1
    sift_down(heap, task.k, heap_place, rank)


cdef inline void keep_best(
    const TopK* task, int64_t query, const float* scores, const int64_t* places, int64_t count
) noexcept nogil:
    cdef vec worst = vsplat(worst_kept(task, query))
    cdef uint64_t beaten = 0
    cdef int64_t i
    for i in range(vectors_in(count)):
        beaten |= <uint64_t>vbits(vless(vload_f32(scores + i * LANES), worst)) << i * LANES
    cdef uint64_t contenders = ~beaten & lowest_bits(count)
    while contenders:
        i = lowest_set_bit(contenders)
        contenders &= contenders - 1
        offer_row(task, query, scores[i], places[i])
