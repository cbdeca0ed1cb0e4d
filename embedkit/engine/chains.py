"""Groups an engine's features by processor chain, and words the errors of a chain."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from .._checks.errors import blaming, warn
from .._checks.names import a_few, listing
from ..batch import Batch
from ..feature import Feature
from ..processors.builtin import largest_id_after
from ..processors.kernels import UnpadKernel
from ..protocols import KernelPart, Mergeable, Processor, label
from .request import Chain, Stage


def _blame(name: str, given: Batch, error: Exception | None, result: object) -> None:
    keys, rest = a_few(given.keys)
    shown = ", ".join(map(repr, keys)) + rest
    place = f"processor {name} on feature{'s' if len(given.keys) > 1 else ''} {shown}"
    if error is not None:
        with blaming(place):
            raise error
    if not isinstance(result, Batch):
        raise ValueError(f"{place} returned {type(result).__name__}, not a Batch")
    if result.keys != given.keys:
        raise ValueError(f"{place} returned the keys {listing(result.keys)}; it must keep the keys and their order")
    raise ValueError(f"{place} returned {result.size} samples for {given.size}")


def run_checked(processor: Processor, batch: Batch) -> Batch:
    """Run one processor as an engine would."""
    return Stage(processor, partial(_blame, label(processor))).run(batch)


def _kernel_part(processor: Processor) -> KernelPart | None:
    return processor.__kernel_part__() if isinstance(processor, Mergeable) else None


def _merged(peers: Sequence[Processor]) -> Processor:
    """One processor that applies the k-th of `peers` to key k. They have one kernel, or are one object."""
    parts = [part for peer in peers if (part := _kernel_part(peer))]
    return parts[0].kernel([part.options for part in parts]) if parts else peers[0]


def after_chains(features: Sequence[Feature]) -> tuple[Feature, ...]:
    """The features as a backend gets them: a chain has already removed its feature's padding."""
    return tuple(replace(feature, padding_id=None) if feature.processors else feature for feature in features)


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


def plan_chains(features: Sequence[Feature]) -> list[Chain]:
    """A chain for each group of features that is processed in one pass.

    Features share a pass when they share their processors. Built-ins need only be of the same
    class, because their kernels take options for each key.
    """
    groups: dict[tuple[object, ...], list[int]] = {}
    for index, feature in enumerate(features):
        if feature.processors:
            chain = tuple(part.kernel if (part := _kernel_part(one)) else id(one) for one in feature.processors)
            groups.setdefault(chain, []).append(index)
    chains = []
    for members in groups.values():
        stages: list[Stage] = []
        paddings = [features[index].padding_id for index in members]
        if any(padding is not None for padding in paddings):
            # First, or a processor would count padding as positions, or map it to a real row.
            stages.append(Stage(UnpadKernel(paddings), partial(_blame, "padding_id")))
        for peers in zip(*(features[index].processors for index in members), strict=True):
            stages.append(Stage(_merged(peers), partial(_blame, label(peers[0]))))
        chains.append(Chain(members, stages))
    return chains
