"""The trainer, as its users see it. `run.py` has the step."""

import os
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._system.files import StrPath
from .._system.ranks import operation, ranks_of
from ..batch import Batch
from ..batch.arrow import Frame
from ..containers.delta_file import write_delta
from ..engine import Engine
from ..engine.chains import run_checked
from ..engine.engine import engine_of, model_of
from ..engine.live import vocabulary_place
from ..engine.updating import with_update
from ..engine.versions import Tracker, Version, VersionCell
from ..plugins.members import known_ids, member
from ..plugins.optimizing import initial_state
from ..plugins.protocols import Backend, Optimizer
from . import checkpoint
from .deltas import gather
from .run import Observation, Run, Settings


class Trainer:
    """Trains an engine's tables in place, a batch at a time.

    Args:
        engine: On a backend that can train, as the CPU backend can. Its lookups see each step at once.
        optimizer: One for every table, or `{table name: optimizer}`; other tables then stay fixed. A table that was
            imported from a frozen module is trained only if it is named.
        processors: An optimizer for the processors that can learn, such as `PositionWeighted`.
        seed: Of the stochastic rounding in float16 and bfloat16 tables, and of the rows of new ids.
        fixed_rows: `{table name: rows}` that never change. Nor does an imported `padding_idx`.
        init: The standard deviation of a row that a `Vocabulary` has just given to an id.
        track_changes: Record which rows change, for `save_delta`. That takes 4 bytes a row, or 8 with a vocabulary.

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
        optimizer: Optimizer | Mapping[str, Optimizer],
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
        with operation(model.ranks, "Trainer"):
            self._engine, self._run = engine, Run(model, tuple(engine.columns), settings, seed)
            if model.ranks is not None:
                model.ranks.require_same(
                    "comparing trainers", self._run.facts() | {"track_changes": str(track_changes)}
                )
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
        return operation(self._run.model.ranks, method)

    def prepare(
        self,
        batch: Batch | Frame,
        *,
        shared: Batch | Frame | None = None,
        features: str | Iterable[str] | None = None,
        now: float | None = None,
    ) -> Batch:
        """As `engine.select(*features).prepare`, but new ids first get rows in each `Vocabulary`.

        Args:
            batch: As for `Engine.lookup`. Text must come as raw columns, since a `Batch` has only its hashes.
            shared: As for `Engine.lookup`.
            features: The names of those to prepare; by default, all.
            now: The time at which the ids count as seen, in any unit; by default, `steps`.

        Returns:
            A prepared batch, which stays good until one of its rows is freed.

        Raises:
            TypeError: A key holds another kind of id than its vocabulary. After any error, nothing has changed.

        Example:
            >>> users = ek.processors.Vocabulary(100, min_count=2)
            >>> user = ek.Feature("user", ek.Table.random("users", users.table_rows, 8), processors=[users])
            >>> trainer = ek.training.Trainer(ek.Engine([user]), ek.training.SGD(0.1))
            >>> trainer.prepare({"user": ["ann", "bob", "ann"]}).lengths.tolist(), users.count
            ([1, 0, 1], 1)
        """
        names = self._run.names
        with self._operation("prepare"):
            if features is not None:
                names = (features,) if isinstance(features, str) else tuple(require.ordered(features, "features"))
                self._engine.select(*names)  # checks them
            return self._run.prepare(batch, shared, names, now)

    def expire(self, before: float) -> int:
        """Free the rows of all ids last seen before this time, on the clock of `prepare`. Returns how many."""
        with self._operation("expire"):
            return self._run.expire(before)

    def forget(self, feature: str, ids: ArrayLike) -> int:
        """Erase ids from a feature's `Vocabulary`, with their text, rows and optimizer state.

        No later file has them, and the next delta erases them on the servers.

        Args:
            feature: The name of a feature that has a `Vocabulary`.
            ids: Raw ids, as `lookup` takes them. Those that have no row are ignored.

        Returns:
            How many rows were freed.
        """
        with self._operation("forget"):
            return self._forget(feature, ids)

    def _forget(self, feature: str, ids: ArrayLike) -> int:
        self._engine.select(feature)  # checks the name
        if (live := self._run.model.live.get(feature)) is None:
            raise ValueError(f"feature {shown(feature)} has no Vocabulary")
        if isinstance(ids, str | bytes):
            raise TypeError(f"ids must be a list, such as [{shown(ids)}]")
        batch = Batch.from_lists({feature: list(ids) if isinstance(ids, Set) else ids})
        chosen = self._run.model.feature(feature)
        *earlier, vocabulary = chosen.processors[: (vocabulary_place(chosen) or 0) + 1]
        if len(chosen.keys) > 1:
            raise ValueError(
                f"feature {shown(feature)} combines several keys, so its Vocabulary holds none of their ids"
            )
        for processor in earlier:
            if not member(processor, "keeps_ids"):
                batch = run_checked(processor, batch)
        known_ids(vocabulary, batch)  # refuses the wrong kind
        return self._run.forget(live, batch.ids.astype(np.int64))

    def save_delta(self, path: StrPath, since: str, *, format: str | Mapping[str, str] | None = None) -> str:
        """Write the rows, vocabulary entries and learned parameters that changed after a version, for `Engine.apply`.

        Args:
            path: An old file there stays whole until the new one is.
            since: Any earlier `Engine.version` of this run, from when `track_changes` was first on.
            format: As for `Engine.astype`. Rows that are sent as floats are converted on arrival.

        Returns:
            The version that the delta leads to.

        Raises:
            ValueError: Changes are not tracked, `since` did not lead to this model, or a changed row is not finite.
        """
        run = self._run
        with self._operation("save_delta"):
            with run.model.lock:
                if run.learners is not None:
                    run.learners.require_finite()
                delta = gather(run.model, since, format)
            write_delta(path, delta, run.model.ranks)
        return delta.version[-1]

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
                self._run.step([self._run.observe(batch, grad, shared)])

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
        self._run.accumulate(self._run.observe(batch, grad, shared, owning=True))

    def discard(self) -> None:
        """Drop what was accumulated."""
        self._run.discard()

    def gradient_norm(self) -> float:
        """The L2 norm of what was accumulated: of each trained row's summed gradient, and each learned parameter's."""
        with self._operation("gradient_norm"):
            return self._run.norm()

    def updated(self, feature: str, ids: ArrayLike, vectors: ArrayLike) -> "Trainer":
        """A new trainer, whose engine is `engine.updated(feature, ids, vectors)`. This one does not change.

        The rows that were given start with new optimizer state, and all others keep a copy of theirs. The two
        trainers have the same optimizer objects. No delta leads from the old engine to the new one.

        Raises:
            ValueError: Gradients are accumulated, or `Engine.updated` refuses the arguments.
        """
        old = self._run
        with old.model.lock:
            old.require_nothing_pending("update rows")
            update = with_update(old.model, old.names, feature, ids, vectors)
            new = Run(update.model, old.names, old.settings, 0)
            earlier = old.arrays()
            for name, array in new.arrays().items():
                array[: len(earlier[name])] = earlier[name]
        if (optimizer := new.optimizers.get(update.table)) is not None:
            fresh = initial_state(optimizer, len(update.rows), update.model.tables[update.table].dim)
            for name, array in new.training.state[update.table].items():
                array[update.rows] = fresh[name]
        if old.model.tracker is not None:
            update.model.track_changes()
        return Trainer._of(new)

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
            ValueError: Gradients are accumulated, or training has left a value that is not finite.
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
        with operation(ranks_of(backend), "load"), blaming(os.fspath(path), ValueError):
            saved = checkpoint.read(path, backend, threads)
            if cls.__init__ is Trainer.__init__:
                return cls._of(saved)
            # A subclass may set up more than this class does.
            trainer = cls(engine_of(saved.model), saved.settings.optimizer, processors=saved.settings.processors)
            trainer._run = saved
        return trainer

    def __reduce__(self) -> tuple[Any, ...]:
        run = self._run
        with run.model.lock:
            optimizer, processors, fixed_rows, init = run.settings
            rest = run.arrays(), fixed_rows, init, run.model.tracker, list(run.pending), _ChangesWhilePickled(run)
        return _restored, (self._engine, optimizer, processors, *rest)

    def __repr__(self) -> str:
        return f"Trainer({self.optimizer!r}, processors={self.processors!r}, steps={self.steps})"


def run_of(trainer: Trainer) -> Run:
    """A trainer's state. This is the only way to it for other layers."""
    return trainer._run  # noqa: SLF001


class _ChangesWhilePickled(dict[str, Any]):
    """The last part of a pickled trainer: nothing, or a whole copy if another thread has stepped meanwhile.

    No lock can be held while `pickle` works through the earlier parts, so they may hold half a step.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._changes = run, run.model.changes

    def __reduce__(self) -> tuple[Any, ...]:
        run, model = self._run, self._run.model
        with model.lock:
            if model.changes == self._changes == model.changes_when_pickled:
                return dict, ()
            arrays = {
                name: array.copy()
                for name, array in run.all_arrays().items()
                if array.flags.writeable or not name.startswith("tables.")
            }
            later = {"arrays": arrays, "pending": list(run.pending), "tracker": deepcopy(model.tracker)}
            return dict, (later | {"version": model.version.settle().ends},)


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
    trainer = Trainer(engine, optimizer, processors=processors, fixed_rows=fixed_rows, init=init)
    run = run_of(trainer)
    for name, array in run.arrays().items():
        array[...] = arrays[name]
    if later:
        run.overwrite(later["arrays"])
        run.model.version = VersionCell(Version(later["version"]))
    run.model.tracker = later.get("tracker", tracker)
    run.pending += later.get("pending", pending)
    return trainer
