"""`Trainer.save_delta`: gathering what changed after a version."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import RowError
from .._system.files import StrPath
from ..containers.delta_file import ChangedState, Delta, TableRows, VocabularyRows, write_delta
from ..engine.engine import formats_by_table
from ..engine.model import Model
from ..engine.states import by_place, observes, parameters
from ..engine.versions import PARAMETERS
from ..plugins.protocols import label
from ..storage.soundness import require_sound_parameters, require_sound_rows
from ..tables import formats
from ..tables.table import Table, held_rows


def _table_rows(table: Table, rows: Array, values: Array, format: str) -> TableRows:
    spec, source = replace(table.spec, format=format), formats.LAYOUTS[table.format]
    require_sound_rows(table, values, rows)
    try:
        return TableRows(spec, rows, formats.converted(values, source, formats.LAYOUTS[format], table.dim))
    except RowError as error:
        raise ValueError(f"table {shown(table.name)}: row {rows[error.row]} {error.cause}") from None


def _changed_states(model: Model, changed: Mapping[str, Array]) -> list[ChangedState]:
    """A processor that observes or takes new ids must have a `state()`, or servers could not follow it."""
    places = dict[int, list[str]]()
    for place, processor in (processors := by_place(model.features)).items():
        if len(changed[place]):
            places.setdefault(id(processor), []).append(place)
        elif (observes(processor) or hasattr(processor, "with_ids")) and not hasattr(processor, "state"):
            raise ValueError(f"processor {label(processor)} can change, but has no state() for a delta to carry")
    states = []
    for its in places.values():
        name, options, arrays = processors[its[0]].state()
        states.append(ChangedState(its, name, dict(options), {key: np.array(array) for key, array in arrays.items()}))
    return states


def gather(model: Model, since: str, format: str | Mapping[str, str] | None) -> Delta:
    """Copies of all that changed after `since`. Hold the model's lock."""
    if model.tracker is None:
        raise ValueError("changes are not tracked; build the Trainer with track_changes=True before the first export")
    require_sound_parameters(model.features)
    wanted = formats_by_table({} if format is None else format, model.tables)
    version = model.version_for_export(model.features).settle()
    changed, tables, portions = model.tracker.changed_since(since, version), [], {}
    for name, table in model.tables.items():
        rows, values, portions[name] = held_rows(table).picked(changed[f"tables.{name}"])
        tables.append(_table_rows(table, rows, values, wanted.get(name, table.format)))
    id_maps = []
    for live in model.id_maps:
        if live.is_vocabulary or len(changed[live.name]):
            arrays = live.entries.read(changed[live.name])._asdict()
            id_maps.append(VocabularyRows(live.features, arrays.pop("form"), arrays))
    learned = parameters(model.features) if len(changed[PARAMETERS]) else {}
    copies = {name: values.copy() for name, values in learned.items()}
    records = {name: (rows := changed[f"records.{name}"], its.read(rows)) for name, its in model.records.items()}
    return Delta(since, version.ends, tables, id_maps, copies, _changed_states(model, changed), records, portions)


def write_changes(model: Model, path: StrPath, since: str, format: str | Mapping[str, str] | None) -> str:
    """Returns the version that the delta leads to."""
    with model.peers.operation("save_delta"):
        with model.lock:
            delta = gather(model, since, format)
        write_delta(path, delta, model.peers)
    return delta.version[-1]
