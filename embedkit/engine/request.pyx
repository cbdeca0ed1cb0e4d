"""The two halves of a request. A `Preparer` matches keys and runs processors, and never reads a table.

A `Runner` checks `out` and calls the backend. Both are compiled because at batch 1 they are much of the cost.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t

from .._native.runtime.arrays cimport check_apart, check_out
from ..batch.jagged cimport Jagged, Selection, view

from .._checks.names import listing

cnp.import_array()


cdef class Stage:
    """One processor of a chain. `blame(batch, error, result)` raises for a call that went wrong."""

    cdef object processor, blame

    def __init__(self, processor, blame):
        self.processor = processor
        self.blame = blame

    cpdef Jagged run(self, Jagged batch):
        try:
            result = self.processor(batch)
        except Exception as error:
            self.blame(batch, error, None)
            raise
        cdef Jagged checked = <Jagged>result if isinstance(result, Jagged) else None
        if checked is None or checked.size != batch.size or checked.keys != batch.keys:
            self.blame(batch, None, result)
        return checked


cdef class Chain:
    """Stages that run on the bags of several features at once. `members` holds the indexes of those features."""

    cdef list members, stages

    def __init__(self, members, stages):
        self.members = list(members)
        self.stages = list(stages)

    cdef Jagged run(self, Jagged batch):
        for stage in self.stages:
            batch = (<Stage?>stage).run(batch)
        return batch


cdef class Match:
    """Where the features are found in batches that have these keys."""

    cdef tuple keys
    cdef list chain_inputs  # a Selection for each chain, or None for one that takes such a batch as it is
    cdef Selection features  # None when such a batch already is what the backend takes


cdef class Preparer:
    """Turns a user's batch into one with a key for each feature, in order, and with its processors run."""

    cdef tuple names, keys
    cdef list chains
    cdef Match match  # for the latest batch, since a server sends the same keys every time

    def __init__(self, names, keys, chains):
        self.names = names
        self.keys = keys
        self.chains = chains

    cdef Match match_keys(self, tuple keys):
        cdef Match match = self.match  # read once: another thread may replace it
        cdef Chain chain
        if match is not None and (keys is match.keys or keys == match.keys):
            return match
        places = {key: i for i, key in enumerate(keys)}
        for name, key in zip(self.names, self.keys):
            if key not in places:
                raise ValueError(
                    f"feature {name!r} reads key {key!r}, which the batch lacks; it has {listing(keys, near=key)}"
                )
        origins = [(0, places[key]) for key in self.keys]
        match = Match()
        match.keys = keys
        match.chain_inputs = []
        for source, chain in enumerate(self.chains, 1):
            names = tuple([self.names[i] for i in chain.members])
            whole = names == keys == self.keys
            match.chain_inputs.append(None if whole else Selection(names, [origins[i] for i in chain.members]))
            for place, i in enumerate(chain.members):
                origins[i] = (source, place)
        if self.chains or not keys == self.keys == self.names:
            match.features = Selection(self.names, origins)
        self.match = match
        return match

    cpdef Jagged prepare(self, request):
        if not isinstance(request, Jagged) or (<Jagged>request).keys is None:
            raise TypeError(f"lookup takes a Batch, not {type(request).__name__}; see Batch.from_lists")
        cdef Jagged batch = <Jagged>request
        cdef Match match = self.match_keys(batch.keys)
        if match.features is None:
            return batch
        cdef tuple alone = (batch,)
        cdef list sources = [batch]
        cdef Py_ssize_t i
        for i in range(len(self.chains)):
            selection = match.chain_inputs[i]
            given = batch if selection is None else view(alone, <Selection>selection)
            sources.append((<Chain>self.chains[i]).run(given))
        return view(tuple(sources), match.features)


cdef class Runner:
    """Looks up prepared batches with a backend's function, and counts the ids that it skips."""

    cdef tuple tables, loans, foreign_outs
    cdef object width, lookup
    cdef readonly int64_t skipped

    def __init__(self, lookup, width, tables, loans):
        self.lookup = lookup
        self.width = width
        self.tables = tables
        self.loans = loans
        self.foreign_outs = tuple(getattr(lookup, "out_types", ()))

    cpdef run(self, Jagged prepared, out):
        for loan in self.loans:  # here, because any backend may have kept a view of a table
            loan.check()
        if out is None:
            out = check_out(None, (prepared.size, self.width), None)
        elif not (self.foreign_outs and isinstance(out, self.foreign_outs)):
            check_apart(check_out(out, (prepared.size, self.width), None), self.tables)
            prepared.check_out_apart(out)
        cdef int64_t skipped = self.lookup(prepared, out) or 0
        self.skipped += skipped  # the GIL is held from the read to the write
        return out
