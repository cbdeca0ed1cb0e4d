"""Groups an engine's features by processor chain, and words the errors of a chain."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._checks.brevity import shown
from .._checks.errors import blaming
from .._checks.names import a_few, listing
from ..batch import Batch
from ..batch.kinds import Kind
from ..plugins import members
from ..plugins.members import member
from ..plugins.protocols import Processor, label
from ..processors.kernels import ProcessorKernel, SequenceKernel, UnpadKernel
from .feature import Feature, changed, is_accepted, padding_of
from .request import Chain, Stage, hides_unsigned_ids


def place_of(processor: object, feature_names: Collection[str]) -> str:
    """Words for an error's place, such as "processor Hash on feature 'city'"."""
    names, rest = a_few(feature_names)
    return (
        f"processor {label(processor)} on feature{'s' if len(names) > 1 else ''} {', '.join(map(shown, names))}{rest}"
    )


def _blame(processor: object, combining_for: str | None, given: Batch, error: Exception | None, result: object) -> None:
    place = place_of(processor, [combining_for] if combining_for else given.keys)
    if error is not None:
        try:
            with blaming(place):
                raise error
        finally:
            del error  # or this frame and the error's traceback would keep each other, and the tables, alive
    if not isinstance(result, Batch) or result.keys is None:
        raise ValueError(f"{place} returned {type(result).__name__}, not a Batch")
    if result.size != given.size:
        raise ValueError(f"{place} returned {result.size} samples for {given.size}")
    duty = "combine them into one" if combining_for else "keep the keys and their order"
    raise ValueError(f"{place} returned the keys {listing(result.keys)}; it must {duty}")


def _blame_nobody(given: Batch, error: Exception | None, result: object) -> None:
    """Add no blame. The engine's own stages use this, because their errors already name the feature."""


def run_checked(processor: Processor, batch: Batch, combined_key: str | None = None) -> Batch:
    """Run one processor as an engine would."""
    return Stage(processor, partial(_blame, processor, combined_key), combined_key=combined_key).run(batch)


def has_chain(feature: Feature) -> bool:
    return bool(feature.processors) or feature.pooling is None


def after_chains(features: Sequence[Feature]) -> tuple[Feature, ...]:
    """The features as a backend gets them: a chain has already removed its feature's padding."""
    return tuple(changed(feature, padding_id=None) if has_chain(feature) else feature for feature in features)


def check_chains(features: Sequence[Feature]) -> None:
    """Check what the processors say of themselves, and refuse a new chain that can give a row outside its table."""
    checked = set()
    for feature in features:
        for processor in feature.processors:
            if id(processor) not in checked:
                checked.add(id(processor))
                with blaming(place_of(processor, [feature.name])):
                    members.check_members(processor)
        if isinstance(feature.padding_id, str) and not any(
            "text" in (members.kinds_taken(feature.processors, key) or members.KINDS) for key in feature.keys
        ):
            raise ValueError(f"feature {shown(feature.name)}: padding_id is text, but its processors take none")
    faulty = [
        (f, needed)
        for f in features
        if not is_accepted(f) and (needed := members.rows_needed(f.processors) or 0) > f.table.rows
    ]
    if faulty:
        (feature, needed), others = faulty[0], [feature.name for feature, _ in faulty[1:]]
        steps, rest = a_few([f"{processor!r:.200}" for processor in feature.processors])
        raise ValueError(
            f"feature {shown(feature.name)}: {' and '.join(steps)}{rest} can give row {needed - 1}, "
            f"but table {shown(feature.table.name)} has {feature.table.rows} rows, numbered from 0; "
            "size the table with the processor's table_rows"
            + (f"; the features {listing(others)} also reach past their tables" if others else "")
        )


def merged(peers: Sequence[Any]) -> Processor:
    """What their class's `merged` makes of these processors, checked."""
    try:
        processor: Processor = type(peers[0]).merged(list(peers))
    except Exception as error:
        raise ValueError(f"merged, which must be a classmethod that takes a list, raised {error!r:.200}") from error
    if not callable(processor) or isinstance(processor, type):
        raise TypeError(f"merged must return a processor, not {shown(processor)}")
    return processor


def _unknown_counts(processor: Processor, peers: Sequence[Processor], combined_key: str | None, batch: Batch) -> Any:
    """For each feature, how many of its ids the processor's `known_mask` does not know."""
    with blaming(place_of(peers[0], [combined_key] if combined_key else batch.keys)):
        if combined_key is not None:
            return np.count_nonzero(~members.known_mask(processor, batch))
        if not members.is_vocabulary(processor) or hides_unsigned_ids(batch):
            masks = (members.known_mask(peer, batch[key]) for peer, key in zip(peers, batch.keys, strict=True))
            return [np.count_nonzero(~mask) for mask in masks]
        unknown = np.flatnonzero(~members.known_mask(processor, batch))
        return np.diff(np.searchsorted(unknown, batch.offsets[:: batch.size])) if batch.size else 0


def _kind_mask(processor: Processor, key: str) -> int:
    kinds = members.stated_kinds(processor, key) or members.KINDS
    return sum(1 << kind for kind in Kind if kind.public_name in kinds)


def _stage(features: Sequence[Feature], place: int) -> Stage:
    """The stage for the features' processors at this place, which are one object or of one class that merges."""
    peers, first = [feature.processors[place] for feature in features], features[0]
    combined_key = first.name if place == 0 and isinstance(first.key, tuple) else None
    processor = peers[0]
    if members.merges(processor) and combined_key is None:
        with blaming(place_of(processor, [feature.name for feature in features])):
            processor = merged(peers)
    options: dict[str, Any] = {"compiled": isinstance(processor, ProcessorKernel)}
    if not options["compiled"]:  # a kernel checks the kinds and counts unknown ids in its own pass
        takers = [(peers[0], key) for key in first.keys] if combined_key else [(peer, "") for peer in peers]
        if any(member(peer, "takes_kinds") for peer in peers):
            options["kind_masks"] = bytes(_kind_mask(*taker) for taker in takers)
        if member(peers[0], "known_mask"):
            options["count_unknown"] = partial(_unknown_counts, processor, peers, combined_key)
    blame, learns_at = partial(_blame, peers[0], combined_key), place if members.can_learn(peers[0]) else None
    return Stage(processor, blame, peers=peers, combined_key=combined_key, learns_at=learns_at, **options)


def sequence_stage(features: Sequence[Feature], skip_bad_ids: bool) -> Stage:
    return Stage(SequenceKernel([(feature, skip_bad_ids) for feature in features]), _blame_nobody, compiled=True)


def _stages(features: Sequence[Feature], skip_bad_ids: bool) -> list[Stage]:
    stages, paddings = [], list(map(padding_of, features))
    if any(padding is not None for padding in paddings):
        # Padding goes first, or a processor would count it as positions, or map it to a real row.
        stages.append(Stage(UnpadKernel(paddings), _blame_nobody, compiled=True))
    stages += [_stage(features, place) for place in range(len(features[0].processors))]
    if features[0].pooling is None:
        stages.append(sequence_stage(features, skip_bad_ids))
    return stages


def plan_chains(features: Sequence[Feature], shared: Collection[int], skip_bad_ids: bool) -> list[Chain]:
    """A chain for each group of features that is processed in one pass. Those in `shared` have only one sample.

    Features share a pass when, at each place, they have the same processor, or processors of one class that merges.
    """
    groups: dict[object, list[int]] = {}
    for index, feature in enumerate(features):
        if has_chain(feature):
            chain = tuple(type(one) if members.merges(one) else id(one) for one in feature.processors)
            alike = index if isinstance(feature.key, tuple) else (chain, feature.pooling is None, index in shared)
            groups.setdefault(alike, []).append(index)
    return [Chain(indexes, _stages([features[i] for i in indexes], skip_bad_ids)) for indexes in groups.values()]
