"""A table's memory: copying it, finding room for it to grow, and keeping users from writing to it."""

import mmap
import weakref
from contextlib import suppress

import numpy as np

from .._checks.coerce import Array
from .._native.runtime.pages import zeros_on_huge_pages
from .._system.files import require_intact
from .._system.room import with_room
from .table import Storage, Table, described, source_of, storage_of, succeeding, with_rows


def _alias(table: Table) -> Table:
    """Another `Table` over the same memory, which does not follow this one when it moves."""
    storage = storage_of(table)
    return described(with_rows(table, storage.data, table.format), **storage._asdict())


def _writable_rows(storage: Storage) -> Array:
    """The array through which a commit writes. It is read-only if the user's own array is."""
    return storage.block.array if storage.locked else storage.data


def _can_change(array: Array) -> bool:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return not (isinstance(owner, mmap.mmap | memoryview | bytes) and memoryview(owner).readonly)


def own_copy(table: Table, spare_rows: int = 0) -> Table:
    """A table that shares no writable memory with this one, and can gain `spare_rows` without moving."""
    if not _can_change(data := table.data):
        return described(_alias(table), locked=False)
    require_intact(data)
    room = zeros_on_huge_pages((table.rows + spare_rows, data.shape[1]), data.dtype)
    room[: table.rows] = data
    return described(with_rows(table, room[: table.rows], table.format), room=room)


def writable_with(table: Table, rows: int) -> Table:
    """`table` if it is writable and has this many rows, and otherwise a stand-in that is, for it to become.

    New rows are zeros. The stand-in of a mapped table that does not grow takes memory only for the pages that change.
    """
    storage = storage_of(table)
    if rows <= table.rows and _writable_rows(storage).flags.writeable:
        return table
    room = with_room(_writable_rows(storage) if storage.room is None else storage.room, rows := max(rows, table.rows))
    moved = described(with_rows(table, room[:rows], table.format), room=room, locked=storage.locked)
    moved.data.flags.writeable = not storage.locked
    return succeeding(moved, table)


def for_training(table: Table) -> Table:
    """The table as a backend gets it to train: its `data` stays writable when the original is locked."""
    if not isinstance(source_of(table), Storage):
        return table
    return described(_alias(table), data=_writable_rows(storage_of(table)).view(), locked=False)


def lock(table: Table, holder: object) -> None:
    """Make `table.data`, which may be the user's own array, read-only for as long as `holder` lives."""
    if isinstance(source_of(table), Storage) and not storage_of(table).locked:
        was_writable = table.data.flags.writeable
        weakref.finalize(holder, _unlock, table, weakref.ref(table.data) if was_writable else None).atexit = False
        described(table, locked=True).data.flags.writeable = False


def _unlock(table: Table, first_data: "weakref.ref[Array] | None") -> None:
    with suppress(ValueError):  # PyTorch may have moved the memory, or the array may be a view of a locked one
        if first_data is not None and (data := first_data()) is not None:
            data.flags.writeable = True
        described(table, locked=False).data.flags.writeable = storage_of(table).block.array.flags.writeable
