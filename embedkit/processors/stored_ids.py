"""An id map's store as the arrays of a model file, and back. docs/formats.md describes them."""

from typing import Any

import numpy as np

from .._checks import require
from .._checks.coerce import Array
from ..batch import id_map
from .id_store import Store
from .known_ids import RawIds, Texts, bits_of, count_of, form_of, reject_repeat
from .listings import checked_vector


def _read_only(array: Any) -> Any:
    """A store copies such an array before its first edit, so the array's owner never sees a change."""
    if isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def _int64(array: Any, what: str, size: int | None = None) -> Array:
    """Releases up to 0.2.0 stored integers in the type in which they came."""
    if isinstance(array, np.ndarray) and array.dtype in (np.int32, np.uint64):
        array = array.astype(np.int64) if array.dtype == np.int32 else array.view(np.int64)
    return checked_vector(array, what, np.int64, size)


def raw_ids_in(ids: Any, text: Any, text_offsets: Any, binary: bool) -> RawIds | None:
    """The entries' ids from a file's arrays, or None if the map has never had an id."""
    if text is None:
        return ids if ids is None or getattr(ids, "dtype", None) == np.uint64 else _int64(ids, "ids")
    if not len(offsets := checked_vector(text_offsets, "text_offsets", np.int64)):
        raise ValueError("text_offsets is empty")
    return Texts(checked_vector(text, "text", np.uint8), offsets, bool(binary))


def store_of(
    ids: RawIds | None, rows: Any = None, occupied: Any = None, slots: Any = None, summary: Any = None
) -> Store:
    """A store over these arrays. With the index arrays `slots` and `summary`, this takes constant time."""
    occupied = None if occupied is None else checked_vector(occupied, "occupied", np.uint8)
    size = count_of(ids) if ids is not None else 0 if occupied is None else len(occupied)
    rows = None if rows is None else _int64(rows, "rows", size)
    arrays: dict[str, Any] = {"rows": rows, "occupied": occupied}
    if isinstance(ids, Texts):
        arrays |= {"text": ids.data, "text_offsets": ids.offsets.astype(np.int64, copy=False)}
    elif ids is not None:
        arrays["ids"] = _int64(ids, "ids")
    if slots is None:
        table, count, largest_row = _indexed(ids, size, rows, occupied)
    else:
        count, largest_row, salt = checked_vector(summary, "summary", np.int64, 3).tolist()
        table = id_map.IdMap(require.typed(slots, np.ndarray, "slots"), salt)
    form, frozen = "" if ids is None else form_of(ids), {name: _read_only(array) for name, array in arrays.items()}
    return Store(id_map.IdMap(_read_only(table.slots), table.salt), form, size, count, largest_row, **frozen)


def _indexed(ids: RawIds | None, size: int, rows: Array | None, occupied: Array | None) -> tuple[Any, int, int]:
    """The hash table, the number of ids and the largest row."""
    largest_row, count = size - 1 if rows is None else int(rows.max(initial=-1)), size
    if occupied is not None:
        taken = checked_vector(occupied, "occupied", np.uint8, size) != 0
        rows, count = np.where(taken, np.arange(size) if rows is None else rows, -1), int(taken.sum())
    if ids is None:
        return id_map.built(np.empty(0, np.int64), None, size)[0], count, largest_row
    table, repeat = id_map.built(np.ascontiguousarray(bits_of(ids)), rows, size)
    if repeat is not None:
        reject_repeat(ids, repeat)
    return table, count, largest_row


def contents_of(store: Store) -> tuple[RawIds | None, Array | None, Array | None]:
    """`store_of`'s first three arguments, which depend on nothing but the entries and will not change."""
    ids, rows, occupied, text, offsets, form = (
        store.ids,
        store.rows,
        store.occupied,
        store.text,
        store.text_offsets,
        store.form,
    )
    while store.id_map.slots.flags.writeable:  # it has been edited, so the arrays must be copied
        edits = store.edits
        taken, ids, rows, text, offsets, form = store.read(np.arange(store.size))
        occupied = taken.view(np.uint8)
        if store.edits == edits:  # or another thread has added entries meanwhile
            break
    if rows is not None and np.array_equal(rows, np.arange(len(rows))):
        rows = None
    if form and occupied is not None and occupied.all():
        occupied = None
    if text is not None and offsets is not None and form in ("text", "bytes"):
        return Texts(text, offsets, form == "bytes"), rows, occupied
    return None if ids is None or not form else ids.view(np.uint64 if form == "unsigned" else np.int64), rows, occupied


def index_of(store: Store) -> dict[str, Array]:
    """The hash table and the totals, from which `store_of` makes the store again in constant time."""
    table = store.id_map
    if table.slots.flags.writeable:  # where an id lies in an edited table depends on the order of the edits
        table, repeat = store.rebuilt_map()
        if repeat is not None:
            raise ValueError(f"the vocabulary is damaged: the id of entry {repeat} repeats")
    return {"slots": table.slots, "summary": np.array([store.count, store.largest_row, table.salt], np.int64)}


def copy_of(store: Store) -> Store:
    """It shares every array that has not been edited."""
    table = store.id_map
    index, contents = {} if table.slots.flags.writeable else index_of(store), contents_of(store)
    return store_of(*contents, **(index if store.id_map is table else {}))  # a first edit replaces the hash table
