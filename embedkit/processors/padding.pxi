# Copies the bags without their padding. The engine runs this ahead of a feature's own processors.

cdef class UnpadKernel(ProcessorKernel):
    def __cinit__(self, list options):
        cdef Filter* rules = <Filter*>self.allocate(options, sizeof(Filter))
        for i, padding_id in enumerate(options):
            rules[i].padded, rules[i].padding_id, rules[i].rows = padding_id is not None, padding_id or 0, -1

    cdef Jagged apply(self, Jagged batch):
        cdef Jagged flat = batch.flat()
        cdef Output out = Output(flat, True)
        cdef Bags bags
        cdef Filter rule
        cdef Py_ssize_t key
        for key in range(len(flat.keys)):
            out.take_key(flat, key, &bags)
            rule = (<Filter*>self.options)[key * self.per_key]
            rule.padded &= bags.kind != TEXT
            rule.padding_id = padding_bits(rule.padding_id, bags.kind)
            if compact(out.rest, bags, flat.size, rule) < 0:
                flat.reject_offsets(key)
        return out.finish()
