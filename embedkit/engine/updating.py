"""Replacing and adding rows, in copies of a table and its `Remap`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import coerce, faults
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing
from .._native.runtime.arrays import aligned_empty
from ..batch import Batch, builders
from ..batch.kinds import Kind, reject_kind
from ..plugins.protocols import Processor, label
from ..processors.remap import Remap, including, remap_of
from ..processors.vocabulary import RawIds, Texts, bits_of, count_of, item_of, raw_ids, reject_repeat
from ..tables import formats
from ..tables.table import Table
from .chains import run_checked
from .feature import Feature, changed


def _first_repeat(values: Array) -> int | None:
    repeats = np.ones(len(values), bool)
    repeats[np.unique(values, return_index=True)[1]] = False
    return coerce.first_true(repeats)


def _one_in_each_bag(feature: Feature, ids: RawIds) -> Batch:
    bits, offsets = bits_of(ids), np.arange(count_of(ids) + 1)
    if (repeat := _first_repeat(bits)) is not None:
        reject_repeat(ids, repeat)
    if isinstance(ids, Texts):
        return builders.with_kinds(Batch([feature.name], bits, offsets), bytes([Kind.TEXT]))
    if (place := coerce.first_true(bits == feature.padding_id)) is not None:
        raise ValueError(f"ids[{place}] is {ids[place]}, which is padding")
    return Batch([feature.name], ids, offsets)


def _after(processors: Sequence[Processor], batch: Batch) -> Batch:
    for processor in processors:
        # An unknown id must not be taken for the one that stands in for it.
        strict = remap_of(processor._vocabulary, "raise") if isinstance(processor, Remap) else processor
        batch = run_checked(strict, batch)
        if (place := coerce.first_true(batch.lengths != 1)) is not None:
            raise ValueError(f"{label(processor)} gives ids[{place}] {batch.lengths[place]} rows, not one")
    return batch


def _including(remap: Remap, batch: Batch, ids: RawIds, first_row: int) -> Remap:
    """The `Remap` with all the ids of `batch`, which is what the processors before it made of `ids`."""
    run_checked(remap_of(remap._vocabulary, "drop"), batch)  # refuses the wrong kind
    if "text" not in batch.kinds.values():
        return including(remap, batch.ids[np.sort(np.unique(batch.ids, return_index=True)[1])], first_row)
    if not np.array_equal(batch.ids, bits_of(ids)):
        raise ValueError("a processor changes the text before its Remap, which so cannot be given new strings")
    return including(remap, ids, first_row)


def _rows_of(feature: Feature, ids: RawIds) -> tuple[Array, int, dict[int, Processor]]:
    """Each id's row, the rows that the table needs, and the successor of a `Remap` that grew, by its `id()`."""
    chain, batch, size = feature.processors, _one_in_each_bag(feature, ids), feature.table.rows
    remaps = [(place, one) for place, one in enumerate(chain) if isinstance(one, Remap)]
    if own := [remap for _, remap in remaps if remap.__kernel_part__() is None]:
        raise ValueError(f"{label(own[0])} has its own __call__, so it is not known which ids it lacks")
    successors: dict[int, Processor] = {}
    if remaps:
        place, remap = remaps[-1]
        batch, chain = _after(chain[:place], batch), chain[place + 1 :]
        grown = _including(remap, batch, ids, size)
        batch = _after([grown], batch)
        if grown is not remap:
            successors[id(remap)], size = grown, grown._vocabulary.largest_row + 1
    result = _after(chain, batch)
    if successors and not np.array_equal(result.ids, batch.ids):
        raise ValueError("its Remap cannot take new ids, because a later processor changes their rows")
    if result._kinds is not None:
        reject_kind(feature.name, result._kinds[0], f"table {feature.table.name!r}")
    return result.ids, size, successors


def _check_rows(rows: Array, ids: RawIds, table: Table, size: int) -> None:
    def named(place: int) -> str:
        return f"ids[{place}], {item_of(ids, place)!r:.80},"

    if (place := coerce.first_true((rows < 0) | (rows >= size))) is not None:
        raise IndexError(
            f"{named(place)} has row {rows[place]}, but table {table.name!r} has {table.rows} rows; "
            "only an id that a Remap lacks can be added"
        )
    if (place := _first_repeat(rows)) is not None:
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


def with_update(features: Sequence[Feature], name: str, ids: Any, vectors: Any) -> tuple[list[Feature], Table]:
    """The features after `Engine.updated`, and their new table."""
    target = next((feature for feature in features if feature.name == name), None)
    if target is None:
        raise ValueError(
            f"there is no feature {name!r:.80}; there are {listing([f.name for f in features], near=name)}"
        )
    old = target.table
    with blaming(f"updating feature {name!r}"):
        if isinstance(target.key, tuple):
            raise ValueError(f"it reads several keys; update table {old.name!r} through a feature that reads one")
        raw = raw_ids(ids, "ids")
        stored = _stored(vectors, count_of(raw), old)
        rows, size, successors = _rows_of(target, raw)
        _check_rows(rows, raw, old, size)
    data = aligned_empty((size, stored.shape[1]), stored.dtype)
    data[: old.rows] = old.data
    data[rows] = stored
    table = Table(old.name, data, old.format)
    return [
        changed(feature, table=table, processors=tuple(successors.get(id(one), one) for one in feature.processors))
        if feature.table is old
        else feature
        for feature in features
    ], table
