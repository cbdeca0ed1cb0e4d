"""A mapping from raw ids to rows that starts empty, and that a trainer fills."""

from typing import Any, Self

import numpy as np

from .._checks import require
from ..batch import id_map
from .admissions import NO_CLOCK, Admissions
from .id_mapping import IdMapping, Unknown, checked_unknown, restored, rows_for_unknown
from .id_store import Store
from .listings import KINDS, checked_vector
from .stored_ids import raw_ids_in, store_of

MOST_SIGHTINGS = 2**31 - 1


class Vocabulary(IdMapping):
    """A `Remap` that starts empty, of integers or of text. `Trainer.prepare` and `Trainer.assign` give rows to new ids.

    The first id that it admits settles which of the two kinds it takes. Integers are compared by their 64 bits, and
    texts by their 64-bit hashes.

    Args:
        capacity: The most ids that it holds. They get the rows below this number, and once it is full, a new id takes
            a row from the quarter that was seen longest ago. Without a capacity it grows, with the tables behind it.
        min_count: How many times an id must be seen to get a row. A rare id's count is soon forgotten.
        unknown: What becomes of an id without a row, as in `Remap`. Rows for such ids lie at or past `capacity`.
            Without a capacity, ids get the rows after them.

    Raises:
        ValueError: `unknown` is "raise" and `min_count` is above 1, so that no id could ever be counted.

    Example:
        >>> vocabulary = ek.processors.Vocabulary(1000, unknown=1000)
        >>> vocabulary.count, vocabulary.table_rows, vocabulary(ek.Batch.from_lists({"k": ["Up"]})).ids.tolist()
        (0, 1001, [1000])
    """

    _name = "vocabulary"
    _entries: Admissions

    def __init__(self, capacity: int | None = None, *, min_count: int = 1, unknown: Unknown = "drop") -> None:
        self._set_options(capacity, min_count, checked_unknown(unknown))
        if self._unknown == "raise" and self._min_count > 1:
            raise ValueError(
                f'with unknown="raise", an id\'s first sighting is an error, so it never reaches '
                f'min_count={min_count}; use "drop" or a row'
            )
        occupied = np.zeros(self._capacity or self._first_row, np.uint8)
        self._use(self._entries_in(store_of(None, occupied=occupied)), self._unknown)

    def _set_options(self, capacity: int | None, min_count: int, unknown: Unknown) -> None:
        self._capacity = None if capacity is None else require.whole_number(capacity, "capacity", 1, id_map.MOST_IDS)
        self._min_count = require.whole_number(min_count, "min_count", 1, MOST_SIGHTINGS)
        self._unknown, reserved = unknown, rows_for_unknown(unknown)
        if reserved and reserved.start < (self._capacity or 0):
            raise ValueError(f"unknown is {unknown}, but the rows below the capacity, {self._capacity}, are for ids")
        self._first_row = 0 if self._capacity else require.whole_number(reserved.stop, "unknown", 0, id_map.MOST_IDS)

    def _entries_in(self, store: Store) -> Admissions:
        if store.size != (self._capacity or max(store.size, self._first_row)) or store.largest_row != store.size - 1:
            raise ValueError(f"its arrays have {store.size:,} rows, which its capacity or its totals contradict")
        return Admissions(store, self._capacity, self._first_row, self._min_count)

    def _own_options(self) -> dict[str, Any]:
        return {"capacity": self._capacity, "min_count": self._min_count}

    @classmethod
    def _restored(
        cls,
        *,
        capacity: int | None = None,
        min_count: int = 1,
        unknown: Unknown = "drop",
        unknown_rows: int | None = None,
        **contents: Any,
    ) -> Self:
        vocabulary, unknown = cls.__new__(cls), checked_unknown(unknown, unknown_rows)
        if not contents:
            Vocabulary.__init__(vocabulary, capacity, min_count=min_count, unknown=unknown)
            return vocabulary
        cls._set_options(vocabulary, capacity, min_count, unknown)
        store = _stored(**(_from_format_3(**contents) if "form" in contents else contents))
        cls._use(vocabulary, cls._entries_in(vocabulary, store), unknown)
        return vocabulary

    @property
    def capacity(self) -> int | None:
        """The most ids that it holds, or None if it grows."""
        return self._capacity

    @property
    def now(self) -> float | None:
        """The time on its clock: the model's count of steps, or the latest `now`. None before the first `prepare`."""
        return None if self._entries.clock == NO_CLOCK else self._entries.now().value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._capacity}, min_count={self._min_count}, unknown={self._unknown!r})"


def _stored(ids: Any = None, text: Any = None, text_offsets: Any = None, binary: bool = False, **rest: Any) -> Store:
    if "rows" in rest:
        raise ValueError("a vocabulary has no array of rows")
    return store_of(raw_ids_in(ids, text, text_offsets, binary), **rest)


def _from_format_3(form: str, ids: Any, summary: Any = None, **contents: Any) -> dict[str, Any]:
    """That format has the option `form`, ids even for text, and other totals."""
    ids = checked_vector(ids, "ids", np.int64)
    if summary is not None:
        contents["summary"] = np.array([checked_vector(summary, "summary", np.int64, 3)[0], len(ids) - 1, 0])
    if KINDS[require.choice(form, KINDS, "form")] == "id":
        contents["ids"] = ids.view(np.uint64) if form == "unsigned" else ids
    return contents | {"binary": form == "bytes"}


_unpickled = restored  # the name in the pickles of release 0.2.0


def restore_vocabulary(**state: Any) -> Any:
    """The registered factory. It takes `Vocabulary`'s own arguments, or its state with or without its index arrays."""
    return restored(Vocabulary, **state)
