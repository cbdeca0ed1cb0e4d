"""`ALS`, the ready model that retrieves."""

from collections.abc import Collection, Set
from functools import partial
from typing import Any, Self

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._system.progress import progress as progress_bar
from ..batch import Batch
from ..batch.arrow import exports_arrow
from ..engine import Engine
from ..engine.recommending import Search
from ..search import Recommendations, score
from . import als_fitting, als_updating
from .als_state import HISTORY, POPULARITY, FittedALS, compacted
from .bags import Bags
from .base import ReadyModel, adopted, optional_number
from .columns import Chains
from .least_squares import SIDES
from .logs import Log, Names, is_sparse, read_log

_NO_LOG = Log(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
NONE, MODEL, POPULAR = range(3)  # places in `recommending.SOURCES`


def _is_one(ids: Any) -> bool:
    return isinstance(ids, str | bytes) or not (isinstance(ids, Collection | Batch) or exports_arrow(ids))


def _column(ids: Any, what: str) -> Batch:
    """A sample for each of a list of ids or bags. One id stands for a list of it."""
    if isinstance(ids, Batch) and len(ids.keys) == 1:
        return ids
    if is_sparse(ids):
        raise TypeError(f"{what} must be lists of ids, not a sparse matrix; pass a row's indices")
    return Batch.from_lists({what: [ids] if _is_one(ids) else ids})


def best_items(fitted: FittedALS, search: Search, vectors: Array, seen: Bags | None, fallback: bool) -> Recommendations:
    """A query of zeros, of which the model knows nothing, gets the most popular items or none."""
    is_known = np.logical_or.reduce(vectors, axis=1)
    left_out = None if seen is None else Batch(["seen"], seen.rows, seen.offsets)
    found, sources = search.best(vectors, is_known.nonzero()[0], left_out), np.where(is_known, MODEL, NONE)
    if fallback and len(unknown := (~is_known).nonzero()[0]):
        popular = search.best(
            np.ones((len(vectors), 1), np.float32), unknown, left_out, table=fitted.tables[POPULARITY]
        )
        found.rows[unknown], found.scores[unknown] = popular.rows[unknown], popular.scores[unknown]
        sources[unknown] = POPULAR
    return search.recommendations(found, sources)


class ALS(ReadyModel):
    """Learns a vector for each user and each item from who had what, by alternating least squares.

    Each setting that is None is chosen on a validation split, and the model is then fitted on all the data.

    Args:
        dim: The width of the vectors.
        regularization: How hard a vector is pulled towards zero, or towards that of its side features.
        confidence: How much more a pair in the log counts than one that is not.
        epochs: How many times both sides are solved.
        seed: With the same one, a fit gives the same bits at any thread count.
        threads: The most to use.
        rarity: From 0 to 1: how much more the pairs of rare items count. If you give `confidence`, None means 0.
        pull: The sides, of "user" and "item", whose vectors are pulled towards those of their features.

    Example:
        >>> log = {"user": ["ann", "ann", "bob", "bob", "cy"], "item": ["tea", "jam", "tea", "jam", "tea"]}
        >>> ek.models.ALS(8).fit(log).recommend(["cy"]).tolist()
        [['jam']]
    """

    def __init__(
        self,
        dim: int = 64,
        *,
        regularization: float | None = None,
        confidence: float | None = None,
        epochs: int | None = None,
        seed: int = 0,
        threads: int | None = None,
        rarity: float | None = None,
        pull: Collection[str] | None = None,
    ) -> None:
        if pull is not None:
            pull = sorted(
                {require.choice(side, SIDES, "each of pull") for side in ([pull] if isinstance(pull, str) else pull)}
            )
        wanted = {
            "dim": require.whole_number(dim, "dim", 1),
            "regularization": optional_number(regularization, "regularization", 1e-6, 1e9),
            "confidence": optional_number(confidence, "confidence", 0, 1e6),
            "rarity": 0.0 if rarity is None and confidence is not None else optional_number(rarity, "rarity", 0, 1),
            "pull": pull,
            "epochs": None if epochs is None else require.whole_number(epochs, "epochs", 1),
            "seed": require.whole_number(seed, "seed"),
        }
        super().__init__(wanted, threads)

    @classmethod
    def __of_engine__(cls, engine: Engine, settings: dict[str, Any], threads: int | None) -> Self:
        model = cls(**settings, threads=threads)
        model._fitted = FittedALS(adopted(engine))
        return model

    def __fitted__(self) -> FittedALS:
        fitted: FittedALS = self._state()
        return fitted

    def fit(
        self,
        log: Any,
        *,
        user: str = "user",
        item: str = "item",
        weight: str | None = None,
        users: Any = None,
        items: Any = None,
        processors: Chains | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Learn from a log, in place of all that the model knew. If this raises, the model is as it was.

        Args:
            log: A frame with a row for each interaction, or a SciPy sparse matrix of users by items.
            user: The name of the column with the users' ids, which are integers or text. So is `item` of the items'.
            weight: That of a column of weights, such as counts. A pair's weights are summed, and zero is no pair.
            users: A frame with a row for each user: the column `user`, and side features. So is `items` for items.
            processors: `{column: [processors]}` for side features, in place of categories or quantile buckets.
            progress: Whether to show a bar; by default, on a terminal or in a notebook if tqdm is installed.

        Raises:
            ValueError: An id is missing, a weight is negative or not finite, or `users` or `items` has an id twice.
            MemoryError: The fit would not fit in memory.
        """
        names, frames = Names(user, item, weight), {"user": users, "item": items}
        with progress_bar(None, " epochs", progress) as advance:
            fitted = als_fitting.fit(
                read_log(log, names), names, frames, processors, self._wanted, self._threads, advance
            )
        self._fitted = FittedALS(*fitted)
        return self

    def partial_fit(self, log: Any = None, *, users: Any = None, items: Any = None) -> Self:
        """Add interactions, users and items, as one change. Only the vectors that they touch are solved again.

        Args:
            log: More interactions, with the columns of the fit. They add to those that the model has.
            users: New users, or old ones with new features, with the columns of the fit. So is `items` for items.

        Raises:
            TypeError: The ids are of another kind than those of the fit. After any error, nothing has changed.
            ValueError: As for `fit`, or the model was saved in a quantized format.
        """
        fitted, catalogues = self.__fitted__(), {}
        for side, key, frame in zip(SIDES, fitted.names, (users, items), strict=False):
            if frame is not None:
                keys = [key for feature in fitted.side_features[side] for key in feature.keys]
                catalogues[side] = als_fitting.read_catalogue(frame, side, str(key), keys)
        read = _NO_LOG if log is None else read_log(log, fitted.names)
        fitted.model.change(partial(als_updating.stage_partial_fit, fitted, read, catalogues))
        return self

    def forget(self, users: Any) -> int:
        """Erase these users' ids, vectors, features and histories, and return how many of them the model knew.

        No later file has them, and the next delta erases them on the servers. The items keep their vectors.
        """
        fitted, ids = self.__fitted__(), _column(list(users) if isinstance(users, Set) else users, "users")
        ids = ids.replace(offsets=np.arange(len(ids.ids) + 1))
        return fitted.model.change(partial(als_updating.stage_forget, fitted, ids))

    def recommend(
        self,
        users: Any = None,
        k: int = 10,
        *,
        history: Any = None,
        exclude: Any = None,
        allow: Any = None,
        exclude_seen: bool = True,
        fallback: bool = True,
    ) -> Recommendations:
        """The `k` best items for each user or visitor.

        Args:
            users: A list or a column of ids. None stands for a visitor.
            k: The most items for each.
            history: A list of items for each query. A vector is solved from them and the user's own; nothing is kept.
            exclude: As for `Engine.recommend`. So is `allow`. Make a `Filter` with `model.engine.filter("item", ids)`.
            exclude_seen: Whether to leave out the items that a user has had, and those of `history`.
            fallback: Whether a query of which nothing is known gets the most popular items, or none.

        Raises:
            TypeError: The ids are of another kind than those of the fit.
        """
        fitted = self.__fitted__()
        who, had = (
            None if its is None else _column(its, what) for what, its in {"users": users, "history": history}.items()
        )
        if (given := had if who is None else who) is None:
            raise TypeError("recommend needs users, or a history for each visitor")
        if had is not None and had.size != given.size:
            raise ValueError(f"there are {given.size} users, but {had.size} histories; each is a list of its own")
        search = Search(fitted.model, "item", given.size, k, "dot", exclude, allow)

        def read() -> Recommendations:
            rows = np.full(given.size, -1) if who is None else fitted.rows_of("user", who)
            vectors, seen = fitted.vectors("user", rows), fitted.bags(HISTORY, rows)
            if had is not None and len((known := search.items.rows_of(had)).ids):
                queries = np.repeat(np.arange(known.size), known.lengths)
                seen = seen.plus(queries, known.ids, np.full(len(queries), fitted.scale.typical_weight, np.float32))
                has_more = known.lengths > 0
                vectors[has_more] = fitted.solved_users(rows, seen.keep(has_more[seen.owners]))[has_more]
            return best_items(fitted, search, vectors, seen if exclude_seen else None, fallback)

        return fitted.model.gate.read(read)

    def similar(self, items: Any, k: int = 10, *, allow: Any = None) -> Recommendations:
        """For each item, the `k` others that are closest to it by cosine. An unknown item gets none."""
        fitted, ids = self.__fitted__(), _column(items, "items")
        search = Search(fitted.model, "item", ids.size, k, "cosine", ids, allow)
        return fitted.model.gate.read(
            lambda: best_items(
                fitted, search, fitted.vectors("item", fitted.rows_of("item", ids)), None, fallback=False
            )
        )

    def score(self, users: Any, items: Any) -> Array:
        """The float32 score of `users[i]` for `items[i]`, or NaN where either is unknown. One user counts for all."""
        fitted, who, what = self.__fitted__(), _column(users, "users"), _column(items, "items")
        who = who.take(np.zeros(what.size, np.int64)) if _is_one(users) else who
        if who.size != what.size:
            raise ValueError(f"there are {who.size} users, but {what.size} items")

        def read() -> Array:
            rows, columns = fitted.rows_of("user", who), fitted.rows_of("item", what)
            is_known, scores = (rows >= 0) & (columns >= 0), np.full(who.size, np.nan, np.float32)
            vectors = fitted.vectors("user", rows[is_known])
            scores[is_known] = score(
                fitted.tables["item"], vectors, columns[is_known, None], None, threads=fitted.threads
            )[:, 0]
            return scores

        return fitted.model.gate.read(read)

    def explain(self, user: Any, item: Any, k: int = 5) -> list[tuple[Any, float]]:
        """The `k` items of a user's history that add most to their score for an item, each with its share of it.

        The shares of all their items add up to the score, less the share of the user's side features.

        Raises:
            ValueError: The user or the item is unknown.
        """
        fitted, k = self.__fitted__(), require.whole_number(k, "k", 1)

        def read() -> list[tuple[Any, float]]:
            rows = {
                side: fitted.rows_of(side, _column([id], side)) for side, id in zip(SIDES, (user, item), strict=True)
            }
            for side, id in zip(SIDES, (user, item), strict=True):
                if rows[side][0] < 0:
                    raise ValueError(f"the model does not know the {side} {shown(id)}")
            had, shares = _shares(fitted, rows["user"], rows["item"])
            largest = np.argsort(-shares, kind="stable")[:k]
            return list(
                zip(fitted.model.items("item").ids_of(had[largest]).tolist(), shares[largest].tolist(), strict=True)
            )

        return fitted.model.gate.read(read)


def _shares(fitted: FittedALS, user: Array, item: Array) -> tuple[Array, Array]:
    """The rows of a user's items, and each one's share. A user's vector is linear in their items and features."""
    had, history = compacted(fitted.bags(HISTORY, user))
    vectors, target = fitted.vectors("item", had).astype(np.float64), fitted.vectors("item", item)[0].astype(np.float64)
    extras, ridge = (
        fitted.scale.extras(fitted.settings, history.weights, fitted.counts(had)),
        fitted.settings.regularization,
    )
    system = fitted.sums("item").gram + ridge * np.eye(fitted.dim) + (vectors.T * extras) @ vectors
    weighed = np.linalg.solve(system, target)
    shares = (1 + extras) * (vectors @ weighed)
    of_features = ridge * fitted.pooled_features("user", user)[0] @ weighed if "user" in fitted.settings.pull else 0
    # The stored vector is not quite the exact solve, and the items may have moved since. The rest is dealt out by size.
    rest, sizes = fitted.vectors("user", user)[0] @ target - of_features - shares.sum(), np.abs(shares) + 1e-30
    return had, shares + rest * sizes / sizes.sum()
