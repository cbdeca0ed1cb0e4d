"""Bags of weighted rows: a user's items, an item's users, or the rows of a side feature."""

from typing import NamedTuple

import numpy as np

from .._checks.coerce import Array
from .._native.drivers.factorizing import grouped
from ..tables.records import Lists


class Bags(NamedTuple):
    offsets: Array  # int64
    rows: Array  # int32
    weights: Array  # float32

    @classmethod
    def of_pairs(cls, owners: Array, rows: Array, weights: Array, count: int) -> "Bags":
        """`count` bags of rising rows, from pairs in any order. Repeats become one pair with their weights summed."""
        keys = owners.astype(np.int64) << 32 | rows
        if not (keys[1:] > keys[:-1]).all():
            if (weights == weights[0]).all():
                keys.sort()  # several times as quick as finding the order
            else:
                order = np.argsort(keys)
                keys, weights = keys[order], weights[order]
            if len(firsts := np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))) < len(keys):
                keys, weights = keys[firsts], np.add.reduceat(weights.astype(np.float64), firsts)
        offsets = np.searchsorted(keys, np.arange(count + 1, dtype=np.int64) << 32)
        return cls(offsets, keys.astype(np.int32), np.minimum(weights, np.finfo(np.float32).max).astype(np.float32))

    @classmethod
    def of_lists(cls, lists: Lists) -> "Bags":
        return cls(lists.offsets // 2, lists.words[::2].copy(), lists.words[1::2].copy().view(np.float32))

    def as_lists(self) -> Lists:
        """As a model's records hold them: each row, and then the bits of its weight."""
        return Lists(2 * self.offsets, np.column_stack([self.rows, self.weights.view(np.int32)]).reshape(-1))

    @property
    def size(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def owners(self) -> Array:
        """For each pair, the number of its bag."""
        return np.repeat(np.arange(self.size, dtype=np.int32), self.lengths)

    def keep(self, wanted: Array) -> "Bags":
        kept = np.flatnonzero(wanted)
        return Bags(np.searchsorted(kept, self.offsets), self.rows[kept], self.weights[kept])

    def plus(self, owners: Array, rows: Array, weights: Array) -> "Bags":
        parts = (self.owners, owners), (self.rows, rows), (self.weights, weights)
        owners, rows, weights = map(np.concatenate, parts)
        return Bags.of_pairs(owners, rows, weights, self.size)

    def transposed(self, count: int) -> "Bags":
        """For each of `count` rows, the bags that it is in."""
        order, offsets = grouped(self.rows, count)
        return Bags(offsets, self.owners[order], self.weights[order])
