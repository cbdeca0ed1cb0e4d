# Running processors, and holding them to their contract.

cdef class Stage:
    """One step of a chain: a processor that runs on the bags of one feature, or of several at once.

    Args:
        processor: What is called.
        blame: `blame(batch, error, result)` raises for a call that went wrong.
        compiled: Whether it is a kernel, which reads each key where it lies and checks the kinds itself.
        peers: If `processor` was merged from several, the one for each key.
        combined_key: For a processor that turns several keys into one, the name of that one.
        kind_masks: For each key, a byte with a bit for each `Kind` that the processor takes.
        learns_at: For a processor that can learn, its place among its feature's processors.
        count_unknown: `count_unknown(batch)` gives, for each key, how many ids the processor does not know.
    """

    cdef object processor, blame, peers, learns_at, count_unknown
    cdef bytes kind_masks
    cdef Selection combined
    cdef bint compiled

    def __init__(
        self, processor, blame, *, compiled=False, peers=None, combined_key=None, kind_masks=None, learns_at=None,
        count_unknown=None,
    ):
        self.processor, self.blame, self.compiled, self.peers = processor, blame, compiled, peers
        self.kind_masks, self.learns_at, self.count_unknown = kind_masks, learns_at, count_unknown
        self.combined = None if combined_key is None else Selection((combined_key,), [(0, 0)])

    cdef int require_kinds(self, Jagged batch) except -1:
        cdef Bags bags
        cdef Py_ssize_t key, place
        cdef Jagged owner
        for key in range(len(batch.keys)):
            owner, place = batch, key
            while owner.selection is not None:  # a view would repeat a shared bag for every sample
                owner, place = owner.sources[owner.selection.origins[place].source], owner.selection.origins[place].key
            owner.bags(place, &bags)
            if bags.begin != bags.end and not <int>self.kind_masks[key] >> bags.kind & 1:
                try:
                    reject_kind(batch.keys[key], bags.kind, label(self.peers[0]))
                except TypeError as error:
                    self.blame(batch, error, None)
        return 0

    cdef Jagged call(self, processor, Jagged batch):
        try:
            result = processor(batch)
        except Exception as error:
            self.blame(batch, error, None)
            raise
        cdef Jagged checked = <Jagged>result if isinstance(result, Jagged) else None
        if checked is None or checked.size != batch.size or checked.keys is None or (
            checked.keys != batch.keys if self.combined is None else len(checked.keys) != 1
        ):
            self.blame(batch, None, result)
        return checked if self.combined is None else view((checked,), self.combined, checked.size)

    cdef Jagged call_for_each_key(self, Jagged batch):
        cdef Py_ssize_t key, count = len(batch.keys)
        peers = self.peers or [self.processor] * count
        results = tuple([self.call(peers[key], batch.alone(key)) for key in range(count)])
        return view(results, Selection(batch.keys, [(key, 0) for key in range(count)]), batch.size)

    cpdef Jagged run(self, Jagged batch):
        if not self.compiled:
            if self.kind_masks is not None:
                self.require_kinds(batch)
            if self.combined is None and batch.has_kinds() and hides_unsigned_ids(batch):
                return self.call_for_each_key(batch)
        return self.call(self.processor, batch)


cpdef bint hides_unsigned_ids(Jagged batch) except -1:
    """Whether some keys' ids would look negative in an array that they share with keys of other kinds."""
    kinds = batch.flat().key_kinds if batch.has_kinds() else None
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
            result, tally = stage.run(batch), None
            if result is not batch:
                with cython.critical_section(result):  # a plugin may give two threads the same batch
                    tally, result.tally = result.tally, None
            if stage.count_unknown is not None:
                tally = np.zeros((TALLIES, len(self.members)), np.int64)
                tally[<int>UNKNOWN_IDS] = stage.count_unknown(batch)
            if tally is not None:
                request.tallies = request.tallies or []
                request.tallies.append((self.members, tally))
            batch = result
        return batch
