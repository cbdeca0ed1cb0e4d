"""A model file with a training run's state in it. docs/formats.md describes it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._checks import coerce, require
from .._checks.errors import blaming
from .._system.files import StrPath
from ..engine.model import Model, Options
from ..plugins.optimizing import settings_of
from ..plugins.protocols import Optimizer
from ..storage.container import Container
from ..storage.reader import ModelFile
from ..storage.writer import TrainingState, write_model
from ..tables.formats import row_ranges
from .optimizers import make_optimizer
from .run import Run, Settings

_REQUIRED: dict[str, Any] = {"optimizers": list, "tables": int | dict, "processors": int | None, "bad_ids": str}
_FIELDS = _REQUIRED | {"fixed_rows": list}


def _described(run: Run) -> dict[str, Any]:
    optimizer, processors, fixed_rows = run.settings
    indexes: dict[int, int] = {}  # an optimizer that is used twice is still one after loading, with one `lr`
    entries: list[dict[str, Any]] = []

    def index(its: Optimizer) -> int:
        if indexes.setdefault(id(its), len(entries)) == len(entries):
            entries.append(dict(zip(("name", "options"), settings_of(its), strict=True)))
        return indexes[id(its)]

    tables = (
        {name: index(its) for name, its in optimizer.items()} if isinstance(optimizer, Mapping) else index(optimizer)
    )
    described = {"tables": tables, "processors": None if processors is None else index(processors)}
    described |= {"optimizers": entries, "bad_ids": run.model.options.bad_ids}  # type: ignore[dict-item]
    return described | {"fixed_rows": list(fixed_rows)} if fixed_rows else described


def _require_finite_state(run: Run) -> None:
    if run.learners is not None:
        run.learners.require_finite()
    for table, state in run.training.state.items():
        for name, array in state.items():
            for part in row_ranges(len(array), max(1, array[:1].nbytes)):
                if (bad := ~np.isfinite(array[part])).any():
                    row = part.start + coerce.first(bad, name)[1][0]
                    raise ValueError(f"the optimizer's {name!r} for row {row} of table {table!r} is no longer finite")


def write(path: StrPath, run: Run, metadata: Mapping[str, str] | None) -> None:
    """A run that has diverged is refused, since its file may replace the last good one."""
    model = run.model
    with model.lock:
        run.require_nothing_pending("save")
        _require_finite_state(run)
        arrays = run.arrays() | {f"fixed_rows.{name}": rows for name, rows in run.settings.fixed_rows.items()}
        notes = model.notes if metadata is None else model.notes._replace(metadata=metadata)
        training = TrainingState(_described(run), arrays, run.optimizers)
        write_model(path, list(map(model.feature, run.names)), {}, notes=notes, training=training)


def _optimizer(entry: object) -> Optimizer:
    entry = require.section(entry, {"name": str, "options": dict}, "an optimizer", ("name", "options"))
    return make_optimizer(entry["name"], **entry["options"])


def read(path: StrPath, threads: int | None) -> Run:
    file = ModelFile(Container(path))
    if "training" not in file.manifest:
        raise ValueError(
            "a model with no training state; to train it afresh, give ek.load(path, mmap=False) to Trainer"
        )
    described = require.section(file.manifest["training"], _FIELDS, "its training state", _REQUIRED)
    file.verify()  # a trainer would spread any damage
    with blaming("its optimizers"):
        optimizers = list(map(_optimizer, described["optimizers"]))

    def chosen(index: object) -> Optimizer:
        return optimizers[require.whole_number(index, "an optimizer's index", 0, len(optimizers) - 1)]

    tables = described["tables"]
    settings = Settings(
        {name: chosen(index) for name, index in tables.items()} if isinstance(tables, dict) else chosen(tables),
        None if described["processors"] is None else chosen(described["processors"]),
        {name: file.array(f"training.fixed_rows.{name}") for name in described.get("fixed_rows", ())},
    )
    model = Model(file.features(mmap=False), Options(bad_ids=described["bad_ids"], threads=threads))
    model.notes = file.notes
    run = Run(model, tuple(model.places), settings, 0)
    for name, array in run.arrays().items():
        file.read_into(array, f"training.{name}")
    return run
