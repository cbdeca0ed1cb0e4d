# Copies the bags without their padding. The engine runs this ahead of a feature's own processors.

cdef struct Unpadding:
    Filter rule
    bint is_text


cdef class UnpadKernel(ProcessorKernel):
    def __cinit__(self, list options):
        cdef Unpadding* each = <Unpadding*>self.allocate(options, sizeof(Unpadding))
        for i, padding in enumerate(options):
            each[i].rule.padded, each[i].rule.rows = padding is not None, -1
            each[i].rule.padding_id, each[i].is_text = padding or (0, False)

    cdef Jagged apply_to_each_key(self, Jagged batch):
        """For a view with shared keys, whose one bag `flat` would repeat for every sample."""
        cdef list results = []
        cdef Jagged source
        cdef Py_ssize_t key
        for key in range(len(batch.keys)):
            source = batch.sources[batch.selection.origins[key].source]
            alone = view((source,), Selection((batch.keys[key],), [(0, batch.selection.origins[key].key)]), source.size)
            results.append(UnpadKernel([self.owners[key * self.per_key]]).apply(alone))
        return view(tuple(results), Selection(batch.keys, [(key, 0) for key in range(len(results))]), batch.size)

    cdef Jagged apply(self, Jagged batch):
        cdef Py_ssize_t key
        if batch.selection is not None:
            for key in range(len(batch.keys)):
                if (<Jagged>batch.sources[batch.selection.origins[key].source]).size != batch.size:
                    return self.apply_to_each_key(batch)
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, True)
        cdef Bags bags
        cdef Unpadding its
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            its = (<Unpadding*>self.options)[key * self.per_key]
            its.rule.padded &= (bags.kind == TEXT) == its.is_text
            its.rule.padding_id = padding_bits(its.rule.padding_id, bags.kind)
            if compact(out.rest, bags, flat.size, its.rule) < 0:
                flat.reject_offsets(key)
        return out.finish()
