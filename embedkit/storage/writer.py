"""Writes a model file, a chunk of rows at a time."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.errors import blaming
from .._peers import ALONE, Peers
from .._system.files import StrPath, require_intact
from ..containers.container import dtype_code
from ..containers.manifest import MODEL_KEY, digest
from ..containers.overwriting import CHECKPOINT, MODEL, require_replaceable
from ..containers.writing import Pending, Pieces, write_file
from ..engine.feature import Feature, tables_of
from ..engine.versions import Version, VersionCell
from ..plugins.members import member
from ..plugins.protocols import Processor, label
from ..plugins.registry import registry
from ..tables import formats
from ..tables.records import Records
from ..tables.table import Spread, Table, TableSpec, TrainingHints, held_rows, hints_of, source_of
from .reader import VERSION, checked_metadata
from .soundness import require_sound_parameters, require_sound_rows

# Called with each chunk of a table, as it was and as it is written.
Observer = Callable[[Table, Table], None]


class TrainingState(NamedTuple):
    settings: Mapping[str, Any]
    arrays: Mapping[str, Pending]


def _table_pieces(table: Table, spec: TableSpec, optimize: bool, observe: Observer | None) -> Pieces:
    source, target = formats.LAYOUTS[table.format], formats.LAYOUTS[spec.format]
    if not isinstance(source_of(table), Spread) and target is not source:
        with blaming(f"table {table.name!r}"):
            formats.require_large_enough(table.data, source, target)
    for first, rows in held_rows(table).pieces():
        require_sound_rows(table, rows, range(first, first + len(rows)))
        written = rows
        if target is not source:
            written = np.empty((len(rows), target.row_items(table.dim)), target.dtype)
            with blaming(f"table {table.name!r}"):
                formats.convert(rows, source, written, target, table.dim, optimize=optimize, first_row=first)
        if observe:
            observe(Table(table.name, rows, table.format), Table(table.name, written, spec.format))
        yield first, written


def _describe_processor(processor: Processor, prefix: str, tensors: dict[str, Pending]) -> tuple[dict[str, Any], bool]:
    """Its entry in the manifest, and whether it has an index."""
    if not hasattr(processor, "state"):
        raise ValueError("it has no state() method, so it cannot be saved; give it one, or leave it out")
    name, options, arrays = processor.state()
    registry.factory("processor", name)  # better to fail now than in whoever loads the file
    json.dumps(dict(options), allow_nan=False)
    index = method() if (method := member(processor, "index_arrays")) else {}
    if not isinstance(index, Mapping) or index.keys() & {*arrays, *options}:
        raise ValueError("index_arrays must return {name: array}, with other names than those of state()")
    arrays = {key: coerce.array(value, key) for key, value in {**arrays, **index}.items()}
    require_intact(*arrays.values())
    tensors |= {f"{prefix}.{key}": Pending.of(array) for key, array in arrays.items()}
    return {"name": name, "options": dict(options), "arrays": {key: f"{prefix}.{key}" for key in arrays}}, bool(index)


def _describe_features(features: Sequence[Feature], tensors: dict[str, Pending]) -> dict[str, Any]:
    processors: list[dict[str, Any]] = []
    indexed: list[int] = []
    places: dict[int, int] = {}  # a shared processor is stored once, and so is still shared after loading
    for feature in features:
        for processor in feature.processors:
            if places.setdefault(id(processor), len(processors)) == len(processors):
                with blaming(f"processor {label(processor)} on feature {feature.name!r}"):
                    entry, has_index = _describe_processor(processor, f"processors.{len(processors)}", tensors)
                if has_index:
                    indexed.append(len(processors))
                processors.append(entry)
    described = [
        {
            "name": feature.name,
            "table": feature.table.name,
            "key": feature.key,
            "pooling": feature.pooling,
            "padding_id": feature.padding_id,
            "length": feature.length,
            "pad": feature.pad,
            "processors": [places[id(processor)] for processor in feature.processors],
        }
        for feature in features
    ]
    return {"features": described, "processors": processors, "indexed_processors": indexed}


def write_model(
    path: StrPath,
    features: Sequence[Feature],
    table_formats: Mapping[str, str],
    *,
    optimize: bool = False,
    observe: Observer | None = None,
    training: TrainingState | None = None,
    metadata: Mapping[str, str],
    records: Mapping[str, Records] = {},
    version: VersionCell,
    peers: Peers = ALONE,
    force: bool = False,
) -> None:
    """Write `features`, converting the tables named in `table_formats` on the way."""
    if not force:
        require_replaceable(path, MODEL if training is None else CHECKPOINT)
    require_sound_parameters(features)
    tensors: dict[str, Pending] = {}
    manifest = {"tables": [], **_describe_features(features, tensors)}
    manifest["metadata"] = checked_metadata(metadata, TypeError)
    for name, table in tables_of(features).items():
        spec = TableSpec(name, table.rows, table.dim, table_formats.get(name, table.format))
        layout = formats.LAYOUTS[spec.format]
        manifest["tables"].append({"name": name, "rows": spec.rows, "dim": spec.dim, "format": spec.format})
        tensors[f"tables.{name}"] = Pending(
            dtype_code(layout.dtype),
            (spec.rows, layout.row_items(spec.dim)),
            _table_pieces(table, spec, optimize, observe),
            scattered=True,
        )
        if (hints := hints_of(table)) != TrainingHints():
            manifest.setdefault("training_hints", {})[name] = hints._asdict()
    for name, its in sorted(records.items()):
        manifest.setdefault("records", {})[name] = its.table
        require_intact(*(lists := its.whole()))
        tensors |= {f"records.{name}.{part}": Pending.of(array) for part, array in lists._asdict().items()}
    if training is not None:
        manifest["training"] = training.settings
        tensors |= {f"training.{name}": tensor for name, tensor in training.arrays.items()}
    manifest["version"] = (version.known or Version.first(digest({}))).ends  # for now, any version of the right length

    def name_by_contents() -> None:
        manifest["version"] = version.settle(digest(manifest)).ends

    write_file(path, MODEL_KEY, VERSION, manifest, tensors, name_by_contents, peers=peers)
