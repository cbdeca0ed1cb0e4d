# Sums over a table that holds one scalar for each id:  out[bag] = the sum of weights[id] over the bag's ids.
#
# A row is too small to be worth a separate pass over the ids, so each is checked as it is used. As in pool.pxi,
# a long bag is summed in pieces, which are added up in float64.

cdef inline bint add_scalars(
    float* total, const Unary* task, const Bags* bags, int64_t start, int64_t stop, int format, bint wide_ids
) noexcept nogil:
    cdef int64_t i
    cdef uint64_t row
    total[0] = 0
    for i in range(start, stop):
        row = read_integer(bags.ids, i, wide_ids)
        if unlikely(row >= <uint64_t>task.weights.count):
            return False
        total[0] += load_one(task.weights.data + <int64_t>row * task.weights.stride, format)
    return True


cdef inline int64_t sum_scalars(
    const Unary* shared_task, const Bags* shared_bags, int64_t first, int64_t last, int format, bint wide_ids
) noexcept nogil:
    cdef Unary task = shared_task[0]
    cdef Bags bags = shared_bags[0]
    cdef int64_t start = bag_start(&bags, first), stop, bag
    cdef float total
    cdef double long_total
    if start < bags.begin:
        return BAD_INPUT
    for bag in range(first, last):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        if unlikely(stop - start > MOST_CHECKED):
            long_total = 0
            while start < stop:
                if not add_scalars(&total, &task, &bags, start, min(stop, start + MOST_CHECKED), format, wide_ids):
                    return BAD_INPUT
                long_total += total
                start += MOST_CHECKED
            total = <float>long_total
        elif not add_scalars(&total, &task, &bags, start, stop, format, wide_ids):
            return BAD_INPUT
        store_one(task.out + bag * task.out_stride, total, format)
        start = stop
    return 0


cdef inline int64_t sum_scalars_of(
    const Unary* task, const Bags* bags, int64_t first, int64_t last, int format
) noexcept nogil:
    if bags.wide_ids:
        return sum_scalars(task, bags, first, last, format, True)
    return sum_scalars(task, bags, first, last, format, False)


cdef int64_t pool_unary(const Unary* task, const Bags* bags, int64_t first, int64_t last) noexcept nogil:
    if task.weights.format == FLOAT32:
        return sum_scalars_of(task, bags, first, last, FLOAT32)
    if task.weights.format == FLOAT16:
        return sum_scalars_of(task, bags, first, last, FLOAT16)
    if task.weights.format == BFLOAT16:
        return sum_scalars_of(task, bags, first, last, BFLOAT16)
    return NO_KERNEL
