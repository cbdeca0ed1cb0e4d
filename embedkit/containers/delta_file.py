"""Reads and writes a delta: the rows, ids and processors' state that changed. docs/formats.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._peers import Peers
from .._system.files import StrPath
from ..tables import formats
from ..tables.held import Portion
from ..tables.records import Lists
from ..tables.table import TableSpec
from .container import Container
from .manifest import DELTA_KEY, MODEL_KEY, ManifestFile
from .overwriting import DELTA, require_replaceable
from .writing import Pending, write_file

VERSION = 2
ENTRY_ARRAYS = {
    "places": np.int64,
    "rows": np.int64,
    "occupied": np.bool_,
    "ids": np.int64,
    "text": np.uint8,
    "text_offsets": np.int64,
}
_MANIFEST = {"since": str, "version": list, "tables": list, "vocabularies": list, "parameters": list, "tensors": dict}
_TABLE = {"name": str, "rows": int, "dim": int, "format": str}
_VOCABULARY = {"features": list, "form": str}
_STATE = {"places": list, "name": str, "options": dict, "arrays": list}


class TableRows(NamedTuple):
    spec: TableSpec  # of the whole table, in the format of `values`
    rows: Array  # rising
    values: Array


class VocabularyRows(NamedTuple):
    features: Sequence[str]  # that have this vocabulary
    form: str
    arrays: Mapping[str, Array]  # named as in ENTRY_ARRAYS


class ChangedState(NamedTuple):
    places: Sequence[str]  # where the processor stands, each as processors.FEATURE.PLACE
    name: str  # this and the rest are its `state()`
    options: Mapping[str, Any]
    arrays: Mapping[str, Array]


class Delta(NamedTuple):
    since: str
    version: Sequence[str]  # as `Version.ends`: the last is the version that the delta leads to
    tables: Sequence[TableRows]
    vocabularies: Sequence[VocabularyRows]
    parameters: Mapping[str, Array]
    states: Sequence[ChangedState]
    records: Mapping[str, tuple[Array, Lists]]  # by name, the rows that changed and their lists
    portions: Mapping[str, Portion] = {}  # by table, this process's part of the changed rows


def write_delta(path: StrPath, delta: Delta, peers: Peers) -> None:
    require_replaceable(path, DELTA)
    tensors = {f"parameters.{index}": Pending.of(values) for index, values in enumerate(delta.parameters.values())}
    for index, table in enumerate(delta.tables):
        portion = delta.portions.get(table.spec.name)
        tensors[f"tables.{index}.rows"] = Pending.of(table.rows, portion)
        tensors[f"tables.{index}.values"] = Pending.of(table.values, portion)
    for index, vocabulary in enumerate(delta.vocabularies):
        tensors |= {f"vocabularies.{index}.{name}": Pending.of(vocabulary.arrays[name]) for name in ENTRY_ARRAYS}
    for index, state in enumerate(delta.states):
        tensors |= {f"states.{index}.{name}": Pending.of(array) for name, array in state.arrays.items()}
    for index, (rows, lists) in enumerate(delta.records.values()):
        arrays = {"rows": rows, **lists._asdict()}
        tensors |= {f"records.{index}.{name}": Pending.of(array) for name, array in arrays.items()}
    manifest = {
        "since": delta.since,
        "version": list(delta.version),
        "tables": [{field: getattr(table.spec, field) for field in _TABLE} for table in delta.tables],
        "vocabularies": [{"features": list(its.features), "form": its.form} for its in delta.vocabularies],
        "parameters": list(delta.parameters),
        "states": [state._asdict() | {"arrays": list(state.arrays)} for state in delta.states],
        "records": list(delta.records),
    }
    write_file(path, DELTA_KEY, VERSION, manifest, tensors, peers=peers)


def _array(file: ManifestFile, name: str, dtype: Any, ndim: int | None = 1) -> Array:
    array = file.array(name)
    if array.dtype != dtype or ndim not in (None, array.ndim):
        raise ValueError(f"tensor {shown(name)} is {file.tensor(name)}, which is the wrong type or rank")
    return array


def _table(file: ManifestFile, index: int, entry: object) -> TableRows:
    spec = TableSpec(**require.section(entry, _TABLE, f"tables[{index}]", _TABLE))
    layout, rows = formats.LAYOUTS[spec.format], _array(file, f"tables.{index}.rows", np.int64)
    values = _array(file, f"tables.{index}.values", layout.dtype, 2)
    if values.shape != (len(rows), layout.row_items(spec.dim)):
        raise ValueError(f"table {shown(spec.name)} has {len(rows)} changed rows, but values of shape {values.shape}")
    if len(rows) and not (rows[0] >= 0 and rows[-1] < spec.rows and (rows[1:] > rows[:-1]).all()):
        raise ValueError(f"the changed rows of table {shown(spec.name)} must rise, and lie within the table")
    return TableRows(spec, rows, values)


def _vocabulary(file: ManifestFile, index: int, entry: object) -> VocabularyRows:
    entry = require.section(entry, _VOCABULARY, f"vocabularies[{index}]", _VOCABULARY)
    stored = {"places": "rows"} if file.format_version == 1 else {}  # format 1 has no entries but a Vocabulary's
    arrays = {
        name: _array(file, f"vocabularies.{index}.{stored.get(name, name)}", dtype)
        for name, dtype in ENTRY_ARRAYS.items()
    }
    return VocabularyRows(
        [require.typed(name, str, "a feature's name") for name in entry["features"]], entry["form"], arrays
    )


def _state(file: ManifestFile, index: int, entry: object) -> ChangedState:
    entry = require.section(entry, _STATE, f"states[{index}]", _STATE)
    arrays = {
        require.typed(name, str, "an array's name"): file.array(f"states.{index}.{name}") for name in entry["arrays"]
    }
    places = [require.typed(place, str, "a processor's place") for place in entry["places"]]
    return ChangedState(places, entry["name"], entry["options"], arrays)


def _records(file: ManifestFile, index: int) -> tuple[Array, Lists]:
    rows = _array(file, f"records.{index}.rows", np.int64)
    lists = Lists.checked(file.array(f"records.{index}.offsets"), file.array(f"records.{index}.words"))
    if len(rows) != len(lists.offsets) - 1 or not 0 <= rows.min(initial=0) <= rows.max(initial=0) < 2**32:
        raise ValueError("its records need a row, under 2**32, for each list")
    return rows, lists


def _opened(container: Container) -> ManifestFile:
    if DELTA_KEY not in container.metadata:
        kind = "a whole model; load it instead" if MODEL_KEY in container.metadata else "some other safetensors file"
        raise ValueError(f"not a delta, but {kind}")
    return ManifestFile(container, DELTA_KEY, VERSION)


def version_in(container: Container) -> Any:
    """`Delta.version`, from the header alone."""
    return _opened(container).manifest.get("version")


def read_delta(container: Container) -> Delta:
    """All of it, in private memory, with every checksum checked."""
    file = _opened(container)
    container.file.verify()
    manifest = require.section(file.manifest, _MANIFEST | {"states": list, "records": list}, "its manifest", _MANIFEST)
    return Delta(
        manifest["since"],
        manifest["version"],
        [_table(file, index, entry) for index, entry in enumerate(manifest["tables"])],
        [_vocabulary(file, index, entry) for index, entry in enumerate(manifest["vocabularies"])],
        {
            require.typed(name, str, "a parameter's name"): _array(file, f"parameters.{index}", np.float32, None)
            for index, name in enumerate(manifest["parameters"])
        },
        [_state(file, index, entry) for index, entry in enumerate(manifest.get("states", ()))],
        {
            require.typed(name, str, "a record's name"): _records(file, index)
            for index, name in enumerate(manifest.get("records", ()))
        },
    )
