"""The driver for pooled lookups: one descriptor for each feature, and one call for each batch.

The bags of all features form one sequence, feature by feature. It is cut into parts of about equal cost, and a
thread pools a part by calling the kernel once for each feature that the part touches.
"""

cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc
from libc.stdint cimport int64_t, uintptr_t
from numpy cimport ndarray

from ..runtime.abi cimport (
    CACHE_LINE, Bags, Pooling, Rows, address_of, bag_start, id_at, ids_ahead, pool_scratch_bytes, prefetch_far,
)
from ..runtime.arrays cimport KeyedBags, RowBlock, as_integers, as_offsets, bags_of, float_format, rows_of, weights_for
from ..isa.selected cimport kernels_for
from ..runtime.threads cimport Part, Team, check_threads, run_parts, team_for

from ..._checks import faults, require
from ..runtime.caches import last_level_bytes

cnp.import_array()

# An output that fits in the cache should stay there for its reader. A larger one only pushes the tables out.
cdef int64_t stream_from_bytes = last_level_bytes()

cdef enum:
    PREFETCHED_BAGS = 32  # in a tiny batch, the next feature alone is too little to look ahead to


cdef struct Lookup:
    const Pooling* features
    const Bags* bags
    int64_t feature_count
    Rows out
    bint stream
    int64_t* bounds  # part p is bags bounds[p] to bounds[p + 1], counted feature by feature


cdef inline double cost(const Pooling* feature, int64_t ids, int64_t bags) noexcept nogil:
    """Rough nanoseconds."""
    return ids * (1 + feature.table.dim / 32.0) + bags * (2 + feature.table.dim / 16.0)


cdef inline double feature_cost(const Lookup* lookup, int64_t feature) noexcept nogil:
    cdef const Bags* bags = &lookup.bags[feature]
    return cost(&lookup.features[feature], bags.end - bags.begin, lookup.out.count)


cdef void split_by_cost(Lookup* lookup, int64_t parts, double total) noexcept nogil:
    """Find each bound: first the feature that it falls in, and then by bisection the bag."""
    cdef int64_t part, feature = 0, low = 0, high, middle
    cdef double before = 0, wanted
    cdef const Bags* bags
    for part in range(1, parts):
        wanted = total * part / parts
        while feature < lookup.feature_count - 1 and before + feature_cost(lookup, feature) < wanted:
            before += feature_cost(lookup, feature)
            feature += 1
            low = 0
        bags = &lookup.bags[feature]
        high = lookup.out.count
        while low < high:
            middle = (low + high) // 2
            if before + cost(&lookup.features[feature], bag_start(bags, middle) - bags.begin, middle) < wanted:
                low = middle + 1
            else:
                high = middle
        lookup.bounds[part] = feature * lookup.out.count + low


cdef inline void prefetch_first_rows(const Rows* table, const Bags* bags, int64_t first) noexcept nogil:
    """Prefetch the first rows, which the kernel's own prefetching starts beyond."""
    cdef int64_t i, line, start = bag_start(bags, first)
    cdef uintptr_t row
    if not bags.begin <= start <= bags.end:
        return
    for i in range(start, min(start + ids_ahead(table), bags.end)):
        row = address_of(table, id_at(bags, i))
        for line in range((min(table.row_bytes, 256) + CACHE_LINE - 1) // CACHE_LINE):
            prefetch_far(row + line * CACHE_LINE)
        prefetch_far(row + table.row_bytes - 1)


cdef int64_t run_part(const void* context, Part part) noexcept nogil:
    cdef const Lookup* lookup = <const Lookup*>context
    cdef int64_t size = lookup.out.count, begin = lookup.bounds[part.index], end = lookup.bounds[part.index + 1]
    cdef int64_t feature, result, skipped = 0
    if begin == end:
        return 0
    cdef int64_t first = begin // size, last = (end - 1) // size
    cdef int64_t prefetched = first, lead = 1 + PREFETCHED_BAGS // size
    for feature in range(first, last + 1):
        while prefetched <= min(feature + lead, last):
            prefetch_first_rows(
                &lookup.features[prefetched].table, &lookup.bags[prefetched], max(0, begin - prefetched * size)
            )
            prefetched += 1
        result = kernels_for(lookup.features[feature].table.dim).pool(
            &lookup.features[feature], &lookup.bags[feature],
            max(0, begin - feature * size), min(size, end - feature * size), &lookup.out, lookup.stream,
            part.scratch,
        )
        if result < 0:
            return result
        skipped += result
    return skipped


cdef int64_t run_lookup(
    const Pooling* features, const Bags* bags, int64_t count, ndarray out, int requested
) except? -2:
    """The number of ids skipped, or BAD_INPUT."""
    cdef int64_t whole[2]
    cdef Lookup lookup
    lookup.features = features
    lookup.bags = bags
    lookup.feature_count = count
    lookup.out = rows_of(out, float_format(out), out.shape[1])
    lookup.stream = cnp.PyArray_NBYTES(out) > stream_from_bytes
    lookup.bounds = whole
    cdef int64_t feature, widest = 0
    cdef double total = 0
    for feature in range(count):
        total += feature_cost(&lookup, feature)
        widest = max(widest, features[feature].table.dim)
    cdef Team team = team_for(requested, total)
    cdef int64_t parts = team.parts
    if parts > 1:
        lookup.bounds = <int64_t*>PyMem_Malloc((parts + 1) * sizeof(int64_t))
        if lookup.bounds == NULL:
            raise MemoryError
    lookup.bounds[0] = 0
    lookup.bounds[parts] = count * lookup.out.count
    split_by_cost(&lookup, parts, total)
    try:
        return run_parts(run_part, &lookup, team, pool_scratch_bytes(widest, lookup.out.format))
    finally:
        if parts > 1:
            PyMem_Free(lookup.bounds)


cdef Pooling describe(feature, bint skip_bad_ids) except *:
    cdef Pooling described
    described.table = (<RowBlock?>feature.table).rows
    described.column = feature.column
    described.rule.padded = feature.padding_id is not None
    described.rule.padding_id = feature.padding_id or 0
    described.rule.skip_bad_ids = skip_bad_ids
    described.mode = require.POOLINGS.index(feature.pooling)
    return described


cdef class GroupedLookup:
    """Pools key `k` of a batch with feature `k`. `explain(batch)` raises for input that was refused."""

    cdef Pooling* features
    cdef Py_ssize_t count
    cdef int64_t width
    cdef int threads
    cdef list tables
    cdef object explain

    def __cinit__(self, list features not None, bint skip_bad_ids, threads, explain):
        self.count = len(features)
        self.threads = check_threads(threads)
        self.explain = explain
        self.tables = []
        self.features = <Pooling*>PyMem_Calloc(self.count, sizeof(Pooling))
        if self.features == NULL:
            raise MemoryError
        for i, feature in enumerate(features):
            self.tables.append(feature.table)
            self.features[i] = describe(feature, skip_bad_ids)
            self.width = max(self.width, self.features[i].column + self.features[i].table.dim)

    def __dealloc__(self):
        PyMem_Free(self.features)

    def __call__(self, KeyedBags batch not None, ndarray out not None):
        if len(batch.keys) != self.count or out.ndim != 2 or out.shape[0] != batch.size or out.shape[1] != self.width:
            raise ValueError(f"this lookup takes {self.count} keys and an out of shape ({batch.size}, {self.width})")
        cdef Bags* bags = <Bags*>PyMem_Malloc(self.count * sizeof(Bags))
        cdef Py_ssize_t key
        if bags == NULL:
            raise MemoryError
        try:
            for key in range(self.count):
                batch.bags(key, &bags[key])
            skipped = run_lookup(self.features, bags, self.count, out, self.threads)
        finally:
            PyMem_Free(bags)
        if skipped < 0:
            self.explain(batch)
            faults.reject_changed()
        return skipped


def check_bags(ids, offsets, weights):
    """Clean (ids, offsets, weights) and the number of bags. Offsets stay None for 2-D ids."""
    cdef ndarray id_array = as_integers(ids, "ids")
    if id_array.ndim != (2 if offsets is None else 1):
        faults.reject_layout(id_array, offsets)
    if offsets is None:
        return id_array, None, weights_for(weights, id_array), id_array.shape[0]
    cdef ndarray offset_array = as_offsets(offsets, id_array.shape[0], "offsets", "ids")
    return id_array, offset_array, weights_for(weights, id_array), offset_array.shape[0] - 1


def pool(descriptor, ndarray ids, ndarray offsets, ndarray weights, ndarray out, threads):
    """Pool the results of `check_bags` into `out`. Returns False for an id outside the table."""
    cdef Pooling feature = describe(descriptor, False)
    cdef Bags bags = bags_of(ids, offsets, weights)
    if offsets is None:
        bags.length = ids.shape[1]
    return run_lookup(&feature, &bags, 1, out, check_threads(threads)) >= 0
