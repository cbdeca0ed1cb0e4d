"""`Trainer.prepare`: running the chains while vocabularies admit ids and plugins observe.

A call must change nothing unless all of it succeeds, and a processor that changes must first see the batches of all
its features. So the chains run in rounds. Each round runs them up to the next such processors, keeps what arrives
there, and stages the change. Later rounds get what those processors will give once the change has been committed.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults
from .._checks.brevity import shown
from .._checks.errors import blaming
from .._native.drivers.backward import run_together
from ..batch import Batch
from ..batch.jagged import renamed
from ..engine.chains import after_chains, place_of
from ..engine.change import Change
from ..engine.cpu import check_batch
from ..engine.feature import Feature, changed
from ..engine.live import map_place, stamps_of
from ..engine.model import Model
from ..engine.preparation import PreparedBatch
from ..engine.request import Request, has_bad_ids
from ..engine.states import becoming, copied, observes
from ..engine.view import Intake
from ..plugins.members import member, parameters_of
from ..processors.vocabulary import Vocabulary
from ..tables.table import Table
from .admitting import Call, admit


def changes_in_prepare(processor: object) -> bool:
    return isinstance(processor, Vocabulary) or observes(processor)


class _Tap:
    """Where one feature's chain is cut. `record` ends one round's chain, and `replay` begins the next round's."""

    def __init__(self) -> None:
        self.batch: Any = None

    def record(self, batch: Batch) -> Batch:
        self.batch = batch
        return Batch(batch.keys[:1], np.empty(0, np.int64), np.zeros(batch.size + 1, np.int64))

    def replay(self, _: Batch) -> Any:
        return self.batch


class _Stop(NamedTuple):
    """A processor that changes, with the features that have it and their taps."""

    processor: Any
    features: list[Feature]
    taps: list[_Tap]
    twin: Any  # for a plugin, the copy that observes, and that later rounds run in its place


class _Round(NamedTuple):
    intake: Intake
    stops: list[_Stop]


def _observe(change: Change, stop: _Stop) -> None:
    processor, own = stop.processor, [tap.batch for tap in stop.taps]
    with blaming(place_of(processor, [feature.name for feature in stop.features])):
        learned = {id(values): values for values in parameters_of(processor).values()}  # a trainer holds these arrays
        run_together(becoming(stop.twin, copied(processor, learned)))
        for batch, of_peers in zip(own, change.model.peers.gather_batches("observing", own), strict=True):
            for its in of_peers:
                stop.twin.observe(its if its is batch else renamed(its, batch.keys, list(range(len(its.keys)))))
    change.actions += becoming(processor, stop.twin)
    change.alters_answers = True


class Preparer:
    """Prepares batches for the named features, some of which have a processor that changes."""

    def __init__(self, model: Model, names: tuple[str, ...]) -> None:
        self._whole, self._rounds = model.view(names).intake, list[_Round]()
        # New ids have rows that a growing table does not have yet. `Table.random` takes no memory.
        self._features = [
            changed(f, table=Table.random(f.table.name, 2**62, f.table.dim)) if live and live.grows else f
            for f in map(model.feature, names)
            for live in [model.live.get(f.name)]
        ]
        done = {name: list[Any]() for name in names}  # what the next round runs before the rest
        rest = {feature.name: list(feature.processors) for feature in self._features}
        while ahead := {name: found for name in names if (found := list(filter(changes_in_prepare, rest[name])))}:
            later = {id(processor) for found in ahead.values() for processor in found[1:]}
            stops, chains = dict[int, _Stop](), []
            for feature in (f for f in self._features if f.name in ahead and id(ahead[f.name][0]) not in later):
                processor, tap, remaining = ahead[feature.name][0], _Tap(), rest[feature.name]
                if id(processor) not in stops:
                    stops[id(processor)] = _Stop(processor, [], [], observes(processor) and copied(processor, {}))
                stop, place = stops[id(processor)], [id(its) for its in remaining].index(id(processor))
                stop.features.append(feature)
                stop.taps.append(tap)
                before, rest[feature.name] = [*done[feature.name], *remaining[:place]], remaining[place + 1 :]
                chains.append(changed(feature, processors=(*before, tap.record), pooling="sum", length=None))
                if isinstance(processor, Vocabulary):
                    done[feature.name] = [tap.replay]
                else:  # running pure processors again keeps their counts of unknown ids, and what learners were given
                    can_rerun = all(member(its, "pure") for its in before)
                    done[feature.name] = [*(before if can_rerun else [tap.replay]), stop.twin]
            if not stops:
                raise ValueError("processors that observe or admit ids must come in the same order in every chain")
            self._rounds.append(_Round(Intake(tuple(chains), model.context), list(stops.values())))
        last = tuple(changed(f, processors=(*done[f.name], *rest[f.name])) for f in self._features)
        self._last, self._pooled = Intake(last, model.context), after_chains(self._features)

    def receive(self, batch: Any, shared: Any) -> Request:
        return self._whole.preparer.receive(batch, shared)

    def stage(self, request: Request, call: Call, change: Change) -> PreparedBatch:
        model, stamps = change.model, stamps_of(self._whole.live)
        given_rows: list[tuple[Feature, Batch]] = []
        try:
            for intake, stops in self._rounds:
                intake.preparer.process(request)
                for stop in stops:
                    if not isinstance(stop.processor, Vocabulary):
                        _observe(change, stop)
                        continue
                    live = model.live[stop.features[0].name]
                    with blaming(f"the Vocabulary of feature {shown(live.features[0])}"):
                        admitted = admit(change, live, stop.features, [tap.batch for tap in stop.taps], call)
                    for feature, tap, rows, unknown in zip(stop.features, stop.taps, *admitted[:2], strict=True):
                        tap.batch, stamps[feature.name] = rows, admitted.stamp
                        given_rows.append((feature, rows))
                        change.actions.append(partial(model.counts.add_unknown, model.places[feature.name], unknown))
            prepared = self._last.process(request)
        finally:  # the batches must not outlive the call: they may hold ids that are later forgotten
            for tap in (tap for _, stops in self._rounds for stop in stops for tap in stop.taps):
                tap.batch = None
        for feature, rows in given_rows:
            _require_same_rows(feature, rows, prepared.plain)
        if model.options.bad_ids == "raise" and has_bad_ids(prepared.plain, self._pooled):
            check_batch(self._pooled, prepared.plain)
            faults.reject_changed()
        change.actions.append(partial(self._last.preparer.count, request))
        return prepared.preparation._replace(stamps=(stamps,) if stamps else ()).mark(prepared.plain)


def _require_same_rows(feature: Feature, given: Batch, prepared: Batch) -> None:
    """Raise if a processor after the vocabulary changed its rows. Processors that state `keeps_ids` are trusted."""
    later: Sequence[Any] = feature.processors[(map_place(feature) or 0) + 1 :]
    doubtful = [processor for processor in later if not member(processor, "keeps_ids")]
    if doubtful and not np.isin(prepared[feature.name].ids, given.ids).all():
        raise ValueError(f"{place_of(doubtful[0], [feature.name])} changes the rows that its Vocabulary gave")
