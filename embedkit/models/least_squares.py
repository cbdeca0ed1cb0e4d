"""Alternating least squares on arrays. The kernel in _native/kernels/models/solve.pxi solves one side."""

import threading
from copy import copy
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._checks.coerce import Array
from .._native.drivers import factorizing
from .._native.runtime.forks import PerProcess
from ..ops import embedding_bag
from .bags import Bags

STEPS = 2  # of conjugate gradients, for each row in an epoch
FEATURE_STEPS, LAST_FEATURE_STEPS = 3, 15
FEATURE_RIDGE = 4.0  # a side feature's row is shrunk as if it also occurred so many times in rows that are zero
SIDES = ("user", "item")

_one_blas_thread = PerProcess(threading.Lock)  # the limit is the whole process's, so two fits must not overlap in it


class Settings(NamedTuple):
    regularization: float
    confidence: float
    rarity: float
    pull: tuple[str, ...]  # the sides whose rows are pulled towards their features


class Scale(NamedTuple):
    """What turns a weight into a confidence. A fit settles it, and it stays as it is afterwards."""

    typical_weight: float
    mean_rarity: float

    def extras(self, settings: Settings, weights: Array, item_counts: Array) -> Array:
        """Each pair's confidence less one. `item_counts` has the number of users of each pair's item."""
        return self.from_factors(settings, weights, rarities(item_counts, settings.rarity))

    def from_factors(self, settings: Settings, weights: Array, factors: Array) -> Array:
        # The logarithm keeps a thousand plays from counting as a thousand users. A typical weight gives 1.
        strengths = (
            1 if (weights == self.typical_weight).all() else np.log2(1 + weights / np.float64(self.typical_weight))
        )
        return np.asarray(factors * np.float32(settings.confidence / self.mean_rarity) * strengths, np.float32)


def rarities(item_counts: Array, rarity: float) -> Array:
    return np.asarray(np.maximum(item_counts, 1).astype(np.float32) ** np.float32(-rarity))


class Pairs:
    """Each user's items and each item's users."""

    def __init__(self, by_user: Bags, item_count: int) -> None:
        self.bags = {"user": by_user, "item": by_user.transposed(item_count)}
        self.is_warm = {side: bags.lengths > 0 for side, bags in self.bags.items()}
        weights = by_user.weights
        self.typical_weight = float(weights[0] if (weights == weights[0]).all() else np.median(weights))
        self._extras: tuple[object, dict[str, Array]] = None, {}

    def scale(self, settings: Settings) -> Scale:
        counts = self.bags["item"].lengths
        return Scale(self.typical_weight, float((rarities(counts, settings.rarity) * counts).sum() / counts.sum()))

    def extras(self, side: str, settings: Settings) -> Array:
        if self._extras[0] != (key := (settings.confidence, settings.rarity)):
            scale, counts = self.scale(settings), self.bags["item"].lengths
            of_items = rarities(counts, settings.rarity)
            factors = {"user": of_items[self.bags["user"].rows], "item": np.repeat(of_items, counts)}
            self._extras = (
                key,
                {its: scale.from_factors(settings, self.bags[its].weights, factors[its]) for its in SIDES},
            )
        return self._extras[1][side]


def pooled(table: Any, bags: Bags, threads: int | None) -> Array:
    return embedding_bag(table, bags.rows, bags.offsets, weights=bags.weights, threads=threads)


def _column_dots(first: Array, second: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", first, second, dtype=np.float64))


class SideFeatures:
    """One side's features: for each row a bag of rows of `table`, whose pooled vector should come close to the row."""

    def __init__(self, bags: Bags, count: int, dim: int) -> None:
        self.bags, self.table = bags, factorizing.padded(np.zeros((count, dim), np.float32))
        self._ridge = FEATURE_RIDGE * (float(np.mean(bags.weights**2)) if bags.weights.any() else 1)
        self._fitted_on: tuple[Array, Bags, Bags] | None = None

    def copy(self) -> "SideFeatures":
        (twin := copy(self)).table = factorizing.padded(self.table)
        return twin

    def refit(self, rows: Array, is_warm: Array, steps: int, threads: int | None) -> None:
        """Ridge regression of the rows that have pairs, by conjugate gradients in each column."""
        if self._fitted_on is None or self._fitted_on[0] is not is_warm:
            warm = self.bags.keep(is_warm[self.bags.owners])
            self._fitted_on = is_warm, warm, warm.transposed(len(self.table))
        _, bags, by_feature = self._fitted_on
        squares = np.bincount(bags.rows, bags.weights.astype(np.float64) ** 2, len(self.table))
        preconditioner = (1 / (squares + self._ridge)).astype(np.float32)[:, None]
        residual = pooled(rows - pooled(self.table, bags, threads), by_feature, threads) - self._ridge * self.table
        direction, last_size = np.zeros_like(residual), np.ones(residual.shape[1])
        for _ in range(steps):
            size = _column_dots(residual, scaled := residual * preconditioner)
            direction = scaled + direction * (size / np.maximum(last_size, 1e-30)).astype(np.float32)
            product = pooled(pooled(direction, bags, threads), by_feature, threads) + self._ridge * direction
            length = (size / np.maximum(_column_dots(direction, product), 1e-30)).astype(np.float32)
            self.table += length * direction
            residual -= length * product
            last_size = size


@cache
def _thread_pools() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def _eigenbasis(gram: Array) -> tuple[Array, Array]:
    """LAPACK rounds differently at another thread count, and its threads would compete with ours."""
    if not np.isfinite(gram).all():
        raise ValueError("the fit has diverged; raise the regularization, or lower the confidence")
    with _one_blas_thread.get(), _thread_pools().limit(limits=1, user_api="blas"):
        values, vectors = np.linalg.eigh(gram)
    return np.maximum(values, 0), vectors


class Factors:
    """Both sides' rows, padded for the kernels. A row without pairs is zeros, and takes no part."""

    def __init__(
        self, rows: dict[str, Array], features: dict[str, SideFeatures], dim: int, threads: int | None
    ) -> None:
        self.rows, self.features, self.dim, self.threads, self.epochs = rows, features, dim, threads, 0

    def copy(self) -> "Factors":
        twin = copy(self)
        twin.rows = {side: factorizing.padded(rows) for side, rows in self.rows.items()}
        twin.features = {side: its.copy() for side, its in self.features.items()}
        return twin

    def solve(self, side: str, other: str, pairs: Pairs, settings: Settings) -> None:
        """Turning every table by one rotation changes no score, and makes the fixed side's Gram matrix diagonal."""
        diagonal, rotation = _eigenbasis(factorizing.gram(self.rows[other], self.dim, self.threads))
        for table in (*self.rows.values(), *(its.table for its in self.features.values())):
            factorizing.rotate(table, rotation, self.threads)
        features, bags = self.features[side] if side in settings.pull else None, pairs.bags[side]
        factorizing.solve(
            self.rows[side],
            bags.offsets,
            bags.rows,
            pairs.extras(side, settings),
            self.rows[other],
            diagonal,
            population=int(np.count_nonzero(pairs.is_warm[other])),
            regularization=settings.regularization,
            steps=STEPS,
            priors=None if features is None else pooled(features.table, features.bags, self.threads),
            threads=self.threads,
        )
        if features is not None:
            features.refit(self.rows[side], pairs.is_warm[side], FEATURE_STEPS, self.threads)

    def epoch(self, pairs: Pairs, settings: Settings) -> None:
        """The users come last, so that their rows fit the items' as they end."""
        self.solve("item", "user", pairs, settings)
        self.solve("user", "item", pairs, settings)
        self.epochs += 1

    def refit_features(self, sides: tuple[str, ...], pairs: Pairs, steps: int = LAST_FEATURE_STEPS) -> None:
        for side in sides:
            self.features[side].refit(self.rows[side], pairs.is_warm[side], steps, self.threads)

    def vectors(self, side: str, pairs: Pairs, with_features: bool = True) -> Array:
        """The rows without their padding. One without pairs has the pooled vector of its features."""
        rows = self.rows[side]
        if with_features and side in self.features:
            features, is_cold = self.features[side], ~pairs.is_warm[side]
            rows = rows + pooled(features.table, features.bags.keep(is_cold[features.bags.owners]), self.threads)
        return rows[:, : self.dim]
