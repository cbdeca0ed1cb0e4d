"""The engine: every feature of a model, looked up in one call."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._checks.names import listing
from .._native.runtime.threads import check_threads
from ..batch import Batch
from ..batch.arrow import Frame
from ..plugins.protocols import Backend
from ..plugins.registry import registry
from ..tables.table import Table, storage_of
from .adapting import compile_for
from .chains import warn_of_missing_rows, with_own_learners
from .feature import Feature, changed, tables_of
from .layout import OutputLayout
from .matching import Matcher
from .preparation import LearnerInput, Preparation, Recipe
from .reading import Reader
from .request import Preparer, Runner, same_bags
from .updating import with_update


class Engine:
    """Looks up many features at once. One engine may be called from many threads.

    Args:
        features: In the order of their output columns.
        backend: A registered name, or an instance.
        bad_ids: An id outside its table raises `IndexError`, or with "skip" is left out and counted in
            `skipped_ids`. So is a null inside a list of raw values.
        threads: The most that one call may use; by default, the CPUs that the process is allowed.

    Raises:
        ValueError: Two features, or two different tables, have one name.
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
        self._metadata: dict[str, str] = {}
        self._layout = OutputLayout.of(features)
        chosen = registry.factory("backend", backend)() if isinstance(backend, str) else backend
        if isinstance(chosen, type) or not hasattr(chosen, "compile"):
            raise TypeError(f"backend must be a name, or an instance with a compile method, not {chosen!r}")
        warn_of_missing_rows(features)
        skip = bad_ids == "skip"
        self._recipe, self._reader = Recipe(features, skip), Reader(features, skip)
        self._preparer = Preparer(features, Matcher(features, skip), self._reader, self._recipe.unwrap)
        self._runner = Runner(
            *compile_for(chosen, features, bad_ids, threads),
            tuple(self._layout.columns.values()),
            tuple(table.data for table in self._tables.values()),
            tuple(loan for table in self._tables.values() if (loan := storage_of(table).loan)),
        )

    def lookup(self, batch: Batch | Frame, *, out: Array | None = None, shared: Batch | Frame | None = None) -> Array:
        """Each sample's vectors, side by side in the order of `features`.

        Args:
            batch: A `Batch`, a dict of columns as for `Batch.from_lists`, a pyarrow, Polars or pandas
                table, or the result of `prepare`. Only the keys that features read are looked at.
            out: An array to fill: float32, float16 or bfloat16, and perhaps columns of a wider matrix.
            shared: One sample whose keys count for every sample of `batch`. Its features are processed
                and pooled once.

        Returns:
            `out`, or a new float32 array, of shape (samples, width).

        Raises:
            IndexError: An id is outside its table.
            TypeError: A key holds another kind of value than its feature takes.
            ValueError: A key is missing, or is both in `batch` and in `shared`.

        Example:
            >>> table = ek.Table("items", [[1.0], [2.0], [3.0]])
            >>> engine = ek.Engine([ek.Feature("seen", table), ek.Feature("item", table)])
            >>> engine.lookup({"item": [0, 2]}, shared={"seen": [[1, 2]]}).tolist()
            [[5.0, 1.0], [5.0, 3.0]]
        """
        return self._runner.run(self._preparer, batch, shared, out)

    def prepare(self, batch: Batch | Frame, *, shared: Batch | Frame | None = None) -> Batch:
        """Run the processors, and no more. It reads no table, so it may run ahead on another thread.

        Args:
            batch: As for `lookup`.
            shared: As for `lookup`.

        Returns:
            A batch of rows with a key for each feature. `lookup` and `Trainer.step` take it as it is,
            and an engine with other processors refuses it.

        Example:
            >>> titles = ek.processors.Remap(["Heat", "Alien"])
            >>> engine = ek.Engine([ek.Feature("seen", ek.Table("films", np.eye(2)), processors=[titles])])
            >>> engine.prepare({"seen": [["Alien", "Up"]]})["seen"].ids.tolist()
            [1]
        """
        trace: list[Any] = []
        request = self._preparer.prepare(batch, shared, trace)
        if isinstance(batch, Batch) and batch._preparation is not None:
            return batch
        self._preparer.count(request)
        prepared = same_bags(request.batch)
        prepared._preparation = Preparation(self._recipe, [LearnerInput(*entry) for entry in trace])
        return prepared

    def read(self, columns: Frame, weights: Mapping[str, str] | None = None) -> Batch:
        """The batch that `lookup` would make of raw columns, with weights if you name their columns.

        Args:
            columns: A dict of columns, or a pyarrow, Polars or pandas table.
            weights: `{key: the name of the column with its weights}`.

        Returns:
            A batch with the keys that the features read, and no processor run.
        """
        if isinstance(columns, Batch):
            raise TypeError("read takes a dict of columns or a data frame; this already is a Batch")
        batch, _, skipped_nulls = self._reader(columns, None, weights)
        self._preparer.skipped += skipped_nulls
        return batch

    def stats(self) -> dict[str, dict[str, int]]:
        """What the features have been given, over all calls so far that succeeded.

        Returns:
            `{feature: {"ids": n, "unknown": n}}`: the ids in its key, or its first key, apart from
            padding; and those that a `Remap` did not know. A shared sample counts once.
        """
        counts = zip(self._features, self._preparer.ids.tolist(), self._preparer.unknown.tolist(), strict=True)
        return {feature.name: {"ids": ids, "unknown": unknown} for feature, ids, unknown in counts}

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
        return self._runner.skipped + self._preparer.skipped

    @property
    def metadata(self) -> dict[str, str]:
        """What `save` was given for the file that this engine came from."""
        return dict(self._metadata)

    def astype(self, format: str | Mapping[str, str], *, optimize: bool = False) -> "Engine":
        """An engine whose tables are copies in other formats.

        Args:
            format: One for every table, or `{table name: format}`; the other tables are then shared.
            optimize: As in `prepack`.

        Returns:
            An engine with the same options and metadata, and its own copy of the processors that can learn.
        """
        wanted = formats_by_table(format, self._tables)
        tables = self._tables | {name: self._tables[name].astype(to, optimize=optimize) for name, to in wanted.items()}
        features = [changed(feature, table=tables[feature.table.name]) for feature in self._features]
        return self._successor(features, self._options["backend"])

    def updated(self, feature: str, ids: ArrayLike, vectors: ArrayLike) -> "Engine":
        """A new engine in which some rows of one table are replaced or added. This one does not change.

        It copies that table, and its `Remap` if that grows. The other tables are shared.

        Args:
            feature: The name of a feature.
            ids: Integers or strings, as its key holds them. Those that its `Remap` lacks get new rows at the
                table's end, for every feature that has both that table and that `Remap`.
            vectors: Floats of shape (ids, dim), which are stored in the table's format.

        Returns:
            An engine with the same options and metadata, whose counts start from zero.

        Raises:
            IndexError: An id is outside the table, and there is no `Remap` to add it to.
            TypeError: The ids are of another kind than the feature takes.
            ValueError: Two ids have one row, a vector does not fit the table, or a sharding plan has no room.

        Example:
            >>> titles = ek.processors.Remap(["Heat"])
            >>> engine = ek.Engine([ek.Feature("seen", ek.Table("films", [[1.0]]), processors=[titles])])
            >>> engine.updated("seen", ["Up"], [[2.0]]).lookup({"seen": ["Heat", "Up"]}).tolist()
            [[1.0], [2.0]]
        """
        features, table = with_update(self._features, feature, ids, vectors)
        backend = self._options["backend"]
        if table.rows != self._tables[table.name].rows and hasattr(backend, "grown"):
            backend = backend.grown(table.spec)
        return self._successor(features, backend)

    def _successor(self, features: Sequence[Feature], backend: str | Backend) -> "Engine":
        options: dict[str, Any] = self._options | {"backend": backend}
        engine = Engine(with_own_learners(features), **options)
        engine._metadata = self._metadata
        if Recipe(features, options["bad_ids"] == "skip").equals(self._recipe):  # its learners are only copies
            engine._recipe.token = self._recipe.token
        return engine

    def __repr__(self) -> str:
        features = "".join(f"\n    {feature!r}," for feature in self._features)
        options = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"Engine([{features}\n], {options})"

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"token": self._recipe.token, "metadata": self._metadata}
        return partial(Engine, **self._options), (self._features,), state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._metadata = state["metadata"]
        self._recipe.token = state["token"]  # so that a copy in a worker process can prepare batches for this one


def options_of(engine: Engine) -> Mapping[str, Any]:
    """The keyword arguments that it was built with."""
    return engine._options


def with_metadata(new_engine: Engine, metadata: Mapping[str, str]) -> Engine:
    new_engine._metadata = dict(metadata)
    return new_engine


def prepare_for_step(engine: Engine, batch: object, shared: object) -> tuple[Batch, list[LearnerInput] | None]:
    """What a lookup pooled, and what its learners were given. The lookup has already counted it."""
    trace: list[Any] = []
    bags = engine._preparer.prepare(batch, shared, trace).batch
    if isinstance(batch, Batch) and batch._preparation is not None:
        return bags, batch._preparation.learner_inputs
    return bags, [LearnerInput(*entry) for entry in trace]


def formats_by_table(format: str | Mapping[str, str], tables: Mapping[str, object]) -> Mapping[str, str]:
    if not isinstance(format, Mapping):
        return dict.fromkeys(tables, format)
    for name in format:
        if name not in tables:
            raise ValueError(f"there is no table {name!r}; the tables are {listing(tables, near=name)}")
    return format
