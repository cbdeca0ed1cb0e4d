"""`embedkit convert`."""

import math
import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from .._checks.coerce import Array
from .._system.progress import progress
from .._system.text import parse_bytes, show_bytes, show_table
from ..containers.overwriting import MODEL, require_replaceable
from ..engine.engine import formats_by_table, model_of, require_wide_enough
from ..engine.feature import tables_of
from ..engine.model import READY_MODEL
from ..engine.versions import VersionCell
from ..interop.checkpoint import import_checkpoint
from ..models.base import tables_of_vectors
from ..storage.model import load
from ..storage.writer import write_model
from ..tables.accuracy import ConversionError
from ..tables.choice import formats_within
from ..tables.formats import FORMATS
from ..tables.records import Records
from ..tables.table import Table, TableSpec
from .common import Report, assignments, refuse_overwriting


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a model, or with --config a checkpoint: safetensors, a folder of shards, .npz or .pt"
    )
    parser.add_argument("output", help="the model file to write")
    parser.add_argument("--config", metavar="TOML", help="the checkpoint's features and tables")
    parser.add_argument(
        "--format",
        action="append",
        default=[],
        metavar="[TABLE=]FORMAT",
        help=f"for every table, or for one; may be repeated. Formats: {', '.join(FORMATS)}",
    )
    parser.add_argument("--budget", metavar="SIZE", help="choose the most accurate formats within a size such as 2GiB")
    parser.add_argument("--optimize", action="store_true", help="search each row's range for a lower error")
    parser.add_argument("--force", action="store_true", help="replace an output that is not a model")


def _scratch(folder: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array in an unnamed file, so that re-laying a table needs disk and not memory."""
    with tempfile.TemporaryFile(dir=folder) as file:
        size = max(1, math.prod(shape) * dtype.itemsize)
        if hasattr(os, "posix_fallocate"):  # or a full disk would be a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, size)
        return np.ndarray(shape, dtype, np.memmap(file, np.uint8, "w+", shape=size))


def _wanted_formats(arguments: Namespace, tables: Mapping[str, Table], is_ready_model: bool) -> dict[str, str]:
    defaults = {format for format in arguments.format if "=" not in format}
    named = dict(formats_by_table(assignments([pair for pair in arguments.format if "=" in pair], "--format"), tables))
    if is_ready_model:
        named = {name: tables[name].format for name in tables.keys() - tables_of_vectors(tables)} | named
    if len(defaults) > 1:
        raise ValueError(f"--format gives every table both {' and '.join(sorted(defaults))}; use TABLE=FORMAT")
    if arguments.budget is None:
        for format, name in product(defaults, [name for name in tables if name not in named]):
            require_wide_enough(tables[name], format, "give it a format of its own, with --format TABLE=FORMAT")
        return {name: next(iter(defaults), table.format) for name, table in tables.items()} | named
    if defaults:
        raise ValueError("--budget chooses the formats, so --format may only fix some, as TABLE=FORMAT")
    taken = sum(replace(tables[name].spec, format=format).nbytes for name, format in named.items())
    free = [table for name, table in tables.items() if name not in named]
    return formats_within(free, parse_bytes(arguments.budget, "--budget"), arguments.optimize, taken) | named


def convert(arguments: Namespace) -> Report:
    """Make a model from a checkpoint or from another model, changing formats on the way."""
    refuse_overwriting(arguments.output, arguments.source, arguments.config)
    metadata, version, records = dict[str, str](), VersionCell(), dict[str, Records]()
    if arguments.config:
        scratch = partial(_scratch, os.path.dirname(os.path.realpath(arguments.output)))
        imported = import_checkpoint(arguments.source, arguments.config, scratch, copy=False)
        refuse_overwriting(arguments.output, *imported.files)
        features = tuple(imported.features)
    else:
        engine = load(arguments.source, mmap=True, verify=True)
        features, metadata, version = engine.features, engine.metadata, model_of(engine).version
        records = model_of(engine).records_for(features)
    if not arguments.force:
        require_replaceable(arguments.output, MODEL, "choose another path, or pass --force")
    tables = tables_of(features)
    wanted = _wanted_formats(arguments, tables, READY_MODEL in metadata)
    errors: dict[str, ConversionError] = defaultdict(ConversionError)
    with progress(sum(table.nbytes for table in tables.values()), "B") as advance:

        def observe(source: Table, converted: Table) -> None:
            if source.format != converted.format:
                errors[source.name].add(source, converted)
            advance(source.nbytes)

        write_model(
            arguments.output,
            features,
            wanted,
            optimize=arguments.optimize,
            observe=observe,
            metadata=metadata,
            records=records,
            version=version,
            force=arguments.force,
        )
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
