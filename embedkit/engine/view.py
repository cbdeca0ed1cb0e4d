"""The path of a request through some of a model's features: reading, preparing and looking up."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from .._checks.names import listing
from ..batch import Batch
from ..plugins.protocols import Backend
from ..tables.table import storage_of
from .adapting import compile_for
from .feature import Feature, tables_of
from .layout import OutputLayout
from .learning import Reweighter
from .matching import Matcher
from .preparation import Preparation, PreparedBatch, Recipe
from .reading import Reader
from .._checks.errors import blaming
from .recommending import Recommender
from .request import Counts, Preparer, Runner


class Context(NamedTuple):
    """What all the views of one model share."""

    backend: Backend
    bad_ids: str
    threads: int | None
    recipe: Recipe
    counts: Counts
    places: dict[str, int]  # of each feature, in the model and in `counts`


def _accepted(recipe: Recipe, reweighter: Reweighter, names: tuple[str, ...], prepared: PreparedBatch) -> PreparedBatch:
    if not recipe.agrees_with(prepared.preparation.recipe, prepared.keys):
        raise ValueError("this batch was prepared by an engine with other features or processors; prepare it again")
    if prepared.keys != names:
        raise ValueError(
            f"a prepared batch needs a key for each feature, {listing(names)}, but this one has "
            f"{listing(prepared.keys)}; look it up in the selection that prepared it"
        )
    return reweighter.up_to_date(prepared)


class View:
    """An engine is a model and one of these. Only the model makes and rebinds them."""

    def __init__(self, features: Sequence[Feature], context: Context) -> None:
        self.names, self.layout = tuple(feature.name for feature in features), OutputLayout.of(features)
        self._context = context
        self._bind(tuple(features))

    def _bind(self, features: tuple[Feature, ...]) -> None:
        backend, bad_ids, threads, recipe, counts, places = self._context
        skip, tables = bad_ids == "skip", tables_of(features)
        reader, reweighter = Reader(features, skip), Reweighter(features, skip, recipe)
        # These functions must not refer to the view: a cycle would keep the tables alive until a garbage collection.
        accept = partial(_accepted, recipe, reweighter, self.names)
        preparer = Preparer(
            features,
            [places[name] for name in self.names],
            counts,
            Matcher(features, skip),
            reader,
            PreparedBatch,
            lambda prepared: accept(prepared).plain,
        )
        self.runner = Runner(
            preparer,
            *compile_for(backend, features, bad_ids, threads),
            tuple(self.layout.columns.values()),
            tuple(table.data for table in tables.values()),
            tuple(loan for table in tables.values() if (loan := storage_of(table).loan)),
        )
        self.features, self.tables, self.reader = features, tables, reader
        self._recommenders: dict[str, Recommender] = {}
        self._reweighter, self._accept = reweighter, accept

    def rebind(self, features: Sequence[Feature]) -> None:
        """Move to the same features over other tables. Lookups that are under way finish on the new tables."""
        retired = self.runner
        self._bind(tuple(features))
        retired.successor = self.runner

    def recommender(self, name: str) -> Recommender:
        if (recommender := self._recommenders.get(name)) is None:
            with blaming(f"feature {name!r}"):
                feature = self.features[self.names.index(name)]
                recommender = self._recommenders[name] = Recommender(feature, self._context.threads)
        return recommender

    def prepare(self, batch: object, shared: object, *, counted: bool = True, owning: bool = True) -> PreparedBatch:
        """`counted` adds the request to the model's counts. Without `owning`, the result may view the caller's ids."""
        preparer, trace, moment = self.runner.preparer, list[Any](), self._reweighter.moment()
        if isinstance(batch, PreparedBatch) and shared is None:
            return self._accept(batch)
        request = preparer.prepare(batch, shared, trace)
        bags: Batch = request.batch.take(slice(None)) if owning else request.batch
        inputs = self._reweighter.inputs_in(trace, self.names)
        if counted:
            preparer.count(request)
        return Preparation(self._context.recipe, inputs, moment).mark(bags)
