"""A user's list of raw ids, as flat arrays of integers or of packed text."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers
from ..batch import builders, id_map
from ..batch.arrow import exports_arrow
from ..batch.raw_ids import PackedTexts, flat_values
from .builtin import frozen_vector
from .kernels import texts_at


class Texts(NamedTuple):
    """Strings end to end. Text `i` is `data[offsets[i]:offsets[i + 1]]`, in UTF-8 unless they are `binary`."""

    data: Array
    offsets: Array
    binary: bool

    def bytes_at(self, i: int) -> bytes:
        return self.data[self.offsets[i] : self.offsets[i + 1]].tobytes()

    def item(self, i: int) -> str | bytes:
        return self.bytes_at(i) if self.binary else self.bytes_at(i).decode()

    def items(self) -> list[Any]:
        data = self.data.tobytes()
        texts = [data[start:stop] for start, stop in pairwise(self.offsets.tolist())]
        return texts if self.binary else list(map(bytes.decode, texts))

    def hashes(self) -> Array:
        return builders.hash_packed(self.data, self.offsets)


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
    return coerce.first_true(id_map.distinct(np.ascontiguousarray(values, np.int64))[1] != np.arange(len(values)))


def refuse_repeats(ids: RawIds) -> None:
    if (repeat := first_repeat(bits_of(ids))) is not None:
        reject_repeat(ids, repeat)


def form_of(ids: RawIds) -> str:
    if isinstance(ids, Texts):
        return "bytes" if ids.binary else "text"
    return "unsigned" if ids.dtype == np.uint64 else "signed"


def checked_rows(value: Any, count: int) -> Array:
    rows = frozen_vector(as_integers(value, "rows"), "rows")
    if len(rows) != count:
        raise ValueError(f"there are {count} ids, but {len(rows)} rows")
    if (i := coerce.first_true(rows.astype(np.int64, copy=False) < 0)) is not None:
        raise ValueError(f"rows[{i}] is {rows[i]}, which is no row; leave a pruned id out of both arrays")
    return rows.astype(np.int64, copy=False)
