"""A run's own state as named arrays, for checkpoints, pickles and PyTorch's `state_dict`."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import setitem

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from ..engine.change import Change
from ..engine.live import Live
from ..engine.snapshots import arrays_of, stage_overwrite, under
from ..plugins.protocols import Optimizer
from ..processors.admissions import upgrade_clock
from ..tables.table import held_rows
from .optimizers import FusedOptimizer
from .run import Run


def _stored_names(owner: str, optimizer: Optimizer, state: Mapping[str, Array]) -> dict[str, Array]:
    """Files number a built-in optimizer's arrays, and name a plugin's."""
    labels = range(len(state)) if isinstance(optimizer, FusedOptimizer) else state
    return {f"{owner}.{name}": array for name, array in zip(labels, state.values(), strict=True)}


def _owner(run: Run, live: Live) -> str:
    """A vocabulary is named after its first feature, which may differ between a selection and the whole model."""
    return f"vocabularies.{next(name for name in run.names if name in live.features)}"


def state_of(run: Run, table: str, rows: int | None = None) -> dict[str, Array]:
    return _stored_names(f"tables.{table}", run.optimizers[table], run.states.of(table, rows))


def _fixed_arrays(run: Run) -> dict[str, Array]:
    """The arrays whose shapes never change."""
    arrays = {"counters": run.counters}
    for index, state in enumerate(run.learners.state if run.learners else ()):
        arrays |= _stored_names(f"processors.{index}", run.learners.optimizer, state)  # type: ignore[union-attr]
    return arrays


def own_arrays(run: Run) -> dict[str, Array]:
    """All the arrays that training changes and that serving does not need. Hold the model's lock."""
    arrays = _fixed_arrays(run)
    for live in run.vocabularies:
        arrays |= {f"{_owner(run, live)}.{name}": array for name, array in live.admissions.arrays().items()}
    for table in run.optimizers:
        arrays |= state_of(run, table)
    return arrays


def fill(run: Run, read: Callable[[str, Array], object]) -> None:
    """Restore a run that nothing else has yet. `read(name, array)` fills each of `own_arrays` in place."""
    for name, array in own_arrays(run).items():
        read(name, array)
    for live in run.vocabularies:
        upgrade_clock(live.admissions.arrays(), run.steps)


def all_arrays(run: Run) -> dict[str, Array]:
    """The model's arrays, and the run's own under "training."."""
    with run.model.lock:
        own = {f"training.{name}": array for name, array in own_arrays(run).items()}
        return arrays_of(run.model, list(map(run.model.feature, run.names))) | own


def stage_restore(run: Run, values: Mapping[str, Array], change: Change) -> None:
    """Give these values to some of `all_arrays`."""
    stage_overwrite(values, change)
    own = {name.removeprefix("training."): values[name] for name in values if name.startswith("training.")}
    for live in run.vocabularies:
        if given := under(_owner(run, live), own):
            steps = int(own.get("counters", run.counters)[0])
            change.actions += live.admissions.stage_arrays(live.admissions.arrays() | given, steps)
    targets = _fixed_arrays(run)
    for table in run.optimizers:
        rows = held_rows(change.table(table)).count
        state = {name: array for name, array in state_of(run, table, rows).items() if name in own}
        for name in state:
            if len(own[name]) > rows:
                raise ValueError(f"{shown(name)} has {len(own[name])} rows, but its table has {rows}")
            change.start_afresh(table, np.arange(len(own[name]), rows))  # the table has grown since
        targets |= {name: array[: len(own[name])] for name, array in state.items()}
    change.actions += [partial(setitem, array, ..., own[name]) for name, array in targets.items() if name in own]
    change.alters_answers = True
