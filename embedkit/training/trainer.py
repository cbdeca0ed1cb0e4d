"""The trainer, as its users see it. `run.py` has the step."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from copy import deepcopy
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._peers import peers_of
from .._system.files import StrPath
from ..batch import Batch
from ..batch.arrow import Frame
from ..engine import Engine
from ..engine.assigning import stage_assign
from ..engine.change import Change
from ..engine.copies import LastPart, catching_up, copy_of
from ..engine.engine import engine_of, model_of
from ..engine.request import processor_swaps, table_moves
from ..engine.versions import Tracker, Version, VersionCell
from ..plugins.protocols import Backend, Optimizer
from ..processors.admissions import checked_time
from . import checkpoint
from .deltas import write_changes
from .erasing import stage_expire, stage_forget
from .run import Observation, Run, Settings
from .run_arrays import fill, own_arrays, stage_restore


class Trainer:
    """Trains an engine's tables in place, a batch at a time.

    Args:
        engine: On a backend that can train, as the CPU backend can. Its lookups see each step at once.
        optimizer: One for every table, or `{table name: optimizer}`; other tables then stay fixed. A table that was
            imported from a frozen module, or from one with `scale_grad_by_freq`, is trained only if it is named.
            With None, rows change only by `assign`.
        processors: An optimizer for the processors that can learn, such as `PositionWeighted`.
        seed: Of the stochastic rounding in float16 and bfloat16 tables, and of the rows of new ids.
        fixed_rows: `{table name: rows}` that no step changes. Nor does one change an imported `padding_idx`.
        init: The standard deviation of a row that a `Vocabulary` has just given to an id.
        track_changes: Record which rows change, for `save_delta`. That takes 4 bytes a row, or 8 with a vocabulary.
            The tables' `data` is then read-only, and no other engine may change them.

    Raises:
        ValueError: A table to train is quantized or read-only, the backend cannot train, or a
            processor that learns does not end its chain.

    Example:
        >>> engine = ek.Engine([ek.Feature("seen", ek.Table("items", np.zeros((3, 1))))])
        >>> trainer = ek.training.Trainer(engine, ek.training.SGD(0.5))
        >>> trainer.step({"seen": [[0, 2]]}, [[-1.0]])
        >>> engine.tables["items"].data.tolist()
        [[0.5], [0.0], [0.5]]
    """

    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer | Mapping[str, Optimizer] | None,
        *,
        processors: Optimizer | None = None,
        seed: int = 0,
        fixed_rows: Mapping[str, ArrayLike] | None = None,
        init: float = 0.01,
        track_changes: bool = False,
    ) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"a Trainer takes an Engine, not {type(engine).__name__}")
        settings = Settings(optimizer, processors, {} if fixed_rows is None else fixed_rows, init)
        model = model_of(engine)
        with model.peers.operation("Trainer"):
            self._engine, self._run = engine, Run(model, tuple(engine.columns), settings, seed)
            model.peers.require_same("comparing trainers", self._run.facts() | {"track_changes": str(track_changes)})
        if track_changes:
            model.track_changes()

    @property
    def engine(self) -> Engine:
        """The engine whose tables are trained."""
        return self._engine

    @property
    def optimizer(self) -> Any:
        """The tables' optimizer, or `{table name: optimizer}`. Assign to an optimizer's `lr` to change it."""
        optimizer = self._run.settings.optimizer
        return dict(optimizer) if isinstance(optimizer, Mapping) else optimizer

    @property
    def processors(self) -> Any:
        """The processors' optimizer, or None."""
        return self._run.settings.processors

    @property
    def steps(self) -> int:
        """How many steps have been made."""
        return self._run.steps

    def _operation(self, method: str) -> AbstractContextManager[None]:
        return self._run.model.peers.operation(method)

    def _names(self, features: str | Iterable[str] | None) -> tuple[str, ...]:
        if features is None:
            return self._run.names
        names = (features,) if isinstance(features, str) else tuple(require.ordered(features, "features"))
        return tuple(self._engine.select(*names).columns)

    def _shared_time(self, time: float, what: str) -> float:
        """The first process's time. The processes' clocks differ, but their vocabularies must stay equal."""
        time = time if isinstance(time, float) and math.isinf(time) and what != "now" else checked_time(time, what)
        return self._run.model.peers.gather(f"sharing {what}", [np.array([time])])[0][0].item()  # type: ignore[no-any-return]

    def prepare(
        self,
        batch: Batch | Frame,
        *,
        shared: Batch | Frame | None = None,
        features: str | Iterable[str] | None = None,
        now: float | None = None,
    ) -> Batch:
        """As `engine.select(*features).prepare`, but first new ids get rows in each `Vocabulary`, and plugins observe.

        A vocabulary admits ids only if this trainer trains all the tables behind it.

        Args:
            batch: As for `Engine.lookup`. Text must come as raw columns, since a `Batch` has only its hashes.
            shared: As for `Engine.lookup`.
            features: The names of those to prepare; by default, all.
            now: The time at which the ids count as seen, in any unit. A vocabulary's first call settles its clock:
                without `now`, that is the model's count of steps. On your clock, the default is the latest time given.

        Returns:
            A prepared batch, which stays good until one of its rows is freed.

        Raises:
            TypeError: A key holds another kind of id than its vocabulary. After any error, nothing has changed.
            ValueError: `now` is given to a vocabulary whose clock counts steps.

        Example:
            >>> users = ek.processors.Vocabulary(100, min_count=2)
            >>> user = ek.Feature("user", ek.Table.random("users", users.table_rows, 8), processors=[users])
            >>> trainer = ek.training.Trainer(ek.Engine([user]), ek.training.SGD(0.1))
            >>> trainer.prepare({"user": ["ann", "bob", "ann"]}).lengths.tolist(), users.count
            ([1, 0, 1], 1)
        """
        with self._operation("prepare"):
            now = None if now is None else self._shared_time(now, "now")
            return self._run.prepare(batch, shared, self._names(features), now)

    def assign(self, feature: str, ids: ArrayLike, vectors: ArrayLike) -> None:
        """Give these ids these vectors, in place and as one change. Their rows' optimizer state starts afresh.

        Args:
            feature: The name of a feature that reads one key.
            ids: Integers or strings, as its key holds them. Those that its `Remap` or `Vocabulary` lacks get rows in
                every table behind that, where the other tables give them what they gave unknown ids.
            vectors: Floats of shape (ids, dim), which are stored in the table's format.

        Raises:
            IndexError: An id is outside the table, and there is no `Remap` or `Vocabulary` to add it to.
            TypeError: The ids are of another kind than the feature takes.
            ValueError: Two ids have one row, or a vector does not fit the table. After any error, nothing has changed.

        Example:
            >>> titles = ek.processors.Remap(["Heat"])
            >>> engine = ek.Engine([ek.Feature("seen", ek.Table("films", [[1.0]]), processors=[titles])])
            >>> ek.training.Trainer(engine, None).assign("seen", ["Up"], [[2.0]])
            >>> engine.lookup({"seen": ["Heat", "Up"]}).tolist()
            [[1.0], [2.0]]
        """
        with self._operation("assign"):
            self._engine.select(feature)  # checks the name
            self._run.change(partial(stage_assign, feature, ids, vectors))

    def expire(self, before: float, *, features: str | Iterable[str] | None = None) -> int:
        """Free the rows of the ids that a `Vocabulary` last saw before a time.

        Args:
            before: A time on the vocabulary's clock, of which `Vocabulary.now` is the latest.
            features: The names of those whose vocabularies it applies to; by default, all.

        Returns:
            How many ids it freed.

        Raises:
            ValueError: A clock counts steps, and `before` lies in its future, as a Unix time does.
        """
        with self._operation("expire"):
            names = self._names(features)
            chosen = [live for live in self._run.vocabularies if not set(live.features).isdisjoint(names)]
            if features is not None and (lacking := set(names).difference(*(live.features for live in chosen))):
                raise ValueError(f"feature {shown(min(lacking))} has no Vocabulary")
            return self._run.change(partial(stage_expire, self._shared_time(before, "the time"), chosen))

    def forget(self, key: str, ids: ArrayLike) -> int:
        """Erase ids from every `Vocabulary` and `Remap` that reads a key, with their text, rows and optimizer state.

        No later file has them, and the next delta erases them on the servers.

        Args:
            key: The name of a key. A feature's name means its key, or the first of its keys.
            ids: Raw ids, as `lookup` takes them. Those that have no row are ignored.

        Returns:
            How many entries were erased, over all those vocabularies.
        """
        with self._operation("forget"):
            return self._run.change(partial(stage_forget, key, ids))

    def save_delta(self, path: StrPath, since: str, *, format: str | Mapping[str, str] | None = None) -> str:
        """Write the rows, ids and processors' state that changed after a version, for `Engine.apply`.

        Args:
            path: An old file there stays whole until the new one is.
            since: Any earlier `Engine.version` of this run, from when `track_changes` was first on.
            format: As for `Engine.astype`. Rows that are sent as floats are converted on arrival.

        Returns:
            The version that the delta leads to.

        Raises:
            ValueError: Changes are not tracked, `since` did not lead to this model, training has diverged, or
                `path` holds something other than a delta.
        """
        return write_changes(self._run.model, path, since, format)

    def step(
        self, batch: Batch | Frame | None = None, grad: ArrayLike | None = None, *, shared: Batch | Frame | None = None
    ) -> None:
        """Update each touched row once, with the sum of its gradients in this batch and in all that was accumulated.

        With no batch and nothing accumulated, it does nothing.

        Args:
            batch: What was looked up. Pass the result of `prepare`, from the engine or from a selection of it, to run
                the processors only once.
            grad: The loss's gradient with respect to the lookup's result, in that result's shape.
            shared: As in the lookup, unless `batch` is prepared.

        Raises:
            IndexError: An id is outside its table. After any error, nothing has changed.
            ValueError: `grad` has the wrong shape, or is not finite.
        """
        with self._operation("step"):
            if batch is None and grad is None and shared is None:
                self._run.step()
            elif batch is None or grad is None:
                raise TypeError("step takes a batch and its grad, or neither")
            else:
                self._run.step([self._run.observation(batch, grad, shared)])

    def accumulate(self, batch: Batch | Frame, grad: ArrayLike, *, shared: Batch | Frame | None = None) -> None:
        """Keep a copy of a batch and its gradient for the next `step`. The arguments and errors are that method's.

        Example:
            >>> engine = ek.Engine([ek.Feature("seen", ek.Table("items", np.zeros((2, 1))))])
            >>> trainer = ek.training.Trainer(engine, ek.training.SGD(1))
            >>> trainer.accumulate({"seen": [0, 1]}, [[1.0], [4.0]])
            >>> trainer.accumulate({"seen": [0]}, [[2.0]])
            >>> trainer.gradient_norm()
            5.0
        """
        self._run.accumulate(self._run.observation(batch, grad, shared, owning=True))

    def discard(self) -> None:
        """Drop what was accumulated."""
        self._run.discard()

    def gradient_norm(self) -> float:
        """The L2 norm of what was accumulated: of each trained row's summed gradient, and each learned parameter's."""
        with self._operation("gradient_norm"):
            return self._run.norm()

    def updated(self, feature: str, ids: ArrayLike, vectors: ArrayLike) -> "Trainer":
        """A copy of the trainer and its engine, with an `assign` made in it. This one does not change.

        The two trainers have the same optimizer objects. No delta leads from the old engine to the new one.

        Raises:
            ValueError: Gradients are accumulated, or `assign` refuses the arguments.
        """
        old = self._run
        with old.model.lock:
            old.require_nothing_pending("update rows")
            new, arrays = Run(copy_of(old.model, self._engine.features), old.names, old.settings, 0), own_arrays(old)
            fill(new, lambda name, array: np.copyto(array, arrays[name]))
        (trainer := Trainer._of(new)).assign(feature, ids, vectors)
        if old.model.tracker is not None:
            new.model.track_changes()
        return trainer

    @classmethod
    def _of(cls, run: Run) -> Self:
        trainer = cls.__new__(cls)
        vars(trainer).update(_engine=engine_of(run.model), _run=run)
        return trainer

    def save(self, path: StrPath, *, metadata: Mapping[str, str] | None = None) -> None:
        """Write a model file that `ek.load` serves as it is, with the state from which `Trainer.load` resumes.

        Args:
            path: An old file there stays whole until the new one is.
            metadata: Strings that come back as `engine.metadata`; by default, the engine's own.

        Raises:
            ValueError: Gradients are accumulated, training has diverged, or `path` holds neither a checkpoint nor
                a model.
        """
        with self._operation("save"):
            checkpoint.write(path, self._run, metadata)

    @classmethod
    def load(cls, path: StrPath, *, threads: int | None = None, backend: str | Backend = "cpu") -> Self:
        """The trainer that `save` wrote, with its tables in private memory. Its next steps have the same bits.

        Args:
            path: Of a checkpoint that any number of ranks wrote.
            threads: As for `Engine`.
            backend: As for `Engine`. On a `DistributedBackend`, each rank reads only its own shards and their state.

        Raises:
            ValueError: The file is damaged, or is a model with no training state.
        """
        with peers_of(backend).operation("load"), blaming(os.fspath(path), ValueError):
            saved = checkpoint.read(path, backend, threads)
            if cls.__init__ is Trainer.__init__:
                return cls._of(saved)
            # A subclass may set up more than this class does.
            trainer = cls(engine_of(saved.model), saved.settings.optimizer, processors=saved.settings.processors)
            trainer._run = saved
        return trainer

    def __reduce__(self) -> tuple[Any, ...]:
        run = self._run

        def later() -> dict[str, Any]:
            return deepcopy({"own": own_arrays(run), "tracker": run.model.tracker}) | {"pending": list(run.pending)}

        with run.model.lock:
            optimizer, processors, fixed_rows, init = run.settings
            rest = own_arrays(run), fixed_rows, init, run.model.tracker, list(run.pending), LastPart(run.model, later)
        return _restored, (self._engine, optimizer, processors, *rest)

    def __repr__(self) -> str:
        return f"Trainer({self.optimizer!r}, processors={self.processors!r}, steps={self.steps})"


def run_of(trainer: Trainer) -> Run:
    """A trainer's state. This is the only way to it for other layers."""
    return trainer._run  # noqa: SLF001


def _catch_up(features: Sequence[Any], change: Change) -> None:
    change.actions += [*catching_up(change.model.features, features), table_moves.advance, processor_swaps.advance]


def _restored(
    engine: Engine,
    optimizer: Any,
    processors: Optimizer | None,
    arrays: Mapping[str, Array],
    fixed_rows: Mapping[str, Array] | None = None,
    init: float = 0.01,
    tracker: Tracker | None = None,
    pending: Sequence[Observation] = (),
    later: Mapping[str, Any] = {},
) -> Trainer:
    """`later` is a `LastPart`. Release 0.2.0 put the model's arrays in it, and not its features."""
    model, arrays = model_of(engine), later.get("own", arrays)
    if "features" in later:
        model.change(partial(_catch_up, later["features"]))
    trainer = Trainer(engine, optimizer, processors=processors, fixed_rows=fixed_rows, init=init)
    fill(run := run_of(trainer), lambda name, array: np.copyto(array, arrays[name]))
    if "arrays" in later:
        model.change(partial(stage_restore, run, later["arrays"]))
    if "version" in later:
        model.version = VersionCell(Version(later["version"]))
    if (tracker := later.get("tracker", tracker)) is not None:
        model.track_changes(tracker)
    run.pending += later.get("pending", pending)
    return trainer
