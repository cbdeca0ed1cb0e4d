# The engine ends a sequence's chain with this. It leaves out bad ids, so that a bag's length is that of its rows,
# and refuses a bag that is too long. Options are (the feature, whether bad ids are skipped).

cdef class SequenceKernel(ProcessorKernel):
    def __cinit__(self, list options):
        self.owners, self.per_key = options, len(options) > 1

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, False)
        cdef Bags bags
        cdef Py_ssize_t key
        cdef int64_t bad, rows, length
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            feature, skip = self.owners[key]
            rows, length = feature.table.rows, feature.length  # read each time, because the table may grow
            if not holds_ids(&bags):
                reject_kind(flat.keys[key], bags.kind, f"table {shown(feature.table.name)}")
            bad = compact(out.rest, bags, flat.size, Filter(padding_id=0, rows=rows, padded=False))
            if bad < 0:
                flat.reject_offsets(key)
            if bad and not skip:
                given, owner = flat.alone(key), f"feature {shown(feature.name)}, "
                table = f"table {shown(feature.table.name)}"
                faults.check_ids(given.ids, given.offsets, rows, None, owner, table)
                faults.reject_changed()
            if bad:
                add_to_tally(out.batch, SKIPPED_IDS, key, bad)
            if not steps_within[int64_t](out.rest.offsets, flat.size, 0, length):
                offsets = out.batch.offset_array[key * flat.size:(key + 1) * flat.size + 1]
                faults.reject_long_sequence(feature.name, offsets, length)
        return out.finish()
