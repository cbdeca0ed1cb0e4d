"""A fitted ALS model, all of which is in its engine.

features    "user" and "item", each behind a `Remap`; "popularity", each item's number of users; "user.COLUMN" and
            "item.COLUMN" for the side features
records     "history", each user's items; "sums", each side's Gram matrix; and for each side feature, each row's bag
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.coerce import Array
from .._native.drivers import factorizing
from ..batch import Batch, id_map
from ..engine import Engine
from ..engine.engine import model_of
from ..ops import embedding
from ..tables.records import Lists, Records
from .bags import Bags
from .base import adopted, description_of
from .least_squares import SIDES, Scale, Settings, pooled
from .logs import Names

POPULARITY, HISTORY, SUMS = "popularity", "history", "sums"
MOST_STEPS, TOLERANCE = 50, 1e-9  # of a solve for a single row, outside a fit


class Sums(NamedTuple):
    """What a solve needs of all the other side's rows that have pairs."""

    gram: Array
    population: int

    @classmethod
    def of(cls, padded_rows: Array, is_warm: Array, dim: int, threads: int | None) -> "Sums":
        """The rows without pairs are zeros."""
        return cls(factorizing.gram(padded_rows, dim, threads), int(np.count_nonzero(is_warm)))

    def replacing(self, old: Array, new: Array, threads: int | None) -> "Sums":
        dim, (before, after) = len(self.gram), (factorizing.padded(rows) for rows in (old, new))
        gram = self.gram + (factorizing.gram(after, dim, threads) - factorizing.gram(before, dim, threads))
        return Sums(gram, self.population + len(new) - len(old))

    @staticmethod
    def as_lists(sums: Mapping[str, "Sums"]) -> Lists:
        """For each side, the upper half of the matrix and then the count, in float64."""
        halves = (
            np.append(its.gram[np.triu_indices(len(its.gram))], its.population) for its in map(sums.__getitem__, SIDES)
        )
        return Lists.of([half.view(np.int32) for half in halves])

    @classmethod
    def of_words(cls, words: Array, dim: int) -> "Sums":
        values, gram, upper = words.copy().view(np.float64), np.empty((dim, dim)), np.triu_indices(dim)
        gram[upper] = gram.T[upper] = values[:-1]
        return cls(gram, int(values[-1]))


def feature_bags(prepared: Batch) -> Bags:
    """A side feature's bags, each over the root of its length. In a mean, many values would say no more than one."""
    lengths = prepared.lengths
    weights = (1 if prepared.weights is None else prepared.weights) / np.repeat(np.sqrt(lengths), lengths)
    return Bags(prepared.offsets.astype(np.int64), prepared.ids.astype(np.int32), weights.astype(np.float32))


def compacted(bags: Bags) -> tuple[Array, Bags]:
    """The distinct rows in the bags, and the bags with places among those."""
    rows, places = id_map.distinct(bags.rows.astype(np.int64))
    return rows, bags._replace(rows=places.astype(np.int32))


class FittedALS:
    """Read it inside one `Gate.read`, or while a change is staged."""

    def __init__(self, engine: Engine, by_item: Bags | None = None) -> None:
        self.engine, self.model, description = engine, model_of(engine), description_of(engine)
        self.names, self.scale = Names(*description["columns"]), Scale(*description["scale"])
        self.settings = Settings(*map(description["settings"].__getitem__, Settings._fields))
        self.tables = {side: self.model.feature(side).table for side in (*SIDES, POPULARITY)}
        self.dim, self.threads = self.tables["item"].dim, self.model.options.threads
        self.side_features = {side: [f for f in engine.features if f.name.startswith(f"{side}.")] for side in SIDES}
        if (
            lacking := {HISTORY, SUMS}.union(f.name for its in self.side_features.values() for f in its)
            - self.model.records.keys()
        ):
            raise ValueError(f"this ALS model lacks the records {sorted(lacking)}")
        self._sums: dict[str, tuple[object, Sums]] = {}
        # Each item's users, and the version that they are of. A file has only each user's items.
        self.by_item: tuple[Bags | Records, object] | None = None if by_item is None else (by_item, self.model.version)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.engine,)

    def __str__(self) -> str:
        users, items = (self.model.live[side].processor.count for side in SIDES)
        return f"{users:,} users and {items:,} items"

    def rows_of(self, side: str, ids: Batch) -> Array:
        """The row of each sample's one id, or -1 if it has none or that is unknown."""
        if (sample := coerce.first_true(ids.lengths > 1)) is not None:
            raise ValueError(f"{ids.keys[0]}[{sample}] is a list, but must be one id")
        try:
            known, rows = self.model.items(side).rows_of(ids), np.full(ids.size, -1)
        except TypeError:
            own, given = ("integers", "text") if "text" in ids.kinds.values() else ("text", "integers")
            raise TypeError(f"the model's {side} ids are {own}, but these are {given}, and 7 is not '7'") from None
        rows[known.lengths > 0] = known.ids
        return rows

    def vectors(self, side: str, rows: Array) -> Array:
        """Zeros for -1, and for a row that the table has yet to gain."""
        table, is_there = self.tables[side], (rows >= 0) & (rows < self.tables[side].rows)
        if is_there.all():
            return embedding(table, rows, threads=self.threads)
        vectors = np.zeros((len(rows), table.dim), np.float32)
        vectors[is_there] = embedding(table, rows[is_there], threads=self.threads)
        return vectors

    def counts(self, items: Array) -> Array:
        return self.vectors(POPULARITY, items)[:, 0]

    def bags(self, name: str, rows: Array) -> Bags:
        return Bags.of_lists(self.model.records[name].read(rows))

    def sums(self, side: str) -> Sums:
        version, (known_at, sums) = self.model.version, self._sums.get(side, (None, None))
        if sums is None or known_at is not version:
            sums = Sums.of_words(self.model.records[SUMS][SIDES.index(side)], self.dim)
            self._sums[side] = version, sums
        return sums

    def pooled_features(self, side: str, rows: Array) -> Array:
        total = np.zeros((len(rows), self.dim), np.float32)
        for feature in self.side_features[side]:
            total += pooled(feature.table, self.bags(feature.name, rows), self.threads)
        return total

    def solved(
        self,
        start: Array,
        bags: Bags,
        extras: Array,
        fixed: Array,
        sums: Sums,
        priors: Array | None,
        steps: int = MOST_STEPS,
    ) -> Array:
        """The rows for these bags of places in `fixed`. One with an empty bag is zeros."""
        factorizing.solve(
            rows := factorizing.padded(start),
            bags.offsets,
            bags.rows,
            extras,
            factorizing.padded(fixed),
            sums.gram,
            population=sums.population,
            regularization=self.settings.regularization,
            steps=steps,
            tolerance=TOLERANCE,
            priors=None if priors is None else factorizing.padded(priors),
            threads=self.threads,
        )
        return rows[:, : self.dim]

    def solved_users(self, users: Array, histories: Bags) -> Array:
        """The vectors of users, or with -1 of visitors, who have had these items."""
        items, bags = compacted(histories)
        extras = self.scale.extras(self.settings, bags.weights, self.counts(items)[bags.rows])
        priors = self.pooled_features("user", users) if "user" in self.settings.pull else None
        start = np.zeros((len(users), self.dim), np.float32)
        return self.solved(start, bags, extras, self.vectors("item", items), self.sums("item"), priors)


def _unpickled(engine: Engine) -> FittedALS:
    return FittedALS(adopted(engine))
