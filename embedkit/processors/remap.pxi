# Looks each id up in a hash table, whose slots are prefetched some ids ahead.

cdef enum:
    SLOTS_AHEAD = 32
    # Remap's `unknown`, when it is not a row.
    DROP = -1
    RAISE = -2


cdef tuple HOLDINGS = ("", " of integers", " of strings")  # by a store's kind


cdef struct Mapping:
    Slots table
    int64_t unknown
    int64_t unknown_rows  # if more than one, unknown ids are hashed over this many rows from `unknown` on
    void* store  # the kernel's options keep it alive


cdef struct Misses:
    int64_t count
    int64_t last_place


cdef inline int64_t row_for_unknown(const Mapping* mapping, int64_t id) noexcept nogil:
    """Trained tables depend on this hash, so it never changes."""
    if mapping.unknown_rows <= 1:
        return mapping.unknown
    return mapping.unknown + remainder(xxh64(<const char*>&id, 8, SEED), mapping.unknown_rows)


cdef int64_t remap_bags(Clean out, Misses* misses, Bags bags, int64_t size, Mapping mapping) noexcept nogil:
    """Returns `size`, the first bag with an id to raise for, or BAD_INPUT."""
    cdef int64_t bag, i, row, start = bags.begin, stop, count = out.offsets[0]
    for i in range(start, min(start + SLOTS_AHEAD, bags.end)):
        prefetch_far(<uintptr_t>first_slot(mapping.table, id_at(&bags, i)))
    for bag in range(size):
        stop = bag_stop(&bags, bag, start)
        if stop < 0:
            return BAD_INPUT
        for i in range(start, stop):
            if i + SLOTS_AHEAD < bags.end:
                prefetch_far(<uintptr_t>first_slot(mapping.table, id_at(&bags, i + SLOTS_AHEAD)))
            row = row_of(mapping.table, id_at(&bags, i))
            if row < 0:
                row = row_for_unknown(&mapping, id_at(&bags, i))
                misses.count, misses.last_place = misses.count + 1, i
                if row == RAISE:
                    return bag
            out.ids[count] = row
            if bags.weights != NULL:
                out.weights[count] = bags.weights[i]
            count += row >= 0
        out.offsets[bag + 1] = count
        start = stop
    return size


cdef class RemapKernel(ProcessorKernel):
    def __cinit__(self, list options):
        """Each option is (store, unknown, the processor's name for errors). The kernel follows the store's edits."""
        cdef Mapping* mappings = <Mapping*>self.allocate(options, sizeof(Mapping))
        for i, (store, unknown, _) in enumerate(options):
            mappings[i].store = <void*><Store?>store
            if isinstance(unknown, range):
                mappings[i].unknown, mappings[i].unknown_rows = unknown.start, len(unknown)
            else:
                mappings[i].unknown = {"drop": DROP, "raise": RAISE}.get(unknown, unknown)

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, False)
        cdef Mapping mapping
        cdef Misses misses
        cdef Bags bags
        cdef Py_ssize_t key
        cdef int64_t bag = 0
        cdef Store store
        cdef IdMap id_map
        cdef bint fits, searched
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            mapping = (<Mapping*>self.options)[key * self.per_key]
            misses.count = misses.last_place = 0
            store = <Store>mapping.store
            with cython.critical_section(store):
                id_map, searched = store.id_map, store.has_freed
                mapping.table = id_map.table
                fits = store.kind == ANY_IDS and bags.kind < NUMBERS or (
                    bags.kind == TEXT if store.kind == TEXT_IDS else holds_ids(&bags)
                )
                if fits and searched:  # freeing an id moves others, so a search must not overlap that
                    bag = remap_bags(out.rest, &misses, bags, flat.size, mapping)
            if not fits and bags.begin != bags.end:
                reject_kind(flat.keys[key], bags.kind, f"a {self.owners[key * self.per_key][2]}{HOLDINGS[store.kind]}")
            if not (fits and searched):
                bag = remap_bags(out.rest, &misses, bags, flat.size, mapping)
            if bag < 0:
                flat.reject_offsets(key)
            if bag < flat.size:
                missed = f"id {flat.alone(key).id_array[misses.last_place - bags.begin]}"
                if bags.kind == TEXT:
                    missed = f"the text at position {misses.last_place - bag_start(&bags, bag)}"
                raise IndexError(f"feature {shown(flat.keys[key])}, sample {bag}: {missed} is not in the map")
            if misses.count:
                add_to_tally(out.batch, UNKNOWN_IDS, key, misses.count)
        return out.finish()


def rows_if_all_known(Store store not None, Jagged batch not None):
    """The first key's bags with rows for its ids; or None if it has an unknown id, or a kind that the store has not."""
    cdef Bags bags
    batch.bags(0, &bags)
    cdef ndarray ids = new_vector(bags.end - bags.begin, cnp.NPY_INT64)
    cdef ndarray weights = None if bags.weights == NULL else new_vector(bags.end - bags.begin, cnp.NPY_FLOAT32)
    cdef ndarray offsets = new_vector(batch.size + 1, cnp.NPY_INT64)
    cdef Clean out = clean_of(ids, offsets, weights)
    cdef Misses misses = Misses(0, 0)
    cdef int64_t done = BAD_INPUT
    out.offsets[0] = 0
    with cython.critical_section(store):
        if bags.kind == TEXT if store.kind == TEXT_IDS else holds_ids(&bags):
            done = remap_bags(out, &misses, bags, batch.size, Mapping(store.id_map.table, RAISE, 0, NULL))
    if done != batch.size or out.offsets[batch.size] != ids.shape[0]:
        return None
    return batch.derive(ids, offsets, weights, None) if len(batch.keys) == 1 else None
