"""A model file with a training run's state in it. docs/formats.md describes it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._peers import peers_of
from .._system.files import StrPath
from ..containers.container import Container
from ..containers.writing import Pending
from ..engine.model import Model, Options
from ..engine.states import by_place
from ..engine.versions import PARAMETERS, Tracker, VersionCell
from ..plugins.optimizing import settings_of
from ..plugins.protocols import Backend, Optimizer
from ..storage.reader import ModelFile
from ..storage.soundness import first_reaching
from ..storage.writer import TrainingState, write_model
from ..tables.formats import row_ranges
from ..tables.held import HeldRows
from ..tables.table import held_rows
from .optimizers import make_optimizer
from .run import Run, Settings
from .run_arrays import fill, own_arrays, state_of

_REQUIRED: dict[str, Any] = {"optimizers": list, "tables": int | dict | None, "processors": int | None, "bad_ids": str}
_FIELDS = _REQUIRED | {"fixed_rows": list, "init": float, "tracked_from": int, "changed_states": list}


def _described(run: Run) -> dict[str, Any]:
    optimizer, processors, fixed_rows, init = run.settings
    indexes: dict[int, int] = {}  # an optimizer that is used twice is still one after loading, with one `lr`
    entries: list[dict[str, Any]] = []

    def index(its: Optimizer | None) -> int | None:
        if its is None:
            return None
        if indexes.setdefault(id(its), len(entries)) == len(entries):
            entries.append(dict(zip(("name", "options"), settings_of(its), strict=True)))
        return indexes[id(its)]

    tables = (
        {name: index(its) for name, its in optimizer.items()} if isinstance(optimizer, Mapping) else index(optimizer)
    )
    described: dict[str, Any] = {"tables": tables, "processors": index(processors)}
    described |= {"optimizers": entries, "bad_ids": run.model.options.bad_ids}
    if fixed_rows:
        described["fixed_rows"] = list(fixed_rows)
    if run.vocabularies:
        described["init"] = init
    if run.model.tracker is not None:
        described["tracked_from"] = run.model.tracker.start
        described["changed_states"] = [
            place for place in by_place(run.model.features) if place in run.model.tracker.stamps
        ]
    return described


def _stamps(model: Model, names: Sequence[str], stored: Collection[str] = ()) -> dict[str, Array]:
    """The tracker's arrays that a checkpoint of these features holds, by their names in it.

    Those of a `Remap` are left out, unless it has changed or they are among the tensors that are `stored`.
    """
    if (tracker := model.tracker) is None:
        return {}
    stamps = {PARAMETERS: tracker.stamps_of(PARAMETERS, 1)}
    for table in (model.feature(name).table for name in names):
        stamps[f"tables.{table.name}"] = tracker.stamps_of(f"tables.{table.name}", held_rows(table).count)
    # An id map is named after its first feature, which may differ between a selection and the whole model.
    for live, name in {
        model.live[name].name: (model.live[name], name) for name in names[::-1] if name in model.live
    }.values():
        if live.is_vocabulary or live.name in tracker.stamps or f"training.changes.vocabularies.{name}" in stored:
            stamps[f"vocabularies.{name}"] = tracker.stamps_of(live.name, live.entries.store.size)
    return {f"changes.{name}": array for name, array in stamps.items()}


def _arrays_by_row(run: Run) -> dict[str, HeldRows]:
    """The arrays of which a process has only the rows that it owns, by their names in a checkpoint."""
    tables = {name: held_rows(table) for name, table in run.model.tables.items()}
    of_state = {array: tables[name] for name in run.optimizers for array in state_of(run, name)}
    return of_state | {f"changes.tables.{name}": rows for name, rows in tables.items()}


def _require_finite_state(run: Run) -> None:
    for state in run.learners.state if run.learners else ():
        for name, array in state.items():
            if first_reaching(array) is not None:
                raise ValueError(f"the optimizer's {shown(name)} for the processors is no longer finite")
    for table in run.optimizers:
        for name, array in run.states.of(table).items():
            for part in row_ranges(len(array), max(1, array[:1].nbytes)):
                if (place := first_reaching(array[part])) is not None:
                    (row,) = held_rows(run.model.tables[table]).rows_at(np.array([part.start + place]))
                    raise ValueError(
                        f"the optimizer's {shown(name)} for row {row} of table {shown(table)} is no longer finite"
                    )


def write(path: StrPath, run: Run, metadata: Mapping[str, str] | None) -> None:
    """A run that has diverged is refused, since its file may replace the last good one."""
    model = run.model
    with model.lock:
        run.require_nothing_pending("save")
        _require_finite_state(run)
        features = list(map(model.feature, run.names))
        if model.records_for(features):
            raise ValueError("a checkpoint cannot hold the histories of an ALS model; use the model's save, or ek.save")
        version, metadata = model.version_for_export(features), model.metadata_for(features, metadata)
        arrays = own_arrays(run) | {f"fixed_rows.{name}": rows for name, rows in run.settings.fixed_rows.items()}
        arrays |= _stamps(model, run.names)
        portions = {name: rows.portion() for name, rows in _arrays_by_row(run).items()}
        tensors = {name: Pending.of(array, portions.get(name)) for name, array in arrays.items()}
        training = TrainingState(_described(run), tensors)
        write_model(path, features, {}, metadata=metadata, version=version, training=training, peers=model.peers)


def _optimizer(entry: object) -> Optimizer:
    entry = require.section(entry, {"name": str, "options": dict}, "an optimizer", ("name", "options"))
    return make_optimizer(entry["name"], **entry["options"])


def read(path: StrPath, backend: str | Backend, threads: int | None) -> Run:
    file, peers = ModelFile(Container(path)), peers_of(backend)
    if "training" not in file.manifest:
        raise ValueError(
            "a model with no training state; to train it afresh, give ek.load(path, mmap=False) to Trainer"
        )
    described = require.section(file.manifest["training"], _FIELDS, "its training state", _REQUIRED)
    features = file.features(peers, mmap=False)
    with blaming("its optimizers"):
        optimizers = list(map(_optimizer, described["optimizers"]))

    def chosen(index: object) -> Any:
        return (
            None
            if index is None
            else optimizers[require.whole_number(index, "an optimizer's index", 0, len(optimizers) - 1)]
        )

    tables = described["tables"]
    settings = Settings(
        {name: chosen(index) for name, index in tables.items()} if isinstance(tables, dict) else chosen(tables),
        chosen(described["processors"]),
        {name: file.array(f"training.fixed_rows.{name}") for name in described.get("fixed_rows", ())},
        described.get("init", 0.01),
    )
    model = Model(features, Options(backend, described["bad_ids"], threads))
    model.metadata, model.version = file.metadata, VersionCell(file.version)
    run = Run(model, tuple(model.places), settings, 0)
    by_row = _arrays_by_row(run)

    def read_array(name: str, array: Array) -> None:
        file.read_into(array, f"training.{name}", by_row.get(name))

    fill(run, read_array)
    if "tracked_from" in described:
        tracker = Tracker(require.whole_number(described["tracked_from"], "tracked_from", 0, file.version.number))
        model.track_changes(tracker)
        for name, array in _stamps(model, run.names, file.manifest["tensors"]).items():
            read_array(name, array)
        for place in described.get("changed_states", ()):
            tracker.stamps_of(require.typed(place, str, "a processor's place"), 1)[0] = tracker.stamp_for(file.version)
    peers.agree("reading the state")
    return run
