"""`Filter`, and the `allow` and `exclude` arguments in raw ids."""

from collections.abc import Collection, Sequence, Set
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.forks import cached_property
from ..batch import Batch
from ..batch.flags import refuse_flags
from ..batch.jagged import renamed
from .items import Candidates, Items
from .preparation import PreparedBatch

_PLAIN = {int, str, bytes, list, tuple, type(None)}


class RowSet:
    """Those of some rows that are candidates, in the forms that a search may want."""

    def __init__(self, rows: Array, candidates: Candidates) -> None:
        self.candidates, rows = candidates, np.sort(rows.astype(np.uint32))
        is_wanted = np.ones(len(rows), bool) if candidates.mask is None else candidates.mask[rows]
        is_wanted[1:] &= rows[1:] != rows[:-1]
        self.rows = rows[is_wanted]

    @cached_property
    def mask(self) -> Array:
        mask = np.zeros(self.candidates.rows, bool)
        mask[self.rows] = True
        return mask

    @cached_property
    def others(self) -> Array:
        """A mask of the candidates that are not in the set."""
        return ~self.mask if self.candidates.mask is None else self.candidates.mask & ~self.mask


class Filter:
    """A set of raw ids for `allow` or `exclude`, from `Engine.filter`. It stays right as ids gain and lose rows."""

    __slots__ = ("_ids", "_items", "_rows")

    def __init__(self, items: Items, ids: Batch) -> None:
        self._items, self._ids = items, ids
        self._rows: RowSet | None = None

    def __rows__(self, items: Items, candidates: Candidates) -> RowSet:
        """Its ids' rows, which are looked up again only after the vocabulary has changed."""
        if items is not self._items:
            name = shown(self._items.feature.name)
            owner = f"the feature {name}" if items.feature.name != self._items.feature.name else "another model"
            raise ValueError(
                f"this Filter is for {owner}; make one with engine.filter({shown(items.feature.name)}, ids)"
            )
        if (rows := self._rows) is None or rows.candidates is not candidates:
            self._rows = rows = RowSet(items.rows_of(self._ids).ids, candidates)
        return rows

    def __repr__(self) -> str:
        return f"<Filter of {len(self._ids.ids):,} ids for the feature {shown(self._items.feature.name)}>"


class Choice(NamedTuple):
    """`allow` or `exclude`, as it was given. A query that has a filter has an empty bag."""

    for_all: Filter | None = None
    bags: Batch | None = None  # of raw ids, one for each query
    filters: Sequence[Filter | None] | None = None  # one for each query


def _as_bag(bag: Any) -> Any:
    """A set, or a row of an earlier result, as a list."""
    return list(bag) if isinstance(bag, Set) else bag.compressed().tolist() if hasattr(bag, "compressed") else bag


def _is_one_id(value: object) -> bool:
    value = value.as_py() if hasattr(value, "as_py") else value
    return isinstance(value, str | bytes) or not isinstance(value, Collection) or getattr(value, "ndim", 1) == 0


def _bags(value: Any, what: str, may_be_flat: bool, table_rows: int) -> tuple[Batch, bool]:
    """A batch with one key, and whether it came as a flat list, which is then its one bag."""
    if isinstance(value, PreparedBatch):
        raise TypeError(f"{what} is a prepared batch, which holds rows; pass the raw ids")
    if isinstance(value, Batch):
        if len(value.keys) != 1:
            raise ValueError(f"{what} must be a batch with one key, not {len(value.keys)}; pass batch[key]")
        return renamed(value, (what,), [0]), may_be_flat and value.size == 1
    if getattr(value, "dtype", None) == np.dtype(bool):
        raise TypeError(f"{what} must hold raw ids, not booleans; ek.top_k takes one for each row")
    if isinstance(value, str | bytes) or (isinstance(value, Set) and value and not may_be_flat):
        form = "a list of ids" if may_be_flat else "a list of ids for each query"
        raise TypeError(f"{what} must be {form}, not one {type(value).__name__}")
    if isinstance(value, Set) or (hasattr(value, "compressed") and value.ndim == 1 and may_be_flat):
        value = _as_bag(value)
    if hasattr(value, "compressed") or (isinstance(value, list | tuple) and not set(map(type, value)) <= _PLAIN):
        value = [None if bag is np.ma.masked else _as_bag(bag) for bag in value]
    batch = Batch.from_lists({what: value})
    lengths = batch.lengths
    first = int(lengths.argmax()) + 1 if batch.size else 0  # these cells show whether it holds ids or bags
    if is_flat := may_be_flat and bool((lengths <= 1).all()) and all(map(_is_one_id, islice(value, first))):
        batch = batch.replace(offsets=[0, len(batch.ids)])
    refuse_flags(batch.ids, batch.lengths, what, "pass raw ids, or pass booleans to ek.top_k", table_rows)
    return batch, is_flat


def filter_of(items: Items, ids: Any) -> Filter:
    bags = _bags(ids, "ids", True, items.feature.table.rows)[0]
    return Filter(items, bags.take(slice(None)))  # a copy, since a `Batch` may view the caller's array


def read_choice(items: Items, value: Any, what: str, count: int, may_be_flat: bool) -> Choice:
    """The argument for `count` queries. With `may_be_flat`, a flat list of ids is for all of them."""
    if value is None or isinstance(value, Filter):
        return Choice(value)
    filters = None
    if isinstance(value, list | tuple) and Filter in set(map(type, value)):
        filters = [its if isinstance(its, Filter) else None for its in value]
        value, may_be_flat = [[] if isinstance(its, Filter) else its for its in value], False
    bags, is_flat = _bags(value, what, may_be_flat, items.feature.table.rows)
    if is_flat and what == "allow":
        return Choice(Filter(items, bags))
    if bags.size != count:
        raise ValueError(f"{what} has {bags.size} {'filters' if filters else 'bags'}, but there are {count} queries")
    return Choice(None, bags, filters)
