"""What arrives at a vocabulary in one call: which ids count as sightings, and the raw form of those that it admits.

Each process has the whole vocabulary. All plan with all processes' ids, and so admit the same ids to the same rows.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._peers import Peers
from ..batch import Batch
from ..batch.jagged import kind_codes
from ..batch.kinds import Kind, reject_kind
from ..batch.raw_ids import PackedTexts, flat_values
from ..processors.known_ids import Texts

_TAKERS = {"id": "a Vocabulary of integers", "text": "a Vocabulary of strings", None: "a Vocabulary"}


def _kind_code(part: Batch) -> int:
    unsigned = Kind.UNSIGNED_IDS if part.ids.dtype == np.uint64 else Kind.SIGNED_IDS
    return unsigned if (codes := kind_codes(part)) is None else codes[0]


def common_kind(parts: Sequence[Batch], settled: str | None) -> str | None:
    """What these batches of one key hold, which must be what the vocabulary does. None if nothing says."""
    first_with = {part.kinds[part.keys[0]]: part for part in reversed(parts) if len(part.ids)}
    for kind, part in first_with.items():
        if kind == "number" or settled not in (None, kind):
            reject_kind(part.keys[0], _kind_code(part), _TAKERS[settled])
    if len(first_with) > 1:
        text, integers = (shown(first_with[kind].keys[0]) for kind in ("text", "id"))
        raise TypeError(f"{text} holds text and {integers} holds integers, but a Vocabulary takes one kind")
    return next(iter(first_with), None)


def as_integers_came(bits: Array, parts: Sequence[Batch]) -> Array:
    """The ids as uint64 if the first with its top bit set, or else the first of all, came in an unsigned part."""
    unsigned = [part.ids for part in parts if _kind_code(part) == Kind.UNSIGNED_IDS]
    if len(bits) and any((ids.view(np.int64) == bits[np.argmax(bits < 0)]).any() for ids in unsigned):
        return bits.view(np.uint64)
    return bits


def _repeats_before(ids: Array) -> Array:
    """For each id, how many times it has already occurred."""
    order, repeats = np.argsort(ids, kind="stable"), np.empty(len(ids), np.int64)
    repeats[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return repeats


def counted_once(sources: Sequence[Hashable], parts: Sequence[Batch]) -> Array:
    """For each id of the parts, end to end, whether it is a sighting.

    Parts from one source hold the same sightings, or what their features' earlier processors left of them. So an id
    counts as often as it occurs in the part that has it most often.
    """
    counted, so_far = list[Array](), dict[Hashable, Array]()
    for source, part in zip(sources, parts, strict=True):
        ids = part.ids.astype(np.int64, copy=False)
        if source not in so_far:
            so_far[source] = ids
            counted.append(np.ones(len(ids), bool))
        elif np.array_equal(ids, so_far[source]):
            counted.append(np.zeros(len(ids), bool))
        else:
            earlier = np.sort(so_far[source])
            further = _repeats_before(ids) >= np.searchsorted(earlier, ids, "right") - np.searchsorted(earlier, ids)
            so_far[source] = np.concatenate([earlier, ids[further]])
            counted.append(further)
    return np.concatenate(counted)


def text_columns(keys: Sequence[str], sources: Sequence[Any], batches: Sequence[Batch]) -> list[Any]:
    """The raw columns of those of these keys that hold text. `batches` are what was read of `sources`."""
    columns = []
    for source, batch in zip(sources, batches, strict=False):
        for key in dict.fromkeys(key for key in keys if batch.kinds.get(key) == "text"):
            if isinstance(source, Batch):
                raise TypeError(
                    f"{shown(key)} holds text, which a Vocabulary stores, but a Batch has only its hashes; "
                    "pass the raw columns. To add weights, then give the Batch to engine.prepare"
                )
            columns.append(source[key])
    return columns


def _packed(parts: Sequence[bytes]) -> tuple[Array, Array]:
    return np.frombuffer(b"".join(parts), np.uint8), np.cumsum([0, *map(len, parts)], dtype=np.int64)


def texts_of(hashes: Array, columns: Sequence[Any], peers: Peers) -> Texts:
    """The text behind each of these distinct hashes, from the raw columns that they came from, in any process."""
    order, found, binary = np.argsort(hashes), dict[int, bytes](), False
    for column in columns:
        if isinstance(packed := flat_values(column, "its column").values, PackedTexts):
            texts = Texts(*packed)
            distinct, firsts = np.unique(texts.hashes(), return_index=True)
            nearest = order[np.searchsorted(hashes, distinct, sorter=order) % len(hashes)]
            matches = hashes[nearest] == distinct
            found |= zip(nearest[matches].tolist(), map(texts.bytes_at, firsts[matches].tolist()), strict=True)
            binary |= texts.binary
    own = [np.array(list(found), np.int64), *_packed(list(found.values())), np.array([binary], np.uint8)]
    for places, data, offsets, (its_binary,) in peers.gather("sharing the text of new ids", own):
        if len(found) < len(hashes):
            found |= zip(
                places.tolist(), (data[start:stop].tobytes() for start, stop in pairwise(offsets)), strict=True
            )
        binary |= bool(its_binary)
    if len(found) < len(hashes):
        raise ValueError("a processor changes the text before the Vocabulary, which so cannot store it")
    return Texts(*_packed([found[place] for place in range(len(hashes))]), binary)
