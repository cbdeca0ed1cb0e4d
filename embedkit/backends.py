"""The CPU backend, and what other backends share with it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ._checks import faults
from ._checks.names import a_few
from ._native.drivers.descriptors import PooledFeature
from ._native.drivers.lookup import GroupedLookup
from .batch import Batch
from .engine.layout import OutputLayout
from .feature import Feature
from .formats import FORMATS
from .protocols import Backend, hookimpl, label
from .table import storage_of

__all__ = ["check_batch", "output_columns"]


def output_columns(features: Sequence[Feature]) -> dict[str, slice]:
    """The columns of `out` that a backend must fill for each feature, by name."""
    return OutputLayout.of(features).columns


def check_batch(features: Sequence[Feature], batch: Batch, bad_ids: str = "raise") -> None:
    """Raise what the CPU backend would for this batch, if anything.

    It is slow. A backend calls it once its own kernel has noticed a bad id or offset.
    """
    for feature in features:
        bags, table = batch[feature.name], feature.table  # the copy checks the offsets again
        if bad_ids == "raise":
            labels, rest = a_few([label(processor) for processor in feature.processors])
            chain = " and ".join(labels) + rest
            owner = f"feature {feature.name!r}{chain and ' after '}{chain}, "
            faults.check_ids(bags.ids, bags.offsets, table.rows, feature.padding_id, owner, f"table {table.name!r}")


class CpuBackend:
    """One native call for each batch."""

    formats = FORMATS

    def compile(self, features: Sequence[Feature], *, bad_ids: str, threads: int | None) -> Callable[[Batch, Any], int]:
        columns = output_columns(features)
        descriptors = [
            PooledFeature(storage_of(f.table).block, str(f.pooling), f.padding_id, columns[f.name].start)
            for f in features
        ]
        return GroupedLookup(descriptors, bad_ids == "skip", threads, partial(check_batch, features, bad_ids=bad_ids))


def is_cpu_backend(backend: object) -> bool:
    """Whether an engine with this `backend` reads its tables where they lie, and so sees changes to them."""
    return backend == "cpu" or type(backend) is CpuBackend


@hookimpl
def embedkit_backends() -> dict[str, Callable[[], Backend]]:
    return {"cpu": CpuBackend}
