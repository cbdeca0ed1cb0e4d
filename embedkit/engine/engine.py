"""The engine: every feature of a model, looked up in one call."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from operator import length_hint
from typing import Any

from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.names import listing
from .._native.drivers.backward import run_together
from .._peers import peers_of
from .._system.files import StrPath
from ..batch import Batch
from ..batch.arrow import Frame
from ..batch.builders import owning
from ..plugins.protocols import Backend
from ..search import Recommendations
from ..tables.formats import layout_of
from ..tables.memory import own_copy
from ..tables.table import Table
from . import recommending
from .applying import apply_delta
from .assigning import stage_assign
from .copies import LastPart, catching_up, copy_of
from .feature import Feature, changed
from .filters import Filter, filter_of
from .model import Model, Options
from .versions import Version, VersionCell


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
        with peers_of(backend).operation("Engine"):
            self._model = Model(tuple(require.ordered(features, "features")), Options(backend, bad_ids, threads))
            self._view = self._model.view(tuple(self._model.places))
        self._whole: Engine | None = None  # the engine that this one was selected from

    @classmethod
    def _of(cls, model: Model, names: tuple[str, ...] | None = None, whole: "Engine | None" = None) -> "Engine":
        engine = Engine.__new__(Engine)  # not `cls`, since a subclass may need its own __init__
        vars(engine).update(_model=model, _view=model.view(names or tuple(model.places)), _whole=whole)
        return engine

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
        return self._view.lookup(batch, shared, out)

    def prepare(self, batch: Batch | Frame, *, shared: Batch | Frame | None = None) -> Batch:
        """Run the processors, and no more. It reads no table, so it may run ahead on another thread.

        Args:
            batch: As for `lookup`.
            shared: As for `lookup`.

        Returns:
            A batch of rows with a key for each feature, and with its own copy of the ids. `lookup` and `Trainer.step`
            take it as it is, and an engine with other processors refuses it.

        Example:
            >>> titles = ek.processors.Remap(["Heat", "Alien"])
            >>> engine = ek.Engine([ek.Feature("seen", ek.Table("films", np.eye(2)), processors=[titles])])
            >>> engine.prepare({"seen": [["Alien", "Up"]]})["seen"].ids.tolist()
            [1]
        """
        return self._view.intake.prepare(batch, shared)

    def select(self, *names: str) -> "Engine":
        """A view with only these features, in this order. It reads only their keys.

        It is the same model: it sees this engine's training at once, and adds to this engine's `stats`. A trainer of
        this engine takes the batches that it prepares.

        Raises:
            ValueError: A name is not among the features, or is repeated.

        Example:
            >>> table = ek.Table("t", [[1.0], [2.0]])
            >>> engine = ek.Engine([ek.Feature("user", table), ek.Feature("item", table)])
            >>> engine.select("item").lookup({"item": [1]}).tolist()
            [[2.0]]
        """
        self._require_features(names, "select")
        return self._of(self._model, names, self._whole or self)

    def _require_features(self, names: Sequence[str], what: str) -> None:
        if not names:
            raise ValueError(f"{what} needs the name of at least one feature")
        for name in names:
            self._require_feature(name)
        if len(set(names)) < len(names):
            raise ValueError(f"{what} was given a feature twice, in {listing(names)}")

    def _require_feature(self, name: object) -> None:
        if not isinstance(name, str) or name not in self._view.layout.columns:
            raise ValueError(f"there is no feature {shown(name)}; there are {listing(self._view.names, near=name)}")

    def top_k(
        self, feature: str, queries: ArrayLike, k: int, *, metric: str = "dot", exclude: Any = None, allow: Any = None
    ) -> tuple[Any, Array]:
        """The `k` ids that score highest against each query, by an exact search of a feature's table.

        It never returns a padding row, a row that stands in for unknown ids, or a row that has no id. A query of
        zeros, as an unknown id gives, gets nothing under dot and cosine.

        Args:
            feature: The name of a feature. One without processors gives rows.
            queries: As for `ek.top_k`. So are `k` and `metric`.
            exclude: A bag of raw ids for each query: lists, sets, a column, a one-key `Batch`, or the ids of an earlier
                result. One 1-D query may have a flat list. A `Filter` may stand for one bag, or for all. Unknown ids
                are ignored.
            allow: The only ids that may be returned: one list or `Filter` for all queries, or one of either for each.

        Returns:
            The raw ids as a masked array, in which the places left over are masked, and their float32 scores. Both
            have the shape (queries, k), or (k,) for a 1-D query. Under the mask lies None, or an integer that is no id.

        Raises:
            TypeError: A filter holds another kind of id than the feature takes.
            ValueError: The feature's ids cannot be recovered, as behind `Hash`, or `ek.top_k` refuses an argument.

        Example:
            >>> titles = ek.processors.Remap(["Heat", "Alien", "Up"])
            >>> engine = ek.Engine([ek.Feature("film", ek.Table("films", [[3.0], [1.0], [2.0]]), processors=[titles])])
            >>> engine.top_k("film", [[1.0]], 3, exclude=[["Heat"]])[0].tolist()
            [['Up', 'Alien', None]]
        """
        self._require_feature(feature)
        return recommending.top_k(self._model, feature, queries, k, metric, exclude, allow)

    def recommend(
        self,
        columns: Batch | Frame,
        k: int = 10,
        *,
        query: str | Iterable[str],
        items: str,
        metric: str = "dot",
        exclude: Any = None,
        allow: Any = None,
    ) -> Recommendations:
        """The `k` best items for each sample: a lookup and a `top_k`, both at one version of the model.

        A sample of which the model knows nothing gets no items, and the source "none".

        Args:
            columns: As for `lookup`, with the keys of the `query` features.
            k: The most items for each sample.
            query: The name of the feature whose vector is the query, or several whose vectors are summed.
            items: The name of the feature whose table is searched, and whose raw ids are returned.
            metric: As for `top_k`. So are `exclude` and `allow`.

        Raises:
            TypeError: A column or a filter holds another kind of id than its feature takes.
            ValueError: A query feature has another width than the items, a `Filter` is of another model or feature,
                or there is not one bag or filter for each sample.

        Example:
            >>> titles = ek.processors.Remap(["Heat", "Alien", "Up"])
            >>> engine = ek.Engine([ek.Feature("film", ek.Table("films", [[3.0], [1.0], [2.0]]), processors=[titles])])
            >>> seen = [["Heat"], ["Jaws"]]
            >>> engine.recommend({"film": seen}, query="film", items="film", exclude=seen).tolist()
            [['Up', 'Alien'], []]
        """
        names = (query,) if isinstance(query, str) else tuple(require.ordered(query, "query"))
        self._require_features(names, "query")
        self._require_feature(items)
        return recommending.recommend(self._model, columns, k, names, items, metric, exclude, allow)

    def index(self, feature: str) -> None:
        """From now on, search this feature's table through an index that follows every change. Results stay the same.

        The table's `data` becomes read-only, and no other engine may change it. A copy, a pickle or a file of the
        engine has no index. Calling this again sorts the rows afresh, which helps once their lengths have changed much.

        Raises:
            ValueError: The table lies in a PyTorch tensor, or is spread over ranks.
        """
        self._require_feature(feature)
        self._model.index(self._model.feature(feature).table)

    def filter(self, feature: str, ids: Any) -> Filter:
        """These raw ids as a `Filter` for searches of this feature, which need not look them up every time.

        Args:
            feature: The name of the feature that will be searched.
            ids: A list, a set or a column. One that is unknown counts from when the model gets it.

        Raises:
            TypeError: The ids are of another kind than the feature takes.
        """
        self._require_feature(feature)
        made = filter_of(items := self._model.items(feature), ids)
        self._model.gate.read(lambda: made.__rows__(items, items.candidates()))
        return made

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
        batch, _, skipped_nulls = self._view.intake.reader(columns, None, require.weight_columns(weights))
        self._model.counts.add_skipped(skipped_nulls)
        return owning(batch)

    def stats(self) -> dict[str, dict[str, int]]:
        """What the features have been given, over all calls so far that succeeded.

        Returns:
            `{feature: {"ids": n, "unknown": n}}`: the ids in its key, or its first key, apart from
            padding; and those that a vocabulary, such as a `Remap`, did not know. A shared sample counts once.
            A feature with a `Vocabulary` also has that one's counts of ids that were `"admitted"`, and of those that
            were `"evicted"`, expired or forgotten.
        """
        ids, unknown, places = self._model.counts.ids.tolist(), self._model.counts.unknown.tolist(), self._model.places
        stats = {name: {"ids": ids[places[name]], "unknown": unknown[places[name]]} for name in self._view.names}
        for name, live in self._view.intake.live.items():
            if live.is_vocabulary:
                stats[name] |= {"admitted": live.entries.history.admitted, "evicted": live.entries.history.evicted}
        return stats

    def to_arrow(self, pooled: ArrayLike) -> Any:
        """A lookup's result as a `pyarrow.RecordBatch`, with a float32 column `FEATURE_embedding` for each feature."""
        return self._view.layout.to_arrow(coerce.array(pooled, "pooled"))

    @property
    def features(self) -> tuple[Feature, ...]:
        """The features, in output order."""
        return self._view.features

    @property
    def tables(self) -> dict[str, Table]:
        """The tables by name."""
        return dict(self._view.tables)

    @property
    def width(self) -> int:
        """The number of output columns."""
        return self._view.layout.width

    @property
    def columns(self) -> dict[str, slice]:
        """Each feature's output columns, by name."""
        return dict(self._view.layout.columns)

    @property
    def skipped_ids(self) -> int:
        """How many bad ids all calls so far have left out."""
        return self._model.counts.skipped

    @property
    def metadata(self) -> dict[str, str]:
        """What `save` was given for the file that this engine came from."""
        return dict(self._model.metadata)

    @property
    def version(self) -> str:
        """An opaque name for the model as it is now. Training changes it, and `save`, `load` and `astype` keep it."""
        return str(self._model.version.settle())

    def apply(self, path: StrPath) -> bool:
        """Bring the model up to date from a file that `Trainer.save_delta` wrote, in place, while other threads serve.

        Each `lookup` and `top_k` sees all of the delta or none of it. A mapped file is never written to.

        Returns:
            Whether anything changed: False for a delta that is already in.

        Raises:
            ValueError: The delta is damaged, is for another model, or follows one that is missing; or the backend
                keeps its own copy of the tables. Nothing has changed then.
        """
        return apply_delta(self._model, path)

    def astype(self, format: str | Mapping[str, str], *, optimize: bool = False) -> "Engine":
        """A copy of the engine, with tables in other formats. It shares no writable memory with this one.

        Args:
            format: One for every table, or `{table name: format}`; the other tables then keep theirs.
            optimize: As in `prepack`.

        Returns:
            An engine with the same options, metadata and version, and its own copy of each processor with a state.
        """
        wanted = formats_by_table(format, self.tables)

        def converted(table: Table) -> Table:
            return table.astype(wanted[table.name], optimize=optimize) if table.name in wanted else own_copy(table)

        return self._of(copy_of(self._model, self.features, converted))

    def updated(self, feature: str, ids: ArrayLike, vectors: ArrayLike) -> "Engine":
        """A copy of the engine in which some ids have other vectors. This one does not change.

        It is a copy and a `Trainer.assign`, which costs far less alone.

        Args:
            feature: As for `Trainer.assign`. So are `ids` and `vectors`.

        Returns:
            An engine with the same options and metadata, whose counts start from zero.

        Raises:
            IndexError: An id is outside the table, and there is no `Remap` or `Vocabulary` to add it to.
            TypeError: The ids are of another kind than the feature takes.
            ValueError: Two ids have one row, a vector does not fit the table, or a sharding plan has no room.

        Example:
            >>> titles = ek.processors.Remap(["Heat"])
            >>> engine = ek.Engine([ek.Feature("seen", ek.Table("films", [[1.0]]), processors=[titles])])
            >>> engine.updated("seen", ["Up"], [[2.0]]).lookup({"seen": ["Heat", "Up"]}).tolist()
            [[1.0], [2.0]]
        """
        self._require_feature(feature)
        model, spare_rows = self._model, length_hint(ids)
        draft = copy_of(model, self.features, partial(own_copy, spare_rows=spare_rows), Options())
        draft.change(partial(stage_assign, feature, ids, vectors))
        backend = model.options.backend
        for name, table in draft.tables.items():
            if table.rows != model.tables[name].rows and hasattr(backend, "grown"):
                backend = backend.grown(table.spec)
        updated = Model(draft.features, model.options._replace(backend=backend))
        updated.metadata, updated.records = draft.metadata, draft.records
        if all(table.rows == model.tables[name].rows for name, table in draft.tables.items()):
            updated.recipe.token = model.recipe.token
        return self._of(updated)

    def __repr__(self) -> str:
        features = "".join(f"\n    {feature!r}," for feature in self.features)
        options = ", ".join(f"{name}={value!r}" for name, value in self._model.options._asdict().items())
        return f"Engine([{features}\n], {options})"

    def __reduce__(self) -> tuple[Any, ...]:
        if self._whole is not None:
            return Engine.select, (self._whole, *self._view.names)
        model = self._model
        state = {"token": model.recipe.token, "metadata": model.metadata}
        return _unpickled, (model.features, model.options._asdict(), LastPart(model)), state

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        if shared := state.get("shares"):  # release 0.2.0 let engines that were pickled together share tables
            tables = {name: own_copy(table) if name in shared else table for name, table in self.tables.items()}
            features = [changed(feature, table=tables[feature.table.name]) for feature in self.features]
            Engine.__init__(self, features, **self._model.options._asdict())
        model = self._model
        model.metadata = state["metadata"]
        model.recipe.token = state["token"]  # so that a copy in a worker process can prepare batches for this one
        if "version" in state:
            model.version = VersionCell(Version(state["version"]))


def _unpickled(features: Sequence[Feature], options: Mapping[str, Any], last_part: Mapping[str, Any]) -> Engine:
    run_together(catching_up(features, last_part.get("features", features)))
    engine = Engine(features, **options)
    model_of(engine).records = last_part.get("records", {})
    if "version" in last_part:
        model_of(engine).version = VersionCell(Version(last_part["version"]))
    return engine


def model_of(engine: Engine) -> Model:
    """The owner of an engine's state. This and `engine_of` are the only ways between the two for other layers."""
    return engine._model  # noqa: SLF001


def engine_of(model: Model) -> Engine:
    return Engine._of(model)  # noqa: SLF001


def require_wide_enough(table: Table, format: str, advice: str) -> None:
    """Raise unless the table's width suits a format that was requested for all tables.

    The error ends with `advice`, which says how to request a format for each table separately.
    """
    layout = layout_of(format)
    try:
        layout.row_bytes(table.dim)
    except ValueError as error:
        raise ValueError(f"table {shown(table.name)}: {error}; {advice}") from None


def formats_by_table(format: str | Mapping[str, str], tables: Mapping[str, Table]) -> Mapping[str, str]:
    if not isinstance(format, Mapping):
        for table in tables.values():
            require_wide_enough(table, format, f"name the tables to convert, as in {{TABLE: {shown(format)}, ...}}")
        return dict.fromkeys(tables, format)
    return require.table_names(format, tables)
