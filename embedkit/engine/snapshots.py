"""A model as named arrays, for PyTorch's `state_dict` and `load_state_dict`."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..plugins.members import member
from ..plugins.protocols import ProcessorState
from ..processors.id_mapping import entries_of
from ..processors.listings import KINDS, Listing, checked_vector
from ..processors.remap import Remap
from .change import Change
from .feature import Feature, tables_of
from .live import Live
from .model import Model
from .states import by_place, fingerprints, observes, parameters, rebuilt

_FORMS = list(KINDS)  # a snapshot holds a form as its place here
_ENTRY_ARRAYS = dict.fromkeys(["occupied", "ids", "text", "text_offsets", "form"], np.ndarray)


def _observers(features: Sequence[Feature]) -> dict[str, Any]:
    return {
        f"{place}.state": its for place, its in by_place(features).items() if observes(its) and hasattr(its, "state")
    }


def arrays_of(model: Model, features: Sequence[Feature]) -> dict[str, Array]:
    """By name, all that training can change in these features. Tables and parameters are not copied."""
    arrays = {f"tables.{name}": table.data for name, table in tables_of(features).items()} | parameters(features)
    for live in model.vocabularies:
        if any(feature.name in live.features for feature in features):
            whole = live.entries.read(np.arange(live.entries.store.size))
            parts = whole._asdict() | {"form": np.array([_FORMS.index(whole.form)], np.int64)}
            arrays |= {f"{live.name}.{name}": parts[name] for name in _ENTRY_ARRAYS}
    for prefix, processor in _observers(features).items():
        name, options, its_arrays = processor.state()
        arrays[prefix] = np.frombuffer(json.dumps([name, dict(options)]).encode(), np.uint8)
        arrays |= {f"{prefix}.{key}": np.asarray(array) for key, array in its_arrays.items()}
    return arrays


def checksums_of(features: Sequence[Feature]) -> dict[str, Array]:
    """A checksum of each processor that gives ids their rows and is not in a snapshot, such as a `Remap` or a `Hash`.

    It is in whole bytes, which no conversion of a state dict's floats or integers can round.
    """
    found, crcs = {}, fingerprints(features)
    for place, processor in by_place(features).items():
        if isinstance(processor, Remap):  # its state also has a hash table, and entries in any order
            whole = (entries := entries_of(processor)).read(np.flatnonzero(entries.occupied()))
            order = np.argsort(whole.ids)
            crcs[place] = zlib.crc32(whole.rows[order].data, zlib.crc32(whole.ids[order].data))
        if place in crcs and member(processor, "table_rows") is not None and not observes(processor):
            found[f"{place}.checksum"] = np.frombuffer(crcs[place].to_bytes(4), np.uint8)
    return found


def growing_tables(model: Model) -> list[str]:
    """The tables of which a snapshot may have another number of rows."""
    return [table for live in model.vocabularies if live.grows for table in live.tables]


def under(prefix: str, values: Mapping[str, Array]) -> dict[str, Array]:
    """The values named `prefix.PART`, by their parts."""
    return {part: values[name] for name in values for owner, _, part in [name.rpartition(".")] if owner == prefix}


def _padded(array: Array, rows: int, value: Any = 0) -> Array:
    padding = np.full((max(0, rows - len(array)), *array.shape[1:]), value, array.dtype)
    return np.concatenate([array, padding]) if len(padding) else array


def _listing(live: Live, snapshot: Mapping[str, Array]) -> Listing:
    """Entries that a growing vocabulary has gained since the snapshot become free."""
    arrays = require.section(dict(snapshot), _ENTRY_ARRAYS, "a vocabulary's snapshot", required=_ENTRY_ARRAYS)
    code = require.whole_number(checked_vector(arrays["form"], "form", np.int64, 1)[0], "form", 0, len(_FORMS) - 1)
    given, size = len(arrays["ids"]), live.entries.store.size
    if given != size and not live.grows:
        raise ValueError(f"the snapshot has {given:,} rows, but the vocabulary has {size:,}")
    places, offsets = np.arange(max(given, size)), _padded(arrays["text_offsets"], size + 1, len(arrays["text"]))
    occupied, ids = _padded(arrays["occupied"], size), _padded(arrays["ids"], size)
    return Listing(places, occupied, ids, places, arrays["text"], offsets, _FORMS[code])


def stage_overwrite(values: Mapping[str, Array], change: Change) -> None:
    """Give these values to the model's arrays of those names. They have the arrays' types and widths."""
    model = change.model
    for live in model.vocabularies:
        if snapshot := under(live.name, values):
            with blaming(f"the vocabulary of {shown(live.features[0])}"):
                change.edit(live, staged := live.entries.stage(_listing(live, snapshot)))
            for table in live.tables:
                change.start_afresh(table, staged.edit.places)
    for name in model.tables:
        if (stored := values.get(f"tables.{name}")) is not None:
            change.make_writable(name, len(stored))
            rows = change.table(name).rows
            change.write(name, np.arange(rows), np.ascontiguousarray(_padded(stored, rows)))
    for name, array in parameters(model.features).items():
        if name in values:
            change.set_parameter(array, values[name])
    for prefix, processor in _observers(model.features).items():
        if prefix in values:
            name, options = json.loads(values[prefix].tobytes())
            arrays = {key: array.copy() for key, array in under(prefix, values).items()}
            change.replace(processor, rebuilt(ProcessorState(name, options, arrays)))
