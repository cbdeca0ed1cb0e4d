"""Some of an id map's entries as arrays, and the checks that they must pass before they are put into a map."""

from typing import Any, NamedTuple, Self

import numpy as np

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .id_store import Store
from .known_ids import RawIds, Texts, bits_of, first_repeat, form_of

KINDS = {"": None, "signed": "id", "unsigned": "id", "text": "text", "bytes": "text"}  # of each form
_HOLDINGS = {"signed": "integers", "unsigned": "integers", "text": "strings", "bytes": "bytes"}


class Listing(NamedTuple):
    """What the entries at some distinct places hold. A free entry has the id 0, and no text."""

    places: Array  # int64
    occupied: Array  # bool
    ids: Array  # int64: the bits of an integer, or the hash of a text
    rows: Array  # int64
    text: Array  # uint8; empty for integers
    text_offsets: Array  # int64, one more than the places
    form: str  # "signed", "unsigned", "text" or "bytes"; or "" if it has no id

    @classmethod
    def freeing(cls, places: Array, rows: Array) -> Self:
        count = len(places)
        no_text = np.empty(0, np.uint8), np.zeros(count + 1, np.int64)
        return cls(places, np.zeros(count, bool), np.zeros(count, np.int64), rows, *no_text, "")

    @classmethod
    def giving(cls, places: Array, ids: RawIds, rows: Array) -> Self:
        listing = cls.freeing(places, rows)._replace(occupied=np.ones(len(places), bool), ids=bits_of(ids))
        if isinstance(ids, Texts):
            listing = listing._replace(text=ids.data, text_offsets=ids.offsets.astype(np.int64, copy=False))
        return listing._replace(form=form_of(ids) if len(places) else "")

    def raw_ids(self) -> RawIds:
        if KINDS[self.form] == "text":
            return Texts(self.text, self.text_offsets, self.form == "bytes")
        return self.ids.view(np.uint64 if self.form == "unsigned" else np.int64)


def checked_vector(array: Any, what: str, dtype: type, size: int | None = None) -> Array:
    if not isinstance(array, np.ndarray) or array.dtype != dtype:
        raise TypeError(f"{what} must be an array of {np.dtype(dtype)}, not {getattr(array, 'dtype', type(array))}")
    if array.ndim != 1 or size not in (None, len(array)):
        raise ValueError(f"{what} must have the shape ({'n' if size is None else size},), not {array.shape}")
    return np.require(array, requirements=["C", "A"])


def require_utf8(texts: Texts) -> None:
    try:
        str(texts.data.data, "utf-8")
        filled = np.flatnonzero(np.diff(texts.offsets))
        begins_mid_character = texts.data[texts.offsets[filled]] & 0xC0 == 0x80
        bad = None if (i := coerce.first_true(begins_mid_character)) is None else int(filled[i])
    except UnicodeDecodeError as error:
        bad = int(np.searchsorted(texts.offsets, error.start, "right")) - 1
    if bad is not None:
        raise ValueError(f"{shown(texts.bytes_at(bad))} is not utf-8, so it cannot join ids that are strings")


def _check_texts(listing: Listing, texts: Texts) -> None:
    """Raise unless each occupied entry's text is valid and has its id for a hash, and no free entry has text."""
    lengths = np.diff(texts.offsets)
    if texts.offsets[0] != 0 or texts.offsets[-1] != len(texts.data) or texts.offsets.min() < 0 or (lengths < 0).any():
        raise ValueError(f"text_offsets must rise from 0 to {len(texts.data)}, the size of the text")
    if (i := coerce.first_true(np.where(listing.occupied, texts.hashes() != listing.ids, lengths > 0))) is not None:
        raise ValueError(f"the text of row {listing.rows[i]}, {shown(texts.bytes_at(i))}, does not match its id")
    if not texts.binary:
        require_utf8(texts)


def _check_owners(listing: Listing, store: Store) -> None:
    """Raise unless the store would have no gap, and every id would be left with exactly one entry."""
    places, occupied = listing.places, listing.occupied
    if (i := first_repeat(places)) is not None:
        raise ValueError(f"it names entry {places[i]} twice")
    if (i := coerce.first_true((places < 0) | (places >= store.size + np.sum(places >= store.size)))) is not None:
        raise ValueError(f"entry {places[i]} is outside a vocabulary of {store.size:,} entries")
    given, arriving = listing.rows[occupied], listing.ids[occupied]
    if (i := first_repeat(arriving)) is not None:
        raise ValueError(f"it gives the rows {given[np.argmax(arriving == arriving[i])]} and {given[i]} to the same id")
    present = store.rows_of(arriving)
    if len(known := np.flatnonzero(present >= 0)):
        was_occupied, old_ids, *_ = store.read(places[places < store.size])
        if (i := coerce.first_true(~np.isin(arriving[known], old_ids[was_occupied]))) is not None:
            raise ValueError(f"it gives row {given[known[i]]} to the id that stays in row {present[known[i]]}")


def checked_listing(listing: Listing, store: Store) -> Listing:
    """A listing from anywhere, such as a damaged file, with the form that the store will have."""
    places = checked_vector(listing.places, "places", np.int64)
    listing = Listing(
        places,
        checked_vector(listing.occupied, "occupied", np.bool_, len(places)).view(np.uint8) != 0,
        checked_vector(listing.ids, "ids", np.int64, len(places)),
        checked_vector(listing.rows, "rows", np.int64, len(places)),
        checked_vector(listing.text, "text", np.uint8),
        checked_vector(listing.text_offsets, "text_offsets", np.int64, len(places) + 1),
        form := require.choice(listing.form, KINDS, "form"),
    )
    if not form and listing.occupied.any():
        raise ValueError("entries that have ids must have a form")
    if form and store.form and _HOLDINGS[form] != _HOLDINGS[store.form]:
        raise TypeError(f"a vocabulary of {_HOLDINGS[store.form]} cannot take {_HOLDINGS[form]}")
    _check_owners(listing, store)
    if isinstance(texts := listing.raw_ids(), Texts):
        _check_texts(listing, texts)
    elif len(listing.text) or listing.text_offsets.any():
        raise ValueError(f"entries of the form {shown(form)} cannot have text")
    return listing._replace(form=form or store.form)
