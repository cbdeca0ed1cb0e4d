"""`Engine.apply`: checking that a delta belongs to a model, and making its change."""

import os
from functools import partial
from operator import setitem
from typing import Any

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._system.files import StrPath
from ..containers.container import Container
from ..containers.delta_file import Delta, TableRows, read_delta
from ..plugins.protocols import label
from ..processors.entries import Change
from ..tables import formats
from ..tables.table import Table
from .cpu import is_cpu_backend
from .live import each_once
from .model import PARAMETERS, Model, any_alive
from .versions import Action, Version, VersionCell


def _require_successor(delta: Delta, new: Version, own: Version) -> None:
    """Raise unless the model's version lies between the delta's start and end.

    A delta holds each changed row's final values, so it also serves a model that is already part of the way.
    """
    if not new.includes(delta.since):
        raise ValueError(f"damaged: version {delta.since} does not lead to {new}")
    if new.includes(str(own)) and own.includes(delta.since):
        return
    if new.includes(str(own)):
        cause = "a delta before it is missing"
    elif new.ends[0].partition("-")[0] == own.ends[0].partition("-")[0]:
        cause = "they are on different branches, as after resuming from a checkpoint; export the whole model"
    else:
        cause = "it is for another model"
    raise ValueError(f"this delta leads from version {delta.since} to {new}, but the engine is at {own}: {cause}")


def _require_whole(delta: Delta, model: Model) -> None:
    """Raise unless the delta covers every table and vocabulary of the model.

    A version stands for the whole model, but a trainer that has only a part knows nothing of the rest.
    """
    tables, features = (
        {part.spec.name for part in delta.tables},
        {f for its in delta.vocabularies for f in its.features},
    )
    lacking = [f"table {shown(name)}" for name in model.tables if name not in tables]
    lacking += [
        f"the vocabulary of {shown(v.features[0])}" for v in model.vocabularies if features.isdisjoint(v.features)
    ]
    if lacking:
        raise ValueError(f"it comes from a trainer without {lacking[0]}, so it cannot bring that up to date")


def _stored_values(changed: TableRows, table: Table) -> Array:
    spec, _, values = changed
    with blaming(f"table {shown(table.name)}"):
        if (spec.rows, spec.dim) != (table.rows, table.dim):
            raise ValueError(f"it is {table.rows} × {table.dim} here, but {spec.rows} × {spec.dim} in the delta")
        if spec.format == table.format:
            return values
        source, target = formats.LAYOUTS[spec.format], formats.LAYOUTS[table.format]
        if source.quantized:
            raise ValueError(
                f"it is {table.format} here, but its rows came as {spec.format}; send that format, or floats"
            )
        return formats.converted(values, source, target, table.dim)


def _processor_actions(delta: Delta, model: Model) -> list[Action]:
    """A model may have only some of the trainer's features, so what belongs to the others is passed over."""
    actions, staged = list[Action](), set[str]()
    for features, form, arrays in delta.vocabularies:
        for live in each_once(model.live[name] for name in features if name in model.live):
            with blaming(f"the vocabulary of {shown(live.features[0])}", ValueError):
                if live.name in staged:
                    raise ValueError("the delta has it twice")
                staged.add(live.name)
                actions.append(live.entries.stage(Change(**arrays, form=form)))
    for name, own in model.parameters(model.features).items():
        if (values := delta.parameters.get(name)) is not None:
            if values.shape != own.shape:
                raise ValueError(f"{shown(name)} has shape {own.shape} here, but {values.shape} in the delta")
            actions.append(partial(setitem, own, ..., values))
    return actions


def _as_records(rows: Array) -> Array:
    """A view with each row as one item, which NumPy copies in one piece."""
    return rows.view(np.uint8).view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


def _apply(model: Model, delta: Delta) -> bool:
    new = Version.checked(delta.version)
    parts = {part.spec.name: part for part in delta.tables if part.spec.name in model.tables}
    touched = [name for name, part in parts.items() if len(part.rows)]
    with model.lock:
        if model.version.settle().includes(str(new)):
            return False
        _require_successor(delta, new, model.version.settle())
        _require_whole(delta, model)
        if model.tracker is not None:
            raise ValueError("this engine's changes are tracked, so it sends deltas and cannot also take them")
        if any(len(its.arrays["rows"]) for its in delta.vocabularies) and any_alive(model.runs):
            raise ValueError("it gives rows to other ids, but this engine's Trainer has state for the old ones")
        values = {name: _stored_values(part, model.tables[name]) for name, part in parts.items()}
        model.make_writable(touched)
    with model.changing(touched):
        if model.version.settle().includes(str(new)):  # another thread has applied it meanwhile
            return False
        _require_successor(delta, new, model.version.settle())
        actions = _processor_actions(delta, model)
        for name in touched:
            rows, data = parts[name].rows, model.tables[name].data
            for column in data[:, 0], data[:, -1]:  # this takes the page faults now, while lookups can still run
                column[rows] = column[rows]
            actions.append(partial(setitem, _as_records(data), rows, _as_records(values[name])))
        changed: dict[str, Any] = {PARAMETERS: 0} if delta.parameters else {}
        changed |= dict.fromkeys(live.name for live in model.vocabularies)
        model.commit(actions, changed, whole=True, version=VersionCell(new))
    return True


def apply_delta(model: Model, path: StrPath) -> bool:
    if not is_cpu_backend(backend := model.options.backend):
        name = backend if isinstance(backend, str) else label(backend)
        raise ValueError(
            f"the backend {name} cannot take a delta, since it may hold its own copy of the tables; "
            "update the model file with `embedkit apply`, and load that"
        )
    with blaming(os.fspath(path), ValueError):
        return _apply(model, read_delta(Container(path)))
