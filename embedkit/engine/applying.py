"""`Engine.apply`: checking that a delta belongs to a model, and staging its change."""

import os
from functools import partial

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._system.files import StrPath
from ..containers.container import Container
from ..containers.delta_file import Delta, TableRows, read_delta
from ..plugins.protocols import ProcessorState
from ..processors.listings import Listing
from ..tables import formats
from ..tables.table import Table, storage_of
from .change import Change
from .cpu import is_cpu_backend
from .live import each_once
from .model import Model
from .states import by_place, parameters, rebuilt
from .versions import Version, VersionCell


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
    elif new.is_related_to(own):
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
    spec, rows, values = changed
    with blaming(f"table {shown(table.name)}"):
        if spec.dim != table.dim or spec.rows != table.rows + (rows >= table.rows).sum():  # all new rows are sent
            raise ValueError(f"it is {table.rows} × {table.dim} here, but {spec.rows} × {spec.dim} in the delta")
        if spec.format == table.format:
            return values
        source, target = formats.LAYOUTS[spec.format], formats.LAYOUTS[table.format]
        if source.quantized:
            raise ValueError(
                f"it is {table.format} here, but its rows came as {spec.format}; send that format, or floats"
            )
        return formats.converted(values, source, target, table.dim)


def _stage_tables(delta: Delta, change: Change) -> None:
    for part in delta.tables:
        if (name := part.spec.name) in change.model.tables:
            stored = _stored_values(part, change.model.tables[name])
            if len(part.rows):
                change.make_writable(name, part.spec.rows)
                change.write(name, part.rows, stored)


def _stage_id_maps(delta: Delta, change: Change) -> None:
    model, seen = change.model, set[str]()
    for features, form, arrays in delta.vocabularies:
        for live in each_once(model.live[name] for name in features if name in model.live):
            with blaming(f"the vocabulary of {shown(live.features[0])}", ValueError):
                if live.name in seen:
                    raise ValueError("the delta has it twice")
                seen.add(live.name)
                staged = live.entries.stage(listing := Listing(**arrays, form=form))
                for table in live.tables:
                    if (largest := listing.rows.max(initial=-1)) >= change.table(table).rows:
                        raise ValueError(f"it gives row {largest}, which table {shown(table)} lacks")
                    change.start_afresh(table, listing.rows[np.isin(listing.places, staged.edit.places)])
                change.edit(live, staged)


def _stage_processors(delta: Delta, change: Change) -> None:
    for name, own in parameters(change.model.features).items():
        if (values := delta.parameters.get(name)) is not None:
            if values.shape != own.shape:
                raise ValueError(f"{shown(name)} has shape {own.shape} here, but {values.shape} in the delta")
            change.set_parameter(own, values)
    processors = by_place(change.model.features)
    for places, name, options, arrays in delta.states:
        for place in {id(processors[place]): place for place in places if place in processors}.values():
            with blaming(shown(place), ValueError):
                change.replace(processors[place], rebuilt(ProcessorState(name, options, arrays)))


def _stage_delta(delta: Delta, change: Change) -> bool:
    """A model may have only some of the trainer's features, so what belongs to the others is passed over."""
    model, new = change.model, Version.checked(delta.version)
    for file in filter(None, {storage_of(table).file for table in model.tables.values()}):
        file.require_unchanged()
    if model.version.settle().includes(str(new)):
        return False
    _require_successor(delta, new, model.version.settle())
    _require_whole(delta, model)
    if model.tracker is not None and not model.relays:
        raise ValueError("this engine's changes are tracked, so it sends deltas and cannot also take them")
    _stage_tables(delta, change)
    _stage_id_maps(delta, change)
    _stage_processors(delta, change)
    for name, (rows, lists) in delta.records.items():
        if name in model.records:
            change.write_records(name, rows, lists)
    change.version, change.alters_answers = VersionCell(new), True
    return True


def apply_delta(model: Model, path: StrPath) -> bool:
    if not is_cpu_backend(model.options.backend):
        raise ValueError(
            f"the backend {model.backend_name} cannot take a delta, since it may hold its own copy of the tables; "
            "update the model file with `embedkit apply`, and load that"
        )
    with blaming(os.fspath(path), ValueError):
        return model.change(partial(_stage_delta, read_delta(Container(path))))
