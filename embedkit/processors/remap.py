"""Mapping raw ids to rows."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers
from ..plugins.protocols import Indexed, KernelPart, ProcessorState
from .builtin import BuiltIn
from .kernels import RemapKernel
from .vocabulary import RawIds, Texts, Vocabulary, count_of, raw_ids, stored_texts


class Remap(BuiltIn, Indexed):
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

    def __init__(self, ids: ArrayLike, rows: ArrayLike | None = None, *, unknown: str | int = "drop") -> None:
        self._use(Vocabulary.build(raw_ids(ids, "ids"), rows), unknown)

    def _use(self, vocabulary: Vocabulary, unknown: str | int) -> None:
        if isinstance(unknown, str):
            require.choice(unknown, ("drop", "raise"), "unknown, unless it is a row,")
        else:
            unknown = require.whole_number(unknown, "unknown")
        ids, options = vocabulary.ids, dict[str, Any](unknown=unknown)
        arrays = {"text": ids.data, "text_offsets": ids.offsets} if isinstance(ids, Texts) else {"ids": ids}
        if isinstance(ids, Texts) and ids.binary:
            options["binary"] = True
        if vocabulary.rows is not None:
            arrays["rows"] = vocabulary.rows
        self._vocabulary, self._unknown, self._takes = vocabulary, unknown, vocabulary.kind or "id"
        part = KernelPart(RemapKernel, (vocabulary.table, unknown, vocabulary.kind))
        BuiltIn.__init__(self, ProcessorState("remap", options, arrays), part)

    def ids_of(self, rows: ArrayLike) -> Any:
        """The raw id of each row, in the shape of `rows`: integers, or an object array of strings.

        A row that several ids share gives the first. One that no id has, such as -1, raises `IndexError`.
        """
        wanted, ids = as_integers(rows, "rows"), self._vocabulary.ids
        places = self._vocabulary.places_of(wanted.astype(np.int64))
        if (places < 0).any():
            place, index = coerce.first(places < 0, "rows")
            hint = "; top_k gives -1 for places that it could not fill" if wanted[index] == -1 else ""
            raise IndexError(f"{place} is {wanted[index]}, which is the row of no id{hint}")
        if not isinstance(ids, Texts):
            return ids[places]
        return np.array([ids.item(place) for place in places.flat], object).reshape(places.shape)[()]

    def _largest_id(self, given: int | None) -> int:
        return max(self._vocabulary.largest_row, -1 if isinstance(self._unknown, str) else self._unknown)

    def __index_arrays__(self) -> dict[str, Array]:
        if type(self).state is not BuiltIn.state:  # its own factory would not know them
            return {}
        return {
            "slots": self._vocabulary.table.slots,
            "largest_row": np.array([self._vocabulary.largest_row], np.int64),
        }

    def __repr__(self) -> str:
        count, rows = count_of(self._vocabulary.ids), self._vocabulary.rows
        shown = f"ids=<{count} {'strings' if self._takes == 'text' else 'values'}>"
        shown += "" if rows is None else f", rows=<{count} values>"
        return f"{type(self).__name__}({shown}, unknown={self._unknown!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._vocabulary.ids, Texts):
            return super().__reduce__()
        return partial(restore_remap, **self._state.options, **self._state.arrays), (type(self),)


def including(remap: Remap, ids: RawIds, first_row: int) -> Remap:
    """A `Remap` that has all these distinct ids, with rows from `first_row` on for those that are new."""
    vocabulary = remap._vocabulary.including(ids, first_row)
    if vocabulary is remap._vocabulary:
        return remap
    if (largest := remap._largest_id(None)) >= first_row:
        raise ValueError(f"{remap!r} already gives row {largest}, past the table's end, where new ids would go")
    grown = object.__new__(type(remap))
    vars(grown).update(vars(remap))
    grown._use(vocabulary, remap._unknown)
    return grown


def remap_of(vocabulary: Vocabulary, unknown: str | int, cls: type[Remap] = Remap) -> Remap:
    remap = cls.__new__(cls)
    remap._use(vocabulary, unknown)
    return remap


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
    """The factory: from `Remap`'s arguments, from its state, or from that and its index arrays."""
    if text is not None:
        ids = stored_texts(text, text_offsets, binary)
    elif slots is None:
        ids = raw_ids(ids, "ids")
    vocabulary = Vocabulary.build(ids, rows) if slots is None else Vocabulary.stored(ids, rows, slots, largest_row)
    return remap_of(vocabulary, unknown, cls)
