# Bringing each row's terms together: a radix sort by row, from the lowest digit up.
#
# It is stable, so a row's terms are added in the order of the features and their ids, whoever adds them.
# The digits are as few as cover the table's rows, so a small table with many terms takes one pass.

cdef enum:
    FEWEST_DIGIT_BITS = 6
    MOST_DIGIT_BITS = 11
    MOST_PASSES = 3


cdef inline void sort_in_passes(Gradient* gradient, int passes, int bits) noexcept nogil:
    cdef uint32_t places[MOST_PASSES][1 << MOST_DIGIT_BITS]
    cdef uint32_t digit, total, count, last_digit = (1u << bits) - 1
    cdef const Term* terms = gradient.terms
    cdef Term* moved
    cdef int64_t i, term_count = gradient.term_count
    cdef int turn
    for turn in range(passes):
        memset(places[turn], 0, 4 << bits)
    for i in range(term_count):
        for turn in range(passes):
            places[turn][terms[i].row >> turn * bits & last_digit] += 1
    for turn in range(passes):
        total, terms, moved = 0, gradient.terms, gradient.spare
        for digit in range(last_digit + 1):
            count = places[turn][digit]
            places[turn][digit] = total
            total += count
        for i in range(term_count):
            digit = terms[i].row >> turn * bits & last_digit
            count = places[turn][digit]
            places[turn][digit] = count + 1
            prefetch(<uintptr_t>(moved + count) + CACHE_LINE)
            moved[count] = terms[i]
        gradient.spare, gradient.terms = gradient.terms, moved


cdef void sort_terms(Gradient* gradient) noexcept nogil:
    cdef int bits = 1
    while gradient.table.count >> bits:
        bits += 1
    # A pass costs about as much for each value of its digit as for each term, so few terms get narrow digits.
    cdef int widest = FEWEST_DIGIT_BITS
    while widest < MOST_DIGIT_BITS and gradient.term_count >> widest:
        widest += 1
    if bits <= widest:
        sort_in_passes(gradient, 1, bits)
    elif bits <= 2 * widest:
        sort_in_passes(gradient, 2, (bits + 1) // 2)
    elif gradient.term_count > 1:
        sort_in_passes(gradient, 3, (bits + 2) // 3)


cdef void find_distinct_rows(Gradient* gradient) noexcept nogil:
    """Every place is stored, and only that of a new row is kept: a branch would be mispredicted."""
    cdef uint32_t* starts = <uint32_t*>gradient.spare
    cdef uint32_t* distinct = starts + gradient.term_count + 1
    cdef const Term* terms = gradient.terms
    cdef int64_t i, rows = 0, previous = -1, count = gradient.term_count
    while count and terms[count - 1].row == gradient.table.count:  # the ids that were left out
        count -= 1
    for i in range(count):
        starts[rows], distinct[rows] = <uint32_t>i, terms[i].row
        rows += terms[i].row != previous
        previous = terms[i].row
    starts[rows] = <uint32_t>count
    gradient.rows, gradient.starts, gradient.row_count = distinct, starts, rows


cdef void sort_gradient(Gradient* gradient) noexcept nogil:
    sort_terms(gradient)
    find_distinct_rows(gradient)
