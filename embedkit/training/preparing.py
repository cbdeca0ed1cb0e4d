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
from .._checks.errors import blaming
from .._native.drivers.backward import run_together
from ..batch import Batch
from ..batch.jagged import each_key, renamed, side_by_side
from ..engine.chains import after_chains, place_of
from ..engine.change import Change
from ..engine.cpu import check_batch
from ..engine.feature import Feature, changed
from ..engine.live import Live, map_place, stamps_of
from ..engine.model import Model
from ..engine.preparation import PreparedBatch
from ..engine.request import Request, has_bad_ids
from ..engine.states import becoming, copied, observes
from ..engine.view import Intake
from ..plugins.members import member, parameters_of
from ..plugins.protocols import Processor
from ..processors.vocabulary import Vocabulary
from ..tables.table import Table
from .admitting import Call, admit


def changes_in_prepare(processor: object) -> bool:
    return isinstance(processor, Vocabulary) or observes(processor)


class _Tap:
    """Where one feature's chain is cut: it ends one round's chain, and keeps the batch that arrives."""

    def __init__(self) -> None:
        self.batch: Any = None

    def __call__(self, batch: Batch) -> Batch:
        self.batch = batch
        return _no_ids(batch.keys[:1], batch.size)

    @classmethod
    def merged(cls, taps: Sequence["_Tap"]) -> Processor:
        def keep_each(batch: Batch) -> Batch:
            for tap, its in zip(taps, each_key(batch), strict=True):
                tap.batch = its
            return _no_ids(batch.keys, batch.size)

        return keep_each


class _Replay(NamedTuple):
    """Begins the next round's chain with what a tap holds by then."""

    tap: _Tap

    def __call__(self, _: Batch) -> Any:
        return self.tap.batch

    @classmethod
    def merged(cls, replays: Sequence["_Replay"]) -> Processor:
        return lambda batch: side_by_side(batch.keys, [replay.tap.batch for replay in replays])


def _no_ids(keys: tuple[str, ...], size: int) -> Batch:
    return Batch(keys, np.empty(0, np.int64), np.zeros(len(keys) * size + 1, np.int32))


class _Stop(NamedTuple):
    """A processor that changes, with the features that have it and their taps."""

    processor: Any
    features: list[Feature]
    taps: list[_Tap]
    twin: Any  # for a plugin, the copy that observes, and that later rounds run in its place
    live: Live | None  # for a vocabulary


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
                    live = model.live[feature.name] if isinstance(processor, Vocabulary) else None
                    stops[id(processor)] = _Stop(processor, [], [], observes(processor) and copied(processor, {}), live)
                stop, place = stops[id(processor)], [id(its) for its in remaining].index(id(processor))
                stop.features.append(feature)
                stop.taps.append(tap)
                before, rest[feature.name] = [*done[feature.name], *remaining[:place]], remaining[place + 1 :]
                chains.append(changed(feature, processors=(*before, tap), pooling="sum", length=None))
                if isinstance(processor, Vocabulary):
                    done[feature.name] = [_Replay(tap)]
                else:  # running pure processors again keeps their counts of unknown ids, and what learners were given
                    can_rerun = all(member(its, "pure") for its in before)
                    done[feature.name] = [*(before if can_rerun else [_Replay(tap)]), stop.twin]
            if not stops:
                raise ValueError("processors that observe or admit ids must come in the same order in every chain")
            self._rounds.append(_Round(Intake(tuple(chains), model.context), list(stops.values())))
        last = tuple(changed(f, processors=(*done[f.name], *rest[f.name])) for f in self._features)
        self._last, self._pooled = Intake(last, model.context), after_chains(self._features)
        every_stop = [stop for _, stops in self._rounds for stop in stops]
        self._taps, admitting = (
            [tap for stop in every_stop for tap in stop.taps],
            [its for its in every_stop if its.live],
        )
        self._doubtful = {
            f.name: its for stop in admitting for f in stop.features if (its := _first_doubtful(f)) is not None
        }

    def receive(self, batch: Any, shared: Any) -> Request:
        return self._whole.preparer.receive(batch, shared)

    def stage(self, request: Request, call: Call, change: Change) -> PreparedBatch:
        model, stamps = change.model, stamps_of(self._whole.live)
        given_rows: dict[str, Batch] = {}
        try:
            for intake, stops in self._rounds:
                intake.preparer.process(request)
                for stop in stops:
                    if stop.live is None:
                        _observe(change, stop)
                        continue
                    admitted = admit(change, stop.live, stop.features, [tap.batch for tap in stop.taps], call)
                    for feature, tap, rows in zip(stop.features, stop.taps, admitted[0], strict=True):
                        tap.batch = given_rows[feature.name] = rows
                        stamps[feature.name] = admitted[1]
            prepared = self._last.process(request, stamps=stamps)
        finally:  # the batches must not outlive the call: they may hold ids that are later forgotten
            for tap in self._taps:
                tap.batch = None
        for name, processor in self._doubtful.items():
            if not np.isin(prepared.plain[name].ids, given_rows[name].ids).all():
                raise ValueError(f"{place_of(processor, [name])} changes the rows that its Vocabulary gave")
        if model.options.bad_ids == "raise" and has_bad_ids(prepared.plain, self._pooled):
            check_batch(self._pooled, prepared.plain)
            faults.reject_changed()
        change.actions.append(partial(self._last.preparer.count, request))
        return prepared


def _first_doubtful(feature: Feature) -> Processor | None:
    """The first processor after the vocabulary that might change its rows. One that states `keeps_ids` is trusted."""
    later = feature.processors[(map_place(feature) or 0) + 1 :]
    return next((processor for processor in later if not member(processor, "keeps_ids")), None)
