"""The engine: every feature of a model, looked up in one call."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._checks.names import listing
from .._native.runtime.threads import check_threads
from ..batch import Batch
from ..feature import Feature, tables_of
from ..protocols import Backend
from ..registry import registry
from ..table import Table, storage_of
from .adapting import in_known_formats
from .chains import after_chains, plan_chains, warn_of_missing_rows
from .layout import OutputLayout
from .request import Preparer, Runner


class Engine:
    """Looks up many features at once. One engine may be called from many threads.

    `backend` is a registered name or an instance. An id outside its table raises `IndexError`, or
    with `bad_ids="skip"` is left out and counted in `skipped_ids`. `threads` is the most that one
    call may use; by default, the CPUs that the process is allowed.
    """

    def __init__(
        self,
        features: Iterable[Feature],
        *,
        backend: str | Backend = "cpu",
        bad_ids: str = "raise",
        threads: int | None = None,
    ) -> None:
        self._features = features = tuple(require.ordered(features, "features"))
        self._tables = tables_of(features)
        require.choice(bad_ids, ("raise", "skip"), "bad_ids")
        check_threads(threads)
        self._options: dict[str, Any] = {"backend": backend, "bad_ids": bad_ids, "threads": threads}
        self._layout = OutputLayout.of(features)
        chosen = registry.factory("backend", backend)() if isinstance(backend, str) else backend
        if isinstance(chosen, type) or not hasattr(chosen, "compile"):
            raise TypeError(f"backend must be a name, or an instance with a compile method, not {chosen!r}")
        names, keys = tuple(feature.name for feature in features), tuple(feature.key for feature in features)
        warn_of_missing_rows(features)
        self._preparer = Preparer(names, keys, plan_chains(features))
        self._runner = Runner(
            chosen.compile(tuple(in_known_formats(after_chains(features), chosen)), bad_ids=bad_ids, threads=threads),
            self.width,
            tuple(table.data for table in self._tables.values()),
            tuple(loan for table in self._tables.values() if (loan := storage_of(table).loan)),
        )

    def lookup(self, batch: Batch, *, out: Array | None = None) -> Array:
        """The pooled vectors, side by side in the order of `features`: shape (batch.size, width).

        `out` may be float32, float16 or bfloat16, and may be a block of columns of a wider matrix.
        """
        return self._runner.run(self._preparer.prepare(batch), out)

    def to_arrow(self, pooled: ArrayLike) -> Any:
        """A lookup's result as a `pyarrow.RecordBatch`, with a float32 column `FEATURE_embedding` for each feature."""
        return self._layout.to_arrow(coerce.array(pooled, "pooled"))

    @property
    def features(self) -> tuple[Feature, ...]:
        """The features, in output order."""
        return self._features

    @property
    def tables(self) -> dict[str, Table]:
        """The tables by name."""
        return dict(self._tables)

    @property
    def width(self) -> int:
        """The number of output columns."""
        return self._layout.width

    @property
    def columns(self) -> dict[str, slice]:
        """Each feature's output columns, by name."""
        return dict(self._layout.columns)

    @property
    def skipped_ids(self) -> int:
        """How many bad ids all calls so far have left out."""
        return self._runner.skipped

    def astype(self, format: str | Mapping[str, str], *, optimize: bool = False) -> "Engine":
        """An engine with every table in `format`, or with the tables of `{name: format}` converted."""
        wanted = formats_by_table(format, self._tables)
        tables = self._tables | {name: self._tables[name].astype(to, optimize=optimize) for name, to in wanted.items()}
        features = [replace(feature, table=tables[feature.table.name]) for feature in self._features]
        return Engine(features, **self._options)

    def __repr__(self) -> str:
        features = "".join(f"\n    {feature!r}," for feature in self._features)
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"Engine([{features}\n], {options})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Engine, **self._options), (self._features,)


def formats_by_table(format: str | Mapping[str, str], tables: Mapping[str, object]) -> Mapping[str, str]:
    if not isinstance(format, Mapping):
        return dict.fromkeys(tables, format)
    for name in format:
        if name not in tables:
            raise ValueError(f"there is no table {name!r}; the tables are {listing(tables, near=name)}")
    return format
