"""`Trainer.prepare`: giving rows to new ids, and freeing rows.

A call must change nothing unless all of it succeeds, and only a chain's later processors can tell that. So:

    run each chain up to its Vocabulary, and record what arrives there
    plan the admissions, which changes nothing and gives the rows that the vocabulary will give
    run the rest of each chain on those rows
    commit: the vocabularies, the fresh rows and their optimizer state change together
"""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch, arrow
from ..batch.jagged import renamed
from ..engine.chains import after_chains, place_of
from ..engine.cpu import check_batch
from ..engine.feature import Feature, changed
from ..engine.live import Live, each_once, stamps_of, vocabulary_place
from ..engine.model import Model
from ..engine.preparation import PreparedBatch
from ..engine.request import has_bad_ids
from ..engine.versions import Action
from ..engine.view import Intake
from ..plugins import members
from ..plugins.optimizing import initial_state
from ..tables import formats
from ..tables.random_rows import random_rows
from ..tables.table import owned_places, spread_of
from .sightings import counted_once, from_all_ranks, texts_of


class FreshRows(NamedTuple):
    """How a row starts when it gets a new id."""

    seed: int
    std: float


def _gives_rows_below(feature: Feature, row: int) -> bool:
    """Whether a processor may give the feature rows below `row`. A feature that is given rows directly may read any."""
    for processor in reversed(feature.processors):
        if members.member(processor, "table_rows") is not None:
            row_mask = members.member(processor, "row_mask")
            return row_mask is None or bool(np.any(row_mask()[:row]))
    return False


def require_admissible(model: Model, live: Live, fixed_rows: Mapping[str, Array]) -> None:
    """Raise unless the vocabulary's rows can be handed from one id to another."""
    for feature in map(model.feature, live.features):
        place = vocabulary_place(feature) or 0
        with blaming(place_of(feature.processors[place], [feature.name])):
            if members.member(feature.processors[place], "known_mask") is None:
                raise ValueError("it has its own __call__, so it is not known which ids it would admit")
            if any(members.member(later, "table_rows") is not None for later in feature.processors[place + 1 :]):
                raise ValueError("a later processor changes its rows, so a new id's row could not start afresh")
    for name in live.tables:
        if (spread := spread_of(model.tables[name])) is not None and not spread.changeable:
            raise ValueError(
                f"table {shown(name)} is quantized and behind a Vocabulary, so it cannot be split by columns"
            )
        if spread is None and not model.tables[name].data.flags.writeable:
            raise ValueError(f"table {shown(name)} is behind a Vocabulary, but read-only; load with mmap=False")
        if (fixed_rows.get(name, np.empty(0)) < live.entries.capacity).any():
            raise ValueError(f"table {shown(name)} has fixed rows among those that its Vocabulary gives out")
        if any(other is not live and name in other.tables for other in model.vocabularies):
            raise ValueError(f"table {shown(name)} is behind two Vocabularies, which would give out the same rows")
    for other in model.features:
        if (
            other.table.name in live.tables
            and other.name not in model.live
            and _gives_rows_below(other, live.entries.capacity)
        ):
            raise ValueError(
                f"feature {shown(other.name)} maps its ids to rows of table {shown(other.table.name)} that a "
                "Vocabulary gives out; put it behind that Vocabulary, or give it rows past the capacity"
            )


def _row_actions(model: Model, live: Live, rows: Array, values: Mapping[str, Array]) -> list[Action]:
    """Store float32 `values` in these rows of each table behind the vocabulary, and give them new optimizer state."""
    actions: list[Action] = []
    for name in live.tables:
        table = model.tables[name]
        with blaming(f"the fresh rows of table {shown(name)}"):
            stored = formats.converted(values[name], formats.FLOAT32, formats.LAYOUTS[table.format], table.dim)
        spread, places = spread_of(table), owned_places(table, rows)
        actions += [partial(setitem, table.data, rows, stored)] if spread is None else spread.stage(rows, stored)
        for run in model.runs:
            if name in run.optimizers:
                fresh, state = initial_state(run.optimizers[name], 1, table.dim), run.training.state[name]
                actions += [partial(setitem, state[part], places, first) for part, first in fresh.items()]
    return actions


def _changed(model: Model, live: Live, rows: Array) -> dict[str, Array]:
    return {live.name: rows} | {f"tables.{name}": owned_places(model.tables[name], rows) for name in live.tables}


def _commit(model: Model, actions: list[Action], changed_rows: Mapping[str, Array]) -> None:
    if model.ranks is not None:
        model.require_own_vocabularies(changed_rows)  # `commit` would raise on one rank alone
        model.ranks.agree(f"changing the vocabularies at version {model.version.settle()}")
    model.commit(actions, changed_rows, whole=True, alters_lookups=any(map(len, changed_rows.values())))


def free_rows(model: Model, wanted: Sequence[tuple[Live, Array, Array | None]]) -> int:
    """Inside `model.changing`, erase these rows of each vocabulary, and the counts of these ids. Returns how many."""
    actions, changed_rows = list[Action](), dict[str, Array]()
    for live, rows, ids in wanted:
        zeros = {name: np.zeros((len(rows), model.tables[name].dim), np.float32) for name in live.tables}
        actions += [live.entries.admissions.stage_free(rows, ids), *_row_actions(model, live, rows, zeros)]
        changed_rows |= _changed(model, live, rows)
    _commit(model, actions, changed_rows)
    return sum(len(rows) for _, rows, _ in wanted)


class _Recorder:
    """Stands in for a vocabulary in the first pass, and keeps what arrives."""

    def __init__(self) -> None:
        self.arrived: Batch | None = None

    def __call__(self, batch: Batch) -> Batch:
        self.arrived = batch
        return Batch(batch.keys, np.empty(0, np.int64), np.zeros(batch.size + 1, np.int64))


class _Replayer:
    """Stands in for a vocabulary, and for all before it, in the second pass."""

    def __init__(self) -> None:
        self.rows: Batch | None = None

    def __call__(self, batch: Batch) -> Any:
        return self.rows


def _has_text(part: Batch) -> bool:
    return bool(len(part.ids)) and "text" in part.kinds.values()


def _rereadable(data: Any) -> Any:
    """Text is read twice, once for its hashes and once to store it, and an Arrow stream gives it only once."""
    return (
        data
        if data is None or isinstance(data, Mapping | Batch) or not arrow.is_table(data)
        else arrow.with_named_columns(data)[0]
    )


def _raw_column(key: str, sources: Sequence[Any]) -> Any:
    for source in sources:
        if isinstance(source, Batch):
            if key in source:
                raise TypeError(
                    f"{shown(key)} holds text, which a Vocabulary stores, but a Batch has only its hashes; "
                    "pass the raw columns. To add weights, then give the Batch to engine.prepare"
                )
        elif isinstance(source, Mapping):
            if key in source:
                return source[key]
        elif source is not None and key in arrow.with_named_columns(source)[1]:
            return source[key]
    return []


class Admitter:
    """Admits ids for the named features, some of which have a `Vocabulary`. Use it inside `model.changing`."""

    def __init__(self, model: Model, names: tuple[str, ...]) -> None:
        self._features = list(map(model.feature, names))
        self._recorders, self._replayers = dict[str, _Recorder](), dict[str, _Replayer]()
        before, after = [], []
        for feature in self._features:
            if (place := vocabulary_place(feature)) is None:
                after.append(feature)
                continue
            recorder, replayer = self._recorders[feature.name], self._replayers[feature.name] = _Recorder(), _Replayer()
            before.append(
                changed(feature, processors=(*feature.processors[:place], recorder), pooling="sum", length=None)
            )
            after.append(changed(feature, processors=(replayer, *feature.processors[place + 1 :])))
        self._whole = model.view(names).intake
        self._before, self._after = Intake(tuple(before), model.context), Intake(tuple(after), model.context)
        self.vocabularies = each_once(self._whole.live.values())

    def _plan(
        self, model: Model, live: Live, sources: Sequence[Any], now: float, fresh: FreshRows
    ) -> tuple[Any, list[Action]]:
        features = [feature for feature in self._features if feature.name in live.features]
        own: dict[str, Any] = {feature.name: self._recorders[feature.name].arrived for feature in features}
        rank, size = (0, 1) if model.ranks is None else (model.ranks.rank, model.ranks.size)
        arrived = [[part] for part in own.values()] if model.ranks is None else from_all_ranks(model.ranks, own)
        parts = [part for its in arrived for part in its]
        text_keys = [key for f in features if _has_text(own[f.name]) for key in f.keys]
        columns = [_raw_column(key, sources) for key in dict.fromkeys(text_keys)]
        counted = counted_once([(f.key, rank) for f in features for rank in range(size)], parts)
        plan = live.entries.admissions.plan(parts, now, counted=counted)
        for name, rows in zip(own, plan.batches[rank::size], strict=True):
            self._replayers[name].rows = rows if model.ranks is None else renamed(rows, own[name].keys, [0])
        has_new_text = len(plan.new_ids) and any(map(_has_text, parts))
        texts = texts_of(plan.new_ids, columns, model.ranks) if has_new_text else None
        actions: list[Action] = [live.entries.admissions.stage(plan, texts)]
        if len(plan.new_rows):
            values = {
                name: random_rows(
                    fresh.seed, name, plan.new_ids, model.tables[name].dim, fresh.std, threads=model.options.threads
                )
                for name in live.tables
            }
            actions += _row_actions(model, live, plan.new_rows, values)
        return plan._replace(unknown=plan.unknown[rank::size]), actions

    def _require_same_rows(self, feature: Feature, prepared: Batch) -> None:
        """Raise if a processor after the vocabulary changed its rows. Processors that state `keeps_ids` are trusted."""
        later = feature.processors[(vocabulary_place(feature) or 0) + 1 :]
        if doubtful := [processor for processor in later if not members.member(processor, "keeps_ids")]:
            given: Any = self._replayers[feature.name].rows
            if not np.isin(prepared[feature.name].ids, given.ids).all():
                raise ValueError(f"{place_of(doubtful[0], [feature.name])} changes the rows that its Vocabulary gave")

    def prepare(self, model: Model, batch: Any, shared: Any, now: float, fresh: FreshRows) -> PreparedBatch:
        sources = _rereadable(batch), _rereadable(shared)
        request = self._whole.preparer.receive(*sources)
        actions, changed_rows, unknown = list[Action](), dict[str, Array](), dict[str, int]()
        try:
            self._before.preparer.process(request)
            for live in self.vocabularies:
                with blaming(f"the Vocabulary of feature {shown(live.features[0])}"):
                    plan, its_actions = self._plan(model, live, sources, now, fresh)
                actions += its_actions
                changed_rows |= _changed(model, live, plan.new_rows)
                unknown |= zip((f.name for f in self._features if f.name in live.features), plan.unknown, strict=True)
            prepared = self._after.process(request)
            for name in self._replayers:
                self._require_same_rows(model.feature(name), prepared.plain)
        finally:  # the batches must not outlive the call: they may hold ids that are later forgotten
            for name, recorder in self._recorders.items():
                recorder.arrived = self._replayers[name].rows = None
        if model.options.bad_ids == "raise" and has_bad_ids(prepared.plain, features := after_chains(self._features)):
            check_batch(features, prepared.plain)
            faults.reject_changed()
        _commit(model, actions, changed_rows)
        self._after.preparer.count(request)
        for name, count in unknown.items():
            model.counts.add_unknown(model.places[name], count)
        return prepared.preparation._replace(stamps=(stamps_of(self._whole.live),)).mark(prepared.plain)
