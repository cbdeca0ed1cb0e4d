# The engine ends a sequence's chain with this. It leaves out bad ids, so that a bag's length is that of its rows,
# and refuses a bag that is too long. Options are (the feature, whether bad ids are skipped).

cdef struct Room:
    int64_t rows
    int64_t length


cdef class SequenceKernel(ProcessorKernel):
    def __cinit__(self, list options):
        cdef Room* rooms = <Room*>self.allocate(options, sizeof(Room))
        for i, (feature, _) in enumerate(options):
            rooms[i].rows, rooms[i].length = feature.table.rows, feature.length

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, False)
        cdef Bags bags
        cdef Room room
        cdef Py_ssize_t key
        cdef int64_t bad
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            room, (feature, skip) = (<Room*>self.options)[key], self.owners[key]
            if not holds_ids(&bags):
                reject_kind(flat.keys[key], bags.kind, f"table {shown(feature.table.name)}")
            bad = compact(out.rest, bags, flat.size, Filter(padding_id=0, rows=room.rows, padded=False))
            if bad < 0:
                flat.reject_offsets(key)
            if bad and not skip:
                given, owner = flat.alone(key), f"feature {shown(feature.name)}, "
                table = f"table {shown(feature.table.name)}"
                faults.check_ids(given.ids, given.offsets, room.rows, None, owner, table)
                faults.reject_changed()
            if bad:
                add_to_tally(out.batch, SKIPPED_IDS, key, bad)
            if not steps_within[int64_t](out.rest.offsets, flat.size, 0, room.length):
                offsets = out.batch.offset_array[key * flat.size:(key + 1) * flat.size + 1]
                faults.reject_long_sequence(feature.name, offsets, room.length)
        return out.finish()
