# The products of a tall matrix with a square one, and with itself. BLAS may round differently at another thread count.

cdef enum:
    GRAM_COLUMNS = 64  # in a strip, which is worked out only down to its part of the diagonal
    GRAM_ROWS = 96


cdef void rotate(float* rows, int64_t count, const float* square, int64_t dim, void* scratch) noexcept nogil:
    cdef int64_t taken, first = 0, pitch = source_pitch(dim)
    cdef Product product = Product(
        out=NULL, left=<const float*>scratch, right=square, pitch=pitch, left_row_step=pitch, left_column_step=1,
        depth=dim, adds=False,
    )
    while first < count:
        product.out, taken = rows + first * pitch, min(count - first, <int64_t>MULTIPLIED_ROWS)
        memcpy(scratch, product.out, 4 * taken * pitch)
        multiply(&product, taken, vectors_in(dim))
        first += taken


cdef void add_gram(float* gram, const float* rows, int64_t count, int64_t dim) noexcept nogil:
    cdef int64_t column, end, first = 0, pitch = source_pitch(dim)
    cdef Product product = Product(
        out=NULL, left=NULL, right=NULL, pitch=pitch, left_row_step=1, left_column_step=pitch, depth=0, adds=True
    )
    while first < count:
        product.left, product.depth = rows + first * pitch, min(count - first, <int64_t>GRAM_ROWS)
        column = 0
        while column < dim:
            product.out, product.right, end = gram + column, product.left + column, min(column + GRAM_COLUMNS, dim)
            multiply(&product, end, vectors_in(end - column))
            column = end
        first += product.depth
