"""Choosing the settings of ALS. Each try goes on from the best rows so far, so it needs only two epochs."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..batch import Batch
from ..search import top_k
from ..training import ranking_metrics
from .bags import Bags
from .least_squares import Factors, Pairs, Settings

JUDGED_USERS, PLACES = 3000, 20
FEWEST_HELD_OUT = 200  # with fewer pairs, chance would choose the settings
FIRST_EPOCHS, EPOCHS_IN_A_TRY, LAST_EPOCHS = 6, 2, 3
EPOCHS_WITHOUT_VALIDATION, MOST_EPOCHS = 15, 40
ORDER = ("rarity", "regularization", "confidence", "pull")  # in which the settings are chosen
MOST_MOVES = 4  # of one setting
LEAST_GAIN = 1.003  # two more epochs alone bring about this much


def starting_settings(by_user: Bags, item_count: int, featured: tuple[str, ...], wanted: Mapping[str, Any]) -> Settings:
    """The wanted settings, and for each None one that suits most data of this size and density."""
    pairs = len(by_user.rows)
    cells = np.count_nonzero(by_user.lengths) * np.count_nonzero(np.bincount(by_user.rows, minlength=item_count))
    usual = Settings(min(20.0, math.sqrt(pairs) / 10), 0.5 * math.sqrt(cells / pairs), 0.25, featured)
    return usual._replace(**{name: wanted[name] for name in Settings._fields if wanted[name] is not None})


class Validation:
    """A part of some users' items, held out from the pairs that remain."""

    def __init__(self, by_user: Bags, item_count: int, seed: int) -> None:
        rng, lengths = np.random.default_rng(seed), by_user.lengths
        is_judged = np.zeros(by_user.size, bool)
        is_judged[rng.permutation(np.flatnonzero(lengths > 1))[:JUDGED_USERS]] = True
        candidates = np.flatnonzero(np.repeat(is_judged, lengths))
        share = min(0.2, 0.1 * len(by_user.rows) / max(len(candidates), 1))
        is_held = np.zeros(len(by_user.rows), bool)
        is_held[candidates[rng.random(len(candidates)) < share]] = True
        held, self.rest, self._item_count = by_user.keep(is_held), by_user.keep(~is_held), item_count
        self._users = np.flatnonzero((held.lengths > 0) & (self.rest.lengths > 0))
        self._held, self._seen = (Batch(["item"], its.rows, its.offsets).take(self._users) for its in (held, self.rest))
        self.is_large_enough = len(self._held.ids) >= FEWEST_HELD_OUT

    def _ndcg(self, items: Any, users: Any, threads: int | None) -> float:
        rows, _ = top_k(items, users, min(PLACES, self._item_count), exclude=self._seen, threads=threads)
        return ranking_metrics(rows, self._held)["ndcg"]

    def score(self, factors: Factors, pairs: Pairs, settings: Settings) -> float:
        items = factors.vectors("item", pairs, with_features="item" in settings.pull)
        return self._ndcg(items, factors.rows["user"][self._users, : factors.dim], factors.threads)

    def score_of_popular(self, pairs: Pairs, threads: int | None) -> float:
        counts = pairs.bags["item"].lengths.astype(np.float32)[:, None]
        return self._ndcg(counts, np.ones((len(self._users), 1), np.float32), threads)


def _moves(name: str, sides: tuple[str, ...]) -> Iterator[tuple[Callable[[Any], Any], int]]:
    """The ways in which a setting may change, each with how often it may do so."""
    if name == "pull":
        yield from ((lambda pull, side=side: tuple(its for its in pull if its != side), 1) for side in sides)
    elif name == "rarity":
        yield from ((lambda rarity, step=step: min(max(rarity + step, 0.0), 1.0), MOST_MOVES) for step in (0.25, -0.25))
    else:
        yield from ((lambda value, factor=factor: value * factor, MOST_MOVES) for factor in (2, 0.5))


class Tuner:
    """Holds the best settings so far, and the rows that they have led to."""

    def __init__(
        self,
        validation: Validation,
        factors: Factors,
        settings: Settings,
        item_count: int,
        advance: Callable[[int], object],
    ) -> None:
        self._validation, self._pairs, self._advance = validation, Pairs(validation.rest, item_count), advance
        self.factors, self.settings = factors, settings
        self.score = self._train(factors, settings, FIRST_EPOCHS)

    def _train(self, factors: Factors, settings: Settings, epochs: int) -> float:
        for _ in range(epochs):
            factors.epoch(self._pairs, settings)
            self._advance(1)
        return self._validation.score(factors, self._pairs, settings)

    def _gains_by(self, settings: Settings) -> bool:
        """Side features are dropped unless they gain."""
        factors, least_gain = self.factors.copy(), LEAST_GAIN if settings.pull == self.settings.pull else 1
        if gains := (score := self._train(factors, settings, EPOCHS_IN_A_TRY)) > self.score * least_gain:
            self.factors, self.settings, self.score = factors, settings, score
        return gains

    def choose(self, name: str) -> None:
        """Move a setting one way for as long as that gains, or else the other way."""
        for move, most in _moves(name, tuple(self.factors.features)):
            start = self.settings
            for _ in range(most):
                moved = self.settings._replace(**{name: move(getattr(self.settings, name))})
                if moved == self.settings or not self._gains_by(moved):
                    break
            if self.settings != start and name != "pull":
                return

    def go_on_while_it_gains(self) -> None:
        while self.factors.epochs + LAST_EPOCHS < MOST_EPOCHS and self._gains_by(self.settings):
            pass

    def figures(self) -> dict[str, float]:
        return {
            "ndcg": self.score,
            "popular_ndcg": self._validation.score_of_popular(self._pairs, self.factors.threads),
        }
