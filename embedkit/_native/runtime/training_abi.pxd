# What the training kernels and their drivers agree on.
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t

from .abi cimport MAX, Bags, Pooling, Rows


cdef enum:
    TERMS_AHEAD = 16  # the terms between a source's prefetch and its use
    UPDATED_ROWS = 16  # in a block, whose gradients are all summed before any is applied
    BLOCK_QUERIES = 64  # whose softmax is worked out together
    FIRST_GROUP_BITS = 0x00800000  # the smallest normal float32, since denormals may all compare equal


cdef struct Use:  # one feature's part in a table's gradient
    Pooling feature  # its column is that in `grad`
    Bags bags
    Rows grad  # float32, with a row for each bag
    float* weight_grads  # to fill, one for each id; or NULL


cdef struct Term:  # one id's part:  the gradient of `row` += weight * sources[source]
    uint32_t row  # the table's number of rows, if the id was left out
    uint32_t source
    float weight


cdef struct Gradient:  # of one table, or a share of that for one thread. kernels/backward/terms.pxi draws it
    Rows table
    const Use* uses
    int64_t use_count
    bint wanted  # if not, its uses are only checked and given their weights' gradients
    const uint8_t* fixed  # a bit for each row, lowest first, which is set if the row gets no gradient; or NULL
    float* sources  # `source_pitch` floats apart
    uint32_t first_source  # the number of its first use's first source
    Term* terms  # one for each id, and then TERMS_AHEAD that are only read for prefetching
    Term* spare  # as many
    int64_t term_count
    float largest_square  # among its sources
    float largest_weight
    # The results of `sort`: distinct row j is rows[j], and its terms are terms[starts[j]:starts[j + 1]].
    uint32_t* rows  # a prefetch that took the row from its first term would itself wait for memory
    uint32_t* starts
    int64_t row_count
    int64_t rows_before  # the distinct rows in the table's earlier shares


cdef enum:  # in the order of descriptors.RULES
    WRITE_OUT
    SGD
    ADAGRAD
    ROWWISE_ADAGRAD
    ADAM
    ASSIGN


cdef struct Update:  # what to do with a table's gradient
    int rule
    float rate
    float keep  # the share of a row that weight decay leaves
    float l2  # times the row, this is added to its gradient
    float eps
    float betas[2]
    float one_minus_betas[2]
    uint64_t noise  # the seed of stochastic rounding, for this table and step
    float* state[2]  # WRITE_OUT puts the distinct rows' gradients in the first; ASSIGN reads their new values there
    int64_t* rows  # for WRITE_OUT


cdef struct Softmax:  # one call of softmax_loss. kernels/softmax/softmax.pxi explains it
    Rows queries  # float32
    const float* items  # `source_pitch` floats apart, and padded with zeros
    int64_t item_count
    const float* log_q  # one for each item
    const float* groups  # one for each item: above 0, and equal for items with the same id
    const int32_t* same_query  # for each query, the next with its id, round in a ring; or NULL
    const float* query_weights  # or NULL
    double inverse_temperature
    float* item_sums  # the items' gradients so far, `source_pitch` floats apart
    # The results, without padding.
    double* losses  # one for each query
    float* grad_queries
    float* grad_items


cdef struct TrainingKernels:
    int64_t (*collect)(Gradient*, void* scratch) noexcept nogil  # checks the uses, and makes their terms and sources
    void (*sort)(Gradient*) noexcept nogil  # brings each row's terms together
    # Distinct rows first..last of a sorted gradient.
    int64_t (*update)(const Gradient*, const Update*, int64_t first, int64_t last, void* scratch) noexcept nogil
    # One block's losses and gradients. It leaves `softmax_block_floats` in `memory` for `softmax_items`.
    int64_t (*softmax_queries)(const Softmax*, int64_t block, float* memory, void* scratch) noexcept nogil
    # Adds one block's part to the gradients of items first..last. An item must get the blocks in order.
    int64_t (*softmax_items)(const Softmax*, int64_t block, float* memory, int64_t first, int64_t last) noexcept nogil


cdef inline int64_t source_pitch(int64_t dim) noexcept nogil:
    """Whole cache lines, which are also whole vectors."""
    return (dim + 15) // 16 * 16


cdef inline int64_t source_count(const Use* use) noexcept nogil:
    return use.bags.end - use.bags.begin if use.feature.mode == MAX else use.grad.count


cdef inline int64_t backward_scratch_bytes(int64_t dim) noexcept nogil:
    """A block's gradients, a row in float32, and a row in float64."""
    return 4 * (UPDATED_ROWS + 3) * source_pitch(dim)


cdef inline int64_t softmax_block_floats(int64_t item_count, int64_t dim) noexcept nogil:
    """A weight for each query and item, then the queries, and then 64 bits for each item."""
    return BLOCK_QUERIES * (item_count + source_pitch(dim)) + 2 * source_pitch(item_count)


cdef inline int64_t softmax_scratch_bytes(int64_t dim) noexcept nogil:
    """A row for each query of a block."""
    return 4 * BLOCK_QUERIES * source_pitch(dim)
