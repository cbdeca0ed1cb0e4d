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
from .sources import fingerprint


def checksum(*parts: Any) -> str:
    """A CRC-32 over the bytes of arrays and the repr of other values."""
    crc = 0
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        crc = zlib.crc32(part.reshape(-1).copy().view(np.uint8).data if is_array else ascii(part).encode(), crc)
    return f"{crc:08x}"


def _processor(processor: Any) -> str:
    parts = list[Any](parameters_of(processor).values())
    if hasattr(processor, "state"):
        with suppress(ValueError):  # one that cannot be saved can still be used
            name, options, arrays = processor.state()
            parts += [name, sorted(options.items()), *map(np.asarray, arrays.values())]
    return f"{label(processor)} with the checksum {checksum(*parts)}"


def model_facts(features: Sequence[Feature]) -> dict[str, str]:
    facts = {f"table {name!r}": fingerprint(table) for name, table in tables_of(features).items()}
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
