"""Searching a feature's table, with raw ids going in and coming out."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from ..batch import Batch
from ..search.filters import Filters, in_rising_order
from ..search.queries import METRICS, query_matrix
from ..search.recommendations import Recommendations
from ..search.request import best_rows, check_places, searchable
from ..tables.table import Table
from .chains import after_chains
from .feature import Feature, row_padding
from .filters import Choice, Filter, RowSet, read_choice
from .items import Candidates
from .model import Model

# Scoring listed rows is quicker than a pass over the table if the table has this many rows for each of them.
ROWS_FOR_EACH_LISTED, INDEXED_ROWS_FOR_EACH_LISTED = 3, 12
SOURCES = np.array(["none", "model", "popular"])


class Found(NamedTuple):
    """Matrices with a row for each query. Places that are left over hold row -1."""

    rows: Array
    scores: Array


class Search:
    """The arguments of one search for `count` queries. Call its methods inside one `Gate.read`."""

    def __init__(
        self,
        model: Model,
        feature: str,
        count: int,
        k: int,
        metric: str,
        exclude: Any,
        allow: Any,
        single: bool = False,
    ) -> None:
        """`single` lets `exclude` be a flat list."""
        self._model, self.items, self._count = model, model.items(feature), count
        self.k, self._metric = require.whole_number(k, "k", 1), require.choice(metric, METRICS, "metric")
        self._exclude = read_choice(self.items, exclude, "exclude", count, may_be_flat=single)
        self._allow = read_choice(self.items, allow, "allow", count, may_be_flat=True)

    def _row_sets(self, choice: Choice, candidates: Candidates, bags: Batch | None) -> Sequence[RowSet | None]:
        """For each query, the rows of its filter, or else of its bag in `bags`."""
        filters: Sequence[Filter | None] = choice.filters or [choice.for_all] * self._count
        parts = [None] * self._count if bags is None else np.split(bags.ids, bags.offsets[1:-1])
        sets = {its: its.__rows__(self.items, candidates) for its in set(filters) if its is not None}
        return [
            sets[its] if its is not None else None if part is None else RowSet(part, candidates)
            for its, part in zip(filters, parts, strict=False)
        ]

    def _groups(self, queries: Array, candidates: Candidates) -> Iterator[tuple[Array, RowSet | None, RowSet | None]]:
        """These queries' numbers, in groups that have the same allowed rows and the same excluding filter."""
        allow, exclude = self._allow, self._exclude
        if allow.bags is None and exclude.filters is None:
            allowed, banned = (
                None if its is None else its.__rows__(self.items, candidates)
                for its in (allow.for_all, exclude.for_all)
            )
            yield queries, allowed, banned
            return
        each_allowed = self._row_sets(allow, candidates, None if allow.bags is None else self.items.rows_of(allow.bags))
        each_banned, groups = self._row_sets(exclude, candidates, None), dict[tuple[Any, Any], list[int]]()
        for query in queries.tolist():
            groups.setdefault((each_allowed[query], each_banned[query]), []).append(query)
        yield from ((np.array(members), *sets) for sets, members in groups.items())

    def best(
        self, vectors: Array, queries: Array, seen: Batch | None = None, *, table: Table | None = None, places: int = 0
    ) -> Found:
        """The best rows for the queries with these numbers. The other queries get none.

        Args:
            vectors: One for each query.
            queries: Rising numbers.
            seen: For each query, more rows to leave out.
            table: One to search in place of the feature's own, with the same rows.
            places: The columns of the result; by default `k`, or as many as there are rows.
        """
        table, candidates = table or self.items.feature.table, self.items.candidates()
        source, index, threads = searchable(table), self._model.indexes.get(table.name), self._model.options.threads
        if candidates.rows > len(source.data):
            raise ValueError(f"table {shown(table.name)} has fewer rows than there are items")
        matrix, places = query_matrix(vectors, source, self._metric), places or min(self.k, max(candidates.rows, 1))
        left_out = [] if self._exclude.bags is None else [self.items.rows_of(self._exclude.bags)]
        left_out += [] if seen is None else [seen]
        results = []
        for members, allowed, banned in self._groups(queries, candidates):
            parts = left_out if len(members) == self._count else [bags.take(members) for bags in left_out]
            excluded = in_rising_order([(its.ids, its.offsets) for its in parts], table.rows) if parts else None
            mask, listed = _searched_rows(candidates, allowed, banned, len(source.data), index is not None)
            codes = index.codes() if index is not None and listed is None else None
            filters = Filters(excluded, mask, listed)
            results.append((members, best_rows(source, codes, matrix[members], places, self._metric, filters, threads)))
        if len(results) == 1 and len(queries) == self._count:
            return Found(*results[0][1])
        found = Found(np.full((self._count, places), -1), np.full((self._count, places), -np.inf, np.float32))
        for members, (rows, scores) in results:
            found.rows[members], found.scores[members] = rows, scores
        return found

    def recommendations(self, found: Found, sources: Array) -> Recommendations:
        """`sources` has each query's place in `SOURCES`."""
        filled, offsets = found.rows >= 0, np.zeros(self._count + 1, np.int64)
        np.add.accumulate(np.add.reduce(filled, axis=1), out=offsets[1:])
        ids, version = self.items.ids_of(found.rows[filled]), str(self._model.version.settle())
        return Recommendations(ids, found.scores[filled], offsets, SOURCES[sources], self.k, version)


def _searched_rows(
    candidates: Candidates, allowed: RowSet | None, banned: RowSet | None, table_rows: int, indexed: bool
) -> tuple[Array | None, Array | None]:
    """A mask of the rows to search, or else a list of them. Both are None for all the rows."""
    if (
        allowed is not None
        and len(allowed.rows) * (INDEXED_ROWS_FOR_EACH_LISTED if indexed else ROWS_FOR_EACH_LISTED) < table_rows
    ):
        return None, allowed.rows if banned is None else allowed.rows[~banned.mask[allowed.rows]]
    if allowed is None:
        mask = candidates.mask if banned is None else banned.others
    else:
        mask = allowed.mask if banned is None else allowed.mask & banned.others
    if table_rows > candidates.rows:  # a commit has come between, or this is another table than the feature's own
        mask = np.pad(np.ones(candidates.rows, bool) if mask is None else mask, (0, table_rows - candidates.rows))
    return mask, None


def top_k(model: Model, feature: str, queries: Any, k: int, metric: str, exclude: Any, allow: Any) -> tuple[Any, Array]:
    given = coerce.array(queries, "queries")
    count = len(query_matrix(given, source := searchable(model.feature(feature).table)))
    search = Search(model, feature, count, k, metric, exclude, allow, single=given.ndim == 1)
    check_places(search.k, count, source)
    # Under dot and cosine, every row ties for a query of zeros, which is what an unknown id is looked up as.
    values = np.atleast_2d(given if metric == "cosine" else coerce.floats(given, "queries"))
    meaningful = np.flatnonzero(values.any(axis=1) | (metric == "l2"))

    def read() -> tuple[Any, Array]:
        rows, scores = search.best(given, meaningful, places=search.k)
        rows, scores = (rows[0], scores[0]) if given.ndim == 1 else (rows, scores)
        some = search.items.ids_of(rows[filled := rows >= 0])
        ids, no_id = np.empty(rows.shape, some.dtype), None if filled.all() else search.items.no_id(some.dtype)
        ids[filled] = some
        if no_id is not None:
            ids[~filled] = no_id
        return np.ma.MaskedArray(ids, ~filled, fill_value=no_id), scores

    return model.gate.read(read)


def _check_query(features: Sequence[Feature], items: Feature) -> None:
    for feature in features:
        if feature.pooling is None:
            raise ValueError(f"query {shown(feature.name)} is a sequence, but a query must be one pooled vector")
        if feature.table.dim != items.table.dim:
            raise ValueError(
                f"query {shown(feature.name)} has width {feature.table.dim}, "
                f"but items {shown(items.name)} has width {items.table.dim}"
            )


def _has_rows(features: Sequence[Feature], pooled: Batch) -> Array:
    """For each sample, whether any row went into its vectors."""
    has_rows = np.zeros(pooled.size, bool)
    for feature in after_chains(features):
        ids = (bags := pooled[feature.name]).ids
        has_rows |= bags.keep((ids >= 0) & (ids < feature.table.rows) & (ids != row_padding(feature))).lengths > 0
    return has_rows


def recommend(
    model: Model, columns: Any, k: int, query: tuple[str, ...], items: str, metric: str, exclude: Any, allow: Any
) -> Recommendations:
    view = model.view(query)
    _check_query(view.features, model.feature(items))
    searchable(model.feature(items).table)  # refuses a table that is spread over ranks, before a lookup waits for them
    request = view.intake.preparer.receive(columns, None)
    search = Search(model, items, request.sources[0].size, k, metric, exclude, allow)

    def read() -> Recommendations:
        vectors = view.runner.look_up(request, None)
        if len(query) > 1:
            with np.errstate(over="ignore", invalid="ignore"):  # the search refuses a query that is not finite
                vectors = reduce(np.add, np.hsplit(vectors, len(query)))
        is_known: Array = np.logical_or.reduce(vectors, axis=1)
        if metric == "l2" and not is_known.all():  # the origin is a place like any other, if rows say so
            is_known |= _has_rows(view.features, request.batch)
        return search.recommendations(search.best(vectors, is_known.nonzero()[0]), is_known.view(np.int8))

    found = model.gate.read(read)
    view.intake.preparer.count(request)
    return found
