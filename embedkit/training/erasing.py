"""`Trainer.forget` and `Trainer.expire`."""

from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing
from ..batch import Batch
from ..batch.jagged import renamed, with_keys_from
from ..engine.chains import run_checked
from ..engine.change import Change
from ..engine.feature import Feature
from ..engine.live import Live, map_place
from ..engine.model import Model
from ..plugins.members import is_vocabulary, known_ids, member
from .admitting import free


def _key_named(model: Model, name: str) -> str:
    keys = dict.fromkeys(key for feature in model.features for key in feature.keys)
    if isinstance(name, str) and name in model.places:
        return model.feature(name).keys[0]
    if not isinstance(name, str) or name not in keys:
        raise ValueError(f"there is no key or feature {shown(name)}; there are {listing(keys, near=name)}")
    return name


def _as_they_arrive(feature: Feature, key: str, ids: Batch) -> Batch | None:
    """What the feature's id map gets for these ids, or None if it holds something else, such as crossed ids."""
    *earlier, mapping = feature.processors[: (map_place(feature) or 0) + 1]
    batch = renamed(ids, (feature.name,), [0])
    if isinstance(feature.key, tuple):  # a processor such as a time decay passes one key's ids on, whatever the others
        zeros = ids.replace(ids=np.zeros(len(ids.ids), np.int64))
        blank = renamed(zeros, feature.key, [0] * len(feature.key))
        keys = with_keys_from(blank, [renamed(ids, (key,), [0])])
        batch = run_checked(earlier.pop(0), keys, feature.name)
        if not np.array_equal(batch.ids, ids.ids):
            return None
    for processor in earlier:
        if not member(processor, "keeps_ids"):
            # An unknown id must not be taken for the one that stands in for it.
            batch = run_checked(
                processor, batch.keep(known_ids(processor, batch)) if is_vocabulary(processor) else batch
            )
    known_ids(mapping, batch)  # refuses the wrong kind
    return batch


def stage_forget(name: str, ids: Any, change: Change) -> int:
    model, key = change.model, _key_named(change.model, name)
    if isinstance(ids, str | bytes):
        raise TypeError(f"ids must be a list, such as [{shown(ids)}]")
    given = Batch.from_lists({key: list(ids) if isinstance(ids, Set) else ids})
    given, found = given.replace(offsets=np.arange(len(given.ids) + 1)), dict[str, tuple[Live, list[Array]]]()
    for feature in model.features:
        live = model.live.get(feature.name)
        if live and key in feature.keys and (batch := _as_they_arrive(feature, key, given)) is not None:
            found.setdefault(live.name, (live, []))[1].append(batch.ids.astype(np.int64))
    if not found:
        raise ValueError(f"no Vocabulary or Remap holds the ids of the key {shown(key)}")
    freed = 0
    for live, parts in found.values():
        bits = np.concatenate([its for (its,) in model.peers.gather(live.name, [np.concatenate(parts)])])
        freed += free(change, live, live.entries.stage_forgetting(bits))
    return freed


def stage_expire(before: float, vocabularies: Sequence[Live], change: Change) -> int:
    freed = 0
    for live in vocabularies:
        with blaming(f"the Vocabulary of feature {shown(live.features[0])}"):
            freed += free(change, live, live.admissions.stage_expiry(before))
    return freed
