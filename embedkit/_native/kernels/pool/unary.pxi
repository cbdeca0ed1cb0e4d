# Sums over tables that hold one scalar per id.

cdef inline int64_t sum_scalars(
    const Unary* shared_task, const Bags* shared_bags, int64_t first, int64_t last, int format, bint wide_ids
) noexcept nogil:
    cdef Unary task = shared_task[0]
    cdef Bags bags = shared_bags[0]
    cdef int64_t start = bag_start(&bags, first), stop, bag, i
    cdef uint64_t row
    cdef float total
    if start < bags.begin:
        return BAD_INPUT
    for bag in range(first, last):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        total = 0
        for i in range(start, stop):
            row = read_integer(bags.ids, i, wide_ids)
            if unlikely(row >= <uint64_t>task.weights.count):
                return BAD_INPUT
            total += load_one(task.weights.data + <int64_t>row * task.weights.stride, format)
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
    return sum_scalars_of(task, bags, first, last, BFLOAT16)
