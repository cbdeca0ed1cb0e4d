"""Reads and writes a delta: the rows, vocabulary entries and parameters that changed. docs/formats.md describes it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._system.files import StrPath
from .._system.ranks import Ranks
from ..tables import formats
from ..tables.spread import Portion
from ..tables.table import TableSpec
from .container import Container
from .manifest import DELTA_KEY, MODEL_KEY, ManifestFile, Pending, write_file

VERSION = 1
ENTRY_ARRAYS = {"rows": np.int64, "occupied": np.bool_, "ids": np.int64, "text": np.uint8, "text_offsets": np.int64}
_MANIFEST = {"since": str, "version": list, "tables": list, "vocabularies": list, "parameters": list, "tensors": dict}
_TABLE = {"name": str, "rows": int, "dim": int, "format": str}
_VOCABULARY = {"features": list, "form": str}


class TableRows(NamedTuple):
    spec: TableSpec  # of the whole table, in the format of `values`
    rows: Array  # rising
    values: Array


class VocabularyRows(NamedTuple):
    features: Sequence[str]  # that have this vocabulary
    form: str
    arrays: Mapping[str, Array]  # named as in ENTRY_ARRAYS


class Delta(NamedTuple):
    since: str
    version: Sequence[str]  # as `Version.ends`: the last is the version that the delta leads to
    tables: Sequence[TableRows]
    vocabularies: Sequence[VocabularyRows]
    parameters: Mapping[str, Array]
    portions: Mapping[str, Portion] = {}  # by table, when each rank has only some of the changed rows


def write_delta(path: StrPath, delta: Delta, ranks: Ranks | None = None) -> None:
    tensors = {f"parameters.{index}": Pending.of(values) for index, values in enumerate(delta.parameters.values())}
    for index, table in enumerate(delta.tables):
        portion = delta.portions.get(table.spec.name)
        tensors[f"tables.{index}.rows"] = Pending.of(table.rows, portion)
        tensors[f"tables.{index}.values"] = Pending.of(table.values, portion)
    for index, vocabulary in enumerate(delta.vocabularies):
        tensors |= {f"vocabularies.{index}.{name}": Pending.of(vocabulary.arrays[name]) for name in ENTRY_ARRAYS}
    manifest = {
        "since": delta.since,
        "version": list(delta.version),
        "tables": [{field: getattr(table.spec, field) for field in _TABLE} for table in delta.tables],
        "vocabularies": [{"features": list(its.features), "form": its.form} for its in delta.vocabularies],
        "parameters": list(delta.parameters),
    }
    write_file(path, DELTA_KEY, VERSION, manifest, tensors, ranks=ranks)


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
    arrays = {name: _array(file, f"vocabularies.{index}.{name}", dtype) for name, dtype in ENTRY_ARRAYS.items()}
    return VocabularyRows(
        [require.typed(name, str, "a feature's name") for name in entry["features"]], entry["form"], arrays
    )


def read_delta(container: Container) -> Delta:
    """All of it, in private memory, with every checksum checked."""
    if DELTA_KEY not in container.metadata:
        kind = "a whole model; load it instead" if MODEL_KEY in container.metadata else "some other safetensors file"
        raise ValueError(f"not a delta, but {kind}")
    file = ManifestFile(container, DELTA_KEY, VERSION)
    manifest = require.section(file.manifest, _MANIFEST, "its manifest", _MANIFEST)
    return Delta(
        manifest["since"],
        manifest["version"],
        [_table(file, index, entry) for index, entry in enumerate(manifest["tables"])],
        [_vocabulary(file, index, entry) for index, entry in enumerate(manifest["vocabularies"])],
        {
            require.typed(name, str, "a parameter's name"): _array(file, f"parameters.{index}", np.float32, None)
            for index, name in enumerate(manifest["parameters"])
        },
    )
