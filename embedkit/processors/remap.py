"""Mapping raw ids to rows."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers
from ..batch import Batch
from ..plugins.protocols import ProcessorState
from .builtin import BuiltIn
from .kernels import RemapKernel
from .known_ids import KnownIds, Texts, checked_rows, count_of, raw_ids, refuse_repeats, stored_texts


class Remap(BuiltIn):
    """Maps the raw id `ids[i]` to `rows[i]`, or to `i`, through a hash table.

    `ids` are all integers or all strings. Any other id is dropped; or `unknown` is "raise", or the row
    to use. Integers are compared by their 64 bits, so a hash matches whether it was stored as int64
    or as uint64. Strings are compared by their 64-bit hashes, and two with the same one are refused.

    Raises:
        ValueError: An id repeats.

    Example:
        >>> ek.processors.Remap(["Heat", "Up"])(ek.Batch.from_lists({"k": [["Up", "Big", "Heat"]]})).ids.tolist()
        [1, 0]
    """

    _kernel_type = RemapKernel

    def __init__(self, ids: ArrayLike, rows: ArrayLike | None = None, *, unknown: str | int = "drop") -> None:
        self._use(KnownIds.build(raw_ids(ids, "ids"), rows), unknown)

    def _use(self, known: KnownIds, unknown: str | int) -> None:
        if isinstance(unknown, str):
            require.choice(unknown, ("drop", "raise"), "unknown, unless it is a row,")
        else:
            unknown = require.whole_number(unknown, "unknown")
        ids, options = known.ids, dict[str, Any](unknown=unknown)
        arrays = {"text": ids.data, "text_offsets": ids.offsets} if isinstance(ids, Texts) else {"ids": ids}
        if isinstance(ids, Texts) and ids.binary:
            options["binary"] = True
        if known.rows is not None:
            arrays["rows"] = known.rows
        self._known, self._unknown = known, unknown
        BuiltIn.__init__(self, ProcessorState("remap", options, arrays), (known.table, unknown, known.kind))

    @classmethod
    def _of(cls, known: KnownIds, unknown: str | int, attributes: Mapping[str, Any] = {}) -> Self:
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
        return 1 + max(self._known.largest_row, -1 if isinstance(self._unknown, str) else self._unknown)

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
            raise TypeError(f"{self!r} cannot also take {'strings' if isinstance(raw, Texts) else 'integers'}")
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
        shown = f"ids=<{count} {'strings' if self._known.kind == 'text' else 'values'}>"
        shown += "" if rows is None else f", rows=<{count} values>"
        return f"{type(self).__name__}({shown}, unknown={self._unknown!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._known.ids, Texts):
            return super().__reduce__()
        return partial(restore_remap, **self._state.options, **self._state.arrays), (type(self),)


def restore_remap(
    cls: type[Remap] = Remap,
    /,
    *,
    ids: Any = None,
    rows: Any = None,
    unknown: str | int = "drop",
    text: Any = None,
    text_offsets: Any = None,
    binary: bool = False,
    slots: Any = None,
    largest_row: Any = None,
) -> Remap:
    """The registered factory. It takes `Remap`'s own arguments, or its state with or without its index arrays."""
    if text is not None:
        ids = stored_texts(text, text_offsets, binary)
    elif slots is None:
        ids = raw_ids(ids, "ids")
    known = KnownIds.build(ids, rows) if slots is None else KnownIds.stored(ids, rows, slots, largest_row)
    return cls._of(known, unknown)
