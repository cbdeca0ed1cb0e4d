"""`embedkit convert`."""

import math
import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._checks.coerce import Array
from ..engine.engine import formats_by_table
from ..feature import tables_of
from ..formats import FORMATS
from ..interop.checkpoint import checkpoint_features
from ..storage.model import load
from ..storage.writer import write_model
from ..table import Table, TableSpec
from ..text import show_bytes, show_table
from .common import Report, assignments, progress, refuse_overwriting


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a model, or a safetensors checkpoint with --config")
    parser.add_argument("output", help="the model file to write")
    parser.add_argument("--config", metavar="TOML", help="the checkpoint's features and tables")
    parser.add_argument(
        "--format",
        action="append",
        default=[],
        metavar="[TABLE=]FORMAT",
        help=f"for every table, or for one; may be repeated. Formats: {', '.join(FORMATS)}",
    )
    parser.add_argument("--optimize", action="store_true", help="search each row's range for a lower error")


@dataclass
class _Error:
    largest: float = 0.0
    squares: float = 0.0
    source_squares: float = 0.0

    def add(self, source: Table, converted: Table) -> None:
        before = source.astype("float32").data
        finite = np.isfinite(before)  # the others are copied as they are, or refused
        misses = np.subtract(converted.astype("float32").data, before, out=np.zeros_like(before), where=finite)
        self.largest = max(self.largest, float(misses.max()), -float(misses.min()))
        self.squares += _sum_of_squares(misses)
        self.source_squares += _sum_of_squares(before if finite.all() else np.where(finite, before, 0))

    @property
    def relative(self) -> float:
        return math.sqrt(self.squares / self.source_squares) if self.source_squares else 0.0


def _sum_of_squares(values: Array) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


def _scratch(folder: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array in an unnamed file, so that re-laying a table needs disk and not memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        size = max(1, math.prod(shape) * dtype.itemsize)
        if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, size)
        return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "w+", shape=size))


def convert(arguments: Namespace) -> Report:
    """Make a model from a checkpoint or from another model, changing formats on the way."""
    refuse_overwriting(arguments.output, arguments.source, arguments.config)
    if arguments.config:
        scratch = partial(_scratch, os.path.dirname(os.path.realpath(arguments.output)))
        features = tuple(checkpoint_features(arguments.source, arguments.config, scratch))
    else:
        features = load(arguments.source, verify=True).features  # new checksums must not bless old damage
    tables = tables_of(features)
    defaults = {format for format in arguments.format if "=" not in format}
    if len(defaults) > 1:
        raise ValueError(f"--format gives every table both {' and '.join(sorted(defaults))}; use TABLE=FORMAT")
    wanted = {name: next(iter(defaults), table.format) for name, table in tables.items()}
    wanted |= formats_by_table(assignments([pair for pair in arguments.format if "=" in pair], "--format"), tables)
    errors: dict[str, _Error] = defaultdict(_Error)
    with progress(sum(table.nbytes for table in tables.values()), "B") as advance:

        def observe(source: Table, converted: Table) -> None:
            if source.format != converted.format:
                errors[source.name].add(source, converted)
            advance(source.nbytes)

        write_model(arguments.output, features, wanted, optimize=arguments.optimize, observe=observe)
    entries: list[dict[str, Any]] = [
        {
            "name": name,
            "source_format": table.format,
            "format": wanted[name],
            "source_bytes": table.nbytes,
            "bytes": TableSpec(name, table.rows, table.dim, wanted[name]).nbytes,
            "relative_error": errors[name].relative,
            "max_error": errors[name].largest,
        }
        for name, table in tables.items()
    ]
    rows = [
        [e["name"], f"{e['source_format']} -> {e['format']}",
         f"{show_bytes(e['source_bytes'])} -> {show_bytes(e['bytes'])}",
         f"{e['relative_error']:.3g}", f"{e['max_error']:.3g}"]
        for e in entries
    ]  # fmt: skip
    text = show_table(["table", "format", "size", "relative L2 error", "largest error"], rows)
    return Report({"output": arguments.output, "tables": entries}, f"{text}\n\nWrote {arguments.output}")
