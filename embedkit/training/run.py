"""One training run: the optimizers, their state, the gradients that wait, and the step. Start at `_stage_step`."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import is_, setitem
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._checks import faults, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.threads import fork_depth
from ..batch import Batch
from ..batch.frames import rereadable
from ..engine.adapting import as_backend_features
from ..engine.chains import after_chains, place_of
from ..engine.change import Change
from ..engine.cpu import check_batch
from ..engine.cpu_training import LARGEST_SUM
from ..engine.feature import changed
from ..engine.live import each_once, require_fresh
from ..engine.model import Model
from ..engine.preparation import PreparedBatch
from ..engine.request import has_bad_ids, processor_swaps, table_moves
from ..ops.gradients import as_gradient, require_finite
from ..plugins.members import can_train, member
from ..plugins.optimizing import optimizer_fact, require_optimizer
from ..plugins.protocols import Example, Optimizer, Training
from ..processors.admissions import STEP_CLOCK
from ..tables.memory import for_training
from ..tables.random_rows import check_std
from ..tables.table import Table, checked_rows, hints_of, source_of
from .admitting import Call, require_admissible
from .examples import ExampleMaker
from .learners import Learners
from .preparing import Preparer, changes_in_prepare
from .row_states import RowStates, State

T = TypeVar("T")
KEPT_SELECTIONS = 64


class Settings(NamedTuple):
    """`Trainer`'s arguments."""

    optimizer: Optimizer | Mapping[str, Optimizer] | None
    processors: Optimizer | None = None
    fixed_rows: Mapping[str, Any] = {}
    init: float = 0.01


class Observation(NamedTuple):
    """A batch that was looked up, and the gradient of the result."""

    batch: PreparedBatch
    grad: Array


def _optimizers_by_table(optimizer: Any, tables: Mapping[str, Table]) -> dict[str, Optimizer]:
    if optimizer is None:
        return {}
    if isinstance(optimizer, Mapping):
        require.table_names(optimizer, tables)
        return {name: require_optimizer(its, "optimizer") for name, its in optimizer.items()}
    require_optimizer(optimizer, "optimizer")
    # No optimizer here scales by frequency, so such a table would not train as it did in PyTorch.
    hints = {name: hints_of(table) for name, table in tables.items()}
    return {name: optimizer for name, its in hints.items() if not (its.frozen or its.scales_by_frequency)}


def _kept(cache: dict[tuple[str, ...], T], names: tuple[str, ...], make: Callable[[], T]) -> T:
    if names not in cache:
        if len(cache) >= KEPT_SELECTIONS:
            cache.clear()
        cache[names] = make()
    return cache[names]


class Run:
    """Trains the features of `model` that have these `names`."""

    def __init__(self, model: Model, names: tuple[str, ...], settings: Settings, seed: int) -> None:
        self.model, self.names, self._view = model, names, model.view(names)
        self.vocabularies = [live for live in each_once(self._view.intake.live.values()) if live.is_vocabulary]
        for live in self.vocabularies:
            if live.grows:
                model.require_growth(f"the table of feature {shown(live.features[0])}")
        if not can_train(model.backend):
            raise ValueError(f"the backend {model.backend_name} cannot train; build the engine with the CPU backend")
        optimizer, processors, fixed_rows, init = settings
        features, tables = self._view.features, self._view.tables
        self.optimizers = _optimizers_by_table(optimizer, tables)
        if not isinstance(fixed_rows, Mapping):
            raise TypeError(f"fixed_rows must be {{table name: rows}}, not a {type(fixed_rows).__name__}")
        require.table_names(fixed_rows, tables)
        self.settings = Settings(
            dict(optimizer) if isinstance(optimizer, Mapping) else optimizer,
            None if processors is None else require_optimizer(processors, "processors"),
            {name: checked_rows(tables[name], rows, "fixed_rows") for name, rows in fixed_rows.items()},
            check_std(init, "init"),
        )
        self.counters = np.array([0, require.whole_number(seed, "seed")], np.int64)  # steps so far, and the seed
        self.pending: list[Observation] = []
        self.known_norm: float | None = None  # of `pending`, if PyTorch's module has measured it since that changed
        self._collected_at: object = None  # the `_moment` at which `norm` left the sums of `pending` with the backend
        self._fixed_rows = {
            name: np.union1d(self.settings.fixed_rows.get(name, ()), hints_of(table).fixed_rows).astype(np.int64)
            for name, table in tables.items()
            if name in self.settings.fixed_rows or hints_of(table).fixed_rows
        }
        self._seen = table_moves.value, processor_swaps.value, 0  # with the moves of the optimizers' state
        self._compile({})
        self.states = RowStates(self.optimizers, tables, self.training.state)
        self.learners = None if processors is None else Learners(features, processors)
        self._impure = next(
            (place_of(p, [f.name]) for f in features for p in f.processors if not member(p, "pure")), None
        )
        # Whether a raw batch always gives the same rows.
        self.repeatable = not (self._impure or any(changes_in_prepare(p) for f in features for p in f.processors))
        for live in self.vocabularies:
            require_admissible(model, live, self._fixed_rows)
        self._makers: dict[tuple[str, ...], ExampleMaker] = {}
        self._preparers: dict[tuple[str, ...], Preparer | None] = {}
        model.listen(self.states)

    def _compile(self, state: Mapping[str, State]) -> None:
        model, features = self.model, self._view.features
        sources = list(map(source_of, self._view.tables.values()))
        tables = {name: for_training(table) for name, table in self._view.tables.items()}
        pooled, _ = as_backend_features(model.backend, [changed(f, table=tables[f.table.name]) for f in features])
        options = {"bad_ids": model.options.bad_ids, "threads": model.options.threads}
        self.training: Training = model.backend.compile_training(  # type: ignore[union-attr]
            tuple(pooled), self.optimizers, **options, fixed_rows=self._fixed_rows, state=state
        )
        slot_names = (feature.name for feature in pooled)
        self._slots = {f.name: [next(slot_names) for _ in range(f.length or 1)] for f in features}
        self._sources = sources

    def _follow_model(self) -> None:
        """Compile again if a table, the optimizers' state or a processor's parameters have moved to other memory."""
        if (seen := self._seen) == (table_moves.value, processor_swaps.value, self.states.moves):
            return
        moves, swaps = table_moves.value, processor_swaps.value
        state = {name: self.states.of(name) for name in self.optimizers}
        if seen[2] != self.states.moves or not all(map(is_, map(source_of, self._view.tables.values()), self._sources)):
            self._compile(state)
        if self.learners is not None and seen[1] != swaps:
            self.learners = Learners(self._view.features, self.learners.optimizer, self.learners.state)
        self._seen = moves, swaps, self.states.moves

    def _maker(self, names: tuple[str, ...]) -> ExampleMaker:
        return self._makers.get(names) or _kept(
            self._makers, names, lambda: ExampleMaker(after_chains(list(map(self.model.feature, names))), self._slots)
        )

    @property
    def steps(self) -> int:
        return int(self.counters[0])

    def observation(self, batch: object, grad: Any, shared: object, *, owning: bool = False) -> Observation:
        """With `owning`, the result shares no memory with the caller, and its ids and gradient are already checked."""
        if self.settings.optimizer is None and self.learners is None:
            raise ValueError("this Trainer has no optimizer, so its rows change only by assign")
        if isinstance(batch, PreparedBatch):
            view = self._view
            if batch.keys != self.names and all(name in self._slots for name in batch.keys):
                view = self.model.view(batch.keys)
        else:
            view = self._view
            if self.vocabularies:
                raise ValueError(
                    f"feature {shown(self.vocabularies[0].features[0])} has a Vocabulary, so a step takes only a "
                    "prepared batch; pass trainer.prepare(batch) to both lookup and step"
                )
            if self._impure:
                raise ValueError(
                    f"{self._impure} does not say that it is pure, so running it again could train other rows than "
                    "were looked up; pass trainer.prepare(batch) to both lookup and step"
                )
        prepared = view.intake.prepare(batch, shared, counted=False, owning=owning)  # the lookup has counted it
        if self.learners is not None and prepared.preparation.learner_inputs is None:
            raise ValueError(
                "this batch was changed after it was prepared, or was pickled by an earlier release, so its processors "
                "cannot learn from it; change the raw batch instead, or pick samples with take"
            )
        grad = as_gradient(grad, (prepared.size, view.layout.width))
        if owning:
            grad, features = grad.copy(), self._maker(view.names).features
            require_finite(grad)
            if self.model.options.bad_ids == "raise" and has_bad_ids(prepared.plain, features):
                check_batch(features, prepared.plain)
                faults.reject_changed()
        return Observation(prepared, grad)

    def step(self, observations: Sequence[Observation] = ()) -> None:
        """One update from the pending gradients and these."""
        self.model.change(partial(self._stage_step, observations))

    def _stage_step(self, given: Sequence[Observation], change: Change) -> None:
        observations = [*self.pending, *given]
        self._require_fresh(observations)
        # The backend checks the ids and sums each row's gradient, and the learning processors get theirs.
        if not (self._still_collected(given) or self._collect(observations)):
            return
        step, seed = self.counters.tolist()
        # On a clock that counts steps, the ids that are trained count as seen.
        for live in self.model.vocabularies:
            rows = [np.empty(0, np.int64)]
            if live.admissions.clock == STEP_CLOCK:
                rows += [batch.plain[name].ids for batch, _ in observations for name in live.features if name in batch]
                rows = [its for (its,) in self.model.peers.gather(live.name, [np.concatenate(rows, dtype=np.int64)])]
            change.actions += live.admissions.stage_step(np.concatenate(rows))
        # All else that can fail, such as a plugin's optimizer, works on copies. The backend is last, since the
        # processes agree in it that none has failed.
        if self.learners is not None:
            self.learners.stage(step + 1, change)
        change.train(self.optimizers, self.training, step + 1, seed)
        change.actions += [partial(setitem, self.counters, 0, step + 1), self.pending.clear]
        if self.known_norm is not None:
            change.actions.append(partial(setattr, self, "known_norm", None))

    def _moment(self, later_writes: int = 0) -> object:
        return self.model.gate.writes + later_writes, len(self.pending), table_moves.value, fork_depth()

    def _still_collected(self, given: Sequence[Observation]) -> bool:
        """Whether every process can use the sums that `norm` made."""
        if self._collected_at is None:
            return False
        own = np.array([not given and self._collected_at == self._moment()], np.int64)
        answers = self.model.peers.gather("reusing the sums", [own])
        self._collected_at = None
        return all(answer[0] for (answer,) in answers)

    def _collect(self, observations: Sequence[Observation]) -> bool:
        """Leave the summed gradients with the backend and with the learners. Returns whether any process had some."""
        self._follow_model()
        examples: list[Example] = []
        learners, described = self.learners, []
        for batch, grad in observations:
            maker = self._maker(batch.keys)
            weighted = [name for name in batch.keys if name in learners.chains] if learners else []
            first = len(examples)
            examples += maker.examples(batch.plain, grad, weighted)
            described.append((batch, maker, weighted, slice(first, len(examples))))
        results = self.training.collect(examples)
        if learners is not None:
            totals: dict[int, Array] = {}
            for batch, maker, weighted, own_results in described:
                inputs = batch.preparation.learner_inputs or {}
                for feature in map(self.model.feature, weighted):
                    pooled, weight_grads = maker.weight_grads(feature, batch.plain, results[own_results])
                    learners.add_gradients(totals, feature, inputs[feature.name], pooled, weight_grads)
            learners.collect(totals, self.model.peers)
        return getattr(self.training, "__any_examples__", bool(examples))

    def _require_fresh(self, observations: Sequence[Observation]) -> None:
        for index, (batch, _) in enumerate(observations):
            try:
                require_fresh(self.model.live, self.model.recipe, batch)
            except ValueError as error:
                if index >= len(self.pending):
                    raise
                cause = str(error).removesuffix("; prepare it again")
                raise ValueError(f"an accumulated batch is out of date: {cause}; drop it with discard()") from None

    def accumulate(self, observation: Observation) -> None:
        actions = partial(self.pending.append, observation), partial(setattr, self, "known_norm", None)
        self.model.change(lambda change: change.actions.extend(actions))

    def scale(self, factor: float, new_norm: float) -> None:
        with self.model.lock, np.errstate(all="ignore"):  # the step refuses a gradient that has overflowed
            scaled = [Observation(batch, grad * np.float32(factor)) for batch, grad in self.pending]
            actions = (
                partial(setitem, self.pending, slice(None), scaled),
                partial(setattr, self, "known_norm", new_norm),
            )
            self.model.change(lambda change: change.actions.extend(actions))

    def discard(self) -> None:
        with self.model.lock:
            self.known_norm = None
            self.pending.clear()

    def norm(self) -> float:
        return self.model.change(lambda _: self._norm())  # it changes nothing, but uses the backend's scratch memory

    def _norm(self) -> float:
        self._collected_at = None
        if not self._collect(list(self.pending)):
            return 0.0
        norm = math.hypot(self.training.norm(), self.learners.norm() if self.learners else 0)
        self._collected_at = self._moment(later_writes=1)  # this call counts as a write once it has ended
        return norm

    def norm_or_inf(self) -> float:
        """`norm`, or inf in every process if one's gradient is not finite, or overflows on the way."""
        peers = self.model.peers
        try:
            with peers.operation("gradient_norm"):
                return norm if math.isfinite(norm := self.norm()) else math.inf
        except ValueError:
            sizes = np.array([np.abs(grad).max(initial=0) for _, grad in self.pending], np.float64)
            with peers.operation("gradient_norm"):
                gathered = peers.gather("finding the largest gradient", [sizes])
            if all((its <= LARGEST_SUM).all() for (its,) in gathered):
                raise
            return math.inf

    def change(self, stage: Callable[[Change], T]) -> T:
        """A change other than a step, which every process of the model makes or none does."""

        def agreed(change: Change) -> T:
            result = stage(change)
            self.model.peers.agree(f"changing version {self.model.version.known}")
            return result

        return self.model.change(agreed)

    def _preparer(self, names: tuple[str, ...]) -> Preparer | None:
        changes = any(changes_in_prepare(its) for name in names for its in self.model.feature(name).processors)
        return Preparer(self.model, names) if changes else None

    def prepare(self, batch: object, shared: object, names: tuple[str, ...], now: float | None) -> PreparedBatch:
        preparer = _kept(self._preparers, names, partial(self._preparer, names))
        if preparer is None or isinstance(batch, PreparedBatch):
            prepared = self.model.view(names).intake.prepare(batch, shared)
            self.model.peers.agree("admitting nothing")
            return prepared
        sources = rereadable(batch), rereadable(shared)  # text is read once for its hashes, and once to store it
        request = preparer.receive(*sources)
        seed, has_batch = int(self.counters[1]), isinstance(batch, Batch) or isinstance(shared, Batch)
        call = Call(sources, request.sources, now, seed, self.settings.init, self.optimizers, has_batch)
        return self.change(partial(preparer.stage, request, call))

    def facts(self) -> dict[str, str]:
        """The settings that all processes must share, apart from those that the backend is given."""
        processors = "none" if self.settings.processors is None else optimizer_fact(self.settings.processors)
        return {"seed": str(self.counters[1]), "init": str(self.settings.init), "the processors' optimizer": processors}

    def require_nothing_pending(self, action: str) -> None:
        if self.pending:
            raise ValueError(f"cannot {action} while gradients are accumulated; call step() or discard() first")
