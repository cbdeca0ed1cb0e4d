# Several threads collecting one large table, in two steps.
#
#     pieces   Each is some consecutive bags of one feature. Its terms and sources go exactly where one thread would
#              have put them.
#     ranges   Each is some consecutive rows. A thread reads all the terms, copies those of its range, and sorts them.
#
# Copying and sorting both keep the order of a row's terms, so the sums have the same bits as without a split.
# The ranges' edges come from a sample of the ids, because the popular rows often have the lowest numbers.

cdef enum:
    PIECES_PER_THREAD = 4
    MOST_RANGES = 8  # every range reads all the terms, so more would gain little
    LEAST_RANGE_TERMS = 4096  # sorting fewer does not repay waking a thread
    SAMPLED_IDS = 256
    RANGE_PADDING = TERMS_AHEAD + 8  # terms after a range's own, which also keep threads off each other's cache lines


cdef struct Piece:
    Gradient gradient  # its one use is `use`
    Use use
    const uint32_t* edges  # of its table's ranges
    int range_count
    int64_t terms_below[MOST_RANGES]  # how many of its terms have a row below each edge


cdef struct Split:
    Gradient* whole
    int64_t wanted_pieces  # each feature may add one more
    Piece* pieces
    int64_t piece_count
    int range_count
    uint32_t edges[MOST_RANGES + 1]  # range r has the rows from edges[r] up to edges[r + 1]
    Gradient ranges[MOST_RANGES]


cdef int64_t sampled_id(const Gradient* gradient, uint32_t turn) noexcept:
    """Steps of the golden ratio spread over the ids, and do not fall in with a fixed bag length."""
    cdef int64_t place = <uint64_t><uint32_t>(turn * 0x9E3779B9u) * <uint64_t>gradient.term_count >> 32
    cdef const Use* use = gradient.uses
    while place >= use.bags.end - use.bags.begin:
        place -= use.bags.end - use.bags.begin
        use += 1
    cdef int64_t id = id_at(&use.bags, use.bags.begin + place)
    return -1 if use.feature.rule.padded and id == use.feature.rule.padding_id else id


cdef int choose_edges(Split* split) except -1:
    """Give the ranges about equally many terms. The edges affect only the speed."""
    cdef ndarray sample = new_vector(SAMPLED_IDS, cnp.NPY_UINT32)
    cdef uint32_t* rows = <uint32_t*>data_of(sample)
    cdef int64_t id, index, count = 0, table_rows = split.whole.table.count
    for index in range(SAMPLED_IDS):
        id = sampled_id(split.whole, <uint32_t>index)
        rows[index] = <uint32_t>(id if 0 <= id < table_rows else table_rows)
        count += rows[index] < table_rows
    sample.sort()
    for index in range(1, split.range_count):
        split.edges[index] = rows[count * index // split.range_count]
    split.edges[0], split.edges[split.range_count] = 0, <uint32_t>table_rows
    return 0


cdef int plan_split(Split* split, Gradient* whole, int threads) except -1:
    split.whole, split.wanted_pieces = whole, PIECES_PER_THREAD * threads
    split.range_count = <int>max(1, min(<int64_t>threads, <int64_t>MOST_RANGES, whole.term_count // LEAST_RANGE_TERMS))
    if not whole.wanted:
        split.range_count = 1
    return choose_edges(split) if split.range_count > 1 else 0


cdef inline int64_t terms_in_ranges(const Split* split) noexcept:
    """The room that the ranges need in the table's `spare`: each has its terms, and then a `spare` of its own."""
    return 2 * (split.whole.term_count + split.range_count * RANGE_PADDING)


cdef Use some_bags(const Use* use, int64_t first, int64_t last, int64_t begin, int64_t end) noexcept:
    """Bags first..last of a use, which hold ids[begin:end]. A use's bags come from a batch, so they have offsets."""
    cdef Use part = use[0]
    part.grad.data, part.grad.count = use.grad.data + first * use.grad.stride, last - first
    if use.weight_grads != NULL:
        part.weight_grads += begin - use.bags.begin
    part.bags.offsets = <const char*>use.bags.offsets + first * (8 if use.bags.wide_offsets else 4)
    part.bags.begin, part.bags.end = begin, end
    return part


cdef bint cut_into_pieces(Split* split, Piece* pieces) noexcept:
    """Give each use pieces in proportion to its ids, with equally many bags in each. False for bad offsets."""
    cdef const Use* use
    cdef Piece* piece = pieces
    cdef Gradient upcoming = split.whole[0]  # says where the next piece's terms and sources go
    cdef int64_t index, turn, count, first, last, begin, end
    upcoming.use_count = 1
    for index in range(split.whole.use_count):
        use = split.whole.uses + index
        first, begin = 0, use.bags.begin
        count = 1 + split.wanted_pieces * (use.bags.end - begin) // (split.whole.term_count + 1)
        count = min(count, use.grad.count)
        for turn in range(count):
            last = use.grad.count * (turn + 1) // count
            end = bag_stop(&use.bags, last - 1, begin)
            if end < 0:
                return False
            piece.use = some_bags(use, first, last, begin, end)
            upcoming.uses, upcoming.term_count = &piece.use, end - begin
            piece.gradient, piece.edges, piece.range_count = upcoming, split.edges, split.range_count
            upcoming.terms += end - begin
            upcoming.first_source += <uint32_t>source_count(&piece.use)
            piece, first, begin = piece + 1, last, end
        if begin != use.bags.end:
            return False
    split.pieces, split.piece_count = pieces, piece - pieces
    return True


cdef int64_t collect_piece(Piece* piece, void* scratch) noexcept nogil:
    cdef int64_t i, index, below, status = kernels.training.collect(&piece.gradient, scratch)
    cdef const Term* terms = piece.gradient.terms
    cdef uint32_t edge
    if status < 0:
        return status
    for index in range(1, piece.range_count):
        edge, below = piece.edges[index], 0
        for i in range(piece.gradient.term_count):
            below += terms[i].row < edge
        piece.terms_below[index] = below
    return 0


cdef void place_ranges(Split* split) noexcept:
    """Gather what the pieces found, and give each range its room."""
    cdef Gradient* whole = split.whole
    cdef const Piece* piece
    cdef int64_t terms_below[MOST_RANGES + 1]
    cdef int64_t index, which, room
    for which in range(split.range_count):
        terms_below[which] = 0
    terms_below[split.range_count] = whole.term_count  # the last range also has room for the ids that were left out
    for index in range(split.piece_count):
        piece = split.pieces + index
        whole.largest_square = max(whole.largest_square, piece.gradient.largest_square)
        whole.largest_weight = max(whole.largest_weight, piece.gradient.largest_weight)
        for which in range(1, split.range_count):
            terms_below[which] += piece.terms_below[which]
    if split.range_count == 1:  # it is sorted where it lies
        split.ranges[0] = whole[0]
        return
    cdef Term* free = whole.spare
    for which in range(split.range_count):
        room = terms_below[which + 1] - terms_below[which] + RANGE_PADDING
        split.ranges[which] = whole[0]
        split.ranges[which].terms, split.ranges[which].spare = free, free + room
        free += 2 * room


cdef int64_t copy_terms_of_rows(Term* kept, const Gradient* whole, uint32_t first, uint32_t last) noexcept nogil:
    """Every term is stored, and only one in the range moves `count` on: a branch would be mispredicted."""
    cdef const Term* terms = whole.terms
    cdef int64_t i, count = 0, term_count = whole.term_count
    cdef uint32_t row
    for i in range(term_count):
        row = terms[i].row
        kept[count] = terms[i]
        count += <uint32_t>(row - first) < <uint32_t>(last - first)
    return count


cdef void sort_range(Split* split, int which) noexcept nogil:
    cdef Gradient* share = split.ranges + which
    if split.range_count > 1:
        share.term_count = copy_terms_of_rows(share.terms, split.whole, split.edges[which], split.edges[which + 1])
    kernels.training.sort(share)


cdef void number_rows(Split* split) noexcept:
    """Count the table's distinct rows, and tell each range how many come before its own."""
    cdef int which
    for which in range(split.range_count):
        split.ranges[which].rows_before = split.whole.row_count
        split.whole.row_count += split.ranges[which].row_count
