"""One key's bags on their way into a batch, and the joining of several."""

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.names import listing
from .._native.runtime.arrays import as_integers
from . import builders
from .jagged import Jagged
from .kinds import NARROW_KINDS, AsNumbers, Kind

_Batch = TypeVar("_Batch", bound=Jagged)


class Column(NamedTuple):
    values: Array  # integers, or for weights float32
    lengths: Array
    kind: Kind = Kind.SIGNED_IDS
    nulls: Array | None = None  # true for the values that stand in for a null inside a list

    def with_stand_ins(self) -> "Column":
        """A copy of the column with a zero inserted in `values` for each null that was left out."""
        if self.nulls is None:
            return self
        filled = np.zeros(len(self.nulls), self.values.dtype)
        filled[~self.nulls] = self.values
        return self._replace(values=filled)

    def without(self, unwanted: Array) -> "Column":
        kept = np.concatenate([[0], np.cumsum(~unwanted)])[np.concatenate([[0], np.cumsum(self.lengths)])]
        nulls = None if self.nulls is None else self.nulls[~unwanted]
        return Column(self.values[~unwanted], np.diff(kept), self.kind, nulls)

    def without_rows(self, rows: Array | None) -> "Column":
        """With an empty bag for each sample that is true in `rows`. A wrong number of samples is reported later."""
        if rows is None or len(rows) != len(self.lengths) or not rows.any():
            return self
        return self.without(np.repeat(rows, self.lengths))

    def refuse_nulls(self, what: str) -> None:
        if self.nulls is not None and (position := coerce.first_true(self.nulls)) is not None:
            sample = np.searchsorted(np.cumsum(self.lengths), position, side="right")
            raise ValueError(f"{what}, sample {sample}: the list holds a null; only a whole bag may be null")


def ids_or_numbers(value: object, what: str, as_numbers: AsNumbers) -> tuple[Array, Kind]:
    """Numeric values as a batch holds them, in their own shape. Times become whole Unix seconds."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "M":
        if np.isnat(value).any():
            raise ValueError(f"{coerce.first(np.isnat(value), what)[0]} is not a time")
        value = value.astype("datetime64[s]").view(np.int64)
    if as_numbers:
        values = coerce.array(value, what)
        if coerce.is_float(values.dtype) or (as_numbers is AsNumbers.ALWAYS and values.dtype.kind in "iu"):
            return np.array(values, np.float64, order="C").view(np.int64), NARROW_KINDS.get(
                values.dtype.type.__name__, Kind.NUMBERS
            )
    ids = as_integers(value, what)
    return ids, Kind.UNSIGNED_IDS if ids.dtype == np.uint64 else Kind.SIGNED_IDS


def _check_weights(key: str, ids: Column, weights: Column) -> None:
    if len(weights.lengths) != len(ids.lengths):
        raise ValueError(f"key {shown(key)} has {len(ids.lengths)} samples, but weights for {len(weights.lengths)}")
    if (sample := coerce.first_true(weights.lengths != ids.lengths)) is not None:
        raise ValueError(
            f"key {shown(key)}, sample {sample}: {ids.lengths[sample]} ids, but {weights.lengths[sample]} weights"
        )


def join_columns(
    cls: type[_Batch],
    ids: Mapping[str, Column],
    weights: Mapping[str, Column],
    noun: str,
    skipped: dict[str, int] | None,
) -> _Batch:
    """A batch of these keys. A null inside a list is an error, or with `skipped` is left out and counted there."""
    keys, ids, weights = require.keys(ids), dict(ids), dict(weights)
    size = len(ids[keys[0]].lengths)
    for key in weights:
        if key not in ids:
            raise ValueError(
                f"there are weights for {shown(key)}, which is not among the keys {listing(keys, near=key)}"
            )
        _check_weights(key, ids[key], weights[key])
    for key, column in ids.items():
        if len(column.lengths) != size:
            raise ValueError(f"key {shown(key)} has {len(column.lengths)} samples, but key {shown(keys[0])} has {size}")
        if skipped is not None and column.nulls is not None:
            skipped[key] = int(column.nulls.sum())
            ids[key] = column.without(column.nulls)
            if key in weights:
                weights[key] = weights[key].without(column.nulls)
        ids[key].refuse_nulls(f"{noun} {shown(key)}")
        if key in weights:
            weights[key].refuse_nulls(f"the weights of {shown(key)}")
    kinds = bytes(column.kind for column in ids.values())
    parts = [column.values for column in ids.values()]
    joined = np.concatenate(parts, dtype=np.int64, casting="unsafe") if any(kinds) else coerce.join_integers(parts, "")
    lengths = np.concatenate([column.lengths for column in ids.values()])
    filled = [
        weights[key].values if key in weights else np.ones(len(ids[key].values), np.float32) for key in keys if weights
    ]
    batch = builders.from_lengths(cls, keys, joined, lengths, np.concatenate(filled) if weights else None)
    return builders.with_kinds(batch, kinds if any(kinds) else None)
