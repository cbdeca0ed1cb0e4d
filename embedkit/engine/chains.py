"""Groups an engine's features by processor chain, and words the errors of a chain."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from .._checks.errors import blaming, warn
from .._checks.names import a_few, listing
from ..batch import Batch
from ..plugins.protocols import KernelPart, Mergeable, Processor, label
from ..processors.builtin import largest_id_after
from ..processors.kernels import SequenceKernel, UnpadKernel
from .feature import Feature, changed
from .request import Chain, Stage


def _blame(name: str, combining_for: str | None, given: Batch, error: Exception | None, result: object) -> None:
    keys, rest = a_few([combining_for] if combining_for else given.keys)
    place = f"processor {name} on feature{'s' if len(keys) > 1 else ''} {', '.join(map(repr, keys))}{rest}"
    if error is not None:
        with blaming(place):
            raise error
    if not isinstance(result, Batch) or result.keys is None:
        raise ValueError(f"{place} returned {type(result).__name__}, not a Batch")
    if result.size != given.size:
        raise ValueError(f"{place} returned {result.size} samples for {given.size}")
    duty = "combine them into one" if combining_for else "keep the keys and their order"
    raise ValueError(f"{place} returned the keys {listing(result.keys)}; it must {duty}")


def _blame_nobody(given: Batch, error: Exception | None, result: object) -> None:
    """For the engine's own stages, whose errors already name their feature."""


def run_checked(processor: Processor, batch: Batch, combined_key: str | None = None) -> Batch:
    """Run one processor as an engine would."""
    return Stage(processor, partial(_blame, label(processor), combined_key), combined_key=combined_key).run(batch)


def can_learn(processor: Processor) -> bool:
    return hasattr(processor, "parameters") and hasattr(processor, "backward")


def with_own_learners(features: Sequence[Feature]) -> list[Feature]:
    """With a copy of each processor that can learn, so that training one engine does not change another."""
    copies: dict[int, Any] = {}
    return [
        changed(feature, processors=tuple(deepcopy(p, copies) if can_learn(p) else p for p in feature.processors))
        for feature in features
    ]


def _has_chain(feature: Feature) -> bool:
    return bool(feature.processors) or feature.pooling is None


def _kernel_part(processor: Processor) -> KernelPart | None:
    return processor.__kernel_part__() if isinstance(processor, Mergeable) else None


def _merged(peers: Sequence[Processor]) -> Processor:
    """One processor that applies the k-th of `peers` to key k. They have one kernel, or are one object."""
    parts = [part for peer in peers if (part := _kernel_part(peer))]
    return parts[0].kernel([part.options for part in parts]) if parts else peers[0]


def after_chains(features: Sequence[Feature]) -> tuple[Feature, ...]:
    """The features as a backend gets them: a chain has already removed its feature's padding."""
    return tuple(changed(feature, padding_id=None) if _has_chain(feature) else feature for feature in features)


def warn_of_missing_rows(features: Sequence[Feature]) -> None:
    """Warn of chains that can give an id outside their table, which might otherwise first show in production."""
    faulty = [
        (feature, largest)
        for feature in features
        if (largest := largest_id_after(feature.processors)) is not None and largest >= feature.table.rows
    ]
    if faulty:
        (feature, largest), others = faulty[0], [feature.name for feature, _ in faulty[1:]]
        steps, rest = a_few([repr(processor) for processor in feature.processors])
        warn(
            f"feature {feature.name!r}: {' and '.join(steps)}{rest} can give row {largest}, "
            f"but table {feature.table.name!r} has {feature.table.rows} rows, numbered from 0"
            + (f"; the features {listing(others)} also reach past their tables" if others else "")
        )


def _stages(features: Sequence[Feature], skip_bad_ids: bool) -> list[Stage]:
    stages, first = [], features[0]
    paddings = [feature.padding_id for feature in features]
    if any(padding is not None for padding in paddings):
        # First, or a processor would count padding as positions, or map it to a real row.
        stages.append(Stage(UnpadKernel(paddings), _blame_nobody, native=True))
    for place, peers in enumerate(zip(*(feature.processors for feature in features), strict=True)):
        combined_key = first.name if place == 0 and isinstance(first.key, tuple) else None
        blame, native = partial(_blame, label(peers[0]), combined_key), _kernel_part(peers[0]) is not None
        learns_at = place if can_learn(peers[0]) else None
        stages.append(Stage(_merged(peers), blame, combined_key=combined_key, learns_at=learns_at, native=native))
    if first.pooling is None:
        stages.append(Stage(SequenceKernel([(f, skip_bad_ids) for f in features]), _blame_nobody, native=True))
    return stages


def plan_chains(features: Sequence[Feature], shared: Collection[int], skip_bad_ids: bool) -> list[Chain]:
    """A chain for each group of features that is processed in one pass. Those in `shared` have only one sample.

    Features share a pass when they share their processors. Built-ins need only be of the same
    class, because their kernels take options for each key.
    """
    groups: dict[object, list[int]] = {}
    for index, feature in enumerate(features):
        if _has_chain(feature):
            chain = tuple(part.kernel if (part := _kernel_part(one)) else id(one) for one in feature.processors)
            alike = index if isinstance(feature.key, tuple) else (chain, feature.pooling is None, index in shared)
            groups.setdefault(alike, []).append(index)
    return [Chain(members, _stages([features[i] for i in members], skip_bad_ids)) for members in groups.values()]
