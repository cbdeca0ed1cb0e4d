"""A change to some of a vocabulary's rows, and the checks that it must pass before it runs."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers
from ..batch import id_map
from .known_ids import Texts, first_repeat
from .vocabulary_core import Edit, Store

# Makes a staged change. It runs no Python code and cannot fail, unless another action ran since it was staged.
Action = Callable[[], None]

KINDS = {"": None, "signed": "id", "unsigned": "id", "text": "text", "bytes": "text"}  # of each form
_HOLDINGS = {"signed": "integers", "unsigned": "integers", "text": "strings", "bytes": "bytes"}


class Change(NamedTuple):
    """What some distinct rows hold. A free row has the id 0, and no text."""

    rows: Array  # int64
    occupied: Array  # bool
    ids: Array  # int64: the bits of an integer, or the hash of a text
    text: Array  # uint8; empty for integers
    text_offsets: Array  # int64, one more than the rows
    form: str  # "signed", "unsigned", "text" or "bytes"; or "", which leaves the form as it is

    @classmethod
    def freeing(cls, rows: ArrayLike) -> Self:
        """A change that only frees these rows, which may repeat."""
        freed = np.unique(flat_int64(rows, "rows"))
        count = len(freed)
        no_text = np.empty(0, np.uint8), np.zeros(count + 1, np.int64)
        return cls(freed, np.zeros(count, bool), np.zeros(count, np.int64), *no_text, "")


def flat_int64(values: ArrayLike, what: str) -> Array:
    """Integers as a contiguous int64 vector, with the same bits."""
    return np.ascontiguousarray(as_integers(values, what).reshape(-1), np.int64)


def checked_vector(array: Any, what: str, dtype: type, size: int | None = None) -> Array:
    if not isinstance(array, np.ndarray) or array.dtype != dtype:
        raise TypeError(f"{what} must be an array of {np.dtype(dtype)}, not {getattr(array, 'dtype', type(array))}")
    if array.ndim != 1 or size not in (None, len(array)):
        raise ValueError(f"{what} must have the shape ({'n' if size is None else size},), not {array.shape}")
    return np.require(array, requirements=["C", "A"])


def check_texts(texts: Texts, ids: Array, rows: Array, occupied: Array) -> None:
    """Raise unless each occupied row's text is valid and has its id for a hash, and no free row has text."""
    lengths = np.diff(texts.offsets)
    if texts.offsets[0] != 0 or texts.offsets[-1] != len(texts.data) or texts.offsets.min() < 0 or (lengths < 0).any():
        raise ValueError(f"text_offsets must rise from 0 to {len(texts.data)}, the size of the text")
    if (i := coerce.first_true(np.where(occupied, texts.hashes() != ids, lengths > 0))) is not None:
        raise ValueError(f"the text of row {rows[i]}, {shown(texts.bytes_at(i))}, does not match its id")
    if not texts.binary and (i := _first_not_utf8(texts, lengths)) is not None:
        raise ValueError(f"{shown(texts.bytes_at(i))} is not utf-8, so it cannot join a Vocabulary of strings")


def _first_not_utf8(texts: Texts, lengths: Array) -> int | None:
    try:
        str(texts.data.data, "utf-8")
    except UnicodeDecodeError as error:
        return int(np.searchsorted(texts.offsets, error.start, "right")) - 1
    filled = np.flatnonzero(lengths)
    begins_mid_character = texts.data[texts.offsets[filled]] & 0xC0 == 0x80
    return None if (i := coerce.first_true(begins_mid_character)) is None else int(filled[i])


def _form_after(store: Store, form: str, gives_rows: bool) -> str:
    require.choice(form, KINDS, "a change's form")
    if not form and gives_rows:
        raise ValueError("a change that gives rows to ids must have a form")
    if form and store.form and _HOLDINGS[form] != _HOLDINGS[store.form]:
        raise TypeError(f"a Vocabulary of {_HOLDINGS[store.form]} cannot take {_HOLDINGS[form]}")
    return form or store.form


def _repeat_in(values: Array) -> int | None:
    return None if len(id_map.distinct(values)[0]) == len(values) else first_repeat(values)


def _check_owners(store: Store, rows: Array, occupied: Array, ids: Array) -> None:
    """Raise unless every id would be left with exactly one row."""
    if (i := coerce.first_true((rows < 0) | (rows >= store.capacity))) is not None:
        raise ValueError(f"row {rows[i]} is outside a vocabulary of {store.capacity:,} rows")
    if (i := _repeat_in(rows)) is not None:
        raise ValueError(f"the change names row {rows[i]} twice")
    given, arriving = rows[occupied], ids[occupied]
    if (i := _repeat_in(arriving)) is not None:
        first = given[np.argmax(arriving == arriving[i])]
        raise ValueError(f"the change gives the rows {first} and {given[i]} to the same id")
    present = store.rows_of(arriving)
    moving = np.flatnonzero((present >= 0) & (present != given))
    if len(moving) and (i := coerce.first_true(~np.isin(present[moving], rows))) is not None:
        raise ValueError(f"the change gives row {given[moving[i]]} to the id that stays in row {present[moving[i]]}")


def checked_edit(store: Store, change: Change, uncounted: Array | None = None) -> Edit:
    """The action for a change from anywhere, such as a damaged file. It also erases the counts of `uncounted` ids."""
    rows = checked_vector(change.rows, "rows", np.int64)
    occupied = checked_vector(change.occupied, "occupied", np.bool_, len(rows)).view(np.uint8) != 0
    ids = checked_vector(change.ids, "ids", np.int64, len(rows))
    text = checked_vector(change.text, "text", np.uint8)
    offsets = checked_vector(change.text_offsets, "text_offsets", np.int64, len(rows) + 1)
    form = _form_after(store, change.form, bool(occupied.any()))
    _check_owners(store, rows, occupied, ids)
    if KINDS[change.form] == "text":
        check_texts(Texts(text, offsets, form == "bytes"), ids, rows, occupied)
        return Edit(store, rows, occupied, ids, text, offsets, form, uncounted)
    if len(text) or offsets.any():
        raise ValueError(f"a change of the form {shown(change.form)} cannot have text")
    return Edit(store, rows, occupied, ids, None, None, form, uncounted)
