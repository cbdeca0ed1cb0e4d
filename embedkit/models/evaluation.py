"""`evaluate`."""

from typing import Any

import numpy as np

from .._checks.brevity import shown
from ..engine.recommending import Search
from ..processors.known_ids import count_of, picked
from ..training import click_metrics, ranking_metrics
from .als import ALS, best_items
from .als_state import HISTORY, FittedALS
from .bags import Bags
from .columns import indexable
from .factorization_machine import FactorizationMachine
from .fm_fitting import Clicks
from .ids import as_batch, distinct_ids
from .logs import is_sparse, read_log


def _ranking(fitted: FittedALS, test: Any, k: int) -> dict[str, float]:
    names = fitted.names
    if not is_sparse(test):
        test, present = indexable(test, "test")
        names = names if names.weight in present else names._replace(weight=None)
    log = read_log(test, names, "test")
    (users, of_user), (items, of_item) = distinct_ids(log.users), distinct_ids(log.items)
    pairs = Bags.of_pairs(of_user, of_item, log.weights, count_of(users))

    def read() -> dict[str, float]:
        rows, columns = (
            fitted.rows_of("user", as_batch(names.user, users)),
            fitted.rows_of("item", as_batch(names.item, items)),
        )
        had = fitted.bags(HISTORY, rows)
        seen_keys = had.owners.astype(np.int64) << 32 | had.rows
        is_seen = np.isin(pairs.owners.astype(np.int64) << 32 | columns[pairs.rows] % 2**32, seen_keys)
        fresh = pairs.keep(~is_seen)
        if not len(judged := np.flatnonzero(fresh.lengths)):
            raise ValueError(f"test has no pair that was not in training, among its {len(is_seen):,}")
        relevant = as_batch("relevant", picked(items, fresh.rows)).replace(offsets=fresh.offsets).take(judged)
        rows, search = rows[judged], Search(fitted.model, "item", len(judged), k, "dot", None, None)
        vectors, had = fitted.vectors("user", rows), fitted.bags(HISTORY, rows)
        found, popular = (
            best_items(fitted, search, its, had, fallback=True) for its in (vectors, np.zeros_like(vectors))
        )
        return ranking_metrics(found, relevant) | {
            "coverage": len(set(found.ids.tolist())) / fitted.model.live["item"].processor.count,
            "popular_ndcg": ranking_metrics(popular, relevant)["ndcg"],
            "users": len(judged),
            "unknown_users": int(np.count_nonzero(rows < 0)),
            "seen_pairs": int(np.count_nonzero(is_seen)),
        }

    return fitted.model.gate.read(read)


def evaluate(model: ALS | FactorizationMachine, test: Any, *, k: int = 10) -> dict[str, float]:
    """How well a model does on data that it was not fitted on.

    Args:
        model: A fitted one.
        test: With the columns of the fit.
        k: The places that count for an ALS model.

    Returns:
        For a factorization machine, `click_metrics`. For ALS, `ranking_metrics` and these: `users`, who have a pair
        that was not in training; `unknown_users`, those of them who got the fallback's items because the model lacks
        them; `seen_pairs`, which were in training and are left out; `coverage`, the share of the items that anyone
        got; and `popular_ndcg`, which giving everyone the most popular items reaches.

    Raises:
        ValueError: Every pair was in training, or the labels are all alike.
    """
    if isinstance(model, ALS):
        return _ranking(model.__fitted__(), test, k)
    if not isinstance(model, FactorizationMachine):
        raise TypeError(f"evaluate takes an ALS or a FactorizationMachine, not {shown(model)}")
    fitted = model.__fitted__()
    clicks = Clicks.of(test, "test", fitted.keys, fitted.description["label"], None)
    return click_metrics(model.predict(clicks.columns), clicks.labels)
