"""The raw ids that a `Remap` knows, their rows, and the hash table between them.

All of it is flat arrays, so that a model file can hold it and many processes can map one copy.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers
from .._native.runtime.forks import cached_property
from ..batch import builders, id_map
from ..batch.arrow import exports_arrow
from ..batch.raw_ids import PackedTexts, flat_values
from .builtin import frozen_vector
from .kernels import texts_at

FULLEST = 2 / 3  # a hash table starts half full, so only one addition in many has to build it again


class Texts(NamedTuple):
    """Strings end to end. Text `i` is `data[offsets[i]:offsets[i + 1]]`, in UTF-8 unless they are `binary`."""

    data: Array
    offsets: Array
    binary: bool

    def bytes_at(self, i: int) -> bytes:
        return self.data[self.offsets[i] : self.offsets[i + 1]].tobytes()

    def item(self, i: int) -> str | bytes:
        return self.bytes_at(i) if self.binary else self.bytes_at(i).decode()

    def hashes(self) -> Array:
        return builders.hash_packed(self.data, self.offsets, np.arange(len(self.offsets) - 1))


RawIds = Array | Texts


def _frozen_texts(data: Array, offsets: Array, binary: bool) -> Texts:
    data.flags.writeable = offsets.flags.writeable = False
    return Texts(data, offsets, binary)


def _from_sequence(items: Sequence[Any], what: str) -> RawIds:
    """Python's own integers or strings need no reader of bags, which would be slow on a range or on NumPy's scalars."""
    if not isinstance(items[0], str | bytes):
        return frozen_vector(as_integers(items, what), what)
    packed = builders.pack_texts(tuple(items))
    if isinstance(packed, int):
        raise TypeError(f"{what}[{packed}] is {shown(items[packed])}, which is not valid text, as {what}[0] is")
    return _frozen_texts(*packed, binary=not all(issubclass(kind, str) for kind in set(map(type, items))))


def raw_ids(value: Any, what: str) -> RawIds:
    """A private copy of a user's integers or strings, read by the rules by which `lookup` reads a column."""
    if not isinstance(value, Collection) and hasattr(value, "__array__") and not exports_arrow(value):
        value = coerce.array(value, what)
    if isinstance(value, str | bytes | Mapping) or not (isinstance(value, Collection) or exports_arrow(value)):
        raise TypeError(f"{what} must be a list of integers or of strings, not {type(value).__name__}")
    if len(shape := getattr(value, "shape", (0,))) != 1:
        raise ValueError(f"{what} must be 1-D, not of shape {tuple(shape)}")
    if isinstance(value, Sequence) and len(value) and isinstance(value[0], int | np.integer | str | bytes):
        return _from_sequence(value, what)
    values, lengths, nulls_in_lists = flat_values(value, what)
    if (place := coerce.first_true(lengths != 1)) is not None:
        found = f"a list of {lengths[place]} ids" if lengths[place] else "None, NaN or an empty list"
        raise ValueError(f"{what}[{place}] is {found}; each must be one integer or string")
    if nulls_in_lists:
        raise ValueError(f"{what} holds lists with missing values; each item must be one integer or string")
    return _frozen_texts(*values) if isinstance(values, PackedTexts) else frozen_vector(values, what)


def picked(ids: RawIds, places: Array) -> RawIds:
    """A read-only copy of the ids at these places."""
    if not isinstance(ids, Texts):
        return frozen_vector(ids[places], "ids")
    return _frozen_texts(*texts_at(ids.data, ids.offsets, np.ascontiguousarray(places, np.int64)), ids.binary)


def count_of(ids: RawIds) -> int:
    return len(ids.offsets) - 1 if isinstance(ids, Texts) else len(ids)


def bits_of(ids: RawIds) -> Array:
    """The ids as a batch holds them, in int64."""
    return ids.hashes() if isinstance(ids, Texts) else ids.astype(np.int64, copy=False)


def item_of(ids: RawIds, i: int) -> object:
    return ids.item(i) if isinstance(ids, Texts) else int(ids[i])


def _joined(ids: RawIds, more: RawIds, places: Array) -> RawIds:
    """`ids`, followed by the items of `more` at `places`. Both hold the same kind, unless `ids` is empty."""
    if not isinstance(more, Texts):
        joined = more[places] if isinstance(ids, Texts) else coerce.join_integers([ids, more[places]], "the Remap")
        joined.flags.writeable = False
        return joined
    if not isinstance(ids, Texts):
        ids = Texts(more.data[:0], more.offsets[:1], more.binary)
    try:
        added = raw_ids([more._replace(binary=ids.binary).item(place) for place in places], "ids")
    except UnicodeDecodeError as error:
        raise ValueError(f"{shown(error.object)} is not utf-8, so it cannot join a Remap of strings") from None
    assert isinstance(added, Texts)
    data = np.concatenate([ids.data, added.data])
    offsets = np.concatenate([ids.offsets, added.offsets[1:] + len(ids.data)])
    return _frozen_texts(data, offsets, ids.binary)


def reject_repeat(ids: RawIds, repeat: int) -> None:
    """Raise for `ids[repeat]`, which has the same 64 bits as an earlier id."""
    bits = bits_of(ids)
    first = int(np.argmax(bits == bits[repeat]))
    earlier, later = item_of(ids, first), item_of(ids, repeat)
    if earlier == later:
        raise ValueError(f"ids[{repeat}] repeats {shown(later)}, which is also ids[{first}]")
    raise ValueError(
        f"ids[{first}], {shown(earlier)}, and ids[{repeat}], {shown(later)}, have the same hash; rename one"
    )


def first_repeat(values: Array) -> int | None:
    """The position of the first value that equals an earlier one."""
    repeats = np.ones(len(values), bool)
    repeats[np.unique(values, return_index=True)[1]] = False
    return coerce.first_true(repeats)


def refuse_repeats(ids: RawIds) -> None:
    if (repeat := first_repeat(bits_of(ids))) is not None:
        reject_repeat(ids, repeat)


def checked_rows(value: Any, count: int) -> Array:
    rows = frozen_vector(as_integers(value, "rows"), "rows")
    if len(rows) != count:
        raise ValueError(f"there are {count} ids, but {len(rows)} rows")
    if (i := coerce.first_true(rows.astype(np.int64, copy=False) < 0)) is not None:
        raise ValueError(f"rows[{i}] is {rows[i]}, which is no row; leave a pruned id out of both arrays")
    return rows


def _stored_vector(array: Any, what: str, *dtypes: type) -> Array:
    if (
        not isinstance(array, np.ndarray)
        or array.ndim != 1
        or array.dtype not in dtypes
        or not (array.flags.c_contiguous and array.flags.aligned)
    ):
        raise ValueError(f"{what} must be a contiguous 1-D array of {' or '.join(np.dtype(t).name for t in dtypes)}")
    return array


def stored_texts(text: Any, offsets: Any, binary: bool) -> Texts:
    offsets = _stored_vector(offsets, "text_offsets", np.int64)
    if not len(offsets):
        raise ValueError("text_offsets is empty")
    return Texts(_stored_vector(text, "text", np.uint8), offsets, bool(binary))


@dataclass(frozen=True, eq=False)
class KnownIds:
    ids: RawIds
    rows: Array | None  # None if id `i` has row `i`
    table: id_map.IdMap
    largest_row: int

    @classmethod
    def build(cls, ids: RawIds, rows: Any) -> Self:
        count = count_of(ids)
        rows = None if rows is None else checked_rows(rows, count)
        table, targets = id_map.empty(count), None if rows is None else rows.astype(np.int64, copy=False)
        if (repeat := table.add(bits_of(ids), targets)) is not None:
            reject_repeat(ids, repeat)
        table.slots.flags.writeable = False
        return cls(ids, rows, table, count - 1 if targets is None else int(targets.max(initial=-1)))

    @classmethod
    def stored(cls, ids: RawIds, rows: Any, slots: Any, largest_row: Any) -> Self:
        """From a model file's arrays, in constant time. Only their shapes are checked, which keeps lookups safe."""
        integers = np.int32, np.int64, np.uint64
        ids = ids if isinstance(ids, Texts) else _stored_vector(ids, "ids", *integers)
        if rows is not None and len(_stored_vector(rows, "rows", *integers)) != count_of(ids):
            raise ValueError(f"there are {count_of(ids)} ids, but {len(rows)} rows")
        if len(_stored_vector(largest_row, "largest_row", np.int64)) != 1:
            raise ValueError("largest_row must be one number")
        table = id_map.IdMap(slots)
        if len(slots) <= count_of(ids):
            raise ValueError(f"there are {count_of(ids)} ids, but only {len(slots)} slots")
        return cls(ids, rows, table, int(largest_row[0]))

    def _refuse_namesakes(self, texts: Texts, rows: Array) -> None:
        """Raise if a text found its row only by having the hash of another."""
        assert isinstance(self.ids, Texts)
        places = np.flatnonzero(rows >= 0)
        owners = rows[places] if self.rows is None else np.flatnonzero(np.isin(self.rows, rows[places]))
        known = set(map(self.ids.bytes_at, owners.tolist()))
        for place in places.tolist():
            if texts.bytes_at(place) not in known:
                other = self.ids.item(int(np.argmax(self.ids.hashes() == texts.hashes()[place])))
                raise ValueError(f"ids[{place}], {shown(texts.item(place))}, has the same hash as {shown(other)}")

    def including(self, ids: RawIds, wanted_rows: Array) -> Self:
        """A copy that gives each missing id its wanted row, or `self` if none is missing. `ids` must be distinct."""
        bits = bits_of(ids)
        found = self.table.rows_of(bits)
        if isinstance(ids, Texts) and (found >= 0).any():
            self._refuse_namesakes(ids, found)
        if not len(new := np.flatnonzero(found < 0)):
            return self
        count, new_rows, joined = count_of(self.ids), wanted_rows[new], _joined(self.ids, ids, new)
        rows = None
        if self.rows is not None or not np.array_equal(new_rows, count + np.arange(len(new))):
            rows = np.concatenate([np.arange(count) if self.rows is None else self.rows, new_rows], dtype=np.int64)
            rows.flags.writeable = False
        if count + len(new) > FULLEST * len(self.table.slots):
            return self.build(joined, rows)
        table = self.table.copy()
        table.add(bits[new], new_rows)
        table.slots.flags.writeable = False
        return type(self)(joined, rows, table, max(self.largest_row, int(new_rows.max())))

    @property
    def kind(self) -> str | None:
        """What a key must hold; None while there are no ids."""
        return None if not count_of(self.ids) else "text" if isinstance(self.ids, Texts) else "id"

    @cached_property
    def _by_row(self) -> tuple[Array, Array]:
        """The rows in rising order, and for each the position of its id in `ids`."""
        assert self.rows is not None
        order = np.argsort(self.rows, kind="stable")
        return self.rows[order].astype(np.int64), order

    def places_of(self, rows: Array) -> Array:
        """For each row, the position in `ids` of the first id that has it, or -1."""
        if self.rows is None or not len(self.rows):
            return np.where((rows >= 0) & (rows < count_of(self.ids)), rows, -1)
        known, places = self._by_row
        found = np.minimum(np.searchsorted(known, rows), len(known) - 1)
        return np.where(known[found] == rows, places[found], -1)
