"""Finds each feature's keys in a request, by name."""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import NoReturn

from .._checks.brevity import shown
from .._checks.names import listing
from ..batch.jagged import Selection
from .chains import plan_chains
from .feature import Feature
from .request import Chain, Match, processor_swaps

KEPT_MATCHES = 16  # an engine may serve several kinds of request by turns


def reject_missing_key(features: Sequence[Feature], key: str, present: Collection[str]) -> NoReturn:
    name = next(feature.name for feature in features if key in feature.keys)
    raise ValueError(
        f"feature {shown(name)} reads key {shown(key)}, which the batch lacks; it has {listing(present, near=key)}"
    )


def reject_key_in_both(key: str) -> NoReturn:
    raise ValueError(f"the key {shown(key)} is both in the batch and in shared; leave it out of one")


def _chains_after(features: Sequence[Feature], skip_bad_ids: bool, swaps: int) -> list[Chain]:
    """`swaps` is the key of a cache: a merged processor may have copied what its processors held before a swap."""
    return plan_chains(features, (), skip_bad_ids)


class Matcher:
    def __init__(self, features: Sequence[Feature], skip_bad_ids: bool) -> None:
        self._features, self._skip_bad_ids = features, skip_bad_ids
        self._usual_chains = lru_cache(1)(partial(_chains_after, features, skip_bad_ids))
        self._usual_chains(processor_swaps.value)  # so that a faulty processor is refused when the engine is built
        self._matches: dict[object, Match] = {}

    def __call__(self, keys: tuple[str, ...], shared_keys: tuple[str, ...] | None) -> Match:
        wanted = keys, shared_keys, processor_swaps.value
        if (match := self._matches.get(wanted)) is None:
            if len(self._matches) >= KEPT_MATCHES:
                self._matches.clear()
            match = self._matches[wanted] = self._match(*wanted)
        return match

    def _match(self, keys: tuple[str, ...], shared_keys: tuple[str, ...] | None, swaps: int) -> Match:
        features, names = self._features, tuple(feature.name for feature in self._features)
        own = {key: (0, place) for place, key in enumerate(keys)}
        common = {key: (1, place) for place, key in enumerate(shared_keys or ())}
        places = own | common
        for key in (key for feature in features for key in feature.keys):
            if key not in places:
                reject_missing_key(features, key, places)
            if key in own and key in common:
                reject_key_in_both(key)
        shared = {index for index, feature in enumerate(features) if all(key in common for key in feature.keys)}
        chains = plan_chains(features, shared, self._skip_bad_ids) if shared else self._usual_chains(swaps)
        firsts = [places[feature.keys[0]] for feature in features]
        as_given = shared_keys is None and keys == names == tuple(feature.key for feature in features)
        origins, chain_inputs = list(firsts), list[Selection | None]()
        for source, chain in enumerate(chains, 1 if shared_keys is None else 2):
            if isinstance(several := features[chain.members[0]].key, tuple):
                chain_inputs.append(Selection(several, [places[key] for key in several]))
            elif as_given and len(chain.members) == len(features):
                chain_inputs.append(None)
            else:
                chain_inputs.append(
                    Selection(tuple(names[i] for i in chain.members), [firsts[i] for i in chain.members])
                )
            for place, index in enumerate(chain.members):
                origins[index] = source, place
        return Match(
            keys,
            shared_keys,
            chains,
            chain_inputs,
            [chain.members[0] in shared for chain in chains],
            Selection(names, firsts),
            None if as_given and not chains else Selection(names, origins),
            swaps,
        )
