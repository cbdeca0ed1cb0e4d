"""The trainer: an engine's tables, their optimizers' state, and the step that changes both."""

import hashlib
import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import faults, require
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing
from .._native.drivers.backward import Backward, run_together
from .._native.drivers.descriptors import FeatureUse, PooledFeature, TableUpdate, TableUses
from .._native.runtime.arrays import aligned_empty
from .._native.runtime.forks import PerProcess
from .._system.files import StrPath
from ..batch import Batch
from ..batch.arrow import Frame
from ..engine import Engine
from ..engine.cpu import check_batch, is_cpu_backend
from ..engine.engine import options_of, prepare_for_step
from ..ops.gradients import as_gradient, require_finite
from ..plugins.protocols import label
from ..tables import formats
from ..tables.table import Table, storage_of
from . import checkpoint
from .learners import Learners
from .optimizers import Optimizer, check_optimizer, update_of
from .passes import Passes

LARGEST_SUM = 1e17  # for the largest gradient, times the largest weight, times the number of a table's ids


class Example(NamedTuple):
    """What `step` takes."""

    batch: Batch | Frame
    grad: ArrayLike
    shared: Batch | Frame | None = None


class _Work:
    """What a step uses. The lock is reentrant so that a signal handler can save, and sees a whole step or none."""

    def __init__(self, threads: int | None) -> None:
        self.lock, self.in_step = threading.RLock(), False
        self.of_tables, self.of_parameters = Backward(threads), Backward(1)


def _require_summable(backward: Backward) -> None:
    if not backward.largest_sum() <= LARGEST_SUM:
        raise ValueError(
            f"a row's gradient could reach {LARGEST_SUM:g}, where its square overflows float32; clip or scale it"
        )


def _state_for(optimizer: Optimizer, rows: int, dim: int) -> tuple[Array, ...]:
    state = tuple(aligned_empty(shape, np.dtype(np.float32)) for shape in optimizer.__state_shapes__(rows, dim))
    for array in state:
        array.fill(0)
    return state


def _as_rows(parameter: Array) -> Array:
    """A processor's parameter as a table. Each value of a 1-D one is a row."""
    return parameter.reshape((len(parameter), -1) if parameter.ndim and parameter.size else (parameter.size, 1))


def _check_trainable(tables: Sequence[Table], all_tables: Sequence[Table]) -> None:
    for table in tables:
        if formats.LAYOUTS[table.format].quantized:
            raise ValueError(
                f"table {table.name!r} is {table.format}, and a quantized table can only stay fixed; "
                "convert it with astype, or give the optimizer as {table: optimizer} without it"
            )
        if not table.data.flags.writeable:
            raise ValueError(f"table {table.name!r} is read-only; load with mmap=False, or copy it with astype")
        if table.rows > 1 and table.data.strides[0] < table.spec.row_bytes:
            raise ValueError(f"the rows of table {table.name!r} overlap each other; copy it with astype")
    trained, unfinished = set(tables), list[tuple[int, Table]]()  # tables that reach past the start of the next
    for table in sorted(all_tables, key=lambda table: table.data.ctypes.data):
        start = table.data.ctypes.data
        unfinished = [(end, other) for end, other in unfinished if end > start]
        for _, other in unfinished:
            if trained & {table, other} and np.shares_memory(table.data, other.data):
                raise ValueError(f"the tables {other.name!r} and {table.name!r} share memory; use one Table for both")
        unfinished.append((start + table.rows * max(table.data.strides[0], table.spec.row_bytes), table))


class Trainer:
    """Trains an engine's tables in place, a batch at a time.

    Args:
        engine: On the CPU backend. Its lookups see each step at once.
        optimizer: One for every table, or `{table name: optimizer}`; other tables then stay fixed.
        processors: An optimizer for the processors that can learn, such as `PositionWeighted`.
        seed: Of the stochastic rounding in float16 and bfloat16 tables.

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
    ) -> None:
        if not isinstance(engine, Engine):
            raise TypeError(f"a Trainer takes an Engine, not {type(engine).__name__}")
        options, tables = options_of(engine), engine.tables
        if not is_cpu_backend(backend := options["backend"]):
            name = backend if isinstance(backend, str) else label(backend)
            raise ValueError(f"the backend {name} cannot train; build the engine with the CPU backend")
        wanted = optimizer if isinstance(optimizer, Mapping) else dict.fromkeys(tables, optimizer)
        for name in wanted:
            if name not in tables:
                raise ValueError(f"there is no table {name!r}; the tables are {listing(tables, near=name)}")
        self._optimizers = {name: check_optimizer(its, "optimizer") for name, its in wanted.items()}
        _check_trainable([tables[name] for name in wanted], list(tables.values()))
        self._engine, self._tables, self._skip_bad_ids = engine, tables, options["bad_ids"] == "skip"
        self._optimizer = dict(optimizer) if isinstance(optimizer, Mapping) else optimizer
        self._processors = None if processors is None else check_optimizer(processors, "processors")
        self._learners = None if processors is None else Learners(engine.features)
        self._counters = np.array([0, require.whole_number(seed, "seed")], np.int64)  # steps so far, and the seed
        self._state = {name: _state_for(its, tables[name].rows, tables[name].dim) for name, its in wanted.items()}
        self._parameters = [] if self._learners is None else [_as_rows(p.values) for p in self._learners.parameters]
        self._parameter_state = [_state_for(processors, *rows.shape) for rows in self._parameters if processors]
        self._passes = Passes(engine.features)
        # A child that is forked during a step needs its own lock, and memory that is not half written.
        self._work = PerProcess(lambda: _Work(options["threads"]))

    @property
    def engine(self) -> Engine:
        """The engine whose tables are trained."""
        return self._engine

    @property
    def optimizer(self) -> Any:
        """The tables' optimizer, or `{table name: optimizer}`. Assign to an optimizer's `lr` to change it."""
        return dict(self._optimizer) if isinstance(self._optimizer, dict) else self._optimizer

    @property
    def processors(self) -> Any:
        """The processors' optimizer, or None."""
        return self._processors

    @property
    def steps(self) -> int:
        """How many steps have been made."""
        return int(self._counters[0])

    def step(self, batch: Batch | Frame, grad: ArrayLike, *, shared: Batch | Frame | None = None) -> None:
        """Update each row that the batch touches, once, with the sum of its gradients.

        Args:
            batch: What was looked up. Pass the result of `Engine.prepare` to run the processors only once.
            grad: The loss's gradient with respect to the lookup's result, of shape (samples, width).
            shared: As in the lookup, unless `batch` is prepared.

        Raises:
            IndexError: An id is outside its table. After any error, nothing has changed.
            ValueError: `grad` has the wrong shape, or is not finite.
        """
        step_together(self, [Example(batch, grad, shared)])

    def _collect(self, backward: Backward, examples: Sequence[Example]) -> list[Array]:
        """Leave the tables' gradients in `backward`, and return those of the processors' parameters."""
        for table in self._tables.values():
            storage_of(table)  # which checks that PyTorch has not moved it
        learners, uses = self._learners, {name: list[FeatureUse]() for name in self._tables}
        described = []
        for given, given_grad, shared in examples:
            batch, learner_inputs = prepare_for_step(self._engine, given, shared)
            if learners is not None and learner_inputs is None:
                raise ValueError(
                    "this batch was changed or pickled after it was prepared, so its processors cannot learn from it; "
                    "prepare it in the process that trains"
                )
            grad = as_gradient(given_grad, (batch.size, self._engine.width))
            its_pass = self._passes.describe(batch, grad, learners.places if learners else ())
            for name, use in its_pass.uses:
                uses[name].append(use)
            described.append((batch, grad, learner_inputs or [], its_pass))
        tables = [TableUses(its, name in self._optimizers) for name, its in uses.items()]
        if backward.collect(tables, self._skip_bad_ids) is None:
            for batch, grad, _, _ in described:
                require_finite(grad)
                check_batch(self._passes.features, batch, "skip" if self._skip_bad_ids else "raise")
            faults.reject_changed()
        _require_summable(backward)
        if learners is None:
            return []
        totals = [np.zeros(parameter.values.shape) for parameter in learners.parameters]
        for _, _, learner_inputs, its_pass in described:
            learners.add_gradients(totals, learner_inputs, its_pass.weight_grads())
        return totals

    def _collect_parameters(self, backward: Backward, totals: Sequence[Array]) -> None:
        """To the kernels, a parameter is a table whose every row is touched."""
        tables = []
        for rows, total in zip(self._parameters, totals, strict=True):
            feature = PooledFeature(formats.FLOAT32.block(rows, rows.shape[1]), "sum")
            every_row = Batch(["row"], np.arange(len(rows))[:, None], None)
            tables.append(
                TableUses([FeatureUse(feature, every_row, 0, as_gradient(total.reshape(rows.shape), rows.shape))])
            )
        if backward.collect(tables, False) is None:
            raise ValueError("the gradient of a processor's parameter is too large for float32")
        _require_summable(backward)

    def _updates(self) -> tuple[list[TableUpdate | None], list[TableUpdate | None]]:
        """For the tables and for the parameters, in the coming step."""
        step, seed = self.steps + 1, int(self._counters[1])
        of_step = int.from_bytes(hashlib.blake2s(b"%d %d" % (seed, step), digest_size=8).digest(), "little")
        of_tables: list[TableUpdate | None] = []
        for index, name in enumerate(self._tables):
            noise = of_step ^ index << 32  # the kernel adds a row number, which is below 2**32
            optimizer = self._optimizers.get(name)
            of_tables.append(None if optimizer is None else update_of(optimizer, self._state[name], step, noise))
        if self._processors is None:
            return of_tables, []
        return of_tables, [update_of(self._processors, state, step, 0) for state in self._parameter_state]

    def save(self, path: StrPath) -> None:
        """Write a model file that `ek.load` serves as it is, with the state from which `Trainer.load` resumes.

        The old file stays whole until the new one is.
        """
        with self._work.get().lock:
            for parameter in self._learners.parameters if self._learners else ():
                if not np.isfinite(parameter.values).all():  # the file would not load, and may replace one that does
                    raise ValueError(
                        f"{label(parameter.owner)}'s {parameter.name!r} is no longer finite; lower its rate"
                    )
            checkpoint.write(path, self._engine, self._optimizer, self._processors, optimizer_arrays(self))

    @classmethod
    def load(cls, path: StrPath, *, threads: int | None = None) -> Self:
        """The trainer that `save` wrote, with its tables in private memory. Its next steps have the same bits.

        Raises:
            ValueError: The file is damaged, or is a model with no training state.
        """
        with blaming(os.fspath(path), ValueError):
            saved = checkpoint.Checkpoint(path, threads)
            trainer = cls(saved.engine, saved.optimizer, processors=saved.processors)
            saved.fill(optimizer_arrays(trainer))
        return trainer

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self._engine, self._optimizer, self._processors, optimizer_arrays(self))

    def __repr__(self) -> str:
        return f"Trainer({self._optimizer!r}, processors={self._processors!r}, steps={self.steps})"


def step_together(trainer: Trainer, examples: Sequence[Example]) -> None:
    """One step with the summed gradients of several lookups. All that can fail comes before any change."""
    work = trainer._work.get()
    with work.lock:
        if work.in_step:
            raise RuntimeError("a step cannot begin inside another")
        try:
            work.in_step = True
            trainer._collect_parameters(work.of_parameters, trainer._collect(work.of_tables, examples))
            table_updates, parameter_updates = trainer._updates()
            count = partial(trainer._counters.__setitem__, 0, trainer.steps + 1)
            run_together(
                [
                    partial(work.of_parameters.apply, parameter_updates),
                    partial(work.of_tables.apply, table_updates),
                    count,
                ]
            )
        finally:
            work.in_step = False


def optimizer_arrays(trainer: Trainer) -> dict[str, Array]:
    """By name, all that a trainer changes beside its engine."""
    owners = {f"tables.{name}": state for name, state in trainer._state.items()}
    owners |= {f"processors.{index}": state for index, state in enumerate(trainer._parameter_state)}
    arrays = {f"{owner}.{index}": array for owner, state in owners.items() for index, array in enumerate(state)}
    return {"counters": trainer._counters} | arrays


def _restored(engine: Engine, optimizer: Any, processors: Optimizer | None, arrays: Mapping[str, Array]) -> Trainer:
    trainer = Trainer(engine, optimizer, processors=processors)
    for name, array in optimizer_arrays(trainer).items():
        array[...] = arrays[name]
    return trainer
