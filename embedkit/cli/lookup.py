"""`embedkit lookup`."""

from argparse import ArgumentParser, Namespace
from contextlib import closing
from typing import Any

import numpy as np

from .._system.files import replacing
from .._system.text import printable, show_table
from ..batch.arrow import pyarrow
from ..engine import Engine
from ..plugins.members import is_vocabulary, kinds_of_keys
from ..readers.samples import Samples
from ..storage.model import load
from . import inputs
from .common import Report
from .writers import npy_writer, parquet_writer, protect_other_data


def arguments(parser: ArgumentParser) -> None:
    inputs.add_arguments(parser, "a .parquet file with a column FEATURE_embedding for each feature, or a .npy matrix")


def _holds_vectors(field: Any) -> bool:
    return bool(field.name.endswith("_embedding") and pyarrow().types.is_fixed_size_list(field.type))


def _report(engine: Engine, rows: int, output: str, samples: Samples) -> Report:
    data = {"output": output, "rows": rows, "width": engine.width, "skipped_ids": engine.skipped_ids}
    skipped = f", leaving out {engine.skipped_ids:,} bad ids" if engine.skipped_ids else ""
    text = f"Wrote {rows:,} rows of {engine.width} values to {printable(output)}{skipped}"
    stats = {name: its | {"unknown_share": its["unknown"] / max(its["ids"], 1)} for name, its in engine.stats().items()}
    shares = [
        [name, f"{stats[name]['ids']:,}", f"{stats[name]['unknown']:,}", f"{stats[name]['unknown_share']:.2%}"]
        for name in (feature.name for feature in engine.features if any(map(is_vocabulary, feature.processors)))
    ]
    if shares:
        text += "\n\n" + show_table(["feature", "ids", "unknown", "share"], shares)
    return Report(data | {"features": stats, "notes": samples.notes}, text + inputs.show_notes(samples))


def lookup(arguments: Namespace) -> Report:
    """Look up every row of a Parquet or CSV file, or of a folder of them."""
    output, to_npy = arguments.output, arguments.output.lower().endswith(".npy")
    if not to_npy and not output.lower().endswith(".parquet"):
        raise ValueError(f"{output} must end in .parquet or .npy")
    if to_npy and arguments.keep:
        raise ValueError("--keep needs a .parquet output; a .npy file holds only the vectors")
    engine = load(arguments.model, bad_ids=arguments.bad_ids, backend=arguments.backend, threads=arguments.threads)
    size, weights = inputs.batch_size(arguments, engine.width), inputs.weight_columns(arguments)
    keys = [key for feature in engine.features for key in feature.keys]
    samples = inputs.open_samples(arguments, keys, kinds_of_keys(engine.features))
    kept, vectors = samples.kept_schema, engine.to_arrow(np.empty((0, engine.width), np.float32)).schema
    if not to_npy and not arguments.force:
        protect_other_data(output, samples.names, kept.names + vectors.names, _holds_vectors)

    rows = 0
    results = inputs.results(samples, size, lambda columns: engine.lookup(engine.read(columns, weights)))
    with replacing(output) as file, closing(results):
        if to_npy:
            with npy_writer(file, engine.width) as write_rows:
                for _, pooled in results:
                    write_rows(pooled)
                    rows += len(pooled)
        else:
            with parquet_writer(file, kept, vectors, size) as write_columns:
                for columns, pooled in results:
                    write_columns(columns, engine.to_arrow(pooled))
                    rows += len(pooled)
    return _report(engine, rows, output, samples)
