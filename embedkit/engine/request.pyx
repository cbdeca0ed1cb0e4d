"""What an engine does for each batch: match keys, run processors, check `out`, call the backend."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from .._native.runtime.arrays cimport check_apart, check_out
from ..batch.jagged cimport Jagged, Selection, view

cnp.import_array()


cpdef Jagged process(Jagged batch, list steps):
    """Run (processor, blame) steps. `blame(batch, error, result)` raises for a step that went wrong."""
    cdef Jagged checked
    for processor, blame in steps:
        try:
            result = processor(batch)
        except Exception as error:
            blame(batch, error, None)
            raise
        checked = <Jagged>result if isinstance(result, Jagged) else None
        if checked is None or checked.size != batch.size or checked.keys != batch.keys:
            blame(batch, None, result)
        batch = checked
    return batch


cdef class Match:
    """Where the features are found in batches that have these keys."""

    cdef tuple keys
    cdef list chain_inputs
    cdef Selection features  # None when such a batch already is what the backend takes


cdef class RequestPath:
    """`chains` holds (feature indexes, steps for `process`)."""

    cdef tuple names, keys, tables, foreign_outs
    cdef list chains
    cdef object width, lookup
    cdef Match match
    cdef readonly int64_t skipped

    def __init__(self, names, keys, chains, tables, width, lookup):
        self.names = names
        self.keys = keys
        self.chains = chains
        self.tables = tables
        self.width = width
        self.lookup = lookup
        self.foreign_outs = tuple(getattr(lookup, "out_types", ()))

    cdef Match match_keys(self, tuple keys):
        cdef Match match = self.match  # read once: another thread may replace it
        if match is not None and (keys is match.keys or keys == match.keys):
            return match
        places = {key: i for i, key in enumerate(keys)}
        for name, key in zip(self.names, self.keys):
            if key not in places:
                raise ValueError(f"feature {name!r} reads key {key!r}, which the batch lacks; it has {list(keys)}")
        origins = [(0, places[key]) for key in self.keys]
        match = Match()
        match.keys = keys
        match.chain_inputs = []
        for source, (members, _) in enumerate(self.chains, 1):
            names = tuple([self.names[i] for i in members])
            whole = names == keys == self.keys
            match.chain_inputs.append(None if whole else Selection(names, [origins[i] for i in members]))
            for place, i in enumerate(members):
                origins[i] = (source, place)
        if self.chains or not keys == self.keys == self.names:
            match.features = Selection(self.names, origins)
        self.match = match
        return match

    cpdef run(self, request, out):
        if not isinstance(request, Jagged) or (<Jagged>request).keys is None:
            raise TypeError(f"lookup takes a Batch, not {type(request).__name__}; see Batch.from_lists")
        cdef Jagged batch = <Jagged>request
        cdef Match match = self.match_keys(batch.keys)
        cdef list sources
        cdef Py_ssize_t i
        if match.features is not None:
            alone = (batch,)
            sources = [batch]
            for i in range(len(self.chains)):
                selection = match.chain_inputs[i]
                given = batch if selection is None else view(alone, <Selection>selection)
                sources.append(process(given, self.chains[i][1]))
            batch = view(tuple(sources), match.features)
        if out is None:
            out = check_out(None, (batch.size, self.width), None)
        elif not (self.foreign_outs and isinstance(out, self.foreign_outs)):
            check_apart(check_out(out, (batch.size, self.width), None), self.tables)
            batch.check_out_apart(out)
        cdef int64_t skipped = self.lookup(batch, out) or 0
        self.skipped += skipped  # the GIL is held from the read to the write
        return out
