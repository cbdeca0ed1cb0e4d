"""A model file with a training run's state in it. docs/formats.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import coerce, require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._system.files import StrPath
from .._system.ranks import ranks_of
from ..containers.container import Container
from ..containers.manifest import Pending
from ..engine.model import PARAMETERS, Model, Options
from ..engine.versions import VersionCell
from ..plugins.optimizing import settings_of
from ..plugins.protocols import Backend, Optimizer
from ..storage.model import verify_file
from ..storage.reader import ModelFile
from ..storage.writer import TrainingState, write_model
from ..tables.formats import row_ranges
from ..tables.spread import SpreadRows
from ..tables.table import spread_of
from .optimizers import make_optimizer
from .run import Run, Settings

_REQUIRED: dict[str, Any] = {"optimizers": list, "tables": int | dict, "processors": int | None, "bad_ids": str}
_FIELDS = _REQUIRED | {"fixed_rows": list, "init": float, "tracked_from": int}


def _described(run: Run) -> dict[str, Any]:
    optimizer, processors, fixed_rows, init = run.settings
    indexes: dict[int, int] = {}  # an optimizer that is used twice is still one after loading, with one `lr`
    entries: list[dict[str, Any]] = []

    def index(its: Optimizer) -> int:
        if indexes.setdefault(id(its), len(entries)) == len(entries):
            entries.append(dict(zip(("name", "options"), settings_of(its), strict=True)))
        return indexes[id(its)]

    tables = (
        {name: index(its) for name, its in optimizer.items()} if isinstance(optimizer, Mapping) else index(optimizer)
    )
    described: dict[str, Any] = {"tables": tables, "processors": None if processors is None else index(processors)}
    described |= {"optimizers": entries, "bad_ids": run.model.options.bad_ids}
    if fixed_rows:
        described["fixed_rows"] = list(fixed_rows)
    if run.vocabularies:
        described["init"] = init
    if run.model.tracker is not None:
        described["tracked_from"] = run.model.tracker.start
    return described


def _stamps(model: Model, names: Sequence[str]) -> dict[str, Array]:
    """The tracker's arrays that a checkpoint of these features holds, by their names in it."""
    if model.tracker is None:
        return {}
    tracked = {PARAMETERS: PARAMETERS} | {(name := f"tables.{model.feature(f).table.name}"): name for f in names}
    # A vocabulary is named after its first feature, which may differ between a selection and the whole model.
    tracked |= {model.live[name].name: f"vocabularies.{name}" for name in reversed(names) if name in model.live}
    return {f"changes.{stored}": model.tracker.stamps[name] for name, stored in tracked.items()}


def _spread_arrays(run: Run) -> dict[str, SpreadRows]:
    """The arrays of which a rank has only its own rows, as {name in a checkpoint: the table's `SpreadRows`}."""
    tables = {name: spread for name, table in run.model.tables.items() if (spread := spread_of(table)) is not None}
    of_state = {array: tables[name] for name in run.optimizers if name in tables for array in run.state_of(name)}
    return of_state | {f"changes.tables.{name}": spread for name, spread in tables.items()}


def _require_finite_state(run: Run) -> None:
    if run.learners is not None:
        run.learners.require_finite()
    for table, state in run.training.state.items():
        for name, array in state.items():
            for part in row_ranges(len(array), max(1, array[:1].nbytes)):
                if (bad := ~np.isfinite(array[part])).any():
                    row = part.start + coerce.first(bad, name)[1][0]
                    if (spread := spread_of(run.model.tables[table])) is not None:
                        (row,) = spread.rows_at(np.array([row]))
                    raise ValueError(
                        f"the optimizer's {shown(name)} for row {row} of table {shown(table)} is no longer finite"
                    )


def write(path: StrPath, run: Run, metadata: Mapping[str, str] | None) -> None:
    """A run that has diverged is refused, since its file may replace the last good one."""
    model = run.model
    with model.lock:
        run.require_nothing_pending("save")
        _require_finite_state(run)
        arrays = run.arrays() | {f"fixed_rows.{name}": rows for name, rows in run.settings.fixed_rows.items()}
        arrays |= _stamps(model, run.names)
        notes = model.notes if metadata is None else model.notes._replace(metadata=metadata)
        portions = {name: spread.portion() for name, spread in _spread_arrays(run).items()}
        tensors = {name: Pending.of(array, portions.get(name)) for name, array in arrays.items()}
        training = TrainingState(_described(run), tensors, run.optimizers)
        features = list(map(model.feature, run.names))
        write_model(
            path, features, {}, notes=notes, version=model.version_for(features), training=training, ranks=model.ranks
        )


def _optimizer(entry: object) -> Optimizer:
    entry = require.section(entry, {"name": str, "options": dict}, "an optimizer", ("name", "options"))
    return make_optimizer(entry["name"], **entry["options"])


def read(path: StrPath, backend: str | Backend, threads: int | None) -> Run:
    file, ranks = ModelFile(Container(path)), ranks_of(backend)
    if "training" not in file.manifest:
        raise ValueError(
            "a model with no training state; to train it afresh, give ek.load(path, mmap=False) to Trainer"
        )
    described = require.section(file.manifest["training"], _FIELDS, "its training state", _REQUIRED)
    verify_file(file, ranks)  # a trainer would spread any damage
    with blaming("its optimizers"):
        optimizers = list(map(_optimizer, described["optimizers"]))

    def chosen(index: object) -> Optimizer:
        return optimizers[require.whole_number(index, "an optimizer's index", 0, len(optimizers) - 1)]

    tables = described["tables"]
    settings = Settings(
        {name: chosen(index) for name, index in tables.items()} if isinstance(tables, dict) else chosen(tables),
        None if described["processors"] is None else chosen(described["processors"]),
        {name: file.array(f"training.fixed_rows.{name}") for name in described.get("fixed_rows", ())},
        described.get("init", 0.01),
    )
    model = Model(file.features(mmap=ranks is not None), Options(backend, described["bad_ids"], threads))
    model.notes, model.version = file.notes, VersionCell(file.version)
    run = Run(model, tuple(model.places), settings, 0)
    if "tracked_from" in described:
        model.track_changes(require.whole_number(described["tracked_from"], "tracked_from", 0, file.version.number))
    spread = _spread_arrays(run)
    for name, array in (run.arrays() | _stamps(model, run.names)).items():
        if name in spread:
            file.read_rows_into(array, f"training.{name}", spread[name].portion().total, spread[name].owned)
        else:
            file.read_into(array, f"training.{name}")
    if ranks is not None:
        ranks.agree("reading the state")
    return run
