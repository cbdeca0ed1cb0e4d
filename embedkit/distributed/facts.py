"""Short texts that describe a model, so that ranks can find out whether they have the same one."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from .._checks.coerce import Array
from ..engine.feature import Feature, tables_of
from ..plugins.members import parameters_of
from ..plugins.optimizing import optimizer_fact
from ..plugins.protocols import Optimizer, label
from ..tables.formats import row_ranges
from ..tables.table import Table, file_place, recipe_of


def checksum(*parts: Any) -> str:
    """A CRC-32 over the bytes of arrays and the repr of other values."""
    crc = 0
    for part in parts:
        if isinstance(part, np.ndarray):
            crc = zlib.crc32(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data, crc)
        else:
            crc = zlib.crc32(ascii(part).encode(), crc)
    return f"{crc:08x}"


def _table(table: Table) -> str:
    if (recipe := recipe_of(table)) is not None:
        return f"{table!r}, random with seed {recipe[0]} and std {recipe[1]}"
    if (place := file_place(table)) is not None:  # the file's header has its tables' checksums
        return f"{table!r}, from a file whose header has the checksum {zlib.crc32(place.file.signature):08x}"
    parts = row_ranges(len(data := table.data), table.spec.row_bytes)
    return f"{table!r}, whose rows have the checksum {checksum(*(data[part] for part in parts))}"


def _processor(processor: Any) -> str:
    parts = list[Any](parameters_of(processor).values())
    if hasattr(processor, "state"):
        with suppress(ValueError):  # one that cannot be saved can still be used
            name, options, arrays = processor.state()
            parts += [name, sorted(options.items()), *map(np.asarray, arrays.values())]
    return f"{label(processor)} with the checksum {checksum(*parts)}"


def model_facts(features: Sequence[Feature]) -> dict[str, str]:
    facts = {f"table {name!r}": _table(table) for name, table in tables_of(features).items()}
    for place, f in enumerate(features):
        facts[f"feature {f.name!r}"] = (
            f"number {place}, with table={f.table.name!r}, key={f.key!r}, pooling={f.pooling!r}, "
            f"padding_id={f.padding_id}, length={f.length}, pad={f.pad!r}"
        )
        facts[f"the processors of feature {f.name!r}"] = f"[{', '.join(map(_processor, f.processors))}]"
    return facts


def training_facts(optimizers: Mapping[str, Optimizer], fixed_rows: Mapping[str, Array]) -> dict[str, str]:
    facts = {f"the optimizer of table {name!r}": optimizer_fact(its) for name, its in optimizers.items()}
    for name, rows in fixed_rows.items():
        facts[f"the fixed rows of table {name!r}"] = f"{len(rows)} rows with the checksum {checksum(rows)}"
    return facts
