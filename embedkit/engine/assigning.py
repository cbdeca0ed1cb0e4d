"""Giving vectors to raw ids: `Trainer.assign`, and `updated` on a copy."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import coerce, faults
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch, builders, id_map
from ..batch.jagged import kind_codes
from ..batch.kinds import Kind, reject_kind
from ..plugins import members
from ..plugins.members import known_ids, member
from ..plugins.protocols import Processor, label
from ..processors.id_mapping import IdMapping, unknown_of
from ..processors.known_ids import (
    RawIds,
    Texts,
    bits_of,
    count_of,
    first_repeat,
    item_of,
    picked,
    raw_ids,
    refuse_repeats,
)
from ..processors.remap import Remap
from ..tables import formats
from ..tables.table import Table
from .chains import run_checked
from .change import Change
from .feature import Feature, padding_of
from .live import map_place


def _one_in_each_bag(feature: Feature, ids: RawIds) -> Batch:
    refuse_repeats(ids)
    bits, offsets = bits_of(ids), np.arange(count_of(ids) + 1)
    padding = padding_of(feature)
    if (
        padding
        and padding.is_text == isinstance(ids, Texts)
        and (place := coerce.first_true(bits == padding.bits)) is not None
    ):
        raise ValueError(f"ids[{place}] is {shown(item_of(ids, place))}, which is padding")
    if isinstance(ids, Texts):
        return builders.with_kinds(Batch([feature.name], bits, offsets), bytes([Kind.TEXT]))
    return Batch([feature.name], ids, offsets)


def _after(processors: Sequence[Processor], batch: Batch) -> Batch:
    """Run the processors on bags of one id, each of which must stay one id."""
    for processor in processors:
        # An unknown id must not be taken for the one that stands in for it.
        if members.is_vocabulary(processor) and (place := coerce.first_true(~known_ids(processor, batch))) is not None:
            which = f"ids[{place}]" if "text" in batch.kinds.values() else f"id {batch.ids[place]}"
            raise IndexError(f"{which} is not in the map of {label(processor)}, which cannot take new ids here")
        batch = run_checked(processor, batch)
        if (place := coerce.first_true(batch.lengths != 1)) is not None:
            raise ValueError(f"{label(processor)} gives ids[{place}] {batch.lengths[place]} rows, not one")
    return batch


def _giver_place(feature: Feature) -> int | None:
    """The place of the processor that can give rows to the feature's new ids."""
    places = [
        place
        for place, processor in enumerate(feature.processors)
        if member(processor, "with_ids") and not isinstance(processor, IdMapping)
    ]
    return max([*places, *([] if (own := map_place(feature)) is None else [own])], default=None)


def _end_of_tables(change: Change, giver: Processor, tables: Sequence[str]) -> int:
    """The first row that none of these tables has, from which the giver's new ids get theirs."""
    model = change.model
    end = max(model.tables[name].rows for name in tables)
    if (needed := member(giver, "table_rows") or 0) > end:
        raise ValueError(f"{giver!r:.200} already gives row {needed - 1}, past the table's end, where new ids would go")
    for live in model.vocabularies:
        if live.grows and live.processor is not giver and not set(live.tables).isdisjoint(tables):
            raise ValueError(f"the Vocabulary of feature {shown(live.features[0])} gives out its table's new rows")
    return end


def _rows_from_plugin(
    change: Change, giver: Any, batch: Batch, ids: RawIds, new: Array, tables: Sequence[str]
) -> Array:
    rows = np.empty(len(new), np.int64)
    rows[~new] = _after([giver], batch.take(np.flatnonzero(~new))).ids
    if new.any():
        rows[new] = _end_of_tables(change, giver, tables) + np.arange(np.count_nonzero(new))
    with blaming(f"processor {label(giver)}"):  # even with no new id, it may refuse text that only shares a hash
        given = [ids.item(place) for place in range(len(rows))] if isinstance(ids, Texts) else ids
        grown = giver.with_ids(given, rows.copy())
        if not callable(grown) or not members.is_vocabulary(grown) or grown is giver:
            raise TypeError(f"with_ids must return a new processor like itself, not {shown(grown)}")
        result = run_checked(grown, batch)
        if not (np.array_equal(result.ids, rows) and (result.lengths == 1).all() and known_ids(grown, batch).all()):
            raise ValueError("with_ids returned a processor that does not give the ids their rows")
    if new.any():
        change.require_own_processor(giver, batch.keys[0])
        change.replace(giver, grown)
        for table in tables:
            change.make_writable(table, int(rows.max()) + 1)
    return rows


def _fill_other_table(change: Change, table: Table, giver: Processor, bits: Array, rows: Array) -> None:
    """New ids keep what this table gave them while they were unknown: the row that stood in for them, or zeros."""
    unknown = unknown_of(giver) if isinstance(giver, IdMapping) else "drop"
    if isinstance(unknown, str) or not change.model.peers.whole_tables:
        zeros = np.zeros((len(rows), table.dim), np.float32)
        stored = formats.converted(zeros, formats.FLOAT32, formats.LAYOUTS[table.format], table.dim)
    else:
        stored = table.data[Remap([], unknown=unknown)(Batch(["ids"], bits, [0, len(bits)])).ids]
    change.write(table.name, rows, stored)
    change.start_afresh(table.name, rows)


def _given_rows(change: Change, feature: Feature, giver: Processor, batch: Batch, raw: RawIds) -> tuple[Array, bool]:
    """The row of each id of the batch, which the earlier processors made of `raw`, and whether any id is new."""
    model, is_text = change.model, "text" in batch.kinds.values()
    if is_text and not np.array_equal(batch.ids, bits_of(raw)):
        raise ValueError(f"a processor changes the text before {label(giver)}, which so cannot take it in")
    numbers = id_map.distinct(np.ascontiguousarray(batch.ids, np.int64))[1]
    firsts = np.unique(numbers, return_index=True)[1]
    batch = batch.take(firsts)
    ids, new = picked(raw, firsts) if is_text else batch.ids, ~known_ids(giver, batch)
    if (live := model.live.get(feature.name)) is not None and live.processor is giver:
        tables: Sequence[str] = live.tables
        live.entries.require_same_texts(ids)
        rows, staged = live.entries.stage_assigned(ids, _end_of_tables(change, giver, tables) if new.any() else 0)
        change.edit(live, staged)
    else:
        tables = list({f.table.name: 0 for f in model.features if any(its is giver for its in f.processors)})
        rows = _rows_from_plugin(change, giver, batch, ids, new, tables)
    for name in tables:
        if name != feature.table.name:
            _fill_other_table(change, model.tables[name], giver, bits_of(ids)[new], rows[new])
    return rows[numbers], bool(new.any())


def _rows_of(change: Change, feature: Feature, ids: RawIds) -> Array:
    chain, batch, place = feature.processors, _one_in_each_bag(feature, ids), _giver_place(feature)
    if place is None:
        result = _after(chain, batch)
    else:
        rows, any_new = _given_rows(change, feature, chain[place], _after(chain[:place], batch), ids)
        result = _after(chain[place + 1 :], Batch([feature.name], rows[:, None], None))
        if any_new and not np.array_equal(result.ids, rows):
            raise ValueError(
                f"its {label(chain[place])} cannot take new ids, because a later processor changes their rows"
            )
    if (kinds := kind_codes(result)) is not None:
        reject_kind(feature.name, kinds[0], f"table {shown(feature.table.name)}")
    return result.ids


def _check_rows(rows: Array, ids: RawIds, table: Table) -> None:
    def named(place: int) -> str:
        return f"ids[{place}], {shown(item_of(ids, place))},"

    if (place := coerce.first_true((rows < 0) | (rows >= table.rows))) is not None:
        raise IndexError(
            f"{named(place)} has row {rows[place]}, but table {shown(table.name)} has {table.rows} rows; "
            "only an id that a vocabulary, such as a Remap, lacks can be added"
        )
    if (place := first_repeat(rows)) is not None:
        raise ValueError(f"{named(int(np.argmax(rows == rows[place])))} and {named(place)} both have row {rows[place]}")


def _stored(vectors: Any, count: int, table: Table) -> Array:
    values, source = formats.float_values(vectors, "vectors")
    if values.shape != (count, table.dim):
        raise ValueError(f"vectors must have shape ({count}, {table.dim}), a row for each id, not {values.shape}")
    faults.check_finite(values, "vectors", "vectors", narrowed=False)
    stored = np.empty((count, table.data.shape[1]), table.data.dtype)
    with blaming("vectors"):
        formats.convert(values, source, stored, formats.LAYOUTS[table.format], table.dim)
    return stored


def stage_assign(name: str, ids: Any, vectors: Any, change: Change) -> None:
    feature, peers = change.model.feature(name), change.model.peers
    table = feature.table.name
    with blaming(f"updating feature {name!r}"):
        if isinstance(feature.key, tuple):
            raise ValueError(f"it reads several keys; update table {shown(table)} through a feature that reads one")
        raw = raw_ids(ids, "ids")
        stored = _stored(vectors, count_of(raw), feature.table)
        rows = _rows_of(change, feature, raw)
        _check_rows(rows, raw, change.table(table))
        change.write(table, rows := rows.astype(np.int64, copy=False), stored)
        change.start_afresh(table, rows)
    peers.require_same(
        "comparing what is assigned", {"the feature": name, "the ids": bits_of(raw), "the vectors": stored}
    )
