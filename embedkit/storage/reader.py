"""Reads a model file. docs/formats.md describes the format."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from .._checks import require
from .._checks.coerce import Array
from ..engine.feature import Feature
from ..engine.model import Notes
from ..plugins.protocols import Processor
from ..plugins.registry import make_processor
from ..tables import formats
from ..tables.table import FilePlace, Table, TableSpec, TrainingHints, described
from .container import DTYPES, Container, Tensor, dtype_code, parse_json

VERSION = 3
ALWAYS_CHECKED_BYTES = 1 << 20  # a larger array of a processor with an index is treated like a table
VERSION_KEY, MANIFEST_KEY, CHECKSUM_KEY = "embedkit_version", "embedkit_manifest", "embedkit_manifest_crc32"

_SECTIONS: dict[str, dict[str, Any]] = {
    "tables": {"name": str, "rows": int, "dim": int, "format": str},
    "processors": {"name": str, "options": dict, "arrays": dict},
    "features": {
        "name": str,
        "table": str,
        "key": str | list,
        "pooling": str | None,
        "padding_id": int | str | None,
        "processors": list,
        "length": int | None,
        "pad": str,
    },
}
_HINTS = {"fixed_rows": list, "frozen": bool, "scales_by_frequency": bool}
_ADDED_TO_FEATURES_IN_2 = {"length": None, "pad": "end"}


def checksum(chunks: Iterable[Any]) -> str:
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def checked_metadata(value: object, error: type[Exception]) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise error(f"metadata must map strings to strings, not be a {type(value).__name__}")
    for name, text in value.items():
        if not (isinstance(name, str) and isinstance(text, str)):
            raise error(f"metadata must map strings to strings, not {name!r:.80} to {text!r:.80}")
    return dict(value)


def _manifest(metadata: dict[str, Any]) -> dict[str, Any]:
    if VERSION_KEY not in metadata:
        raise ValueError(
            "a safetensors file, but not an embedkit model; for a checkpoint, use `embedkit convert --config`"
        )
    if metadata[VERSION_KEY] not in [str(version) for version in range(1, VERSION + 1)]:
        raise ValueError(
            f"it has format version {metadata[VERSION_KEY]!r:.20}, and this embedkit reads up to {VERSION}; "
            "upgrade embedkit"
        )
    text = require.typed(metadata.get(MANIFEST_KEY), str, "its manifest")
    if checksum([text.encode(errors="replace")]) != metadata.get(CHECKSUM_KEY):
        raise ValueError("damaged: its manifest does not match its checksum")
    manifest = parse_json(text, "its manifest")
    require.typed(manifest.get("tensors"), dict, "the manifest's tensors")
    for section, fields in _SECTIONS.items():
        for index, entry in enumerate(require.typed(manifest.get(section), list, f"the manifest's {section}")):
            if section == "features" and metadata[VERSION_KEY] == "1" and isinstance(entry, dict):
                entry.update(_ADDED_TO_FEATURES_IN_2)
            require.section(entry, fields, f"{section}[{index}]", required=fields)
    return manifest


def _hints(entry: object, spec: TableSpec) -> TrainingHints:
    entry = dict(require.section(entry, _HINTS, f"the training hints of table {spec.name!r}"))
    rows = tuple(require.whole_number(row, "a fixed row", 0, spec.rows - 1) for row in entry.pop("fixed_rows", ()))
    return TrainingHints(rows, **entry)


class ModelFile:
    """A model file whose header is consistent. No table has been read, and no plugin run."""

    def __init__(self, container: Container) -> None:
        self.container = container
        self.manifest = _manifest(container.metadata)
        self.version = int(container.metadata[VERSION_KEY])
        self.notes = Notes(*(checked_metadata(self.manifest.get(name, {}), ValueError) for name in Notes._fields))
        for name, entry in self.manifest["tensors"].items():
            tensor, entry = container.tensors.get(name), require.typed(entry, dict, f"the entry for {name!r}")
            if tensor is None or (entry.get("dtype"), entry.get("shape")) != (tensor.dtype, list(tensor.shape)):
                raise ValueError(f"tensor {name!r} is {tensor or 'missing'}, but the manifest says {entry!r:.200}")
        self.specs = {entry["name"]: TableSpec(**entry) for entry in self.manifest["tables"]}
        for name, spec in self.specs.items():
            tensor, layout = self._tensor(f"tables.{name}"), formats.LAYOUTS[spec.format]
            shape = (spec.rows, layout.row_items(spec.dim))
            if tensor.shape != shape or DTYPES.get(tensor.dtype) != (layout.dtype_name, layout.itemsize):
                raise ValueError(
                    f"table {name!r} is {spec.rows} × {spec.dim} in {spec.format}, but its tensor is {tensor}"
                )
        processors = range(len(self.manifest["processors"]))
        for entry in self.manifest["features"]:
            if entry["table"] not in self.specs or not all(
                type(i) is int and i in processors for i in entry["processors"]
            ):
                raise ValueError(f"feature {entry['name']!r} refers to a table or a processor that is not there")
        # Before any processor could have an index, the manifest did not list those that do.
        remaps = [i for i in processors if self.manifest["processors"][i]["name"] == "remap"]
        usual = [i for i in remaps if "slots" in self.manifest["processors"][i]["arrays"]]
        indexed = require.typed(self.manifest.get("indexed_processors", usual), list, "its indexed_processors")
        self._indexed = {require.typed(i, int, "a processor's index") for i in indexed}
        self.vocabularies = [i for i in processors if i in self._indexed or i in remaps]
        hints = require.typed(self.manifest.get("training_hints", {}), dict, "its training_hints")
        self._hints = {name: _hints(hints.get(name, {}), spec) for name, spec in self.specs.items()}

    def _tensor(self, name: object) -> Tensor:
        if not isinstance(name, str) or name not in self.manifest["tensors"]:
            raise ValueError(f"the manifest does not list the tensor {name!r:.200}")
        return self.container.tensors[name]

    def verify(self, names: Iterable[str] | None = None) -> None:
        for name in self.manifest["tensors"] if names is None else names:
            tensor = self._tensor(name)
            parts = formats.row_ranges(tensor.nbytes, 1)
            chunks = (self.container.file.read(tensor.offset + p.start, p.stop - p.start) for p in parts)
            if checksum(chunks) != self.manifest["tensors"][name].get("crc32"):
                raise ValueError(f"damaged: tensor {name!r} does not match its checksum")

    def array(self, name: str) -> Array:
        self._tensor(name)
        return self.container.array(name, mmap=False)

    def read_into(self, out: Array, name: str) -> None:
        tensor = self._tensor(name)
        if (tensor.dtype, tensor.shape) != (dtype_code(out.dtype), out.shape):
            raise ValueError(f"tensor {name!r} is {tensor}, not {dtype_code(out.dtype)}{list(out.shape)}")
        self.container.file.read_into(out, tensor.offset)

    def _table(self, spec: TableSpec, mmap: bool) -> Table:
        name = f"tables.{spec.name}"
        table = Table(spec.name, self.container.array(name, mmap=mmap), spec.format)
        # A mapped table remembers its file, so that other processes can read its rows from there.
        place = FilePlace(self.container.file, self._tensor(name).offset) if mmap else None
        return described(table, mapped_from=place, hints=self._hints[spec.name])

    def bytes_of(self, processor: dict[str, Any]) -> int:
        """The size of the arrays of one of the manifest's processors."""
        return sum(self._tensor(name).nbytes for name in processor["arrays"].values())

    def _processor(self, index: int, mmap: bool) -> Processor:
        entry, indexed, arrays = self.manifest["processors"][index], index in self._indexed, {}
        for key, name in entry["arrays"].items():
            like_a_table = indexed and self._tensor(name).nbytes > ALWAYS_CHECKED_BYTES
            if not like_a_table:
                self.verify([name])  # it is read whole in any case
            arrays[key] = self.container.array(name, mmap=mmap and like_a_table)
        return make_processor(entry["name"], **entry["options"], **arrays)

    def features(self, mmap: bool) -> list[Feature]:
        tables = {name: self._table(spec, mmap) for name, spec in self.specs.items()}
        processors = [self._processor(index, mmap) for index in range(len(self.manifest["processors"]))]
        return [
            Feature(
                **entry | {"table": tables[entry["table"]], "processors": [processors[i] for i in entry["processors"]]}
            )
            for entry in self.manifest["features"]
        ]
