# Building an index: measuring rows, so that the driver can sort them by length, and then coding the sorted rows in
# four bits. `IndexCodes` in runtime/search_abi.pxd has the layout.

cdef enum:
    SCALES_TRIED = 6

# A smaller scale clips a row's largest values, and rounds the others more finely. Each row keeps the best of these
# shares of its largest magnitude. The first puts that magnitude on the last code.
cdef float FIRST_SHARE = 16.0 / 15, NEXT_SHARE = 0.94


cdef inline Coding index_coding(int64_t dim) noexcept nogil:
    return coding_for(15, 127, dim)


cdef Unpacked start_unpacking(const Rows* table, void* scratch) noexcept nogil:
    cdef int64_t padded_dim = padded_width(table.dim)
    memset(scratch, 0, index_scratch_bytes(table.dim))
    return Unpacked(values=<const float*>scratch, count=0, dim=table.dim, padded_dim=padded_dim)


cdef int64_t measure_block(Unpacked* block, RowMeasures* measures, const Rows* table, int64_t start) noexcept nogil:
    block.count = min(table.count - start, <int64_t>SCORED_ROWS)
    if unpack_rows(<float*>block.values, block.padded_dim, table, address_of(table, start), block.count) < 0:
        return NO_KERNEL
    memset(measures, 0, sizeof(RowMeasures))
    measure_rows(measures, block[0])
    return 0


cdef int64_t find_lengths(const Rows* table, int64_t first, int64_t last, float* lengths, void* scratch) noexcept nogil:
    cdef Unpacked block = start_unpacking(table, scratch)
    cdef RowMeasures measures
    cdef int64_t number
    for number in range(first, last):
        if measure_block(&block, &measures, table, number * SCORED_ROWS) < 0:
            return NO_KERNEL
        memcpy(lengths + number * SCORED_ROWS, measures.lengths, 4 * block.count)
    return 0


cdef void choose_scales(RowMeasures* measures, char* codes, Unpacked block, Coding coding) noexcept nogil:
    """Fill `scales` with bfloat16 values, which the index can store exactly."""
    cdef float scales[SCORED_ROWS]
    cdef float errors[SCORED_ROWS]
    cdef uint16_t narrowed[LANES]
    cdef float share = FIRST_SHARE
    cdef mask better
    cdef int64_t i, vector, attempt
    for attempt in range(SCALES_TRIED):
        for vector in range(vectors_in(block.count)):
            i = vector * LANES
            vstore_bf16(narrowed, scales_to_cover(vload_f32(measures.largest + i), share, coding))
            vstore_f32(scales + i, vload_bf16(narrowed))
        encode_rows(codes, errors, scales, block, coding)
        for vector in range(vectors_in(block.count)):
            i = vector * LANES
            better = vless(vload_f32(errors + i), vload_f32(measures.errors + i) if attempt else vsplat(INFINITY))
            vstore_f32(measures.scales + i, vselect(better, vload_f32(scales + i), vload_f32(measures.scales + i)))
            vstore_f32(measures.errors + i, vselect(better, vload_f32(errors + i), vload_f32(measures.errors + i)))
        share *= NEXT_SHARE


cdef void store_block(
    const IndexCodes* index, int64_t number, const char* codes, const RowMeasures* measures, Unpacked block
) noexcept nogil:
    cdef Coding coding = index_coding(block.dim)
    cdef int64_t row, vector, eight, eights = eights_in(block.dim)
    cdef char* records = index.planes + number * record_bytes(block.dim)
    cdef char* place
    cdef const uint32_t* words
    cdef vec radius
    cdef LengthRange lengths = LengthRange(shortest=INFINITY, longest=0)
    for row in range(block.count):
        words = <const uint32_t*>(codes + row * block.padded_dim)
        place = records + row // PLANE_ROWS * index.plane_bytes + row % PLANE_ROWS * 4
        for eight in range(eights):
            (<uint32_t*>(place + eight * CACHE_LINE))[0] = words[2 * eight] | words[2 * eight + 1] << 4
        lengths.shortest = min(lengths.shortest, least_length(measures.lengths[row], coding))
        lengths.longest = max(lengths.longest, most_length(measures.lengths[row], coding))
    index.lengths[number] = lengths
    for vector in range(vectors_in(block.count)):
        row = vector * LANES
        place = records + row // PLANE_ROWS * index.plane_bytes + eights * CACHE_LINE + row % PLANE_ROWS * 2
        radius = radius_of(vload_f32(measures.errors + row), vload_f32(measures.lengths + row), coding)
        vstore_bf16(place, vload_f32(measures.scales + row))
        # Rounding to bfloat16 takes off at most one part in 256, so the stored radius is never too small.
        vstore_bf16(place + 2 * PLANE_ROWS, vmul(radius, vsplat(1 + 1.0 / 250)))


cdef int64_t encode_index(
    const Rows* table, int64_t first, int64_t last, const IndexCodes* index, void* scratch
) noexcept nogil:
    cdef Unpacked block = start_unpacking(table, scratch)
    cdef char* codes = <char*>(block.values + SCORED_ROWS * block.padded_dim)
    cdef Coding coding = index_coding(table.dim)
    cdef RowMeasures measures
    cdef int64_t number
    for number in range(first, last):
        if measure_block(&block, &measures, table, number * SCORED_ROWS) < 0:
            return NO_KERNEL
        choose_scales(&measures, codes, block, coding)
        encode_rows(codes, measures.errors, measures.scales, block, coding)
        store_block(index, number, codes, &measures, block)
    return 0
