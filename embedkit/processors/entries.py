"""The mapping of a `Vocabulary` between ids and rows, which a trainer or a delta may change."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._native.runtime.forks import cached_property
from .admissions import Admissions
from .changes import KINDS, Action, Change, checked_edit, checked_vector, flat_int64
from .remap import Unknown
from .vocabulary_core import Store

__all__ = ["Action", "Change", "Entries", "Stamp"]

Stamp = tuple[object, int]  # a branch of the history, and the number of changes on it

_FORMS = list(KINDS)  # a snapshot holds a form as its place here
_SNAPSHOT = dict.fromkeys(["occupied", "ids", "text", "text_offsets", "form"], np.ndarray)


class Entries:
    """Which id has each row.

    A change takes two steps. Staging checks and allocates, and returns an action, which then cannot fail. So several
    objects can change together or not at all. An action must run before any other action on the same entries.
    """

    def __init__(self, store: Store, min_count: int, unknown: Unknown) -> None:
        self._store, self._min_count, self._unknown = store, min_count, unknown
        self.holders = WeakSet[Any]()  # the models whose tables have rows for these ids

    @property
    def capacity(self) -> int:
        return self._store.capacity

    @property
    def count(self) -> int:
        return self._store.count

    @property
    def kind(self) -> str | None:
        """What a key must hold: "id" or "text". It is None until the first admission."""
        return KINDS[self._store.form]

    @property
    def form(self) -> str:
        """The form of the ids, as in `Change.form`."""
        return self._store.form

    @property
    def admitted(self) -> int:
        """How many rows the changes to this object have given to ids."""
        return self._store.admitted

    @property
    def evicted(self) -> int:
        """How many rows the changes to this object have freed or taken over."""
        return self._store.evicted

    @cached_property
    def admissions(self) -> Admissions:
        """The policy. It is made on first use, so a server never pays for it."""
        return Admissions(self._store, self._min_count, self._unknown)

    def rows_of(self, bits: ArrayLike) -> Array:
        """The row of each id, or -1. The id of a text is its hash."""
        return self._store.rows_of(flat_int64(bits, "ids"))

    def read(self, rows: ArrayLike) -> Change:
        """A copy of these rows as they are now."""
        store, wanted = self._store, flat_int64(rows, "rows").copy()
        while True:  # another thread may run an action between these reads
            actions = store.actions
            text, offsets = store.texts_of(wanted)  # this checks the rows too
            held = Change(wanted, store.occupied[wanted] != 0, store.ids[wanted], text, offsets, store.form)
            if store.actions == actions:
                return held

    def stage(self, change: Change) -> Action:
        """The action that makes each row as `change` says. An id may move between the rows of one change.

        Raises:
            TypeError: The change is of the wrong kind, or an array is of the wrong type.
            ValueError: The change is inconsistent, in itself or with the other rows.
        """
        return checked_edit(self._store, change)

    def stamp(self) -> Stamp:
        """A small value that stands for the present moment in `freed_since`."""
        return self._store.branch, self._store.changes

    def freed_since(self, stamp: Stamp, rows: ArrayLike) -> int | None:
        """The first of these rows that has been freed or taken over since the stamp. Rows for unknown ids never are.

        Raises:
            ValueError: The stamp is from no moment in the past of these entries.
        """
        store, (branch, changes) = self._store, stamp
        if changes > (store.changes if branch == store.branch else store.earlier_branches.get(branch, -1)):
            raise ValueError(
                "it was prepared with another vocabulary, or with a copy that has since changed on its own"
            )
        if store.last_freeing <= changes or store.freed_at is None:
            return None
        used = flat_int64(rows, "rows")
        used = used[(used >= 0) & (used < store.capacity)]
        return None if (i := coerce.first_true(store.freed_at[used] > changes)) is None else int(used[i])

    def snapshot(self) -> dict[str, Array]:
        """A copy of every row. Only "text" varies in size."""
        whole = self.read(np.arange(self.capacity))
        arrays: dict[str, Any] = whole._asdict() | {"form": np.array([_FORMS.index(whole.form)], np.int64)}
        return {name: arrays[name] for name in _SNAPSHOT}

    def stage_restore(self, snapshot: Mapping[str, Array]) -> Action:
        """The action that makes every row as it is in a snapshot of entries with the same capacity."""
        arrays = dict(require.section(dict(snapshot), _SNAPSHOT, "a vocabulary's snapshot", required=_SNAPSHOT))
        code = checked_vector(arrays.pop("form"), "form", np.int64, 1)[0]
        form = _FORMS[require.whole_number(code, "form", 0, len(_FORMS) - 1)]
        if arrays["ids"].size != self.capacity:
            raise ValueError(f"the snapshot has {arrays['ids'].size:,} rows, but the vocabulary has {self.capacity:,}")
        return self.stage(Change(rows=np.arange(self.capacity), form=form, **arrays))
