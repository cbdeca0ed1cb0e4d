"""A mapping from raw ids to rows that starts empty, and that a trainer fills."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers
from .._system.files import private_copy
from ..batch import Batch, id_map
from ..plugins.protocols import Processor, ProcessorState
from .changes import KINDS, checked_vector
from .entries import Entries
from .known_ids import Texts
from .remap import Remap, Unknown
from .vocabulary_core import Store, built_slots, digest
from .vocabulary_lookup import check_kinds, kernel_for

MOST_SIGHTINGS = 2**31 - 1


class Vocabulary:
    """A `Remap` that starts empty, of integers or of text. `Trainer.prepare` gives rows to new ids.

    The first id that it admits settles which of the two kinds it takes. Once it is full, a new id takes a row from the
    quarter that was seen longest ago. Integers are compared by their 64 bits, and texts by their 64-bit hashes.

    Args:
        capacity: The most ids that it holds. They get the rows below this number.
        min_count: How many times an id must be seen to get a row. Counts take fixed memory, and the oldest fade.
        unknown: What becomes of an id without a row, as in `Remap`. Rows for such ids lie at or past `capacity`.

    Example:
        >>> vocabulary = ek.processors.Vocabulary(1000, unknown=1000)
        >>> vocabulary.count, vocabulary.table_rows, vocabulary(ek.Batch.from_lists({"k": ["Up"]})).ids.tolist()
        (0, 1001, [1000])
    """

    combines_keys = False
    pure = True

    def __init__(self, capacity: int, *, min_count: int = 1, unknown: Unknown = "drop") -> None:
        self._set_options(capacity, min_count, unknown)
        ids, occupied = np.zeros(self._capacity, np.int64), np.zeros(self._capacity, np.uint8)
        self._use(Store(id_map.empty(self._capacity).slots, ids, occupied, None, None, "", 0, 0, 0))

    def _set_options(self, capacity: int, min_count: int, unknown: Unknown) -> None:
        self._capacity = require.whole_number(capacity, "capacity", 1, id_map.MOST_IDS)
        self._min_count = require.whole_number(min_count, "min_count", 1, MOST_SIGHTINGS)
        empty = Remap([], unknown=unknown)  # checks `unknown`, and knows how a file stores it
        self._unknown_options, self._table_rows = empty.state().options, max(self._capacity, empty.table_rows)
        first = self._unknown_options["unknown"]
        if not isinstance(first, str) and first < self._capacity:
            raise ValueError(f"unknown is {unknown}, but the rows below the capacity, {self._capacity}, are for ids")
        self._unknown = _unknown_of(**self._unknown_options)

    def _use(self, store: Store) -> None:
        self._store = store
        self.__entries__ = Entries(store, self._min_count, self._unknown)
        self._kernel = kernel_for([(store, self._unknown)])

    @classmethod
    def _restored(
        cls,
        *,
        capacity: int,
        min_count: int = 1,
        unknown: Unknown = "drop",
        unknown_rows: int | None = None,
        **contents: Any,
    ) -> Self:
        """A vocabulary from `state()`, with or without the index arrays, or from the arguments of `__init__`."""
        unknown = _unknown_of(unknown, unknown_rows)
        vocabulary = cls.__new__(cls)
        if not contents:
            Vocabulary.__init__(vocabulary, capacity, min_count=min_count, unknown=unknown)
            return vocabulary
        cls._set_options(vocabulary, capacity, min_count, unknown)
        cls._use(vocabulary, _stored(capacity, **contents))
        return vocabulary

    @property
    def capacity(self) -> int:
        """The most ids that it holds."""
        return self._capacity

    @property
    def count(self) -> int:
        """How many ids it holds."""
        return self._store.count

    @property
    def table_rows(self) -> int:
        """The rows that its table needs, those for unknown ids included."""
        return self._table_rows

    @property
    def takes_kinds(self) -> tuple[str, ...]:
        """`("id",)` or `("text",)`; or both, until its first admission."""
        kind = KINDS[self._store.form]
        return ("id", "text") if kind is None else (kind,)

    def __call__(self, batch: Batch) -> Batch:
        """The batch with rows for its ids. Nothing is admitted."""
        return self._kernel(batch)

    @classmethod
    def merged(cls, processors: Sequence[Self]) -> Processor:
        """One processor that gives key `k` of a batch the work of `processors[k]`, and follows their changes."""
        if not processors or not all(isinstance(processor, cls) for processor in processors):
            raise TypeError(f"merged takes a list of instances of {cls.__name__}")
        return kernel_for([(one._store, one._unknown) for one in processors])  # noqa: SLF001

    def known_mask(self, batch: Batch) -> Array:
        """For each id of the batch, whether it has a row of its own."""
        check_kinds(batch, self._store)
        return self.__entries__.rows_of(batch.ids) >= 0

    def row_mask(self) -> Array:
        """A boolean for each of its `table_rows` rows: whether an id has that row now."""
        mask = np.zeros(self._table_rows, bool)
        np.not_equal(self._store.occupied, 0, out=mask[: self._capacity])
        return mask

    def ids_of(self, rows: ArrayLike) -> Any:
        """The raw id of each row, in the shape of `rows`: integers, or an object array of strings.

        Integers are uint64 if they came so. A row that no id has, such as -1, raises `IndexError`.
        """
        wanted = as_integers(rows, "rows")
        inside = (wanted >= 0) & (wanted < self._capacity)
        held = self.__entries__.read(np.where(inside, wanted, 0))
        if (free := ~(inside & held.occupied.reshape(wanted.shape))).any():
            place, index = coerce.first(free, "rows")
            hint = "; top_k gives -1 for places that it could not fill" if wanted[index] == -1 else ""
            raise IndexError(f"{place} is {wanted[index]}, which is the row of no id{hint}")
        if KINDS[held.form] != "text":
            return held.ids.view(np.uint64 if held.form == "unsigned" else np.int64).reshape(wanted.shape)[()]
        texts = Texts(held.text, held.text_offsets, held.form == "bytes")
        return np.array([texts.item(i) for i in range(wanted.size)], object).reshape(wanted.shape)[()]

    def state(self) -> ProcessorState:
        """The name, options and arrays that a model file stores. The arrays are copies."""
        if type(self).__call__ is not Vocabulary.__call__:
            raise ValueError(f"{type(self).__name__} has its own __call__, so it needs its own state()")
        return self._state()

    def _state(self) -> ProcessorState:
        store = self._store
        options = {"capacity": self._capacity, "min_count": self._min_count, **self._unknown_options}
        arrays = {"ids": store.ids.copy(), "occupied": store.occupied.copy()}
        if KINDS[store.form] == "text":
            arrays["text"], arrays["text_offsets"] = store.texts_of(np.arange(self._capacity))
        return ProcessorState("vocabulary", options | {"form": store.form}, arrays)

    def index_arrays(self) -> dict[str, Array]:
        """Its hash table and totals, which a model file stores so that loading need not compute them."""
        if type(self).state is not Vocabulary.state:  # a subclass's own factory would not take these arguments
            return {}
        return _index_of(self._store.ids, self._store.occupied)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._capacity}, min_count={self._min_count}, unknown={self._unknown!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        _, options, arrays = self._state()
        attributes = {name: value for name, value in vars(self).items() if name not in _REBUILT}
        return partial(_unpickled, type(self), **options, **arrays), (), (self._store.history(), attributes)

    def __setstate__(self, state: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
        self._store.inherit(*state[0])
        vars(self).update(state[1])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An independent copy of its ids, without their counts and times."""
        make, _, (history, attributes) = self.__reduce__()
        copy: Self = memo.setdefault(id(self), make())
        copy.__setstate__((history, deepcopy(attributes, memo)))
        return copy


# The attributes that a copy gets from its saved state. Any others are a subclass's.
_REBUILT = {
    "_capacity",
    "_min_count",
    "_unknown",
    "_unknown_options",
    "_table_rows",
    "_store",
    "_kernel",
    "__entries__",
}


def _unpickled(cls: type[Vocabulary], /, **state: Any) -> Vocabulary:
    return cls._restored(**state)


def restore_vocabulary(**state: Any) -> Vocabulary:
    """The registered factory. It takes `Vocabulary`'s own arguments, or its state with or without its index arrays."""
    return _unpickled(Vocabulary, **state)


def _unknown_of(unknown: Any, unknown_rows: int | None = None) -> Any:
    if unknown_rows is None:
        return unknown
    first = require.whole_number(unknown, "unknown, the first of unknown_rows,")
    return range(first, first + require.whole_number(unknown_rows, "unknown_rows", 1))


def _index_of(ids: Array, occupied: Array) -> dict[str, Array]:
    summary = [np.count_nonzero(occupied), np.count_nonzero(ids < 0), digest(ids, occupied)]
    return {"slots": built_slots(ids, occupied), "summary": np.array(summary, np.int64)}


def _stored(
    capacity: int,
    *,
    form: str,
    ids: Any,
    occupied: Any,
    text: Any = None,
    text_offsets: Any = None,
    slots: Any = None,
    summary: Any = None,
) -> Store:
    """A `Store` over saved arrays, in constant time if the index arrays are given.

    Only shapes are checked, which is enough to keep every use safe.
    """
    ids = private_copy(checked_vector(ids, "ids", np.int64, capacity))
    occupied = private_copy(checked_vector(occupied, "occupied", np.uint8, capacity))
    if KINDS[require.choice(form, KINDS, "form")] == "text":
        text = private_copy(checked_vector(text, "text", np.uint8))
        text_offsets = private_copy(checked_vector(text_offsets, "text_offsets", np.int64, capacity + 1))
    elif text is not None or text_offsets is not None:
        raise ValueError(f"a vocabulary of the form {shown(form)} cannot have text")
    if slots is None:
        slots, summary = _index_of(ids, occupied).values()
    else:
        slots = private_copy(require.typed(slots, np.ndarray, "slots"))
    count, high_ids, contents_hash = checked_vector(summary, "summary", np.int64, 3).tolist()
    require.whole_number(count, "its count of ids", 0, capacity if form else 0)
    # The hash names the history's first branch, so processes that load the same ids understand each other's stamps.
    return Store(slots, ids, occupied, text, text_offsets, form, count, high_ids, contents_hash)
