"""The CPU backend, and what other backends share with it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from .._checks import faults, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.names import a_few
from .._native.drivers.descriptors import PooledFeature
from .._native.drivers.lookup import GroupedLookup
from .._native.runtime.arrays import check_out
from .._native.runtime.threads import check_threads
from ..batch import Batch
from ..plugins.protocols import Optimizer, Training, label
from ..tables.formats import FORMATS
from ..tables.table import checked_rows, untyped_storage_of
from .feature import Feature, row_padding, tables_of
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
            owner = f"feature {shown(feature.name)}{chain and ' after '}{chain}, "
            faults.check_ids(
                bags.ids, bags.offsets, table.rows, row_padding(feature), owner, f"table {shown(table.name)}"
            )


def check_arguments(features: Sequence[Feature], bad_ids: str, threads: int | None) -> None:
    require.choice(bad_ids, ("raise", "skip"), "bad_ids")
    check_threads(threads)
    tables_of(features)
    for feature in features:
        if feature.pooling is None:
            raise ValueError(f"feature {shown(feature.name)} is a sequence, which only an Engine can look up")


def _grouped_lookup(features: Sequence[Feature], bad_ids: str, threads: int | None) -> Callable[[Batch, Any], int]:
    columns = output_columns(features)
    descriptors = [
        PooledFeature(untyped_storage_of(f.table).block, str(f.pooling), row_padding(f), columns[f.name].start)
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
        check_arguments(features, bad_ids, threads)
        lookup, width = _grouped_lookup(features, bad_ids, threads), OutputLayout.of(features).width

        def checked(batch: Batch, out: Any) -> int:
            check_out(out, (batch.size, width), None)
            return lookup(batch, out)

        return checked

    def compile_training(
        self,
        features: Sequence[Feature],
        optimizers: Mapping[str, Optimizer],
        *,
        bad_ids: str,
        threads: int | None,
        fixed_rows: Mapping[str, ArrayLike] = {},
        state: Mapping[str, Mapping[str, Array]] = {},
    ) -> Training:
        """The object that trains these features' tables in place. A `Trainer` calls this.

        Args:
            features: As for `compile`. So are `bad_ids` and `threads`.
            optimizers: By table. The other tables stay fixed.
            fixed_rows: By table, the rows that never change.
            state: By table, the optimizer's state to go on with, which is changed in place. Others start afresh.

        Returns:
            An object with `state`, `collect(examples)`, `norm()`, `touched()` and `stage(step, seed)`.

        Raises:
            ValueError: A table to train is quantized, is read-only, or shares memory with another.
        """
        from .cpu_training import CpuTraining  # a server that only looks up should not wait for this

        check_arguments(features, bad_ids, threads)
        tables = tables_of(features)
        rows = {name: checked_rows(tables[name], its, "fixed_rows") for name, its in fixed_rows.items()}
        return CpuTraining(
            features, optimizers, check_batch, bad_ids=bad_ids, threads=threads, fixed_rows=rows, state=state
        )


class TrustingCpuBackend(CpuBackend):
    """What an engine gets for "cpu". The engine checks `out`, and a second check would slow small requests."""

    compile_training = CpuBackend.compile_training

    def compile(self, features: Sequence[Feature], *, bad_ids: str, threads: int | None) -> Callable[[Batch, Any], int]:
        return _grouped_lookup(features, bad_ids, threads)
