"""Bags on their way to another rank. The features of whole tables share one parcel for each rank."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np

from .._checks import faults, require
from .._checks.coerce import Array
from .._native.drivers.descriptors import PooledFeature
from .._native.runtime.arrays import RowBlock
from .._peers import T
from ..batch import Batch
from ..batch.jagged import renamed
from ..engine.cpu import check_batch
from ..engine.feature import Feature, row_padding
from ..engine.request import has_bad_ids
from .messages import Columns

KEPT_LAYOUTS = 256


class Label(NamedTuple):
    """What to do with one key of a parcel. A label is self-contained, so ranks may look up different selections."""

    target: int  # the number of a shard in a lookup, and of a block of rows in training
    pooling: int
    padded: int
    padding_id: int
    column: int  # the key's first column in the parcel's matrix
    width: int

    @classmethod
    def of(cls, target: int, pooling: str | None, width: int, padding_id: int | None = None, column: int = 0) -> Self:
        return cls(target, require.POOLINGS.index(str(pooling)), padding_id is not None, padding_id or 0, column, width)

    def described(self, rows: RowBlock) -> PooledFeature:
        return PooledFeature(
            rows, require.POOLINGS[self.pooling], self.padding_id if self.padded else None, self.column
        )


def kept(cache: dict[Any, T], key: object, make: Callable[..., T], *arguments: Any) -> T:
    """A cache that its owner holds. `lru_cache` on a method would keep the shards alive in a cycle."""
    if key not in cache:
        if len(cache) >= KEPT_LAYOUTS:
            cache.clear()
        cache[key] = make(*arguments)
    return cache[key]


def labels_in(raw: bytes) -> list[Label]:
    """The labels in the bytes of a parcel's `labels`. Bytes can serve as the key of a cache."""
    return [Label(*row) for row in np.frombuffer(raw, np.int64).reshape(-1, len(Label._fields)).tolist()]


@lru_cache(KEPT_LAYOUTS)
def _numbered_keys(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


class Parcel(NamedTuple):
    labels: Array  # a `Label` for each key, by rising column
    ids: Array
    offsets: Array
    weights: Array | None
    matrix: Any = None  # the bags' gradient; or in a rank's lookup of its own shards, where to put the result

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of the parcel's matrix."""
        last = Label(*self.labels[-1].tolist())
        return (len(self.offsets) - 1) // len(self.labels), last.column + last.width

    def batch(self) -> Batch:
        return Batch(_numbered_keys(len(self.labels)), self.ids, self.offsets, self.weights)


def parcels_in(message: Sequence[Any]) -> Iterator[Parcel]:
    """A message is its parcels' fields, end to end."""
    fields = len(Parcel._fields)
    return (Parcel(*message[start : start + fields]) for start in range(0, len(message), fields))


class Member(NamedTuple):
    key: int  # its place in the batch
    feature: Feature
    column: int  # the feature's first column in the output or the gradient
    target: int


class Bundle:
    """The features of a batch whose whole tables one rank holds.

    For another rank their columns are packed side by side. A rank's own stay where they are, and are never copied.
    """

    def __init__(self, members: Sequence[Member], *, own: bool) -> None:
        self.own, self._places = own, [member.key for member in members]
        widths, columns = [m.feature.table.dim for m in members], [member.column for member in members]
        *packed, self._width = 0, *accumulate(widths)
        self._labels = np.array(
            [
                Label.of(m.target, m.feature.pooling, m.feature.table.dim, row_padding(m.feature), column)
                for m, column in zip(members, columns if own else packed, strict=True)
            ]
        )
        self._packing, self.unpacking = np.array([columns, packed, widths]).T, np.array([packed, columns, widths]).T

    def parcel(self, batch: Batch, matrix: Array | None) -> Parcel:
        bags = renamed(batch, _numbered_keys(len(self._places)), self._places)
        sent = matrix if self.own or matrix is None else Columns(matrix, self._packing, (batch.size, self._width))
        return Parcel(self._labels, bags.ids, bags.offsets, bags.weights, sent)


def one_id_bags(ids: Array) -> Batch:
    return Batch(_numbered_keys(1), ids[:, None], None)


def require_good_ids(features: Sequence[Feature], batch: Batch) -> None:
    """The sender checks, since only it can name the feature and the sample. A receiver skips what is outside."""
    if has_bad_ids(batch, features):
        check_batch(features, batch)
        faults.reject_changed()
