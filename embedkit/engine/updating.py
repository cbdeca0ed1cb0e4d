"""Replacing and adding rows, in copies of a table and its vocabulary."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce, faults
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.runtime.arrays import aligned_empty
from ..batch import Batch, builders
from ..batch.jagged import kind_codes
from ..batch.kinds import Kind, reject_kind
from ..plugins import members
from ..plugins.members import known_ids, member
from ..plugins.protocols import Processor, label
from ..processors.known_ids import RawIds, Texts, bits_of, count_of, first_repeat, item_of, raw_ids, refuse_repeats
from ..tables import formats
from ..tables.table import Table, with_rows
from .chains import run_checked
from .feature import Feature, changed, padding_of
from .model import Model


class Update(NamedTuple):
    model: Model
    table: str
    rows: Array  # that were replaced or added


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


def _growing_place(feature: Feature) -> int | None:
    """The place of the feature's last processor that can take in new ids."""
    places = [place for place, processor in enumerate(feature.processors) if hasattr(processor, "with_ids")]
    return places[-1] if places else None


def _relatives(features: Sequence[Feature], kin: Mapping[str, str], target: Feature, own: Processor) -> list[Feature]:
    """The features that have the target's vocabulary, or had it until an update grew it for one table only."""
    return [
        feature
        for feature in features
        if any(processor is own for processor in feature.processors)
        or (target.name in kin and kin.get(feature.name) == kin[target.name] and _growing_place(feature) is not None)
    ]


def _rows_for(batch: Batch, target: Feature, own: Processor, relatives: Sequence[Feature]) -> tuple[Array, Array]:
    """A row for each of the batch's distinct ids, and which of those ids the vocabulary `own` lacks.

    A new id gets the row that a related vocabulary gives it, so that it has one row number in all their tables.
    Otherwise it gets a row past the end of them all.
    """
    rows, first_free, others = np.full(len(batch.ids), -1), target.table.rows, {}
    for feature in relatives:
        if (place := _growing_place(feature)) is not None and all(one is not own for one in feature.processors):
            others[id(feature.processors[place])] = feature.processors[place]
            first_free = max(first_free, feature.table.rows)
    new = ~known_ids(own, batch)
    for vocabulary in [own, *others.values()]:
        found = np.flatnonzero((~new if vocabulary is own else known_ids(vocabulary, batch)) & (rows < 0))
        rows[found] = _after([vocabulary], batch.take(found)).ids
    if new.any() and (needed := member(own, "table_rows") or 0) > target.table.rows:
        raise ValueError(f"{own!r:.200} already gives row {needed - 1}, past the table's end, where new ids would go")
    rows[rows < 0] = first_free + np.arange(np.count_nonzero(rows < 0))
    return rows, new


def _refuse_rows_in_use(rows: Array, target: Feature, own: Processor, features: Sequence[Feature]) -> None:
    """A related vocabulary may give a new id a row that, in this table, another feature already uses."""
    lowest = int(rows.min())
    for feature in features:
        if feature.table is target.table and all(processor is not own for processor in feature.processors):
            needed = members.rows_needed(feature.processors)
            if lowest < min(target.table.rows, target.table.rows if needed is None else needed):
                raise ValueError(
                    f"a new id has row {lowest} in another table behind this vocabulary, "
                    f"but in table {shown(target.table.name)} that row may belong to feature {shown(feature.name)}"
                )


def _with_ids(vocabulary: Any, batch: Batch, ids: RawIds, rows: Array) -> Processor:
    """The vocabulary with all the ids of `batch`, which is what the processors before it made of `ids`."""
    given: Any = batch.ids
    if "text" in batch.kinds.values():
        if not np.array_equal(batch.ids, bits_of(ids)):
            raise ValueError(f"a processor changes the text before {label(vocabulary)}, which so cannot take it in")
        given = [item_of(ids, place) for place in range(len(rows))]
    with blaming(f"processor {label(vocabulary)}"):
        grown: Processor = vocabulary.with_ids(given, rows.copy())
        if not callable(grown) or not members.is_vocabulary(grown) or grown is vocabulary:
            raise TypeError(f"with_ids must return a new processor like itself, not {shown(grown)}")
        result = run_checked(grown, batch)
        if not (np.array_equal(result.ids, rows) and (result.lengths == 1).all() and known_ids(grown, batch).all()):
            raise ValueError("with_ids returned a processor that does not give the ids their rows")
    return grown


class _Placement(NamedTuple):
    rows: Array  # of each id
    table_rows: int
    vocabulary: Processor | None = None  # if it had to grow
    grown: Processor | None = None
    relatives: Sequence[Feature] = ()


def _place(target: Feature, ids: RawIds, features: Sequence[Feature], kin: Mapping[str, str]) -> _Placement:
    chain, batch, place = target.processors, _one_in_each_bag(target, ids), _growing_place(target)
    placement = _Placement(batch.ids, target.table.rows)
    if place is not None:
        batch, own, chain = _after(chain[:place], batch), chain[place], chain[place + 1 :]
        distinct = batch.take(np.sort(np.unique(batch.ids, return_index=True)[1]))
        relatives = _relatives(features, kin, target, own)
        rows, new = _rows_for(distinct, target, own, relatives)
        grown = _with_ids(own, distinct, ids, rows)  # even with no new id: it may refuse text that only shares a hash
        batch = _after([grown], batch)
        if new.any():
            _refuse_rows_in_use(rows[new], target, own, features)
            placement = _Placement(batch.ids, max(target.table.rows, int(rows[new].max()) + 1), own, grown, relatives)
    result = _after(chain, batch)
    if placement.grown is not None and not np.array_equal(result.ids, batch.ids):
        raise ValueError(
            f"its {label(placement.grown)} cannot take new ids, because a later processor changes their rows"
        )
    if (kinds := kind_codes(result)) is not None:
        reject_kind(target.name, kinds[0], f"table {shown(target.table.name)}")
    return placement._replace(rows=result.ids)


def _check_rows(rows: Array, ids: RawIds, table: Table, size: int) -> None:
    def named(place: int) -> str:
        return f"ids[{place}], {shown(item_of(ids, place))},"

    if (place := coerce.first_true((rows < 0) | (rows >= size))) is not None:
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


def with_update(model: Model, names: Sequence[str], name: str, ids: Any, vectors: Any) -> Update:
    """The model that `Engine.updated` gives, with the features that have these `names`."""
    with model.lock:
        features, target, kin = list(map(model.feature, names)), model.feature(name), model.notes.vocabulary_kin
        old = target.table
        with blaming(f"updating feature {name!r}"):
            if isinstance(target.key, tuple):
                raise ValueError(
                    f"it reads several keys; update table {shown(old.name)} through a feature that reads one"
                )
            raw = raw_ids(ids, "ids")
            stored = _stored(vectors, count_of(raw), old)
            placed = _place(target, raw, features, kin)
            _check_rows(placed.rows, raw, old, placed.table_rows)
        data = aligned_empty((placed.table_rows, stored.shape[1]), stored.dtype)
        data[: old.rows] = old.data
        data[old.rows :] = 0  # rows that are kept free for a related vocabulary's ids
        data[placed.rows] = stored
        table, backend = with_rows(old, data, old.format), model.options.backend
        for index, feature in enumerate(features):
            if feature.table is old:
                chain = tuple(placed.grown if one is placed.vocabulary else one for one in feature.processors)
                features[index] = changed(feature, table=table, processors=chain)
        if table.rows != old.rows and hasattr(backend, "grown"):
            backend = backend.grown(table.spec)
        updated = model.derive(features, backend)
    if any(feature.table is not old for feature in placed.relatives):
        related = dict.fromkeys((feature.name for feature in placed.relatives), kin.get(name, name))
        updated.notes = updated.notes._replace(vocabulary_kin={**kin, **related})
    return Update(updated, old.name, placed.rows)
