# Looks each id up in a hash table, whose slots are prefetched some ids ahead.

cdef enum:
    SLOTS_AHEAD = 32
    # Remap's `unknown`, when it is not a row.
    DROP = -1
    RAISE = -2


cdef tuple MAPPED_KINDS = (None, "id", "text")  # an empty vocabulary is of no kind
cdef tuple REMAP_TAKERS = (None, "a Remap of integers", "a Remap of strings")
cdef tuple LIVE_TAKERS = ("a Vocabulary", "a Vocabulary of integers", "a Vocabulary of strings")


cdef struct Mapping:
    Slots table
    int64_t unknown
    int64_t unknown_rows  # if more than one, unknown ids are hashed over this many rows from `unknown` on
    uint8_t kind  # a place in MAPPED_KINDS
    const uint8_t* live_kind  # in its place, for a Vocabulary, which gets its kind with its first id
    void* store  # a Vocabulary's `Store`, whose critical section keeps changes out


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
        """Each option is (id_map, unknown, kind), with a Vocabulary's `Store` in place of its kind."""
        cdef Mapping* mappings = <Mapping*>self.allocate(options, sizeof(Mapping))
        for i, (id_map, unknown, kind) in enumerate(options):
            mappings[i].table = (<IdMap?>id_map).table
            if isinstance(unknown, range):
                mappings[i].unknown, mappings[i].unknown_rows = unknown.start, len(unknown)
            else:
                mappings[i].unknown = {"drop": DROP, "raise": RAISE}.get(unknown, unknown)
            if kind in MAPPED_KINDS:
                mappings[i].kind = MAPPED_KINDS.index(kind)
            else:
                mappings[i].live_kind, mappings[i].store = <const uint8_t*>data_of(kind.kind_cell), <void*>kind

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, False)
        cdef Mapping mapping
        cdef Misses misses
        cdef Bags bags
        cdef Py_ssize_t key
        cdef int64_t bag
        cdef bint takes_text
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            mapping = (<Mapping*>self.options)[key * self.per_key]
            misses.count = misses.last_place = 0
            if mapping.live_kind != NULL:
                with cython.critical_section(<object>mapping.store):
                    takes_text = mapping.live_kind[0] == 2 if mapping.live_kind[0] else bags.kind == TEXT
                    require_kind(flat, key, &bags, takes_text, LIVE_TAKERS[min(mapping.live_kind[0], 2)])
                    bag = remap_bags(out.rest, &misses, bags, flat.size, mapping)
            else:
                if mapping.kind:
                    require_kind(flat, key, &bags, mapping.kind == 2, REMAP_TAKERS[mapping.kind])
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
