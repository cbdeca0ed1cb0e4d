"""Giving rows to the new ids of a batch, and taking rows away."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch
from ..engine.chains import place_of
from ..engine.change import Change
from ..engine.feature import Feature
from ..engine.live import Live, map_place
from ..engine.model import Model
from ..plugins import members
from ..processors.entries import Staged, Stamp
from ..processors.id_mapping import unknown_of
from ..processors.kernels import rows_if_all_known
from ..processors.remap import Remap
from ..tables import formats
from ..tables.random_rows import random_rows
from ..tables.table import held_rows
from .sightings import as_integers_came, common_kind, counted_once, text_columns, texts_of


class Call(NamedTuple):
    """One `Trainer.prepare`."""

    sources: Sequence[Any]  # the caller's batch, and its shared sample
    batches: Sequence[Batch]  # what was read of those
    now: float | None
    seed: int  # with `std`, for the rows of new ids
    std: float
    trained_tables: Mapping[str, object]
    has_batch: bool  # whether a source is a `Batch`, which has only the hashes of its text


Admitted = tuple[
    Sequence[Batch], Stamp
]  # for each feature, what the vocabulary will make of its ids; and its stamp then


def _gives_rows_in(feature: Feature, rows: slice) -> bool:
    """Whether a processor may give the feature one of these rows. One without processors may read any row."""
    for processor in reversed(feature.processors):
        if (stated := members.member(processor, "table_rows")) is not None:
            return bool(
                members.row_mask(processor, 0)[rows].any() if hasattr(processor, "row_mask") else range(stated)[rows]
            )
    return False


def require_admissible(model: Model, live: Live, fixed_rows: Mapping[str, Array]) -> None:
    """Raise unless the vocabulary's rows can be handed from one id to another."""
    given = slice(live.admissions.first_row, live.admissions.capacity or 2**63 - 1)
    for feature in map(model.feature, live.features):
        place = map_place(feature) or 0
        with blaming(place_of(feature.processors[place], [feature.name])):
            if members.member(feature.processors[place], "known_mask") is None:
                raise ValueError("it has its own __call__, so it is not known which ids it would admit")
            if any(members.member(later, "table_rows") is not None for later in feature.processors[place + 1 :]):
                raise ValueError("a later processor changes its rows, so a new id's row could not start afresh")
    for name in live.tables:
        if not held_rows(model.tables[name]).changeable:
            raise ValueError(
                f"table {shown(name)} is quantized and behind a Vocabulary, so it cannot be split by columns"
            )
        if any(given.start <= row < given.stop for row in fixed_rows.get(name, ())):
            raise ValueError(f"table {shown(name)} has fixed rows among those that its Vocabulary gives out")
        if any(other is not live and name in other.tables for other in model.vocabularies):
            raise ValueError(f"table {shown(name)} is behind two Vocabularies, which would give out the same rows")
    for other in model.features:
        if other.table.name in live.tables and other.name not in live.features and _gives_rows_in(other, given):
            raise ValueError(
                f"feature {shown(other.name)} maps its ids to rows of table {shown(other.table.name)} that a "
                "Vocabulary gives out; put it behind that Vocabulary, or give it rows past the capacity"
            )


def _start_rows(change: Change, name: str, rows: Array, values: Array) -> None:
    table = change.table(name)
    with blaming(f"the fresh rows of table {shown(name)}"):
        change.write(name, rows, formats.converted(values, formats.FLOAT32, formats.LAYOUTS[table.format], table.dim))
    change.start_afresh(name, rows)


def free(change: Change, live: Live, staged: Staged) -> int:
    """Add an edit that frees entries, and erase the rows that no id is left with. Returns how many ids it frees."""
    change.edit(live, staged)
    rows = np.unique(staged.edit.freed_rows)
    if len(rows) and not live.is_vocabulary:  # in a Remap, other ids may have the same row
        stays = live.entries.occupied() != 0
        stays[staged.edit.places] = False
        kept = live.entries.read(np.flatnonzero(stays)).rows
        rows = np.setdiff1d(rows[live.processor.row_mask()[rows]], kept)
    for name in live.tables:
        inside = rows[rows < change.table(name).rows]
        _start_rows(change, name, inside, np.zeros((len(inside), change.table(name).dim), np.float32))
    return len(staged.edit.freed_rows)


def _with_rows(live: Live, part: Batch, rows: Array) -> Batch:
    """The part with these rows for its ids, as the vocabulary will give it. A negative row is an unknown id's."""
    unknown, missing = unknown_of(live.processor), rows < 0
    if (first := coerce.first_true(missing)) is not None and unknown == "raise":
        sample = int(np.searchsorted(part.offsets, first, "right")) - 1
        is_text = "text" in part.kinds.values()
        which = f"the text at position {first - part.offsets[sample]}" if is_text else f"id {part.ids[first]}"
        raise IndexError(f"feature {shown(part.keys[0])}, sample {sample}: {which} is not in the map")
    if first is not None and unknown != "drop":
        rows = rows.copy()
        rows[missing] = Remap([], unknown=unknown)(part.keep(missing)).ids
    weights = None if part.weights is None else part.weights.copy()
    batch = Batch(part.keys, rows, part.offsets.astype(np.int64), weights)
    return batch.keep(~missing) if first is not None and unknown == "drop" else batch


def admit(change: Change, live: Live, features: Sequence[Feature], own: Sequence[Batch], call: Call) -> Admitted:
    """Stage what a vocabulary makes of the batches that arrive for these features."""
    peers, admissions = change.model.peers, live.admissions
    parts = [part for its in peers.gather_batches(live.name, own) for part in its]
    # In most calls every id is known, and only the time of its row changes.
    known: list[Any] = [rows_if_all_known(admissions.store, part) for part in parts]
    lacks_text = call.has_batch and admissions.kind == "text"
    if None not in known and not lacks_text and (seeing := admissions.stage_sighting(known, call.now)):
        change.actions.append(seeing)
        return peers.share_of(known), admissions.stamp()
    with blaming(f"the Vocabulary of feature {shown(live.features[0])}"):
        return _admit_new(change, live, features, own, parts, call)


def _admit_new(
    change: Change, live: Live, features: Sequence[Feature], own: Sequence[Batch], parts: Sequence[Batch], call: Call
) -> Admitted:
    """`parts` has the batches of all processes."""
    model, peers, admissions = change.model, change.model.peers, live.admissions
    time = admissions.time_of_call(call.now)
    kind, bits = common_kind(parts, admissions.kind), [part.ids.astype(np.int64, copy=False) for part in parts]
    is_sighting: Array | bool = False  # a new id's row in a table that is not trained would stay random
    if all(table in call.trained_tables for table in live.tables):
        is_sighting = counted_once([(f.key, peer) for f in features for peer in range(peers.size)], parts)
    plan = admissions.plan(np.concatenate(bits), is_sighting)

    keys = [key for f, part in zip(features, own, strict=True) if len(part.ids) for key in f.keys]
    columns = text_columns(keys, call.sources, call.batches) if kind == "text" and is_sighting is not False else []
    has_new_text = kind == "text" and len(plan.new_ids)
    new_ids = texts_of(plan.new_ids, columns, peers) if has_new_text else as_integers_came(plan.new_ids, parts)
    change.edit(live, staged := admissions.stage_plan(plan, new_ids, time))
    for name in live.tables if len(plan.new_rows) else ():
        dim, threads = change.table(name).dim, model.options.threads
        _start_rows(
            change, name, plan.new_rows, random_rows(call.seed, name, plan.new_ids, dim, call.std, threads=threads)
        )

    rows = peers.share_of(np.split(plan.rows, np.cumsum([len(its) for its in bits[:-1]], dtype=int)))
    for feature, its in zip(features, rows, strict=True):
        unknown = int(np.count_nonzero(its < 0))
        change.actions.append(partial(model.counts.add_unknown, model.places[feature.name], unknown))
    return [_with_rows(live, part, its) for part, its in zip(own, rows, strict=True)], staged.stamp
