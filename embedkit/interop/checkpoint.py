"""Engines from a safetensors state dict and a config, without PyTorch."""

import os
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from .. import formats
from .._checks import require
from .._checks.errors import blaming
from .._checks.names import a_few, listing, suggestion
from .._native.runtime.arrays import aligned_empty
from ..engine import Engine
from ..feature import Feature
from ..files import StrPath
from ..processors import PositionWeighted, Unweighted
from ..protocols import Processor
from ..storage.container import Container
from ..table import Table
from ..text import read_text

Config = Mapping[str, Any] | StrPath
_TABLE_FIELDS: dict[str, Any] = {"tensor": str, "format": str, "dim": int, "layout": str}
_FEATURE_FIELDS: dict[str, Any] = {
    "table": str, "pooling": str, "key": str, "padding_id": int, "position_weights": str,
    "weighted": bool,
}  # fmt: skip


def _read_config(config: Config) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    import tomllib

    try:
        return tomllib.loads(read_text(config))
    except ValueError as error:
        raise ValueError(f"{os.fspath(config)} is not valid TOML: {error}") from None


class _Checkpoint:
    def __init__(self, container: Container, allocate: formats.Allocator) -> None:
        self.container = container
        self.allocate = allocate
        # Backwards and sorted, names with the same ending lie together.
        self.backward_names = sorted(f".{name}"[::-1] for name in container.tensors)
        self.last_sought: str | None = None

    def ending_with(self, ending: str) -> list[str]:
        """The tensors whose dotted names are `ending`, or end with it."""
        start = bisect_left(self.backward_names, ending[::-1] + ".")
        stop = bisect_left(self.backward_names, ending[::-1] + "/")  # the character after the dot
        return sorted(name[-2::-1] for name in self.backward_names[start:stop])

    def contents(self) -> str:
        """The tensors for an error message, or of many those nearest to the one last sought."""
        tensors = self.container.tensors
        # TorchRec's "tbes" entries are bookkeeping, and outnumber the rest.
        shown, rest = a_few([name for name in tensors if "tbes" not in name.split(".")], near=self.last_sought)
        return ", ".join(f"{name:.200} {tensors[name]}" for name in shown) + rest

    def find(self, name: str) -> str:
        """The full name of the tensor called `name`, or of the only one whose dotted name ends with it."""
        tensors, self.last_sought = self.container.tensors, name
        matches = [name] if name in tensors else self.ending_with(name)
        if len(matches) > 1:
            raise ValueError(f"{name!r} could be any of {listing(matches)}; give the full name")
        if not matches:
            raise ValueError(f"there is no tensor {name!r}{suggestion(name, tensors)}")
        return matches[0]

    def chain(self, key: str, position_weights: str | None, weighted: bool) -> list[Processor]:
        if position_weights:
            return [PositionWeighted(self.container.array(self.find(position_weights)), replace=True)]
        if position_weights is None:
            found = self.ending_with(f"position_weights.{key}") or self.ending_with(f"{key}.position_weight")
            if found:
                raise ValueError(
                    f'{found[0]!r} looks like its position weights; set position_weights to that, or to ""'
                )
        return [] if weighted else [Unweighted()]

    def table(self, name: str, entry: object) -> Table:
        entry = require.section(entry, _TABLE_FIELDS, "a table")
        tensor = self.find(entry.get("tensor", f"{name}.weight"))
        data = self.container.array(tensor)
        if data.ndim != 2:
            raise ValueError(f"its tensor must be 2-D, not of shape {data.shape}")
        source = require.choice(entry.get("layout", "torchrec"), ("torchrec", "torch"), "layout")
        if data.dtype.name == "uint8":
            require.section(entry, _TABLE_FIELDS, "a packed table", ("format", "dim"))  # its bytes say neither
            if "embedding_bags" not in tensor.split("."):  # not named by TorchRec, and the layouts can be of one size
                require.section(entry, _TABLE_FIELDS, "a packed table", ("layout",))
            if source == "torchrec":
                data = formats.from_tbe(data, formats.layout_of(entry["format"]), entry["dim"], self.allocate)
        elif data.dtype.name == "float64":
            data = formats.native_copy(data, formats.FLOAT32, self.allocate)
        elif entry.get("format", data.dtype.name) != data.dtype.name:
            raise ValueError(f"format is {entry['format']!r}, but its tensor holds {data.dtype}; state what is stored")
        table = Table(name, data, entry.get("format"))
        if entry.get("dim", table.dim) != table.dim:
            raise ValueError(f"dim is {entry['dim']}, but its tensor has rows of width {table.dim}")
        return table

    def features(self, config: Mapping[str, Any]) -> list[Feature]:
        config = require.section(config, {"tables": Mapping, "features": Mapping}, "the config", ("features",))
        table_entries, tables, features = config.get("tables", {}), {}, []
        for name, entry in config["features"].items():
            with blaming(f"features.{name}"):
                options = dict(require.section(entry, _FEATURE_FIELDS, "a feature", ("table", "pooling")))
                weights = options.pop("position_weights", None), options.pop("weighted", True)
                chain = self.chain(options.get("key", name), *weights)
            table = options.pop("table")
            if table not in tables:
                with blaming(f"tables.{table}"):
                    tables[table] = self.table(table, table_entries.get(table, {}))
            features.append(Feature(name, tables[table], processors=chain, **options))
        for name in table_entries:
            if name not in tables:
                raise ValueError(f"no feature uses tables.{name}{suggestion(name, tables)}")
        return features


def checkpoint_features(path: StrPath, config: Config, allocate: formats.Allocator = aligned_empty) -> list[Feature]:
    """`allocate` provides the memory for tables that have to be re-laid."""
    settings = _read_config(config)
    with blaming(os.fspath(path)):
        checkpoint = _Checkpoint(Container(path), allocate)
        try:
            return checkpoint.features(settings)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{error}. The tensors are: {checkpoint.contents()}") from None


def from_checkpoint(path: StrPath, config: Config, **engine_options: Any) -> Engine:
    """An engine from a safetensors state dict. Float tables are memory-mapped.

    `config` is a dict, or the path of a TOML file, with what state dicts lack:
    `{"features": {name: {"table": ..., "pooling": ...}}, "tables": {name: {"format": ..., "dim": ...}}}`.
    """
    return Engine(checkpoint_features(path, config), **engine_options)
