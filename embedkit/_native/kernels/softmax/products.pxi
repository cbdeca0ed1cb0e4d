# A matrix product, out = left @ right, for operands that fit in the cache.
#
# A tile of `out`, up to TILE_ROWS rows by a few vectors, stays in registers. Each step loads one row of `right`,
# and multiplies it by one value of `left` for each row of the tile. Since `left` is read a value at a time, it may
# be transposed. Every value of `out` is summed in the same order, whichever tile it falls in.

cdef enum:
    TILE_ROWS = 6


cdef struct Product:  # all distances are in floats
    float* out
    const float* left
    const float* right
    int64_t pitch  # between the rows of `out`, and between those of `right`
    int64_t left_row_step
    int64_t left_column_step
    int64_t depth  # the columns of `left` and the rows of `right`
    bint adds  # whether the product is added to `out`, or replaces it


cdef inline void multiply_tile(const Product* product, int64_t row, int64_t column, int rows, int width) noexcept nogil:
    cdef vec totals[TILE_ROWS][4]
    cdef vec values[4]
    cdef vec factor
    cdef int64_t pitch = product.pitch, row_step = product.left_row_step, column_step = product.left_column_step
    cdef const float* left = product.left + row * row_step
    cdef const float* right = product.right + column
    cdef float* out = product.out + row * pitch + column
    cdef int64_t _
    cdef int i, k
    for i in range(rows):
        for k in range(width):
            totals[i][k] = vsplat(0)
    for _ in range(product.depth):
        for k in range(width):
            values[k] = vload_f32(right + k * LANES)
        for i in range(rows):
            factor = vsplat(left[i * row_step])
            for k in range(width):
                totals[i][k] = vfma(factor, values[k], totals[i][k])
        left, right = left + column_step, right + pitch
    if product.adds:
        for i in range(rows):
            for k in range(width):
                vstore_f32(out + k * LANES, vadd(totals[i][k], vload_f32(out + k * LANES)))
            out += pitch
    else:
        for i in range(rows):
            for k in range(width):
                vstore_f32(out + k * LANES, totals[i][k])
            out += pitch


cdef inline void multiply_strip(const Product* product, int64_t rows, int64_t column, int width) noexcept nogil:
    cdef int64_t row = 0
    while rows - row >= TILE_ROWS:
        multiply_tile(product, row, column, TILE_ROWS, width)
        row += TILE_ROWS
    if rows - row >= 4:
        multiply_tile(product, row, column, 4, width)
        row += 4
    while row < rows:
        multiply_tile(product, row, column, 1, width)
        row += 1


cdef void multiply(const Product* product, int64_t rows, int64_t vectors) noexcept nogil:
    """Fill `rows` rows of `vectors` vectors each. The widest tile is the largest whose totals fit in registers."""
    cdef int64_t done = 0
    while TILE_VECTORS >= 16 and vectors - done >= 4:
        multiply_strip(product, rows, done * LANES, 4)
        done += 4
    while TILE_VECTORS >= 8 and vectors - done >= 2:
        multiply_strip(product, rows, done * LANES, 2)
        done += 2
    while done < vectors:
        multiply_strip(product, rows, done * LANES, 1)
        done += 1
