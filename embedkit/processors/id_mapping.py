"""What `Remap` and `Vocabulary` share: they look raw ids up in the same store, and save it in the same way."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers
from ..batch import Batch
from ..plugins.protocols import Processor, ProcessorState
from .entries import Entries, History
from .id_store import Store
from .kernels import RemapKernel
from .known_ids import Texts
from .stored_ids import contents_of, copy_of, index_of

Unknown = str | int | range
_MADE_BY_USE = {"_entries", "_unknown", "_kernel", "_row_mask"}  # a copy makes these again, and copies all others


def checked_unknown(unknown: Any, unknown_rows: int | None = None) -> Unknown:
    """A user's `unknown`, or a file's two options for it. A range of one row becomes that row."""
    if unknown_rows is not None:
        first = require.whole_number(unknown, "unknown, the first of unknown_rows,")
        unknown = range(first, first + require.whole_number(unknown_rows, "unknown_rows", 1))
    if isinstance(unknown, str):
        return require.choice(unknown, ("drop", "raise"), "unknown, unless it is a row or a range of rows,")
    if not isinstance(unknown, range):
        return require.whole_number(unknown, "unknown")
    if unknown.step != 1 or not 0 <= unknown.start < unknown.stop < 2**63:
        raise ValueError(f"unknown must be one or more consecutive rows, such as range(5, 8), not {shown(unknown)}")
    return unknown if len(unknown) > 1 else unknown.start


def rows_for_unknown(unknown: Unknown) -> range:
    return (
        range(0) if isinstance(unknown, str) else unknown if isinstance(unknown, range) else range(unknown, unknown + 1)
    )


class IdMapping:
    combines_keys = False
    pure = True
    _name: ClassVar[str]  # under which its factory is registered
    _restored: ClassVar[Callable[..., Any]]  # a classmethod that takes the options and arrays of `state()`

    def _use(self, entries: Entries, unknown: Unknown) -> None:
        self._entries, self._unknown = entries, unknown
        self._kernel = RemapKernel([self._kernel_option()])
        self._row_mask: tuple[int, Array | None] = -1, None  # with the store's count of edits at the time

    def _entries_in(self, store: Store) -> Entries:
        """Entries with this processor's policy."""
        return Entries(store)

    def _own_options(self) -> dict[str, Any]:
        return {}

    def _kernel_option(self) -> tuple[Store, Unknown, str]:
        return self._entries.store, self._unknown, self._name.title()

    @property
    def count(self) -> int:
        """How many ids it holds."""
        return self._entries.store.count

    @property
    def table_rows(self) -> int:
        """The rows that its table needs, those for unknown ids included."""
        return max(self._entries.store.largest_row + 1, rows_for_unknown(self._unknown).stop)

    @property
    def takes_kinds(self) -> tuple[str, ...]:
        """`("id",)` or `("text",)`; or both, until it has had an id."""
        return ("id", "text") if self._entries.kind is None else (self._entries.kind,)

    def __call__(self, batch: Batch) -> Batch:
        """The batch with rows for its ids. No id is added."""
        return self._kernel(batch)

    @classmethod
    def merged(cls, processors: Sequence[Self]) -> Processor:
        """One processor that gives key `k` of a batch the work of `processors[k]`, and follows their changes."""
        if not processors or not all(isinstance(processor, cls) for processor in processors):
            raise TypeError(f"merged takes a list of instances of {cls.__name__}")
        return RemapKernel([processor._kernel_option() for processor in processors])  # noqa: SLF001

    def known_mask(self, batch: Batch) -> Array:
        """For each id of the batch, whether it has a row of its own."""
        if not set(batch.kinds.values()) <= set(self.takes_kinds):
            known_rows(self, batch)  # refuses the wrong kind
        return self._entries.rows_of(batch.ids) >= 0

    def row_mask(self) -> Array:
        """A read-only boolean for each of its `table_rows` rows: whether it stands for known ids alone."""
        edits, mask = self._row_mask
        if mask is None or edits != self._entries.store.edits:
            store, unknown = self._entries.store, rows_for_unknown(self._unknown)
            edits, mask = store.edits, np.zeros(self.table_rows, bool)
            if store.rows is None:  # entry i has row i, which makes this one copy
                occupied = self._entries.occupied()
                mask[: len(occupied)] = occupied
            else:
                mask[self._entries.rows_in_use()] = True
            mask[unknown.start : unknown.stop] = False
            mask.flags.writeable = False
            self._row_mask = edits, mask
        return mask

    def ids_of(self, rows: ArrayLike) -> Any:
        """The raw id of each row, in the shape of `rows`: int64, uint64 if they came so, or an object array of strings.

        A row that several ids share gives the first. One that no id has, such as -1, raises `IndexError`.
        """
        wanted = as_integers(rows, "rows")
        places = self._entries.places_at(wanted.astype(np.int64).reshape(-1))
        if (places < 0).any():
            place, index = coerce.first(places.reshape(wanted.shape) < 0, "rows")
            hint = "; top_k gives -1 for places that it could not fill" if wanted[index] == -1 else ""
            raise IndexError(f"{place} is {wanted[index]}, which is the row of no id{hint}")
        if isinstance(ids := self._entries.read(places).raw_ids(), Texts):
            ids = np.array(ids.items(), object)
        return ids.reshape(wanted.shape)[()]

    def state(self) -> ProcessorState:
        """The name, options and arrays that a model file stores. The arrays will not change."""
        if type(self).__call__ is not IdMapping.__call__:
            raise ValueError(f"{type(self).__name__} has its own __call__, so it needs its own state()")
        return self._state()

    def _state(self) -> ProcessorState:
        (ids, rows, occupied), options = contents_of(self._entries.store), self._own_options()
        options["unknown"] = self._unknown
        if isinstance(self._unknown, range):
            options |= {"unknown": self._unknown.start, "unknown_rows": len(self._unknown)}
        arrays = {"text": ids.data, "text_offsets": ids.offsets} if isinstance(ids, Texts) else {"ids": ids}
        if isinstance(ids, Texts) and ids.binary:
            options["binary"] = True
        arrays |= {"rows": rows, "occupied": occupied}
        return ProcessorState(self._name, options, {name: its for name, its in arrays.items() if its is not None})

    def index_arrays(self) -> dict[str, Array]:
        """Its hash table and totals, which a model file stores so that loading need not compute them."""
        if type(self).state is not IdMapping.state:  # a subclass's own factory would not take these arguments
            return {}
        return index_of(self._entries.store)

    def _inheritance(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What a copy needs beside the entries: their history, to check prepared batches, and other attributes."""
        *history, freed_at = self._entries.history[:5]
        attributes = {name: value for name, value in vars(self).items() if name not in _MADE_BY_USE}
        return (*history, None if freed_at is None else freed_at.copy()), attributes

    def __reduce__(self) -> tuple[Any, ...]:
        _, options, arrays = self._state()
        return partial(restored, type(self), **options, **arrays), (), self._inheritance()

    def __setstate__(self, state: tuple[tuple[Any, ...], Mapping[str, Any]]) -> None:
        self._entries.history = History(*state[0])
        vars(self).update(state[1])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """An independent copy of its ids, without their counts and times."""
        copy: Self = memo.setdefault(id(self), object.__new__(type(self)))
        history, attributes = self._inheritance()
        vars(copy).update(deepcopy(attributes, memo))
        copy._use(self._entries_in(copy_of(self._entries.store)), self._unknown)
        copy.__setstate__((history, {}))
        return copy


def restored(cls: type[IdMapping], /, **state: Any) -> Any:
    """An instance from its state. It skips `__init__`, because a subclass may give that other parameters."""
    return cls._restored(**state)


def entries_of(processor: IdMapping) -> Entries:
    """The only way to a processor's entries for other layers."""
    return processor._entries  # noqa: SLF001


def known_rows(processor: IdMapping, batch: Batch) -> Batch:
    """What the processor makes of a batch without its unknown ids."""
    return RemapKernel([(entries_of(processor).store, "drop", processor._name.title())])(batch)  # noqa: SLF001


def unknown_of(processor: IdMapping) -> Unknown:
    return processor._unknown  # noqa: SLF001
