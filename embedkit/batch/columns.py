"""One key's bags on their way into a batch."""

from typing import NamedTuple, TypeVar

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from . import builders
from .jagged import Jagged
from .kinds import Kind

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


def _check_weights(key: str, ids: Column, weights: Column) -> None:
    if len(weights.lengths) != len(ids.lengths):
        raise ValueError(f"key {shown(key)} has {len(ids.lengths)} samples, but weights for {len(weights.lengths)}")
    if (sample := coerce.first_true(weights.lengths != ids.lengths)) is not None:
        raise ValueError(
            f"key {shown(key)}, sample {sample}: {ids.lengths[sample]} ids, but {weights.lengths[sample]} weights"
        )


def one_key(
    cls: type[_Batch], key: str, what: str, ids: Column, weights: Column | None, skipped: dict[str, int] | None
) -> _Batch:
    """A batch of one key. A null inside a list is an error, or with `skipped` is left out and counted there."""
    if weights is not None:
        _check_weights(key, ids, weights)
    if skipped is not None and ids.nulls is not None:
        skipped[key] = int(ids.nulls.sum())
        weights, ids = weights and weights.without(ids.nulls), ids.without(ids.nulls)
    ids.refuse_nulls(what)
    if weights is not None:
        weights.refuse_nulls(f"the weights of {shown(key)}")
    batch = builders.from_lengths(cls, ("key",), ids.values, ids.lengths, weights and weights.values)
    return builders.with_kinds(batch, bytes([ids.kind]) if ids.kind >= Kind.TEXT else None)
