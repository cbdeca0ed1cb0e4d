"""Reads a model file. docs/formats.md describes the format."""

from collections.abc import Mapping
from typing import Any

from .._checks import require
from .._checks.brevity import shown
from .._peers import Peers
from ..containers.container import DTYPES, Container
from ..containers.manifest import DELTA_KEY, MODEL_KEY, ManifestFile, digest
from ..engine.feature import Feature, changed
from ..engine.versions import Version
from ..plugins.protocols import Processor
from ..plugins.registry import make_processor
from ..tables import formats
from ..tables.records import Lists, Records
from ..tables.table import FilePlace, Table, TableSpec, TrainingHints, described, of_bfloat16_bits

VERSION = 4
ALWAYS_CHECKED_BYTES = 1 << 20  # an indexed processor's larger arrays are mapped and verified like tables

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


def checked_metadata(value: object, error: type[Exception]) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise error(f"metadata must map strings to strings, not be a {type(value).__name__}")
    for name, text in value.items():
        if not (isinstance(name, str) and isinstance(text, str)):
            raise error(f"metadata must map strings to strings, not {shown(name)} to {shown(text)}")
    return dict(value)


def _hints(entry: object, spec: TableSpec) -> TrainingHints:
    entry = dict(require.section(entry, _HINTS, f"the training hints of table {shown(spec.name)}"))
    rows = tuple(require.whole_number(row, "a fixed row", 0, spec.rows - 1) for row in entry.pop("fixed_rows", ()))
    return TrainingHints(rows, **entry)


class ModelFile(ManifestFile):
    """A model file whose header is consistent. No table has been read, and no plugin run."""

    def __init__(self, container: Container) -> None:
        if DELTA_KEY in container.metadata:
            raise ValueError("a delta, not a model; load the model that it follows, and apply it to that")
        if MODEL_KEY not in container.metadata:
            raise ValueError(
                "a safetensors file, but not an embedkit model; for a checkpoint, use `embedkit convert --config`"
            )
        super().__init__(container, MODEL_KEY, VERSION)
        # A file from before there were versions is known by its contents.
        ends = self.manifest.get("version")
        self.version = Version.first(digest(self.manifest)) if ends is None else Version.checked(ends)
        for section, fields in _SECTIONS.items():
            for index, entry in enumerate(require.typed(self.manifest.get(section), list, f"the manifest's {section}")):
                if section == "features" and self.format_version == 1 and isinstance(entry, dict):
                    entry.update(_ADDED_TO_FEATURES_IN_2)
                require.section(entry, fields, f"{section}[{index}]", required=fields)
        self.metadata = checked_metadata(self.manifest.get("metadata", {}), ValueError)
        self.specs = {entry["name"]: TableSpec(**entry) for entry in self.manifest["tables"]}
        for name, spec in self.specs.items():
            tensor, layout = self.tensor(f"tables.{name}"), formats.LAYOUTS[spec.format]
            shape = (spec.rows, layout.row_items(spec.dim))
            if tensor.shape != shape or DTYPES.get(tensor.dtype) != (layout.dtype_name, layout.itemsize):
                raise ValueError(
                    f"table {shown(name)} is {spec.rows} × {spec.dim} in {spec.format}, but its tensor is {tensor}"
                )
        processors = range(len(self.manifest["processors"]))
        for entry in self.manifest["features"]:
            if entry["table"] not in self.specs or not all(
                type(i) is int and i in processors for i in entry["processors"]
            ):
                raise ValueError(f"feature {shown(entry['name'])} refers to a table or a processor that is not there")
        # An older manifest has no `indexed_processors`. In such a file, only a Remap with "slots" has an index.
        remaps = [i for i in processors if self.manifest["processors"][i]["name"] == "remap"]
        usual = [i for i in remaps if "slots" in self.manifest["processors"][i]["arrays"]]
        indexed = require.typed(self.manifest.get("indexed_processors", usual), list, "its indexed_processors")
        self._indexed = {require.typed(i, int, "a processor's index") for i in indexed}
        self.vocabularies = [i for i in processors if i in self._indexed or i in remaps]
        hints = require.typed(self.manifest.get("training_hints", {}), dict, "its training_hints")
        self._hints = {name: _hints(hints.get(name, {}), spec) for name, spec in self.specs.items()}

    def _table(self, spec: TableSpec, mmap: bool) -> Table:
        name = f"tables.{spec.name}"
        rows = self.array(name, mmap=mmap, as_bits=True)
        # A mapped table remembers its file, so that other processes can read its rows from there.
        place = FilePlace(self.container.file, self.tensor(name).offset) if mmap else None
        if spec.format == "bfloat16":
            return of_bfloat16_bits(spec.name, rows, mapped_from=place, hints=self._hints[spec.name])
        return described(Table(spec.name, rows, spec.format), mapped_from=place, hints=self._hints[spec.name])

    def bytes_of(self, processor: dict[str, Any]) -> int:
        """The size of the arrays of one of the manifest's processors."""
        return sum(self.tensor(name).nbytes for name in processor["arrays"].values())

    def _processor(self, index: int, mmap: bool) -> Processor:
        entry, arrays = self.manifest["processors"][index], {}
        for key, name in entry["arrays"].items():
            like_a_table = mmap and index in self._indexed and self.tensor(name).nbytes > ALWAYS_CHECKED_BYTES
            arrays[key] = self.array(name, mmap=like_a_table)
        self.container.file.verify(entry["arrays"][key] for key in arrays if arrays[key].flags.writeable)
        return make_processor(entry["name"], **entry["options"], **arrays)

    def records(self, *, mmap: bool) -> dict[str, Records]:
        """Call `features` first, which verifies the file."""
        records = {}
        for name, table in require.typed(self.manifest.get("records", {}), dict, "its records").items():
            if table is not None and require.typed(table, str, "a table's name") not in self.specs:
                raise ValueError(f"the records {shown(name)} belong to a table that is not there")
            offsets, words = (self.array(f"records.{name}.{part}", mmap=mmap) for part in Lists._fields)
            records[name] = Records(Lists.checked(offsets, words), table)
        return records

    def features(self, peers: Peers, *, mmap: bool, verify: bool = True) -> list[Feature]:
        """What is read into memory is always verified, and what is mapped only with `verify`.

        A backend that spreads tables verifies the file, and reads its shards from it. The rest is then read into
        memory, since on NFS a mapping fails once another machine has replaced the file with the next checkpoint.
        """
        if peers.whole_tables and (verify or not mmap):
            self.container.file.verify()
        tables = {name: self._table(spec, mmap or not peers.whole_tables) for name, spec in self.specs.items()}
        processors = [self._processor(i, mmap and peers.whole_tables) for i in range(len(self.manifest["processors"]))]
        built = [
            Feature(
                **entry | {"table": tables[entry["table"]], "processors": [processors[i] for i in entry["processors"]]}
            )
            for entry in self.manifest["features"]
        ]
        return list(map(changed, built))  # this marks them as accepted, so that what a release stored always opens
