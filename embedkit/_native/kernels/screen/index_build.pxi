# Building an index: measuring rows, so that the driver can sort them by length, and then coding rows in
# four bits, each at its place in that order. `IndexCodes` in runtime/search_abi.pxd has the layout.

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


cdef int64_t find_lengths(const Rows* table, int64_t first, int64_t last, float* lengths, void* scratch) noexcept nogil:
    cdef Unpacked block = start_unpacking(table, scratch)
    cdef RowMeasures measures
    cdef int64_t number, start
    for number in range(first, last):
        start = number * SCORED_ROWS
        block.count = min(table.count - start, <int64_t>SCORED_ROWS)
        if unpack_rows(<float*>block.values, block.padded_dim, table, address_of(table, start), block.count) < 0:
            return NO_KERNEL
        memset(&measures, 0, sizeof(RowMeasures))
        measure_rows(&measures, block)
        memcpy(lengths + start, measures.lengths, 4 * block.count)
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


cdef void store_rows(
    const IndexCodes* index, const uint32_t* places, const char* codes, const RowMeasures* measures, Unpacked block
) noexcept nogil:
    cdef Coding coding = index_coding(block.dim)
    cdef int64_t i, row, vector, eight, eights = eights_in(block.dim)
    cdef uint16_t scales[SCORED_ROWS]
    cdef uint16_t radii[SCORED_ROWS]
    cdef char* record
    cdef const uint32_t* words
    cdef LengthRange* lengths
    cdef vec radius
    for vector in range(vectors_in(block.count)):
        i = vector * LANES
        radius = radius_of(vload_f32(measures.errors + i), vload_f32(measures.lengths + i), coding)
        vstore_bf16(scales + i, vload_f32(measures.scales + i))
        # Rounding to bfloat16 takes off at most one part in 256, so the stored radius is never too small.
        vstore_bf16(radii + i, vmul(radius, vsplat(1 + 1.0 / 250)))
    for i in range(block.count):
        row, lengths = places[i] % SCORED_ROWS, index.lengths + places[i] // SCORED_ROWS
        record = index.planes + row // PLANE_ROWS * index.plane_bytes
        record += places[i] // SCORED_ROWS * record_bytes(block.dim)
        words = <const uint32_t*>(codes + i * block.padded_dim)
        for eight in range(eights):
            (<uint32_t*>(record + eight * CACHE_LINE))[row % PLANE_ROWS] = words[2 * eight] | words[2 * eight + 1] << 4
        (<uint16_t*>(record + eights * CACHE_LINE))[row % PLANE_ROWS] = scales[i]
        (<uint16_t*>(record + eights * CACHE_LINE))[row % PLANE_ROWS + PLANE_ROWS] = radii[i]
        lengths.shortest = min(lengths.shortest, least_length(measures.lengths[i], coding))
        lengths.longest = max(lengths.longest, most_length(measures.lengths[i], coding))


cdef int64_t encode_index(
    const Rows* table, const uint32_t* rows, const uint32_t* places, int64_t count, const IndexCodes* index,
    void* scratch,
) noexcept nogil:
    cdef Unpacked block = start_unpacking(table, scratch)
    cdef char* codes = <char*>(block.values + SCORED_ROWS * block.padded_dim)
    cdef Coding coding = index_coding(table.dim)
    cdef RowMeasures measures
    cdef float* values
    cdef int64_t i
    block.count = count
    for i in range(count):
        prefetch_columns(address_of(table, rows[i]), table.dim, table.format)
    for i in range(count):
        values = <float*>block.values + i * block.padded_dim
        if unpack_rows(values, block.padded_dim, table, address_of(table, rows[i]), 1) < 0:
            return NO_KERNEL
    memset(&measures, 0, sizeof(RowMeasures))
    measure_rows(&measures, block)
    choose_scales(&measures, codes, block, coding)
    encode_rows(codes, measures.errors, measures.scales, block, coding)
    store_rows(index, places, codes, &measures, block)
    return 0
