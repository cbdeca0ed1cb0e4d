"""The path of a request through some of a model's features: reading, preparing and looking up."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing
from .._system.ranks import Ranks, ranks_of
from ..plugins.protocols import Backend
from ..tables.table import storage_of
from .adapting import compile_for
from .feature import Feature, tables_of
from .layout import OutputLayout
from .learning import Reweighter
from .live import Live, require_fresh, stamps_of
from .matching import Matcher
from .preparation import Preparation, PreparedBatch, Recipe
from .reading import Reader
from .recommending import Recommender
from .request import Counts, Gate, Preparer, Request, Runner


class CollectiveRunner(Runner):
    """Lets the other ranks know when reading or processing a request fails here."""

    def __init__(self, ranks: Ranks, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks

    def run(self, batch: object, shared: object, out: object) -> Array:
        with self._ranks.operation("lookup"):
            return super().run(batch, shared, out)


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
    if batch.preparation.stamps:
        require_fresh(context.live, batch)
    return reweighter.up_to_date(batch)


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
            features, places, context.counts, matcher, self.reader, PreparedBatch, lambda batch: accept(batch).plain
        )

    def process(self, request: Request, *, owning: bool = True) -> PreparedBatch:
        """Without `owning`, the result may view the caller's ids."""
        trace, moment, stamps = list[Any](), self._reweighter.moment(), (stamps_of(self.live),) if self.live else ()
        self.preparer.process(request, trace)
        preparation = Preparation(self._context.recipe, self._reweighter.inputs_in(trace, self.names), moment, stamps)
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


class View:
    """An engine is a model and one of these. Only the model makes and rebinds them."""

    def __init__(self, features: Sequence[Feature], context: Context) -> None:
        self.names, self.layout = tuple(feature.name for feature in features), OutputLayout.of(features)
        self._context = context
        self._bind(tuple(features))

    def _bind(self, features: tuple[Feature, ...]) -> None:
        context, tables = self._context, tables_of(features)
        intake = Intake(features, context)
        ranks = ranks_of(context.backend)
        held = list(tables.values()) if ranks is None else []
        self.runner: Runner = (Runner if ranks is None else partial(CollectiveRunner, ranks))(
            intake.preparer,
            context.gate,
            *compile_for(context.backend, features, context.bad_ids, context.threads),
            tuple(self.layout.columns.values()),
            tuple(table.data for table in held),
            tuple(loan for table in held if (loan := storage_of(table).loan)),
        )
        self.features, self.tables, self.intake = features, tables, intake
        self._recommenders: dict[str, Recommender] = {}

    def rebind(self, features: Sequence[Feature]) -> None:
        """Move to the same features over other tables. Lookups that are under way finish on the new tables."""
        retired = self.runner
        self._bind(tuple(features))
        retired.successor = self.runner

    def recommender(self, name: str) -> Recommender:
        recommenders = self._recommenders  # read before `features`, so that a rebind cannot leave an old table cached
        if name not in recommenders:
            with blaming(f"feature {name!r}"):
                recommenders[name] = Recommender(self.features[self.names.index(name)], self._context.threads)
        return recommenders[name]
