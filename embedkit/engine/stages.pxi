# Running processors, and holding them to their contract.

cdef class Stage:
    """One processor of a chain. `blame(batch, error, result)` raises for a call that went wrong.

    A stage with a `combined_key` turns several keys into one, and gives it that name. `learns_at` is the place among
    a feature's processors of one that can learn. A stage that is not `native` sees ids as one NumPy array.
    """

    cdef object processor, blame, learns_at
    cdef Selection combined
    cdef bint native

    def __init__(self, processor, blame, *, combined_key=None, learns_at=None, native=False):
        self.processor, self.blame, self.learns_at, self.native = processor, blame, learns_at, native
        self.combined = None if combined_key is None else Selection((combined_key,), [(0, 0)])

    cdef Jagged run_each_key(self, Jagged batch):
        cdef Py_ssize_t key, count = len(batch.keys)
        results = tuple([self.run(batch.alone(key)) for key in range(count)])
        return view(results, Selection(batch.keys, [(key, 0) for key in range(count)]), batch.size)

    cpdef Jagged run(self, Jagged batch):
        if not self.native and self.combined is None and batch.has_kinds() and hides_unsigned_ids(batch):
            return self.run_each_key(batch)
        try:
            result = self.processor(batch)
        except Exception as error:
            self.blame(batch, error, None)
            raise
        cdef Jagged checked = <Jagged>result if isinstance(result, Jagged) else None
        if checked is None or checked.size != batch.size or checked.keys is None or (
            checked.keys != batch.keys if self.combined is None else len(checked.keys) != 1
        ):
            self.blame(batch, None, result)
        return checked if self.combined is None else view((checked,), self.combined, checked.size)


cdef bint hides_unsigned_ids(Jagged batch) except -1:
    """Whether some keys' ids would look negative in an array that they share with keys of other kinds."""
    kinds = batch._kinds
    return kinds is not None and len(kinds) > 1 and UNSIGNED_IDS in kinds


cdef class Chain:
    """Stages that run on the bags of several features at once. `members` holds the indexes of those features."""

    cdef readonly list members
    cdef list stages

    def __init__(self, members, stages):
        self.members = list(members)
        self.stages = list(stages)

    cdef Jagged run(self, Jagged batch, Request request, list trace):
        cdef Jagged result
        cdef Stage stage
        for stage in self.stages:
            if trace is not None and stage.learns_at is not None:
                trace.append((self.members, stage.learns_at, batch))
            result = stage.run(batch)
            if result is not batch and result.tally is not None:
                request.tallies = request.tallies or []
                request.tallies.append((self.members, result.tally))
                result.tally = None
            batch = result
        return batch
