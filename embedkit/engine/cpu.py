"""The CPU backend, and what other backends share with it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._checks import faults, require
from .._checks.names import a_few
from .._native.drivers.descriptors import PooledFeature
from .._native.drivers.lookup import GroupedLookup
from .._native.runtime.arrays import check_out
from .._native.runtime.threads import check_threads
from ..batch import Batch
from ..plugins.protocols import label
from ..tables.formats import FORMATS
from ..tables.table import storage_of
from .feature import Feature, tables_of
from .layout import OutputLayout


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


class TrustingCpuBackend:
    """For an engine, which has checked `out` already. A Python frame would show in a small request's time."""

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


class CpuBackend:
    """The backend named "cpu", which makes one native call for each batch. Another backend can hand work on to it.

    Example:
        >>> seen = ek.Feature("seen", ek.Table("items", [[1.0], [2.0]]))
        >>> engine = ek.Engine([seen], backend=ek.backends.CpuBackend())
        >>> engine.lookup({"seen": [[0, 1]]}).tolist()
        [[3.0]]
    """

    formats = FORMATS

    def compile(self, features: Sequence[Feature], *, bad_ids: str, threads: int | None) -> Callable[[Batch, Any], int]:
        """The function that looks these features up.

        Args:
            features: Those that a backend's own `compile` is given. Their processors are not run.
            bad_ids: "raise" or "skip".
            threads: The most that one call may use, or None for the default.

        Returns:
            `lookup(batch, out)`, which checks the ids, fills `out` and returns how many bad ids it skipped.

        Raises:
            ValueError: A feature is a sequence. An engine hands its backend those as pooled features.
        """
        require.choice(bad_ids, ("raise", "skip"), "bad_ids")
        check_threads(threads)
        tables_of(features)
        for feature in features:
            if feature.pooling is None:
                raise ValueError(f"feature {feature.name!r} is a sequence, which only an Engine can look up")
        lookup, width = (
            TrustingCpuBackend().compile(features, bad_ids=bad_ids, threads=threads),
            OutputLayout.of(features).width,
        )

        def checked(batch: Batch, out: Any) -> int:
            check_out(out, (batch.size, width), None)
            return lookup(batch, out)

        return checked
