"""Mapping a given list of raw ids to rows."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import require
from .._checks.brevity import shown
from ..batch.arrow import is_a
from ..plugins.protocols import ProcessorState
from .entries import Entries
from .fitting import frequent_ids
from .id_mapping import IdMapping, Unknown, checked_unknown, entries_of, restored
from .id_store import Store
from .known_ids import Texts, bits_of, checked_rows, count_of, picked, raw_ids, refuse_repeats
from .stored_ids import raw_ids_in, store_of


def _store_for(ids: Any, rows: Any) -> Store:
    """The store for `Remap`'s first two arguments."""
    if isinstance(ids, Mapping):
        if rows is not None:
            raise TypeError("ids is a dict, which already gives each id its row, so rows must be None")
        ids, rows = list(ids), list(ids.values())
    elif rows is None and is_a(ids, "pandas", "Series") and not ids.index.equals(ids.reset_index(drop=True).index):
        raise ValueError(
            "this Series has an index of its own, so it is not clear which are the ids. "
            "If the index holds the ids, pass Remap(series.index, series); if it holds the rows, pass "
            "Remap(series, series.index); and if it means nothing, pass Remap(series.array)"
        )
    raw = raw_ids(ids, "ids")
    return store_of(raw if count_of(raw) else None, None if rows is None else checked_rows(rows, count_of(raw)))


class Remap(IdMapping):
    """Maps the raw id `ids[i]` to `rows[i]`, or to `i`, through a hash table.

    `ids` are all integers or all strings, in any column that `lookup` takes, or are a dict `{id: row}`.
    Integers are compared by their 64 bits, so a hash matches whether it was stored as int64 or as uint64.
    Strings are compared by their 64-bit hashes, and two with the same one are refused.

    `unknown` says what becomes of any other id: "drop", "raise", the row to use, or a `range(a, b)` of rows.
    With a range, an id gets the row `a + hash % (b - a)`, where `hash` is the signed XXH64, with seed 42, of
    the id's eight little-endian bytes. The id of a text is its own hash.

    `Trainer.assign` adds ids to it, and `Trainer.forget` erases them.

    Raises:
        ValueError: An id repeats.

    Example:
        >>> ek.processors.Remap(["Heat", "Up"])(ek.Batch.from_lists({"k": [["Up", "Big", "Heat"]]})).ids.tolist()
        [1, 0]
    """

    _name = "remap"

    def __init__(
        self, ids: ArrayLike | Mapping[Any, int], rows: ArrayLike | None = None, *, unknown: Unknown = "drop"
    ) -> None:
        self._use(Entries(_store_for(ids, rows)), checked_unknown(unknown))

    @classmethod
    def fit(cls, values: Any, *, min_count: int = 1, max_size: int | None = None, unknown_rows: int = 0) -> Self:
        """A `Remap` of a column's distinct values, the most frequent first. Ties are in order of first appearance.

        Args:
            values: A column as `lookup` takes it: integers or text, or lists of them. Missing values are ignored.
            min_count: Values that occur less often stay unknown.
            max_size: At most this many values get a row.
            unknown_rows: How many rows follow those of the known values. Unknown ids are hashed over them, or with
                0 are dropped.

        Raises:
            ValueError: There is no value, or none occurs `min_count` times.

        Example:
            >>> tags = ek.processors.Remap.fit([["jam"], ["tea", "egg"], None, ["tea"]], unknown_rows=2)
            >>> tags.ids_of([0, 1, 2]).tolist(), tags.table_rows
            (['tea', 'jam', 'egg'], 5)
        """
        min_count = require.whole_number(min_count, "min_count")
        max_size = None if max_size is None else require.whole_number(max_size, "max_size", 1)
        unknown_rows = require.whole_number(unknown_rows, "unknown_rows", high=2**62)
        ids = frequent_ids(values, min_count, max_size)
        unknown = range(count_of(ids), count_of(ids) + unknown_rows)
        return cls._of(store_of(ids), checked_unknown(unknown or "drop"))

    @classmethod
    def _of(cls, store: Store, unknown: Unknown) -> Self:
        remap = cls.__new__(cls)
        cls._use(remap, Entries(store), unknown)
        return remap

    @classmethod
    def _restored(
        cls,
        *,
        ids: Any = None,
        rows: Any = None,
        unknown: Unknown = "drop",
        unknown_rows: int | None = None,
        text: Any = None,
        text_offsets: Any = None,
        binary: bool = False,
        occupied: Any = None,
        slots: Any = None,
        summary: Any = None,
        largest_row: Any = None,
    ) -> Self:
        unknown = checked_unknown(unknown, unknown_rows)
        if ids is not None and occupied is None and slots is None:
            return cls._of(_store_for(ids, rows), unknown)
        if (raw := raw_ids_in(ids, text, text_offsets, binary)) is None:
            raise TypeError("a remap needs its ids")
        if largest_row is not None:  # the index of formats 2 and 3
            summary = np.array([count_of(raw), *np.ravel(largest_row), 0])
        return cls._of(store_of(raw if count_of(raw) else None, rows, occupied, slots, summary), unknown)

    def _state(self) -> ProcessorState:
        state = super()._state()
        return state if state.arrays else state._replace(arrays={"ids": np.empty(0, np.int64)})

    def with_ids(self, ids: ArrayLike, rows: ArrayLike) -> Self:
        """A copy that also maps `ids[i]` to `rows[i]`. An id that it already knows keeps its row."""
        raw = raw_ids(ids, "ids")
        if count_of(raw) and ("text" if isinstance(raw, Texts) else "id") not in self.takes_kinds:
            raise TypeError(f"{shown(self)} cannot also take {'strings' if isinstance(raw, Texts) else 'integers'}")
        refuse_repeats(raw)
        self._entries.require_same_texts(raw)
        wanted, new = checked_rows(rows, count_of(raw)), np.flatnonzero(self._entries.rows_of(bits_of(raw)) < 0)
        entries = entries_of(copy := deepcopy(self))
        places = entries.store.size + np.arange(len(new))
        for action in entries.stage_new_ids(places, picked(raw, new), wanted[new]).actions:
            action()
        return copy

    def __repr__(self) -> str:
        sizes = f"ids=<{self.count} {'strings' if self._entries.kind == 'text' else 'values'}>"
        sizes += "" if self._entries.store.rows is None else f", rows=<{self.count} values>"
        return f"{type(self).__name__}({sizes}, unknown={self._unknown!r})"


def restore_remap(cls: type[Remap] = Remap, /, **state: Any) -> Any:
    """The registered factory. It takes `Remap`'s own arguments, or its state with or without its index arrays."""
    return restored(cls, **state)
