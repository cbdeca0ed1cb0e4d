"""Columns with one raw id in each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._checks import coerce
from .._checks.coerce import Array
from ..batch import Batch, builders, id_map
from ..batch.kinds import Kind
from ..batch.raw_ids import PackedTexts, flat_values
from ..processors import Remap
from ..processors.id_mapping import restored
from ..processors.known_ids import RawIds, Texts, bits_of, count_of, picked


def ids_in(column: Any, what: str) -> RawIds:
    values, lengths, nulls_in_lists = flat_values(column, what)
    if (row := coerce.first_true(lengths != 1)) is not None or nulls_in_lists:
        found = "a missing value" if row is None or not lengths[row] else f"a list of {lengths[row]} ids"
        raise ValueError(f"{what}{'' if row is None else f', row {row}'}: it has {found}, but each row needs one id")
    return Texts(*values) if isinstance(values, PackedTexts) else values


def distinct_ids(ids: RawIds) -> tuple[RawIds, Array]:
    """The distinct ids, in an order that does not depend on the given one, and each id's int32 place among them."""
    if not isinstance(ids, Texts) and len(ids) and ids.min() >= 0 and ids.max() < len(ids):
        occurs = np.bincount(ids.astype(np.intp, copy=False)) > 0  # such small ids need no hash table
        distinct = np.flatnonzero(occurs).view(np.uint64 if ids.dtype == np.uint64 else np.int64)
        return distinct, (occurs.cumsum(dtype=np.int32) - 1)[ids]
    bits, numbers = id_map.distinct(np.ascontiguousarray(bits_of(ids)))
    order = np.argsort(bits.view(np.uint64) if getattr(ids, "dtype", None) == np.uint64 else bits)
    places, examples = np.empty(len(bits), np.int32), np.empty(len(bits), np.int64)
    places[order] = np.arange(len(bits))
    if isinstance(ids, Texts):
        examples[numbers] = np.arange(len(numbers))
        return picked(ids, examples[order]), places[numbers]
    return bits[order].view(np.uint64 if ids.dtype == np.uint64 else np.int64), places[numbers]


def joined_ids(parts: Sequence[RawIds], what: str) -> RawIds:
    parts = [part for part in parts if count_of(part)]
    texts = [part for part in parts if isinstance(part, Texts)]
    if not texts:
        return coerce.join_integers([np.asarray(part) for part in parts], what)
    if len(texts) < len(parts):
        raise TypeError(f"{what} holds text in one place and integers in another, and 7 is not '7'")
    lengths = np.concatenate([[0], *(np.diff(part.offsets) for part in texts)])
    return Texts(np.concatenate([part.data for part in texts]), lengths.cumsum(), any(part.binary for part in texts))


def remap_of(ids: RawIds) -> Remap:
    if not isinstance(ids, Texts):
        return Remap(ids)
    remap: Remap = restored(Remap, text=ids.data, text_offsets=ids.offsets, binary=ids.binary)
    return remap


def as_batch(key: str, ids: RawIds) -> Batch:
    """A sample for each id."""
    if not isinstance(ids, Texts):
        return Batch([key], ids, np.arange(len(ids) + 1))
    return builders.with_kinds(Batch([key], bits_of(ids), np.arange(count_of(ids) + 1)), bytes([Kind.TEXT]))
