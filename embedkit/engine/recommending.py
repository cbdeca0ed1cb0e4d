"""`Engine.top_k`: search in a feature's table, with raw ids going in and coming out."""

from collections.abc import Collection, Set
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown, shown_type
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch
from ..batch.flags import refuse_flags
from ..batch.jagged import kind_codes, renamed
from ..batch.kinds import reject_kind
from ..plugins import members
from ..plugins.members import member
from ..plugins.protocols import label
from ..search import top_k
from ..tables.table import hints_of
from .chains import place_of, run_checked
from .feature import Feature
from .preparation import PreparedBatch

MOST_FLAGS = 1 << 26  # in the mask for queries that each have their own `allow`


def _as_bag(bag: Any) -> Any:
    """A set, or a row of an earlier result, as a list."""
    return list(bag) if isinstance(bag, Set) else bag.compressed().tolist() if hasattr(bag, "compressed") else bag


def _is_one_id(value: object) -> bool:
    value = value.as_py() if hasattr(value, "as_py") else value
    return isinstance(value, str | bytes) or not isinstance(value, Collection) or getattr(value, "ndim", 1) == 0


def _bags(value: Any, what: str, one_bag: bool) -> Batch:
    """A batch with one key. With `one_bag`, the ids may also come as a flat list."""
    if isinstance(value, PreparedBatch):
        raise TypeError(f"{what} is a prepared batch, which holds rows; pass the raw ids")
    if isinstance(value, Batch):
        if len(value.keys) != 1:
            raise ValueError(f"{what} must be a batch with one key, not {len(value.keys)}; pass batch[key]")
        return renamed(value, (what,), [0])
    if isinstance(value, str | bytes) or (isinstance(value, Set) and value and not one_bag):
        raise TypeError(
            f"{what} must be a list of ids{'' if one_bag else ' for each query'}, not one {type(value).__name__}"
        )
    if isinstance(value, Set) or (hasattr(value, "compressed") and value.ndim == 1 and one_bag):
        value = _as_bag(value)
    if isinstance(value, list | tuple) or hasattr(value, "compressed"):
        value = [None if bag is np.ma.masked else _as_bag(bag) for bag in value]
    batch = Batch.from_lists({what: value})
    if (
        one_bag
        and (batch.lengths <= 1).all()
        and all(map(_is_one_id, islice(value, int(batch.lengths.argmax()) + 1 if batch.size else 0)))
    ):
        return batch.replace(offsets=[0, len(batch.ids)])
    return batch


class Recommender:
    def __init__(self, feature: Feature, threads: int | None) -> None:
        self._feature, self._threads = feature, threads
        self._vocabularies: list[Any] = []  # the processors that turn ids into others, in order
        if isinstance(feature.key, tuple):
            raise ValueError(
                f"it reads several keys; search table {shown(feature.table.name)} through a feature that reads one"
            )
        for processor in feature.processors:
            if member(processor, "ids_of"):
                self._vocabularies.append(processor)
            elif not (member(processor, "keeps_ids") or members.parameters_of(processor)):
                raise ValueError(
                    f"its ids cannot be recovered from its rows, because {label(processor)} has no ids_of; "
                    "use a Remap, or search the rows with ek.top_k"
                )

    def _ids_of(self, rows: Array) -> Array:
        for vocabulary in reversed(self._vocabularies):
            with blaming(f"{place_of(vocabulary, [self._feature.name])}: ids_of"):
                try:
                    ids = vocabulary.ids_of(rows)
                except IndexError as error:
                    raise ValueError(f"{error}; a processor with rows that have no id needs a row_mask") from None
                is_text = isinstance(ids, list) and ids and isinstance(ids[0], str | bytes)
                ids = np.array(ids, object) if is_text else np.asarray(ids)
                if ids.shape != rows.shape:
                    raise ValueError(f"it returned the shape {ids.shape} for rows of shape {rows.shape}")
                if ids.size and ids.dtype.kind not in "iuOSUT":
                    raise TypeError(f"it must return integers or text, not {shown_type(ids.dtype)}")
            rows = ids
        return rows

    def _rows_of(self, bags: Batch) -> Batch:
        """The rows of these raw ids, without those that have none."""
        for vocabulary in self._vocabularies:
            if members.is_vocabulary(vocabulary):
                bags = bags.keep(members.known_ids(vocabulary, bags))
            bags = run_checked(vocabulary, bags)
        if len(bags.ids) and bags.kinds[bags.keys[0]] != "id":
            reject_kind(bags.keys[0], (kind_codes(bags) or b"\0")[0], f"table {shown(self._feature.table.name)}")
        inside = (bags.ids >= 0) & (bags.ids < self._feature.table.rows)
        return bags if inside.all() else bags.keep(inside)

    def _rows_with_ids(self) -> Array | None:
        """A mask of the rows that stand for raw ids, or None if the feature is given rows directly."""
        mask = None
        for vocabulary in self._vocabularies:
            with blaming(f"{place_of(vocabulary, [self._feature.name])}: row_mask"):
                own = members.row_mask(vocabulary, self._feature.table.rows)
            if mask is not None:  # its ids are the rows of the vocabulary before it
                rows = np.flatnonzero(own)
                own = own.copy()
                own[rows] = np.isin(vocabulary.ids_of(rows), np.flatnonzero(mask))
            mask = own
        return mask

    def _candidates(self) -> Array | None:
        """Which rows may be returned, or None for all."""
        feature, mask = self._feature, self._rows_with_ids()
        imported_padding = list(hints_of(feature.table).fixed_rows)
        has_padding = imported_padding or feature.padding_id is not None
        if not has_padding and (mask is None or (len(mask) == feature.table.rows)):
            return None if mask is None or mask.all() else mask
        candidates = np.full(feature.table.rows, mask is None)
        if mask is not None:
            candidates[: len(mask)] = mask[: len(candidates)]
        candidates[imported_padding] = False
        if feature.padding_id is not None:
            padding = Batch.from_lists({"padding_id": [feature.padding_id]})
            if not self._vocabularies or padding.kinds["padding_id"] in (
                members.kinds_taken(feature.processors) or ["id", "text"]
            ):
                candidates[self._rows_of(padding).ids] = False
        return candidates

    def _filter(self, value: Any, what: str, one_bag: bool) -> Batch:
        """The rows of a filter's raw ids."""
        if getattr(value, "dtype", None) == np.dtype(bool):
            raise TypeError(f"{what} must hold raw ids, not booleans; ek.top_k takes one for each row")
        bags = _bags(value, what, one_bag)
        if not isinstance(value, Batch):
            advice = "pass raw ids, or pass booleans to ek.top_k"
            refuse_flags(bags.ids, bags.lengths, what, advice, self._feature.table.rows)
        return self._rows_of(bags)

    def _allowed(self, allow: Batch, candidates: Array | None) -> Array:
        """A row of booleans for each bag."""
        mask = np.zeros((allow.size, self._feature.table.rows), bool)
        mask[np.repeat(np.arange(allow.size), allow.lengths), allow.ids] = True
        return mask if candidates is None else mask & candidates

    def _search(self, queries: Array, k: int, metric: str, exclude: Any, allow: Batch | None) -> tuple[Array, Array]:
        table, candidates = self._feature.table, self._candidates()
        search = partial(top_k, table, k=k, metric=metric, threads=self._threads)
        if allow is None or allow.size == 1:
            return search(
                queries, exclude=exclude, allow=candidates if allow is None else self._allowed(allow, candidates)[0]
            )
        for what, bags in {"allow": allow, "exclude": exclude}.items():
            if bags is not None and (queries.ndim != 2 or bags.size != len(queries)):
                raise ValueError(f"{what} has {bags.size} bags, but there are {len(np.atleast_2d(queries))} queries")
        step = max(1, MOST_FLAGS // max(1, table.rows))
        results = [
            search(
                queries[part],
                exclude=None if exclude is None else exclude.take(part),
                allow=self._allowed(allow.take(part), candidates),
            )
            for part in (slice(start, start + step) for start in range(0, max(1, len(queries)), step))
        ]
        return np.concatenate([rows for rows, _ in results]), np.concatenate([scores for _, scores in results])

    def _no_id(self, dtype: np.dtype[Any]) -> Any:
        """A value that is no id of the model, to lie under the mask, where `np.asarray` and `np.vstack` expose it."""
        if dtype.kind not in "iu":
            return None
        value = -1 if dtype.kind == "i" else int(np.iinfo(dtype).max)
        if self._vocabularies and members.is_vocabulary(first := self._vocabularies[0]):
            while members.known_ids(first, Batch(["id"], np.array([[value]], dtype), None)).all():
                value -= 1
        return value

    def top_k(self, queries: Any, k: int, metric: str, exclude: Any, allow: Any) -> tuple[Any, Array]:
        queries = coerce.array(queries, "queries")
        exclude = None if exclude is None else self._filter(exclude, "exclude", one_bag=queries.ndim == 1)
        allow = None if allow is None else self._filter(allow, "allow", one_bag=True)
        rows, scores = self._search(queries, k, metric, exclude, allow)
        if metric != "l2":  # every row ties for a query of zeros, which is what an unknown id is looked up as
            is_zero = ~(queries if metric == "cosine" else coerce.floats(queries, "queries")).any(axis=-1)
            rows[is_zero], scores[is_zero] = -1, -np.inf
        found = rows >= 0
        some = self._ids_of(rows[found])
        some = some if some.dtype.kind in "iu" else some.astype(object)
        no_id = None if found.all() else self._no_id(some.dtype)
        ids = np.empty(rows.shape, some.dtype)
        ids[found] = some
        if no_id is not None:
            ids[~found] = no_id
        return np.ma.MaskedArray(ids, ~found, fill_value=no_id), scores
