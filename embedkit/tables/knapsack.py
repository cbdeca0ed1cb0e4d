"""Picks one option from each group, for the least total error within a total size.

Give each byte a price, in error. Every group then has a cheapest option, and bisection finds the lowest price at
which those fit. That choice is nearly the best, and bounds how much dearer any option of the best one can be.
Few options are so close, so all their useful combinations can be tried, a group at a time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._checks.coerce import Array

MOST_COMBINATIONS = 2048  # kept after each group, the most promising first; only thousands of like groups reach it
_ABSENT = 1e100  # the error of the options that pad a short group


class Option(NamedTuple):
    size: int
    error: float


def _lowest_price_that_fits(sizes: Array, errors: Array, budget: int) -> float:
    low, high = -200.0, 200.0  # powers of two
    for _ in range(60):
        middle = (low + high) / 2
        cheapest = np.argmin(errors + 2**middle * sizes, axis=1, keepdims=True)
        low, high = (low, middle) if np.take_along_axis(sizes, cheapest, 1).sum() <= budget else (middle, high)
    return float(2**high)


def _best_combination(sizes: Array, errors: Array, regrets: Array, budget: int, slack: float) -> Array | None:
    """Among the choices whose regrets add up to at most `slack`, the one that fits with the least error."""
    allowed = regrets <= slack
    choice, open_groups = allowed.argmax(axis=1), np.flatnonzero(allowed.sum(axis=1) > 1)
    smallest = sizes[np.arange(len(sizes)), choice]
    totals = np.zeros((1, 3))  # for each combination: bytes beyond the smallest, error, regret
    steps = []
    for group in open_groups:
        options = np.flatnonzero(allowed[group])
        added = np.stack([sizes[group] - smallest[group], errors[group], regrets[group]], axis=1)[options]
        grown = (totals[:, None] + added).reshape(-1, 3)
        kept = np.flatnonzero((grown[:, 0] <= budget - smallest.sum()) & (grown[:, 2] <= slack))
        kept = kept[np.lexsort((grown[kept, 1], grown[kept, 0]))]
        # A larger combination is useful only if it has less error than every smaller one.
        kept = kept[grown[kept, 1] < np.minimum.accumulate(np.r_[np.inf, grown[kept, 1]])[:-1]]
        kept = kept[np.argsort(grown[kept, 2], kind="stable")[:MOST_COMBINATIONS]]
        if not len(kept):
            return None
        totals = grown[kept]
        steps.append((group, options, kept.astype(np.int16)))
    combination = int(totals[:, 1].argmin())
    for group, options, kept in reversed(steps):
        combination, option = divmod(int(kept[combination]), len(options))
        choice[group] = options[option]
    return np.asarray(choice)


def least_error(groups: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """The index of each group's option. Each group is in order of size, and the first options together must fit."""
    width = max(map(len, groups))
    padded = np.array([[*group, *[Option(group[-1].size, _ABSENT)] * (width - len(group))] for group in groups], float)
    sizes, errors, every = padded[..., 0], padded[..., 1], np.arange(len(groups))
    price = _lowest_price_that_fits(sizes, errors, budget)
    costs = errors + price * sizes
    choice = costs.argmin(axis=1)
    # A choice's error is a constant, plus its regrets, plus the price of the bytes that it leaves unused.
    slack = price * (budget - sizes[every, choice].sum())
    better = _best_combination(sizes, errors, costs - costs.min(axis=1, keepdims=True), budget, slack)
    if better is not None and errors[every, better].sum() < errors[every, choice].sum():
        choice = better
    return [int(index) for index in choice]
