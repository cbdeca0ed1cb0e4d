# Keeping a query's best k rows, given the scores of a block. Nothing here knows how they were worked out.
#
# The best so far are a heap of ranks (runtime/ranks.pxd), with the worst of them on top. Nearly every score is below
# that one, which vector comparisons show; only the others are looked at one by one.

cdef extern from * nogil:
    int lowest_set_bit "__builtin_ctzll"(uint64_t bits)


cdef inline void replace_worst(uint64_t* heap, int64_t size, uint64_t rank) noexcept nogil:
    cdef int64_t place = 0, child = 1
    while child + 1 < size:
        child += heap[child + 1] < heap[child]  # not a branch, which would be mispredicted half of the time
        if rank < heap[child]:
            break
        heap[place] = heap[child]
        place, child = child, 2 * child + 1
    if child + 1 == size and heap[child] < rank:  # the last leaf can be an only child
        heap[place] = heap[child]
        place = child
    heap[place] = rank


cdef inline bint is_excluded(const TopK* task, int64_t query, int64_t row) noexcept nogil:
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


cdef inline void keep_best(
    const TopK* task, int64_t query, const float* scores, const int64_t* rows, int64_t count
) noexcept nogil:
    cdef uint64_t* heap = task.heaps + query * task.k
    cdef vec worst = vsplat(score_of(heap[0]))  # NaN until the heap is full, and nothing is less than that
    cdef uint64_t rank, beaten = 0
    cdef int64_t i, row
    for i in range(vectors_in(count)):
        beaten |= <uint64_t>vbits(vless(vload_f32(scores + i * LANES), worst)) << i * LANES
    cdef uint64_t contenders = ~beaten & ~0ULL >> (SCORED_ROWS - count)
    while contenders:
        i = lowest_set_bit(contenders)
        contenders &= contenders - 1
        row = task.first_row + rows[i]
        rank = rank_of(scores[i], row)
        if rank > heap[0] and scores[i] == scores[i] and not is_excluded(task, query, row):
            replace_worst(heap, task.k, rank)
