"""One training run: the optimizers, their state, the gradients that wait, and the step itself.

Run.observe     prepare the batch, and check the gradient's shape                         (engine/view.py)
Run.step        take the model's lock, and stop sharing the tables                        (engine/model.py)
  _collect      the backend checks the ids and sums each row's gradient                   (engine/cpu_training.py)
                the weights' gradients go back through the processors that learn          (learners.py)
  stage         all else that can fail, such as a plugin's optimizer, works on copies
  commit        rows, parameters, state and the step's number change together
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from .._checks import faults, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import warn
from .._checks.names import listing
from .._native.runtime.forks import PerProcess
from ..engine.adapting import as_backend_features
from ..engine.chains import after_chains, place_of
from ..engine.cpu import check_batch
from ..engine.live import Live, each_once, require_fresh
from ..engine.model import PARAMETERS, Model
from ..engine.preparation import PreparedBatch
from ..engine.request import has_bad_ids
from ..ops.gradients import as_gradient, require_finite
from ..plugins.members import can_train, member
from ..plugins.optimizing import optimizer_fact, require_optimizer
from ..plugins.protocols import Example, Optimizer, Training, label
from ..tables.random_rows import check_std
from ..tables.table import Table, checked_rows, hints_of
from .admitting import Admitter, FreshRows, free_rows, require_admissible
from .examples import ExampleMaker
from .learners import Learners
from .optimizers import FusedOptimizer

KEPT_MAKERS = 64


class Settings(NamedTuple):
    """`Trainer`'s arguments."""

    optimizer: Optimizer | Mapping[str, Optimizer]
    processors: Optimizer | None = None
    fixed_rows: Mapping[str, Any] = {}
    init: float = 0.01


class Observation(NamedTuple):
    """A batch that was looked up, and the gradient of the result."""

    batch: PreparedBatch
    grad: Array


def _optimizers_by_table(optimizer: Any, tables: Mapping[str, Table]) -> dict[str, Optimizer]:
    if isinstance(optimizer, Mapping):
        require.table_names(optimizer, tables)
        chosen = {name: require_optimizer(its, "optimizer") for name, its in optimizer.items()}
    else:
        require_optimizer(optimizer, "optimizer")
        chosen = {name: optimizer for name, table in tables.items() if not hints_of(table).frozen}
    if scaled := [name for name in chosen if hints_of(tables[name]).scales_by_frequency]:
        warn(f"the tables {listing(scaled)} were imported with scale_grad_by_freq, which a Trainer does not apply")
    return chosen


def _stored_names(owner: str, optimizer: Optimizer, state: Mapping[str, Array]) -> dict[str, Array]:
    """Files number a built-in optimizer's arrays, and name a plugin's."""
    labels = range(len(state)) if isinstance(optimizer, FusedOptimizer) else state
    return {f"{owner}.{name}": array for name, array in zip(labels, state.values(), strict=True)}


class Run:
    """Trains the features of `model` that have these `names`."""

    def __init__(self, model: Model, names: tuple[str, ...], settings: Settings, seed: int) -> None:
        if not can_train(model.backend):
            backend = model.options.backend
            name = backend if isinstance(backend, str) else label(backend)
            raise ValueError(f"the backend {name} cannot train; build the engine with the CPU backend")
        self.model, self.names, self._view = model, names, model.view(names)
        optimizer, processors, fixed_rows, init = settings
        tables = self._view.tables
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
        self._compile({})
        self.learners = None if processors is None else Learners(self._view.features, processors)
        self._impure = next(
            (place_of(p, [f.name]) for f in self._view.features for p in f.processors if not member(p, "pure")), None
        )
        self.vocabularies = each_once(self._view.intake.live.values())
        for live in self.vocabularies:
            require_admissible(model, live, self._fixed_rows)
        model.runs.add(self)
        self._busy = PerProcess(list[bool])  # not empty during a step; a child forked during one starts idle

    def _compile(self, state: Mapping[str, Mapping[str, Array]]) -> None:
        model, features = self.model, self._view.features
        pooled, _ = as_backend_features(model.backend, features)
        self._fixed_rows = {
            name: np.union1d(self.settings.fixed_rows.get(name, ()), hints_of(table).fixed_rows).astype(np.int64)
            for name, table in self._view.tables.items()
            if name in self.settings.fixed_rows or hints_of(table).fixed_rows
        }
        options = {"bad_ids": model.options.bad_ids, "threads": model.options.threads}
        self.training: Training = model.backend.compile_training(  # type: ignore[union-attr]
            tuple(pooled), self.optimizers, **options, fixed_rows=self._fixed_rows, state=state
        )
        slot_names = (feature.name for feature in pooled)
        self._slots = {f.name: [next(slot_names) for _ in range(f.length or 1)] for f in features}
        self._compiled_for, self._makers = features, dict[tuple[str, ...], ExampleMaker]()
        self._admitters: dict[tuple[str, ...], Admitter] = {}

    def _maker(self, names: tuple[str, ...]) -> ExampleMaker:
        if (maker := self._makers.get(names)) is None:
            if len(self._makers) >= KEPT_MAKERS:
                self._makers.clear()
            features = after_chains(list(map(self.model.feature, names)))
            maker = self._makers[names] = ExampleMaker(features, self._slots)
        return maker

    @property
    def steps(self) -> int:
        return int(self.counters[0])

    def observe(self, batch: object, grad: Any, shared: object, *, owning: bool = False) -> Observation:
        """With `owning`, the result shares no memory with the caller, and its ids and gradient are already checked."""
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
                warn(
                    f"{self._impure} does not say that it is pure, and a step on a raw batch runs it again. If it can "
                    "give another result, other rows are trained: pass engine.prepare(batch) to both lookup and step"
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

    @contextmanager
    def turn(self, tables: Collection[str] = ()) -> Iterator[None]:
        """Keep other threads out, and a signal handler or a plugin from beginning a step inside this one.

        `tables` are those that will change.
        """
        with self.model.changing(tables):
            if busy := self._busy.get():
                raise RuntimeError("a step cannot begin inside another")
            try:
                busy.append(True)
                if self._compiled_for is not self._view.features:  # the model has moved to copies of some tables
                    self._compile(self.training.state)
                yield
            finally:
                busy.clear()

    def accumulate(self, observation: Observation) -> None:
        with self.turn():
            self.pending.append(observation)

    def discard(self) -> None:
        with self.turn():
            self.pending.clear()

    def _collect(self, observations: Sequence[Observation]) -> bool:
        """Leave the summed gradients with the backend and with the learners. Returns whether any rank had some."""
        if not observations and self.model.ranks is None:
            return False
        learners, examples, described = self.learners, list[Example](), []
        for batch, grad in observations:
            if batch.preparation.stamps:
                require_fresh(self.model.live, batch)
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
            learners.collect(totals if self.model.ranks is None else learners.summed_over(self.model.ranks, totals))
        return getattr(self.training, "__any_examples__", True)

    def norm(self) -> float:
        with self.turn():
            if not self._collect(self.pending):
                return 0.0
            return math.hypot(self.training.norm(), self.learners.norm() if self.learners else 0)

    def _stamps(self) -> tuple[tuple[int, dict[str, Array]], ...]:
        """The argument with which a step records the rows that it changes, if the model tracks them."""
        if (tracker := self.model.tracker) is None:
            return ()
        return ((self.model.next_stamp() or 0, {name: tracker.stamps[f"tables.{name}"] for name in self.optimizers}),)

    def step(self, observations: Sequence[Observation] = ()) -> None:
        """One update from the pending gradients and these. All that can fail comes before any change."""
        with self.turn(self.optimizers):
            if not self._collect([*self.pending, *observations]):
                return
            step, seed = self.counters.tolist()
            actions = [] if self.learners is None else [self.learners.stage(step + 1)]
            actions.append(self.training.stage(step + 1, seed, *self._stamps()))  # last, since ranks agree in it
            actions += [partial(setitem, self.counters, 0, step + 1), self.pending.clear]
            self.model.commit(actions, {} if self.learners is None else {PARAMETERS: 0}, whole=False)

    def prepare(self, batch: object, shared: object, names: tuple[str, ...], now: float | None) -> PreparedBatch:
        intake = self.model.view(names).intake
        if not intake.live or isinstance(batch, PreparedBatch):
            prepared = intake.prepare(batch, shared)
            if self.model.ranks is not None:
                self.model.ranks.agree("admitting nothing")
            return prepared
        with self.turn([table for live in intake.live.values() for table in live.tables]):
            if names not in self._admitters:
                if len(self._admitters) >= KEPT_MAKERS:
                    self._admitters.clear()
                self._admitters[names] = Admitter(self.model, names)
            fresh = FreshRows(int(self.counters[1]), self.settings.init)
            admitter = self._admitters[names]
            if now is not None:
                return admitter.prepare(self.model, batch, shared, self._on_first_rank(now, "now"), fresh)
            with ExitStack() as clocks:
                for live in admitter.vocabularies:
                    clocks.enter_context(live.entries.admissions.at_step(self.steps))
                return admitter.prepare(self.model, batch, shared, self.steps, fresh)

    def _on_first_rank(self, time: float, what: str) -> float:
        """The first rank's `time`. The ranks' clocks differ, but their vocabularies must stay equal."""
        if self.model.ranks is None:
            return time
        if isinstance(time, bool) or not isinstance(time, Real):
            raise TypeError(f"{what} must be an int or a float, not {shown(time)}")
        return float(self.model.ranks.gather(f"sharing {what}", [np.array([time], np.float64)])[0][0][0])

    def expire(self, before: float) -> int:
        with self.turn([table for live in self.vocabularies for table in live.tables]):
            before = self._on_first_rank(before, "the time")
            return free_rows(
                self.model, [(live, live.entries.admissions.seen_before(before), None) for live in self.vocabularies]
            )

    def forget(self, live: Live, ids: Array) -> int:
        with self.turn(live.tables):
            if self.model.ranks is not None:
                ids = np.concatenate([its for (its,) in self.model.ranks.gather(live.name, [ids])])
            rows = live.entries.rows_of(ids)
            return free_rows(self.model, [(live, np.unique(rows[rows >= 0]), ids)])

    def facts(self) -> dict[str, str]:
        """The settings that all ranks must share, apart from those that the backend is given."""
        processors = "none" if self.settings.processors is None else optimizer_fact(self.settings.processors)
        return {"seed": str(self.counters[1]), "init": str(self.settings.init), "the processors' optimizer": processors}

    def state_of(self, table: str) -> dict[str, Array]:
        """A table's optimizer state, by its names in a checkpoint."""
        return _stored_names(f"tables.{table}", self.optimizers[table], self.training.state[table])

    def arrays(self) -> dict[str, Array]:
        """By their names in a checkpoint, all the arrays that training changes and that serving does not need."""
        arrays = {"counters": self.counters}
        for live in self.vocabularies:
            owner = f"vocabularies.{next(name for name in self.names if name in live.features)}"
            arrays |= {f"{owner}.{name}": array for name, array in live.entries.admissions.arrays().items()}
        for name in self.training.state:
            arrays |= self.state_of(name)
        if self.learners is not None and self.settings.processors is not None:
            for index, state in enumerate(self.learners.state):
                arrays |= _stored_names(f"processors.{index}", self.settings.processors, state)
        return arrays

    def all_arrays(self) -> dict[str, Array]:
        """The model's arrays, and this run's own under "training."."""
        own = {f"training.{name}": array for name, array in self.arrays().items()}
        return self.model.arrays(self._view.features) | own

    def overwrite(self, values: Mapping[str, Array]) -> None:
        """Copy new values into some of `all_arrays`, as one change."""
        self.model.overwrite(values, {f"training.{name}": array for name, array in self.arrays().items()})

    def require_nothing_pending(self, action: str) -> None:
        if self.pending:
            raise ValueError(f"cannot {action} while gradients are accumulated; call step() or discard() first")
