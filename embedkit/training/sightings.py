"""What a vocabulary learns from one call: the ids that arrive on every rank, and the text of those that it admits.

Each rank has the whole vocabulary. All plan with all ranks' ids, and so admit the same ids to the same rows.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from .._checks.coerce import Array
from .._system.ranks import Ranks
from ..batch import Batch, builders
from ..batch.jagged import kind_codes
from ..batch.raw_ids import PackedTexts, flat_values
from ..processors.known_ids import Texts


def from_all_ranks(ranks: Ranks, parts: Mapping[str, Batch]) -> list[list[Batch]]:
    """For each feature's batch of one key, the batches of all ranks. Their keys name the rank, for error messages."""
    arrays: list[Array | None] = []
    for part in parts.values():
        kinds = kind_codes(part)
        arrays += [part.ids, part.offsets, None if kinds is None else np.frombuffer(kinds, np.uint8)]
    gathered, results = ranks.gather(f"sharing the ids of {list(parts)}", arrays), []
    for index, part in enumerate(parts.values()):
        batches = []
        for rank, its in enumerate(gathered):
            ids, offsets, codes = its[3 * index : 3 * index + 3]
            batch = Batch(
                [f"{part.keys[0]} on rank {rank}"], ids, offsets, part.weights if rank == ranks.rank else None
            )
            batches.append(builders.with_kinds(batch, None if codes is None else codes.tobytes()))
        results.append(batches)
    return results


def _repeats_before(ids: Array) -> Array:
    """For each id, how many times it has already occurred."""
    order, repeats = np.argsort(ids, kind="stable"), np.empty(len(ids), np.int64)
    repeats[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return repeats


def counted_once(sources: Sequence[Hashable], parts: Sequence[Batch]) -> list[bool | Array]:
    """For each part, whether its ids are sightings: all, none, or each on its own.

    Parts from one source hold the same sightings, or what their features' earlier processors left of them. So an id
    counts as often as it occurs in the part that has it most often.
    """
    counted, so_far = list[bool | Array](), dict[Hashable, Array]()
    for source, part in zip(sources, parts, strict=True):
        ids = part.ids.astype(np.int64, copy=False)
        if source not in so_far:
            so_far[source] = ids
            counted.append(True)
        elif np.array_equal(ids, so_far[source]):
            counted.append(False)
        else:
            earlier = np.sort(so_far[source])
            further = _repeats_before(ids) >= np.searchsorted(earlier, ids, "right") - np.searchsorted(earlier, ids)
            so_far[source] = np.concatenate([earlier, ids[further]])
            counted.append(further)
    return counted


def _packed(parts: Sequence[bytes]) -> tuple[Array, Array]:
    return np.frombuffer(b"".join(parts), np.uint8), np.cumsum([0, *map(len, parts)], dtype=np.int64)


def texts_of(hashes: Array, columns: Sequence[Any], ranks: Ranks | None) -> Texts:
    """The text behind each of these distinct hashes, from the raw columns that they came from, on any rank."""
    order, found, binary = np.argsort(hashes), dict[int, bytes](), False
    for column in columns:
        if isinstance(packed := flat_values(column, "its column").values, PackedTexts):
            texts = Texts(*packed)
            distinct, firsts = np.unique(texts.hashes(), return_index=True)
            nearest = order[np.searchsorted(hashes, distinct, sorter=order) % len(hashes)]
            matches = hashes[nearest] == distinct
            found |= zip(nearest[matches].tolist(), map(texts.bytes_at, firsts[matches].tolist()), strict=True)
            binary |= texts.binary
    if ranks is not None:
        own = [np.array(list(found), np.int64), *_packed(list(found.values())), np.array([binary], np.uint8)]
        for places, data, offsets, (its_binary,) in ranks.gather("sharing the text of new ids", own):
            found |= zip(
                places.tolist(), (data[start:stop].tobytes() for start, stop in pairwise(offsets)), strict=True
            )
            binary |= bool(its_binary)
    if len(found) < len(hashes):
        raise ValueError("a processor changes the text before the Vocabulary, which so cannot store it")
    return Texts(*_packed([found[place] for place in range(len(hashes))]), binary)
