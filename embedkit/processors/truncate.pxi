# Copies the bags without their surplus ids, unless no bag has any.

cdef class TruncateKernel(ProcessorKernel):
    def __cinit__(self, list options):
        cdef Cut* cuts = <Cut*>self.allocate(options, sizeof(Cut))
        for i, (length, from_end) in enumerate(options):
            cuts[i] = Cut(length=length, from_end=from_end)

    cdef Jagged apply(self, Jagged batch):
        cdef const Cut* cuts = <const Cut*>self.options
        return batch if batch.fits(cuts, self.per_key) else batch.copy(cuts, self.per_key)
