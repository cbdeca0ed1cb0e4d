"""Writes a model file, a chunk of rows at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._system.files import StrPath, replacing
from ..engine.feature import Feature, tables_of
from ..plugins.protocols import Indexed, Processor, label
from ..plugins.registry import registry
from ..tables import formats
from ..tables.table import Table, TableSpec
from .container import build_header, dtype_code
from .reader import CHECKSUM_KEY, MANIFEST_KEY, VERSION, VERSION_KEY, checked_metadata, checksum

# Called with each chunk of a table, as it was and as it is written.
Observer = Callable[[Table, Table], None]


class TrainingState(NamedTuple):
    settings: Mapping[str, Any]
    arrays: Mapping[str, Array]


class _Pending(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    chunks: Iterable[Array]


def _table_chunks(table: Table, spec: TableSpec, optimize: bool, observe: Observer | None) -> Iterator[Array]:
    source, target = formats.LAYOUTS[table.format], formats.LAYOUTS[spec.format]
    for part in formats.row_ranges(table.rows, formats.FLOAT32.row_bytes(table.dim)):
        rows = written = table.data[part]
        if target is not source:
            written = np.empty((len(rows), target.row_items(table.dim)), target.dtype)
            with blaming(f"table {table.name!r}"):
                formats.convert(rows, source, written, target, table.dim, optimize=optimize, first_row=part.start)
        if observe:
            observe(Table(table.name, rows, table.format), Table(table.name, written, spec.format))
        yield written


def _describe_processor(processor: Processor, prefix: str, tensors: dict[str, _Pending]) -> dict[str, Any]:
    if not hasattr(processor, "state"):
        raise ValueError("it has no state() method, so it cannot be saved; give it one, or leave it out")
    name, options, arrays = processor.state()
    registry.factory("processor", name)  # better to fail now than in whoever loads the file
    json.dumps(dict(options), allow_nan=False)
    if isinstance(processor, Indexed):
        arrays = {**arrays, **processor.__index_arrays__()}
    for key, value in arrays.items():
        array = coerce.array(value, key)
        tensors[f"{prefix}.{key}"] = _Pending(
            dtype_code(array.dtype), array.shape, [array.astype(array.dtype.newbyteorder("="), copy=False)]
        )
    return {"name": name, "options": dict(options), "arrays": {key: f"{prefix}.{key}" for key in arrays}}


def _describe_features(features: Sequence[Feature], tensors: dict[str, _Pending]) -> dict[str, Any]:
    processors: list[dict[str, Any]] = []
    places: dict[int, int] = {}  # a shared processor is stored once, and so is still shared after loading
    for feature in features:
        for processor in feature.processors:
            if places.setdefault(id(processor), len(processors)) == len(processors):
                with blaming(f"processor {label(processor)} on feature {feature.name!r}"):
                    processors.append(_describe_processor(processor, f"processors.{len(processors)}", tensors))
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
    return {"features": described, "processors": processors}


def write_model(
    path: StrPath,
    features: Sequence[Feature],
    table_formats: Mapping[str, str],
    *,
    optimize: bool = False,
    observe: Observer | None = None,
    training: TrainingState | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `features`, converting the tables named in `table_formats` on the way."""
    tensors: dict[str, _Pending] = {}
    manifest = {"tables": [], **_describe_features(features, tensors)}
    manifest["metadata"] = {} if metadata is None else checked_metadata(metadata, TypeError)
    for name, table in tables_of(features).items():
        spec = TableSpec(name, table.rows, table.dim, table_formats.get(name, table.format))
        layout = formats.LAYOUTS[spec.format]
        manifest["tables"].append({"name": name, "rows": spec.rows, "dim": spec.dim, "format": spec.format})
        tensors[f"tables.{name}"] = _Pending(
            dtype_code(layout.dtype),
            (spec.rows, layout.row_items(spec.dim)),
            _table_chunks(table, spec, optimize, observe),
        )
    if training is not None:
        manifest["training"] = training.settings
        for name, array in training.arrays.items():
            tensors[f"training.{name}"] = _Pending(dtype_code(array.dtype), array.shape, [array])
    manifest["tensors"] = {
        name: {"dtype": tensor.dtype, "shape": tensor.shape, "crc32": checksum([])} for name, tensor in tensors.items()
    }

    def header() -> bytes:
        text = json.dumps(manifest, separators=(",", ":"))
        strings = {VERSION_KEY: str(VERSION), MANIFEST_KEY: text, CHECKSUM_KEY: checksum([text.encode()])}
        return build_header({name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}, strings)

    with replacing(path) as file:

        def written(chunks: Iterable[Array]) -> Iterator[Array]:
            for chunk in chunks:
                raw = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8)
                file.write(raw.data)
                yield raw

        file.write(header())
        for name, tensor in tensors.items():
            file.write(bytes(-file.tell() % formats.ALIGNMENT))
            manifest["tensors"][name]["crc32"] = checksum(written(tensor.chunks))
        file.seek(0)
        file.write(header())  # the same size: checksums have a fixed width
