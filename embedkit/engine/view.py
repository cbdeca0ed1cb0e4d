"""The path of a request through some of a model's features: reading, preparing and looking up."""

from collections.abc import Mapping, Sequence
from functools import partial
from operator import is_
from typing import Any, NamedTuple

from .._checks.names import listing
from .._peers import peers_of
from .._system.files import OpenFile, file_under
from ..plugins.members import can_train
from ..plugins.protocols import Backend
from ..tables.table import Storage, source_of, untyped_storage_of
from .adapting import compile_for
from .feature import Feature, tables_of
from .layout import OutputLayout
from .learning import Reweighter
from .live import Live, require_fresh, stamps_of
from .matching import Matcher
from .preparation import Preparation, PreparedBatch, Recipe
from .reading import Reader
from .request import Binding, Counts, Gate, Preparer, Request, Runner


class Context(NamedTuple):
    """What all the views of one model share."""

    backend: Backend
    bad_ids: str
    threads: int | None
    recipe: Recipe
    counts: Counts
    gate: Gate
    places: Mapping[str, int]  # of each feature, in the model and in `counts`
    live: Mapping[str, Live]


def _accepted(context: Context, reweighter: Reweighter, names: tuple[str, ...], batch: PreparedBatch) -> PreparedBatch:
    if not context.recipe.agrees_with(batch.preparation.recipe, batch.keys):
        raise ValueError("this batch was prepared by an engine with other features or processors; prepare it again")
    if batch.keys != names:
        raise ValueError(
            f"a prepared batch needs a key for each feature, {listing(names)}, but this one has "
            f"{listing(batch.keys)}; look it up in the selection that prepared it"
        )
    require_fresh(context.live, context.recipe, batch)
    return reweighter.up_to_date(batch)


def _mapped_files(features: Sequence[Feature], live: Mapping[str, Live]) -> set[OpenFile]:
    files = {its.file for feature in features if isinstance(its := source_of(feature.table), Storage)}
    for store in (its.entries.store for its in live.values()):
        files |= {file_under(array) for array in (store.id_map.slots, store.text) if array is not None}
    return set(filter(None, files))


class Intake:
    """The first half of the path, which reads no table: from raw columns to a prepared batch."""

    def __init__(self, features: tuple[Feature, ...], context: Context) -> None:
        skip = context.bad_ids == "skip"
        self.names, self._context = tuple(feature.name for feature in features), context
        self.live = {name: context.live[name] for name in self.names if name in context.live}
        self.reader, self._reweighter = Reader(features, skip), Reweighter(features, skip, context.recipe)
        # These functions must not refer to `self`: a cycle would keep the tables alive until a garbage collection.
        self.accept = accept = partial(_accepted, context, self._reweighter, self.names)
        places, matcher = [context.places[name] for name in self.names], Matcher(features, skip)
        self.preparer = Preparer(
            features,
            places,
            context.counts,
            matcher,
            self.reader,
            PreparedBatch,
            lambda batch: accept(batch).plain,
            _mapped_files(features, self.live),
        )

    def process(
        self, request: Request, *, owning: bool = True, stamps: Mapping[str, Any] | None = None
    ) -> PreparedBatch:
        """Without `owning`, the result may view the caller's ids. `stamps` are the id maps', if a change is staged."""
        trace: list[Any] = []
        moment = self._context.recipe.moment()
        stamps = stamps_of(self.live) if stamps is None else stamps
        self.preparer.process(request, trace)
        inputs = self._reweighter.inputs_in(trace, self.names)
        preparation = Preparation(self._context.recipe, inputs, moment, (stamps,) if stamps else ())
        return preparation.mark(request.batch.take(slice(None)) if owning else request.batch)

    def prepare(self, batch: object, shared: object, *, counted: bool = True, owning: bool = True) -> PreparedBatch:
        """`counted` adds the request to the model's counts."""
        if isinstance(batch, PreparedBatch) and shared is None:
            return self.accept(batch)
        request = self.preparer.receive(batch, shared)
        prepared = self._context.gate.read(partial(self.process, request, owning=owning))
        if counted:
            self.preparer.count(request)
        return prepared


def _bind(features: Sequence[Feature], context: Context, earlier: Binding | None) -> Binding:
    """Only a backend that can train reads tables where they lie. Any other keeps the rows that it was given."""
    backend, tables = context.backend, tables_of(features).values()
    if earlier is not None and (not can_train(backend) or all(map(is_, map(source_of, tables), earlier.sources))):
        return earlier
    held = [untyped_storage_of(table) for table in tables] if peers_of(backend).whole_tables else []
    sources = tuple(map(source_of, tables))  # before compiling, in case a table moves meanwhile
    compiled = compile_for(backend, features, context.bad_ids, context.threads)
    return Binding(*compiled, tuple(its.data for its in held), tuple(its.loan for its in held if its.loan), sources)


class View:
    """An engine is a model and one of these."""

    def __init__(self, features: Sequence[Feature], context: Context) -> None:
        self.features, self.tables = tuple(features), tables_of(features)
        self.names, self.layout = tuple(feature.name for feature in features), OutputLayout.of(features)
        self.intake, columns = Intake(self.features, context), tuple(self.layout.columns.values())
        bind, peers = partial(_bind, self.features, context), peers_of(context.backend)
        self.runner = Runner(self.intake.preparer, context.gate, bind, columns, peers.size == 1)
        self.lookup = peers.as_operation("lookup", self.runner.run)
