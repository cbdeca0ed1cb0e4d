"""`embedkit lookup`."""

from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

from .._system.files import replacing
from .._system.text import show_table
from ..batch.arrow import pyarrow
from ..engine import Engine
from ..plugins.members import is_vocabulary
from . import inputs
from .common import Report
from .job import Job
from .writers import npy_writer


def arguments(parser: ArgumentParser) -> None:
    inputs.add_arguments(parser, "a .parquet file with a column FEATURE_embedding for each feature, or a .npy matrix")


def _holds_vectors(field: Any) -> bool:
    return bool(field.name.endswith("_embedding") and pyarrow().types.is_fixed_size_list(field.type))


def unknown_shares(engine: Engine) -> tuple[dict[str, Any], str]:
    """The engine's counts of ids, and a table of those of its vocabularies."""
    stats = {name: its | {"unknown_share": its["unknown"] / max(its["ids"], 1)} for name, its in engine.stats().items()}
    shares = [
        [name, f"{stats[name]['ids']:,}", f"{stats[name]['unknown']:,}", f"{stats[name]['unknown_share']:.2%}"]
        for name in (feature.name for feature in engine.features if any(map(is_vocabulary, feature.processors)))
    ]
    return stats, show_table(["feature", "ids", "unknown", "share"], shares) if shares else ""


def lookup(arguments: Namespace) -> Report:
    """Look up every row of a Parquet or CSV file, or of a folder of them."""
    output, to_npy = arguments.output, arguments.output.lower().endswith(".npy")
    if not to_npy and not output.lower().endswith(".parquet"):
        raise ValueError(f"{output} must end in .parquet or .npy")
    if to_npy and arguments.keep:
        raise ValueError("--keep needs a .parquet output; a .npy file holds only the vectors")
    engine = inputs.load_model(arguments)
    job = Job(arguments, engine, engine.width, {})
    if to_npy:
        with replacing(output) as file, npy_writer(file, engine.width) as write_rows:
            job.run(job.lookup, lambda kept, pooled: write_rows(pooled))
    else:
        vectors = engine.to_arrow(np.empty((0, engine.width), np.float32)).schema
        job.to_parquet(lambda columns: engine.to_arrow(job.lookup(columns)), vectors, _holds_vectors)
    stats, table = unknown_shares(engine)
    return job.report(f"{job.rows:,} rows of {engine.width} values", table, {"width": engine.width, "features": stats})
