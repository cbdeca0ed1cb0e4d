"""The two halves of a request. A `Preparer` matches keys and runs processors, and never reads a table.

A `Runner` checks `out` and calls the backend. Both are compiled because at batch 1 they are much of the cost.
"""

cimport cython
cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from numpy cimport ndarray
from posix.unistd cimport usleep

from .._native.runtime.abi cimport TEXT, UNSIGNED_IDS, Bags, holds_ids, id_at, prefetch_far, read_integer
from .._native.runtime.arrays cimport FixedInputs, check_out, data_of, has_infinite_half
from ..batch.filtering cimport padding_bits
from ..batch.jagged cimport SKIPPED_IDS, TALLIES, UNKNOWN_IDS, Jagged, Origin, Selection, view

import os
from functools import partial
from threading import RLock, get_ident

import numpy as np

from .._checks import faults
from .._native.runtime.forks import PerProcess
from .._native.runtime.threads import fork_depth
from ..batch.kinds import reject_kind
from ..plugins.protocols import label
from .feature import padding_of

cnp.import_array()

include "sharing.pxi"
include "stages.pxi"
include "stamping.pxi"

cdef extern from * nogil:
    """
    #include <time.h>
    static inline int64_t clock_tick(void) {  /* changes every few milliseconds, and takes nanoseconds to read */
        struct timespec now;
    #ifdef CLOCK_MONOTONIC_COARSE
        clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    #else
        clock_gettime(CLOCK_MONOTONIC, &now);
    #endif
        return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
    }
    """
    int64_t clock_tick()


cdef class Match:
    """Where the features are found in requests that have these keys. `matching.py` works it out.

    The sources that its selections name are the batch, then the shared batch if any, then each chain's result.
    """

    cdef tuple keys, shared_keys
    cdef int64_t swaps_before  # its chains are out of date once a processor has been swapped
    cdef list chains
    cdef list chain_inputs  # a Selection for each chain, or None for one that takes the batch as it is
    cdef list chains_shared  # whether each chain runs on the one shared sample
    cdef Selection inputs  # each feature's first key
    cdef Selection features  # None when the batch already is what the backend takes

    def __init__(self, keys, shared_keys, chains, chain_inputs, chains_shared, inputs, features, swaps_before):
        self.swaps_before = swaps_before
        self.keys, self.shared_keys, self.inputs, self.features = keys, shared_keys, inputs, features
        self.chains, self.chain_inputs, self.chains_shared = chains, chain_inputs, chains_shared


cdef class Request:
    """One call, with its processors run. What it adds to the engine's counts waits here until the call succeeds."""

    cdef readonly Jagged batch
    cdef Match match  # None if it was prepared, and so counted, before
    cdef readonly tuple sources  # the batch, and then the shared sample if there is one
    cdef list tallies  # of (the features' indexes, a kernel's tally)
    cdef int64_t skipped_nulls, skipped_by_backend


cdef struct Counted:  # what counting needs to know of one feature
    int64_t place  # in the model's counts
    int64_t padded
    int64_t padding_id
    int64_t pads_text


cdef class Preparer:
    """Turns a user's request into a batch with a key for each feature, in order, and with its processors run.

    Args:
        features: In output order.
        places: Each feature's place in `counts`.
        counts: Where requests are counted.
        match_keys: `match_keys(keys, shared keys)` gives a `Match`.
        read: `read(batch, shared)` turns raw columns into two batches and a count of the nulls that it skipped.
        prepared_type: The class of batches whose processors have already run.
        unwrap: `unwrap(batch)` checks such a batch, and gives the plain batch inside it.
        files: Those that the tables and id maps are mapped from. They are checked once in each tick of the clock.
    """

    cdef tuple features, files
    cdef int64_t checked_at
    cdef object match_keys, read, prepared_type, unwrap
    cdef Match match  # for the latest request, since a server sends the same keys every time
    cdef ndarray counted
    cdef Counts counts

    def __init__(self, features, places, Counts counts not None, match_keys, read, prepared_type, unwrap, files):
        self.features, self.counts, self.match_keys, self.read = features, counts, match_keys, read
        self.prepared_type, self.unwrap, self.files = prepared_type, unwrap, tuple(files)
        self.counted = np.array(
            [(place, f.padding_id is not None, *(padding_of(f) or (0, 0))) for place, f in zip(places, features)],
            np.int64,
        )

    cdef Match match_for(self, tuple keys, tuple shared_keys):
        cdef Match match
        with cython.critical_section(self):  # another thread may replace it
            match = self.match
        if match is None or match.swaps_before != load_sequence(&swaps.count) or not (
            (keys is match.keys or keys == match.keys)
            and (shared_keys is match.shared_keys or shared_keys == match.shared_keys)
        ):
            match = self.match_keys(keys, shared_keys)
            with cython.critical_section(self):
                self.match = match
        return match

    cdef int require_rows(self, Jagged batch) except -1:
        cdef Bags bags
        cdef Py_ssize_t key
        cdef Origin origin
        for key in range(len(batch.keys)):
            if batch.selection is None:
                batch.bags(key, &bags)
            else:  # the view itself would repeat a shared bag for every sample
                origin = batch.selection.origins[key]
                (<Jagged>batch.sources[origin.source]).bags(origin.key, &bags)
            if not holds_ids(&bags):
                reject_kind(batch.keys[key], bags.kind, f"table {self.features[key].table.name!r}")
        return 0

    cdef Jagged run_chains(self, Request request, list trace):
        cdef Match match = request.match
        cdef list sources = list(request.sources)
        cdef int64_t size = request.batch.size
        cdef Py_ssize_t i
        for i in range(len(match.chains)):
            selection, given = match.chain_inputs[i], request.batch
            if selection is not None:
                given = view(request.sources, <Selection>selection, 1 if match.chains_shared[i] else size)
            sources.append((<Chain>match.chains[i]).run(given, request, trace))
        return view(tuple(sources), match.features, size)

    cpdef Request receive(self, batch, shared):
        """The request as batches. This part does not depend on the model's state, and a stream allows it only once."""
        cdef Request request = Request.__new__(Request)
        cdef int64_t tick
        if self.files and (tick := clock_tick()) != load_sequence(&self.checked_at):
            for file in self.files:
                file.require_unchanged()
            store_sequence(&self.checked_at, tick)
        if shared is not None or not isinstance(batch, Jagged) or (<Jagged>batch).keys is None:
            batch, shared, request.skipped_nulls = self.read(batch, shared)
        request.sources = (<Jagged?>batch,) if shared is None else (<Jagged?>batch, <Jagged?>shared)
        return request

    cpdef int process(self, Request request, list trace=None) except -1:
        """Set the request's `batch`.

        With `trace`, each stage that can learn appends (the features' indexes, its place in their chains, its input).
        """
        request.batch, request.tallies = <Jagged>request.sources[0], None
        if request.batch.selection is not None and isinstance(request.batch, self.prepared_type):  # each is a view
            request.batch = self.unwrap(request.batch)
        else:
            shared_keys = None if len(request.sources) == 1 else (<Jagged>request.sources[1]).keys
            request.match = self.match_for(request.batch.keys, shared_keys)
            if request.match.features is not None:
                request.batch = self.run_chains(request, trace)
        if request.batch.has_kinds():
            self.require_rows(request.batch)
        return 0

    cdef int64_t ids_reaching(self, Jagged source, Py_ssize_t key, Counted feature) except -1:
        cdef Bags bags
        cdef int64_t i, count = 0
        source.bags(key, &bags)
        if not feature.padded or (bags.kind == TEXT) != feature.pads_text:
            return bags.end - bags.begin
        cdef int64_t padding = padding_bits(feature.padding_id, bags.kind)
        for i in range(bags.begin, bags.end):
            count += id_at(&bags, i) != padding
        return count

    cpdef int count(self, Request request) except -1:
        """Add a request to the totals."""
        with cython.critical_section(self.counts):
            return self.add_to_counts(request)

    cdef int add_to_counts(self, Request request) except -1:
        self.counts.skipped += request.skipped_by_backend
        if request.match is None:
            return 0
        cdef int64_t* ids = <int64_t*>data_of(self.counts.ids)
        cdef int64_t* unknown = <int64_t*>data_of(self.counts.unknown)
        cdef const Counted* counted = <const Counted*>data_of(self.counted)
        cdef Jagged first = <Jagged>request.sources[0]
        cdef const void* offsets = first.whole.offsets if first.selection is None else NULL
        cdef const Origin* origins = request.match.inputs.origins
        cdef Origin origin
        cdef int64_t start, given, size = first.size
        cdef bint wide = first.whole.wide_offsets
        cdef Py_ssize_t i
        for i in range(len(self.features)):
            origin = origins[i]
            if offsets == NULL or origin.source or counted[i].padded:
                given = self.ids_reaching(<Jagged>request.sources[origin.source], origin.key, counted[i])
            else:  # the usual case, in two reads
                start = origin.key * size
                given = read_integer(offsets, start + size, wide) - read_integer(offsets, start, wide)
            ids[counted[i].place] += given
        self.counts.skipped += request.skipped_nulls
        if request.tallies is not None:
            for members, tally in request.tallies:
                for i, member in enumerate(members):
                    unknown[counted[<Py_ssize_t>member].place] += tally_at(tally, UNKNOWN_IDS, i)
                    self.counts.skipped += tally_at(tally, SKIPPED_IDS, i)
        return 0


cdef inline int64_t tally_at(ndarray tally, int row, Py_ssize_t key) noexcept:
    return (<int64_t*>cnp.PyArray_GETPTR2(tally, row, key))[0]


cdef Jagged only_keys_of_size(Jagged batch, int64_t size):
    """The keys of a view whose sources have this many samples, with empty bags for the others."""
    cdef Selection selection = Selection.__new__(Selection, batch.keys, None)
    cdef Jagged empty = Jagged.__new__(Jagged)
    cdef Py_ssize_t key
    empty.hold(("",), np.empty(0, np.int32), np.zeros(size + 1, np.int32), None)
    for key in range(len(batch.keys)):
        selection.origins[key] = batch.selection.origins[key]
        if (<Jagged>batch.sources[selection.origins[key].source]).size != size:
            selection.origins[key] = Origin(source=len(batch.sources), key=0)
    return view(batch.sources + (empty,), selection, size)


@cython.final
cdef class Binding:
    """A backend's functions, compiled for the memory in which some tables lay at the time.

    `together` is None, or takes a list of (batch, out) in one call. `sources` has `source_of` each table.
    """

    cdef object lookup, together
    cdef FixedInputs tables
    cdef tuple loans, foreign_outs
    cdef readonly tuple sources

    def __init__(self, lookup, out_types, together, tables, loans, sources):
        self.lookup, self.foreign_outs, self.together = lookup, out_types, together
        self.tables, self.loans, self.sources = FixedInputs(tables), loans, sources


cdef class Runner:
    """Looks up requests. `bind(binding or None)` gives a `Binding` for the tables as they are now."""

    cdef Preparer preparer
    cdef Gate gate
    cdef Binding binding
    cdef int64_t moves_before
    cdef tuple columns
    cdef object width, bind
    cdef bint alone

    def __init__(self, Preparer preparer not None, Gate gate not None, bind, columns, bint alone):
        self.alone = alone
        self.preparer, self.gate, self.bind, self.moves_before = preparer, gate, bind, load_sequence(&moves.count)
        self.binding, self.columns, self.width = bind(None), columns, columns[len(columns) - 1].stop

    cdef Binding bound(self):
        """Following a table only when it is next read means that a commit need not compile anything."""
        cdef Binding binding
        cdef int64_t before, now = load_sequence(&moves.count)
        with cython.critical_section(self):
            binding, before = self.binding, self.moves_before
        if before != now:
            binding = self.bind(binding)
            with cython.critical_section(self):
                self.binding, self.moves_before = binding, now
        return binding

    cdef list shared_features(self, Jagged batch):
        """The indexes of the features that have one bag for all the samples, or None."""
        cdef list shared = None
        cdef Py_ssize_t key
        if batch.size <= 1 or batch.selection is None:
            return None
        for key in range(len(batch.keys)):
            if (<Jagged>batch.sources[batch.selection.origins[key].source]).size != batch.size:
                shared = shared or []
                shared.append(key)
        return shared

    cdef int64_t run_with_shared(self, Binding binding, Jagged batch, list shared, out) except? -1:
        """Two lookups, so that any backend pools the shared features only once."""
        row = np.empty((1, self.width), out.dtype)
        cdef int64_t skipped
        one, each = only_keys_of_size(batch, 1), only_keys_of_size(batch, batch.size)
        if binding.together is None:
            skipped = (binding.lookup(one, row) or 0) + (binding.lookup(each, out) or 0)
        else:
            skipped = binding.together([(one, row), (each, out)])
        for key in shared:
            out[:, self.columns[key]] = row[:, self.columns[key]]
        return skipped

    def run(self, batch, shared, out):
        """This is `Gate.read`, written out because a function object would show in a small request's time."""
        cdef Request request = self.preparer.receive(batch, shared)
        cdef int64_t before = self.gate.begin_reading()
        cdef bint whole = not before & 1
        if whole:
            try:
                result = self.look_up(request, out)
            except Exception:
                if not self.gate.has_moved(before):
                    raise
        if not whole or self.gate.has_moved(before):
            result = self.gate.read_again(partial(self.look_up, request, out))
        self.preparer.count(request)
        return result

    cdef int explain_infinity(self, Request request, out) except -1:
        """A second lookup tells an overflow from a table that holds infinities. Other processes would not join one."""
        faults.check_half_result(out, self.look_up(request, None) if self.alone else np.zeros(out.shape))
        return 0

    cpdef look_up(self, Request request, out):
        """For a caller that reads through the gate and counts the request by itself."""
        self.preparer.process(request)
        cdef Binding binding = self.bound()
        cdef Jagged batch = request.batch
        cdef list shared = self.shared_features(batch)
        for loan in binding.loans:  # here, because any backend may have kept a view of a table
            loan.check()
        if out is None:
            out = check_out(None, (batch.size, self.width), None)
        elif binding.foreign_outs and isinstance(out, binding.foreign_outs):
            shared = None  # only the backend can write to it, so it gets the shared bags repeated
        else:
            binding.tables.check_apart(check_out(out, (batch.size, self.width), None))
            batch.check_out_apart(out)
        if shared is None:
            request.skipped_by_backend = binding.lookup(batch, out) or 0
        else:
            request.skipped_by_backend = self.run_with_shared(binding, batch, shared, out)
        if cnp.PyArray_Check(out) and has_infinite_half(out):
            self.explain_infinity(request, out)
        return out


def split_shared(Jagged batch not None):
    """A prepared batch as (the features of each sample, those of the one shared sample or None).

    Both have every key, with empty bags for the features of the other.
    """
    if batch.selection is None or batch.size == 1 or all([source.size == batch.size for source in batch.sources]):
        return batch, None
    return only_keys_of_size(batch, batch.size), only_keys_of_size(batch, 1)


def has_bad_ids(Jagged batch not None, features):
    """Whether any key holds an id that is neither a row of its feature's table nor that feature's padding."""
    cdef Bags bags
    cdef Py_ssize_t key
    cdef int64_t i, id, padding
    cdef uint64_t rows
    cdef bint padded, bad = False
    for key, feature in enumerate(features[:len(batch.keys)]):
        batch.bags(key, &bags)
        rows, padded, padding = feature.table.rows, feature.padding_id is not None, feature.padding_id or 0
        for i in range(bags.begin, bags.end):
            id = id_at(&bags, i)
            bad |= <uint64_t>id >= rows and not (padded and id == padding)
    return bad
