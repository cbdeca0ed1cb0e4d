"""The entries of a `Remap` or a `Vocabulary`, as a model reads and changes them."""

import os
from collections.abc import Mapping
from functools import partial
from operator import setitem
from typing import NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.threads import fork_depth
from .._system.room import with_room
from ..tables.held import Action
from .id_store import Edit, Store
from .known_ids import RawIds, Texts, bits_of, count_of, form_of, picked
from .listings import KINDS, Listing, checked_listing, require_utf8

Stamp = tuple[object, int]  # a branch of the history, and the number of changes so far


class History(NamedTuple):
    """A line of changes to entries. A copy or a forked child starts a branch of its own when it first changes."""

    branch: object = 0
    earlier_branches: Mapping[object, int] = {}  # for each, the number of changes at which this history left it
    changes: int = 0
    last_freeing: int = 0
    freed_at: Array | None = None  # for each row, the change that last freed it
    writer: int | None = None  # the `fork_depth` of the process that may go on along the branch
    admitted: int = 0
    evicted: int = 0


class Staged(NamedTuple):
    """A change to entries that is yet to be made. Its actions must run before any other change is staged."""

    edit: Edit
    actions: list[Action]
    stamp: Stamp  # of the entries afterwards


class Entries:
    """Which id has which row. This class has `Remap`'s policy: an id stays until it is forgotten, and a new id gets a
    row past the end of the tables. `Admissions` is the subclass with `Vocabulary`'s.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.history = store, History()
        self._by_row: tuple[int, Array, Array] = -1, np.empty(0), np.empty(0)

    @property
    def kind(self) -> str | None:
        """What a key must hold: "id" or "text". It is None until there has been an id."""
        return KINDS[self.store.form]

    def rows_of(self, bits: Array) -> Array:
        """The row of each id, or -1. The id of a text is its hash."""
        return self.store.rows_of(np.ascontiguousarray(bits, np.int64))

    def read(self, places: Array) -> Listing:
        places = np.array(places, np.int64)
        return Listing(places, *self.store.read(places))

    def occupied(self) -> Array:
        """For each entry, 1 if it has an id and otherwise 0."""
        size, flags = self.store.size, self.store.occupied
        return np.ones(size, np.uint8) if flags is None else flags[:size]

    def _in_order_of_rows(self, rows: Array) -> tuple[Array, Array]:
        """The rows that have ids, in rising order, and the place of each one's entry."""
        edits, known, places = self._by_row
        if edits != (edits := self.store.edits):
            places = np.flatnonzero(self.occupied()[: len(rows)])
            places = places[np.argsort(rows[places], kind="stable")]
            self._by_row = edits, (known := rows[places]), places
        return known, places

    def places_at(self, rows: Array) -> Array:
        """For each row, the place of the first entry whose id has it, or -1."""
        size, occupied, own_rows = self.store.size, self.store.occupied, self.store.rows
        if own_rows is None:
            found = (rows >= 0) & (rows < size)
            if occupied is not None:
                found[found] = occupied[rows[found]] != 0
            return np.where(found, rows, -1)
        known, places = self._in_order_of_rows(own_rows)
        nearest = np.searchsorted(known, rows)
        found = nearest < len(known)
        found[found] = known[nearest[found]] == rows[found]
        nearest[found] = places[nearest[found]]
        return np.where(found, nearest, -1)

    def rows_in_use(self) -> Array:
        places = np.flatnonzero(self.occupied())
        return places if self.store.rows is None else self.store.rows[places]

    def listing_of(self, bits: Array) -> Listing:
        """The entries of those of these ids that have one."""
        rows = self.rows_of(bits)
        if self.store.rows is None:
            return self.read(np.unique(rows[rows >= 0]))
        known, places = self._in_order_of_rows(self.store.rows)
        sharing = self.read(places[np.isin(known, rows)])  # several ids may have one row
        return self.read(sharing.places[np.isin(sharing.ids, bits)])

    def require_same_texts(self, ids: RawIds) -> None:
        """Raise if one of these texts would find a row only by having the hash of another."""
        if isinstance(ids, Texts) and isinstance(known := self.listing_of(hashes := ids.hashes()).raw_ids(), Texts):
            order = np.argsort(hashes)
            for index, place in enumerate(order[np.searchsorted(hashes, known.hashes(), sorter=order)].tolist()):
                if ids.bytes_at(place) != known.bytes_at(index):
                    other = shown(known.item(index))
                    raise ValueError(f"ids[{place}], {shown(ids.item(place))}, has the same hash as {other}")

    def stage(self, listing: Listing) -> Staged:
        """Make the entries as a listing from anywhere says. An id may move between the listing's entries.

        Raises:
            TypeError: The listing is of the wrong kind, or an array is of the wrong type.
            ValueError: The listing is inconsistent, in itself or with the other entries.
        """
        return self._staged(checked_listing(listing, self.store))

    def stage_new_ids(self, places: Array, ids: RawIds, rows: Array) -> Staged:
        """Give rows to distinct ids that have none, and are of the right kind."""
        form, bits = self.store.form, bits_of(ids)
        if isinstance(ids, Texts) and form == "text" and ids.binary:
            require_utf8(ids)
        # Integers read the same signed or unsigned until one has its top bit set, so the first such id decides.
        elif count_of(ids) and (not form or (KINDS[form] == "id" and form != form_of(ids) and self._decides(bits))):
            form = form_of(ids)
        return self._staged(Listing.giving(places, ids, rows)._replace(form=form))

    def _decides(self, bits: Array) -> bool:
        return bool(bits.min() < 0 and (self.store.ids is None or self.store.ids.min(initial=0) >= 0))

    def stage_assigned(self, ids: RawIds, table_end: int) -> tuple[Array, Staged]:
        """A row for each of these distinct ids. `table_end` is the first row that no table behind the map has."""
        rows = self.rows_of(bits_of(ids))
        if len(new := np.flatnonzero(rows < 0)):
            rows[new] = table_end + np.arange(len(new))
        return rows, self.stage_new_ids(self.store.size + np.arange(len(new)), picked(ids, new), rows[new])

    def stage_forgetting(self, bits: Array) -> Staged:
        known = self.listing_of(bits)
        return self.stage(Listing.freeing(known.places, known.rows))

    def _staged(self, listing: Listing) -> Staged:
        edit, old = Edit(self.store, *listing), self.history
        if not len(edit.places):
            return Staged(edit, [edit], self.stamp())
        history, actions = old._replace(changes=old.changes + 1), list[Action]([edit])
        history = history._replace(admitted=old.admitted + edit.admitted, evicted=old.evicted + len(edit.freed_rows))
        if old.writer != fork_depth():
            earlier = {**old.earlier_branches, old.branch: old.changes}
            history = history._replace(branch=os.urandom(8), earlier_branches=earlier, writer=fork_depth())
        if len(edit.freed_rows):
            freed_at = with_room(np.empty(0, np.int64) if old.freed_at is None else old.freed_at, edit.largest_row + 1)
            history = history._replace(last_freeing=history.changes, freed_at=freed_at)
            actions.append(partial(setitem, freed_at, edit.freed_rows, history.changes))
        return Staged(edit, [*actions, partial(setattr, self, "history", history)], (history.branch, history.changes))

    def stamp(self) -> Stamp:
        """A small value that stands for the present moment in `freed_since`."""
        history = self.history
        return history.branch, history.changes

    def freed_since(self, stamp: Stamp, rows: Array) -> int | None:
        """The first of these rows that has been freed or taken over since the stamp. Rows for unknown ids never are.

        Raises:
            ValueError: The stamp is from no moment in the past of these entries.
        """
        history, (branch, changes) = self.history, stamp
        if changes > (history.changes if branch == history.branch else history.earlier_branches.get(branch, -1)):
            raise ValueError(
                "it was prepared with another vocabulary, or with a copy that has since changed on its own; "
                "prepare it again"
            )
        if history.last_freeing <= changes or history.freed_at is None:
            return None
        used = rows[(rows >= 0) & (rows < len(history.freed_at))]
        return None if (i := coerce.first_true(history.freed_at[used] > changes)) is None else int(used[i])
