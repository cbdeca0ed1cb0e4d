"""Engines from a state dict and a config, which says what state dicts lack."""

import os
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from .._checks.names import suggestion
from .._native.runtime.arrays import aligned_empty
from .._system.files import StrPath
from ..engine import Engine
from ..engine.feature import Feature
from ..plugins.members import is_vocabulary
from ..plugins.protocols import Processor
from ..processors import PositionWeighted, Unweighted
from ..tables import formats
from ..tables.table import Table
from .checkpoint_files import open_checkpoint
from .config import Config, read_config
from .state_dict import StateDict, entries_of
from .stated_processors import StatedProcessors

Source = Mapping[str, Any] | StrPath
_TABLE_FIELDS: dict[str, Any] = {"tensor": str, "format": str, "dim": int, "layout": str}
_FEATURE_FIELDS: dict[str, Any] = {
    "table": str, "pooling": str | None, "key": str | list | tuple, "padding_id": int | str,
    "position_weights": str,
    "weighted": bool, "processors": list | tuple, "length": int, "pad": str,
}  # fmt: skip
# The ends of the names under which TorchRec stores a mapping from ids to the rows of a table.
_ID_MAPPINGS = (
    "{table}.index_remappings_array",
    "_managed_collision_modules.{table}._mch_sorted_raw_ids",
    "_managed_collision_modules.{table}._hash_zch_identities",
)


class Imported(NamedTuple):
    features: list[Feature]
    files: list[str]  # all that were read, apart from the config


def _feature_options(entry: object) -> dict[str, Any]:
    options = dict(require.section(entry, _FEATURE_FIELDS, "a feature", ("table",)))
    if "length" not in options and "pooling" not in options:
        raise ValueError("the entry 'pooling' is missing from a feature; a sequence has 'length' instead")
    if options.setdefault("pooling", None) is not None:
        require.choice(options["pooling"], require.POOLINGS, "pooling")
        if "length" in options or "pad" in options:
            raise ValueError("length and pad are for a sequence, which has no pooling")
    return options


class _Importer:
    def __init__(self, state: StateDict, folder: Path, allocate: formats.Allocator, copy: bool) -> None:
        self.state, self.allocate, self.copy = state, allocate, copy
        self.processors = StatedProcessors(state, folder)
        self.tables: dict[str, Table] = {}  # by their names in the config
        self.tensors: dict[str, str] = {}  # the full name of each one's tensor
        self.first_use: dict[Hashable, str] = {}

    @contextmanager
    def listing_tensors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            raise ValueError(f"{error}. The tensors are: {self.state.contents()}") from None

    def read_table(self, name: str, tensor: str, entry: Mapping[str, Any]) -> Table:
        data = stored = self.state.entries[tensor].read()
        if data.ndim != 2:
            raise ValueError(f"its tensor must be 2-D, not of shape {data.shape}")
        source = require.choice(entry.get("layout", "torchrec"), ("torchrec", "torch"), "layout")
        if data.dtype.name == "uint8":
            require.section(entry, _TABLE_FIELDS, "a packed table", ("format", "dim"))  # the bytes reveal neither
            if "embedding_bags" not in tensor.split("."):  # not a TorchRec name, and both layouts can be the same size
                require.section(entry, _TABLE_FIELDS, "a packed table", ("layout",))
            if source == "torchrec":
                data = formats.from_tbe(data, formats.layout_of(entry["format"]), entry["dim"], self.allocate)
        elif data.dtype.name == "float64":
            data = formats.native_copy(data, formats.FLOAT32, self.allocate)
        elif entry.get("format", data.dtype.name) != data.dtype.name:
            raise ValueError(
                f"format is {shown(entry['format'])}, but its tensor holds {data.dtype}; state what is stored"
            )
        table = Table(name, data, entry.get("format"))
        if entry.get("dim", table.dim) != table.dim:
            raise ValueError(f"dim is {entry['dim']}, but its tensor has rows of width {table.dim}")
        needs_copy = self.copy and data is stored and self.state.entries[tensor].borrowed
        return table.astype(table.format) if needs_copy else table

    def add_table(self, name: str, entry: object) -> None:
        entry = require.section(entry, _TABLE_FIELDS, "a table")
        tensor = self.tensors[name] = self.state.find(entry.get("tensor", f"{name}.weight"))
        reading = self.state.entries[tensor].identity, entry.get("format"), entry.get("dim"), entry.get("layout")
        first = self.first_use.setdefault(reading, name)
        # Tied weights are one table. A config that names one tensor twice asks for two, perhaps in two formats.
        tied = self.tensors[first] != tensor
        self.tables[name] = self.tables[first] if tied else self.read_table(name, tensor, entry)

    def position_weights(self, key: object, tensor: str | None, chain: list[Processor]) -> list[Processor]:
        if tensor:
            return [PositionWeighted(self.state.entries[self.state.find(tensor)].read(), replace=True)]
        if tensor is None and not any(isinstance(processor, PositionWeighted) for processor in chain):
            ending_with = self.state.ending_with
            if found := ending_with(f"position_weights.{key}") or ending_with(f"{key}.position_weight"):
                raise ValueError(
                    f'{shown(found[0])} looks like its position weights; set position_weights to that, or to ""'
                )
        return []

    def require_direct_ids(self, table: str) -> None:
        module = self.tensors[table].removesuffix(".weight").rpartition(".")[2]
        for ending in _ID_MAPPINGS:
            for name in self.state.ending_with(ending.format(table=module)):
                if self.state.entries[name].nbytes:
                    raise ValueError(
                        f"table {shown(table)} is pruned or remapped by {shown(name)}, so its rows are not its ids; "
                        "state that mapping as a remap processor"
                    )

    def feature(self, name: str, entry: object, table_entries: Mapping[str, Any]) -> Feature:
        place = f"features.{name}"
        with self.listing_tensors(), blaming(place):
            options = _feature_options(entry)
        table, key, chain = options.pop("table"), options.get("key", name), []
        if table not in self.tables:
            with self.listing_tensors(), blaming(f"tables.{table}"):
                self.add_table(table, table_entries.get(table, {}))
        for index, stated in enumerate(options.pop("processors", ())):
            with blaming(f"{place}.processors[{index}]"):
                chain.append(self.processors.build(stated, table, key))
        with blaming(place):
            self.processors.check_fit(chain, self.tables[table])
            if not any(is_vocabulary(processor) for processor in chain):
                self.require_direct_ids(table)
        with self.listing_tensors(), blaming(place):
            positions = self.position_weights(key, options.pop("position_weights", None), chain)
        if not options.pop("weighted", True) and not positions:
            # As early as it may stand, so that it discards the batch's weights and not a processor's.
            chain.insert(0 if isinstance(key, str) else 1, Unweighted())
        return Feature(name, self.tables[table], processors=chain + positions, **options)

    def features(self, config: Mapping[str, Any]) -> list[Feature]:
        table_entries = config.get("tables", {})
        features = [self.feature(name, entry, table_entries) for name, entry in config["features"].items()]
        with self.listing_tensors():
            for name in table_entries:
                if name not in self.tables:
                    raise ValueError(f"no feature uses tables.{name}{suggestion(name, self.tables)}")
        return features


def import_checkpoint(
    source: Source, config: Config, allocate: formats.Allocator = aligned_empty, *, copy: bool = True
) -> Imported:
    """`allocate` provides memory for tables that must be re-laid. Without `copy`, other tables may view the source."""
    if not isinstance(source, Mapping | str | os.PathLike):
        advice = "; for a module, use from_torch or pass its state_dict()" if hasattr(source, "state_dict") else ""
        raise TypeError(f"a checkpoint is a path or a state dict, not {type(source).__name__}{advice}")
    settings = read_config(config)
    place = "the state dict" if isinstance(source, Mapping) else os.fspath(source)
    with blaming(place):
        state = StateDict(entries_of(source), []) if isinstance(source, Mapping) else open_checkpoint(source)
    importer = _Importer(state, Path() if isinstance(config, Mapping) else Path(config).parent, allocate, copy)
    with blaming(place if isinstance(config, Mapping) else f"{os.fspath(config)}, for {place}", ValueError):
        features = importer.features(settings)
    return Imported(features, state.files + importer.processors.files)


def from_checkpoint(path: Source, config: Config, **engine_options: Any) -> Engine:
    """An engine from a state dict, in a file or in memory, and a config with what state dicts lack.

    Float tables in safetensors files are memory-mapped, and all others are copied. Tied weights become one table.

    Args:
        path: A safetensors file, an index of shards or its folder, a `.npz` file, a file from `torch.save`, or a
            dict of arrays or tensors. PyTorch's files are read with `weights_only=True`, and only they need PyTorch.
        config: A dict, or the path of a TOML file, with `features` and perhaps `tables`. A feature has a `table`,
            `pooling` or a sequence's `length`, and perhaps `key` and `processors`. Files that it names are found
            from the TOML file's folder, or for a dict from the current one.
        **engine_options: Passed to `Engine`.

    Returns:
        An engine with the config's features, in their order.

    Raises:
        ValueError: A file is not what it should be, holds only part of a table, or disagrees with the config.
        OSError: A file cannot be read.

    Example:
        >>> state = {"module.films.weight": np.float32([[1, 2], [3, 4]])}
        >>> titles = {"name": "remap", "ids": ["Heat", "Alien"]}
        >>> config = {"features": {"seen": {"table": "films", "pooling": "mean", "processors": [titles]}}}
        >>> ek.interop.from_checkpoint(state, config).lookup({"seen": [["Heat", "Alien"]]}).tolist()
        [[2.0, 3.0]]
    """
    return Engine(import_checkpoint(path, config).features, **engine_options)
