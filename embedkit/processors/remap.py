"""Mapping raw ids to rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import warn
from .._native.runtime.arrays import as_integers
from ..batch import Batch
from ..batch.arrow import is_a
from ..plugins.protocols import ProcessorState
from .builtin import BuiltIn
from .fitting import frequent_ids
from .kernels import RemapKernel
from .known_ids import KnownIds, Texts, checked_rows, count_of, raw_ids, refuse_repeats, stored_texts

Unknown = str | int | range


def _checked_unknown(unknown: Unknown) -> Unknown:
    """A range of one row is returned as that row, which older releases can load."""
    if isinstance(unknown, str):
        return require.choice(unknown, ("drop", "raise"), "unknown, unless it is a row or a range of rows,")
    if not isinstance(unknown, range):
        return require.whole_number(unknown, "unknown")
    if unknown.step != 1 or not 0 <= unknown.start < unknown.stop < 2**63:
        raise ValueError(f"unknown must be one or more consecutive rows, such as range(5, 8), not {shown(unknown)}")
    return unknown if len(unknown) > 1 else unknown.start


def _known_ids(ids: Any, rows: Any) -> KnownIds:
    """The `KnownIds` for `Remap`'s first two arguments."""
    if isinstance(ids, Mapping):
        if rows is not None:
            raise TypeError("ids is a dict, which already gives each id its row, so rows must be None")
        ids, rows = list(ids), list(ids.values())
    elif rows is None and is_a(ids, "pandas", "Series") and not ids.index.equals(ids.reset_index(drop=True).index):
        warn(
            "Remap ignores this Series' index: it takes the values as the ids, and gives them the rows 0, 1, 2 and so "
            "on. If the index holds the ids, pass Remap(series.index, series); if it holds the rows, pass "
            "Remap(series, series.index); and if it means nothing, pass Remap(series.array)"
        )
    return KnownIds.build(raw_ids(ids, "ids"), rows)


class Remap(BuiltIn):
    """Maps the raw id `ids[i]` to `rows[i]`, or to `i`, through a hash table.

    `ids` are all integers or all strings, in any column that `lookup` takes, or are a dict `{id: row}`.
    Integers are compared by their 64 bits, so a hash matches whether it was stored as int64 or as uint64.
    Strings are compared by their 64-bit hashes, and two with the same one are refused.

    `unknown` says what becomes of any other id: "drop", "raise", the row to use, or a `range(a, b)` of rows.
    With a range, an id gets the row `a + hash % (b - a)`, where `hash` is the signed XXH64, with seed 42, of
    the id's eight little-endian bytes. The id of a text is its own hash.

    Raises:
        ValueError: An id repeats.

    Example:
        >>> ek.processors.Remap(["Heat", "Up"])(ek.Batch.from_lists({"k": [["Up", "Big", "Heat"]]})).ids.tolist()
        [1, 0]
    """

    _kernel_type = RemapKernel

    def __init__(
        self, ids: ArrayLike | Mapping[Any, int], rows: ArrayLike | None = None, *, unknown: Unknown = "drop"
    ) -> None:
        self._use(_known_ids(ids, rows), unknown)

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
        return cls._of(KnownIds.build(ids, None), unknown or "drop")

    def _use(self, known: KnownIds, unknown: Unknown) -> None:
        unknown = _checked_unknown(unknown)
        ids, options = known.ids, dict[str, Any](unknown=unknown)
        if isinstance(unknown, range):
            options = {"unknown": unknown.start, "unknown_rows": len(unknown)}
        arrays = {"text": ids.data, "text_offsets": ids.offsets} if isinstance(ids, Texts) else {"ids": ids}
        if isinstance(ids, Texts) and ids.binary:
            options["binary"] = True
        if known.rows is not None:
            arrays["rows"] = known.rows
        self._known, self._unknown = known, unknown
        self._row_mask: Array | None = None
        BuiltIn.__init__(self, ProcessorState("remap", options, arrays), (known.table, unknown, known.kind))

    @classmethod
    def _of(cls, known: KnownIds, unknown: Unknown, attributes: Mapping[str, Any] = {}) -> Self:
        """An instance that skips `__init__`, because a subclass may give that other parameters."""
        remap = cls.__new__(cls)
        vars(remap).update(attributes)
        cls._use(remap, known, unknown)
        return remap

    @property
    def takes_kinds(self) -> tuple[str, ...]:
        """`("text",)` if its ids are strings, and otherwise `("id",)`."""
        return (self._known.kind or "id",)

    @property
    def table_rows(self) -> int:
        """The rows that its table needs, those for unknown ids included."""
        unknown = self._unknown[-1] if isinstance(self._unknown, range) else self._unknown
        return 1 + max(self._known.largest_row, -1 if isinstance(unknown, str) else unknown)

    def row_mask(self) -> Array:
        """A read-only boolean for each of its `table_rows` rows: whether it stands for known ids alone."""
        if self._row_mask is None:
            mask, rows = np.zeros(self.table_rows, bool), self._known.rows
            mask[slice(count_of(self._known.ids)) if rows is None else rows] = True
            if not isinstance(unknown := self._unknown, str):
                mask[slice(unknown.start, unknown.stop) if isinstance(unknown, range) else unknown] = False
            mask.flags.writeable = False
            self._row_mask = mask
        return self._row_mask

    def known_mask(self, batch: Batch) -> Array:
        """For each id of the batch, whether it has a row of its own."""
        if set(batch.kinds.values()) != {self._known.kind}:
            RemapKernel([(self._known.table, "drop", self._known.kind)])(batch)  # refuses the wrong kind
        known: Array = self._known.table.rows_of(batch.ids.astype(np.int64, copy=False)) >= 0
        return known

    def with_ids(self, ids: ArrayLike, rows: ArrayLike) -> Self:
        """A copy that also maps `ids[i]` to `rows[i]`. An id that it already knows keeps its row."""
        raw = raw_ids(ids, "ids")
        if count_of(raw) and self._known.kind not in (None, "text" if isinstance(raw, Texts) else "id"):
            raise TypeError(f"{shown(self)} cannot also take {'strings' if isinstance(raw, Texts) else 'integers'}")
        refuse_repeats(raw)
        known = self._known.including(raw, checked_rows(rows, count_of(raw)).astype(np.int64))
        return self._of(known, self._unknown, vars(self))

    def ids_of(self, rows: ArrayLike) -> Any:
        """The raw id of each row, in the shape of `rows`: integers, or an object array of strings.

        A row that several ids share gives the first. One that no id has, such as -1, raises `IndexError`.
        """
        wanted, ids = as_integers(rows, "rows"), self._known.ids
        places = self._known.places_of(wanted.astype(np.int64))
        if (places < 0).any():
            place, index = coerce.first(places < 0, "rows")
            hint = "; top_k gives -1 for places that it could not fill" if wanted[index] == -1 else ""
            raise IndexError(f"{place} is {wanted[index]}, which is the row of no id{hint}")
        if not isinstance(ids, Texts):
            return ids[places]
        return np.array([ids.item(place) for place in places.flat], object).reshape(places.shape)[()]

    def index_arrays(self) -> dict[str, Array]:
        """Its hash table, which a model file stores so that loading need not build it."""
        if type(self).state is not BuiltIn.state:  # a subclass's own factory would not take these arguments
            return {}
        return {"slots": self._known.table.slots, "largest_row": np.array([self._known.largest_row], np.int64)}

    def __repr__(self) -> str:
        count, rows = count_of(self._known.ids), self._known.rows
        sizes = f"ids=<{count} {'strings' if self._known.kind == 'text' else 'values'}>"
        sizes += "" if rows is None else f", rows=<{count} values>"
        return f"{type(self).__name__}({sizes}, unknown={self._unknown!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._known.ids, Texts):
            return partial(type(self), unknown=self._unknown, **self._state.arrays), ()
        return partial(restore_remap, **self._state.options, **self._state.arrays), (type(self),)


def restore_remap(
    cls: type[Remap] = Remap,
    /,
    *,
    ids: Any = None,
    rows: Any = None,
    unknown: Unknown = "drop",
    unknown_rows: int | None = None,
    text: Any = None,
    text_offsets: Any = None,
    binary: bool = False,
    slots: Any = None,
    largest_row: Any = None,
) -> Remap:
    """The registered factory. It takes `Remap`'s own arguments, or its state with or without its index arrays."""
    if unknown_rows is not None:
        first = require.whole_number(unknown, "unknown, the first of unknown_rows,")
        unknown = range(first, first + require.whole_number(unknown_rows, "unknown_rows", 1))
    if text is None and slots is None:
        return cls._of(_known_ids(ids, rows), unknown)
    if text is not None:
        ids = stored_texts(text, text_offsets, binary)
    known = KnownIds.build(ids, rows) if slots is None else KnownIds.stored(ids, rows, slots, largest_row)
    return cls._of(known, unknown)
