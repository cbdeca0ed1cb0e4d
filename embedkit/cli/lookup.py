"""`embedkit lookup`."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from .._checks import require
from .._checks.coerce import Array
from .._checks.errors import Context, blaming, context_of
from .._system.files import replacing
from .._system.text import printable, show_table
from ..engine import Engine
from ..pipeline import Call, Pipeline, record
from ..processors import Remap
from ..storage.model import load
from .cells import Cells
from .common import Report, assignments, progress, refuse_overwriting
from .csv_file import CsvOptions
from .samples import Chunk, Samples, is_hidden
from .writers import group_rows, is_earlier_output, npy_writer, parquet_writer

BATCH_VALUES = 1 << 22  # bounds the default batch's output, however wide the model


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("input", help="a Parquet, CSV or TSV file with a column for each key, or a folder of them")
    parser.add_argument(
        "output", help="a .parquet file with a column FEATURE_embedding for each feature, or a .npy matrix"
    )
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="copy this column to the output")
    parser.add_argument("--weights", action="append", default=[], metavar="KEY=COLUMN", help="weights for a key's ids")
    parser.add_argument("--force", action="store_true", help="replace a .parquet file that is not an earlier output")
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="default: 8192, or fewer for a wide model")
    parser.add_argument("--bad-ids", choices=["raise", "skip"], default="raise")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int)
    text = parser.add_argument_group("CSV and partition columns")
    text.add_argument(
        "--list", action="append", default=[], metavar="COLUMN=FORM", help="cells are lists: json, or their separator"
    )
    text.add_argument(
        "--type", action="append", default=[], metavar="COLUMN=KIND", help="id, text or number; default: the model's"
    )
    text.add_argument("--empty-rows", choices=["skip", "keep"], help="for rows whose cells are all empty")
    text.add_argument("--encoding", help="default: UTF-8, or what a byte-order mark says")
    text.add_argument("--no-quotes", action="store_true", help="quotes are part of the text")


def _check_output_name(arguments: Namespace) -> None:
    if not arguments.output.lower().endswith((".parquet", ".npy")):
        raise ValueError(f"{arguments.output} must end in .parquet or .npy")
    if arguments.keep and arguments.output.lower().endswith(".npy"):
        raise ValueError("--keep needs a .parquet output; a .npy file holds only the vectors")
    refuse_overwriting(arguments.output, arguments.input, arguments.model)
    output, folder = Path(os.path.realpath(arguments.output)), os.path.realpath(arguments.input)
    if output.is_relative_to(folder) and not any(map(is_hidden, output.relative_to(folder).parts)):
        raise ValueError(f"{arguments.output} is inside the input folder, where it would pass for a part")


def _protect_data(arguments: Namespace, engine: Engine, samples: Samples) -> None:
    """With two parts and no output, `lookup model parts/*.parquet` names the second part as the output."""
    output = arguments.output
    refuse_overwriting(output, *(file.path for file in samples.files))
    if arguments.force or output.lower().endswith(".npy") or not os.path.isfile(output) or not os.path.getsize(output):
        return
    if not is_earlier_output(output, engine, samples.kept_schema, samples.files[0].names):
        raise ValueError(
            f"{output} exists and is not an earlier output; pass --force to replace it, "
            "or to read several parts, pass their folder"
        )


def _report(engine: Engine, rows: int, output: str, notes: list[str]) -> Report:
    data = {"output": output, "rows": rows, "width": engine.width, "skipped_ids": engine.skipped_ids}
    skipped = f", leaving out {engine.skipped_ids:,} bad ids" if engine.skipped_ids else ""
    text = f"Wrote {rows:,} rows of {engine.width} values to {printable(output)}{skipped}"
    stats = {name: its | {"unknown_share": its["unknown"] / max(its["ids"], 1)} for name, its in engine.stats().items()}
    remapped = [f.name for f in engine.features if any(isinstance(processor, Remap) for processor in f.processors)]
    if remapped:
        shares = [
            [n, f"{stats[n]['ids']:,}", f"{stats[n]['unknown']:,}", f"{stats[n]['unknown_share']:.2%}"]
            for n in remapped
        ]
        text += "\n\n" + show_table(["feature", "ids", "unknown", "share"], shares)
    text += "".join(f"\n\nNote: {note}" for note in notes)
    return Report(data | {"features": stats, "notes": notes}, text)


def lookup(arguments: Namespace) -> Report:
    """Look up every row of a Parquet or CSV file, or of a folder of them."""
    _check_output_name(arguments)
    engine = load(arguments.model, bad_ids=arguments.bad_ids, backend=arguments.backend, threads=arguments.threads)
    size = arguments.batch_size
    size = (
        min(8192, BATCH_VALUES // engine.width + 1) if size is None else require.whole_number(size, "--batch-size", 1)
    )
    keys, weights = [key for f in engine.features for key in f.keys], assignments(arguments.weights, "--weights")
    types, lists = assignments(arguments.type, "--type"), assignments(arguments.list, "--list")
    cells = Cells(engine.features, weights.values(), types, lists)
    samples = Samples(
        arguments.input,
        [*keys, *weights.values()],
        arguments.keep,
        cells,
        CsvOptions(arguments.encoding, not arguments.no_quotes, arguments.empty_rows),
    )
    _protect_data(arguments, engine, samples)

    def look_up(chunk: Chunk) -> Array:
        with blaming(chunk.place):
            return engine.lookup(engine.read(chunk.columns, weights))

    rows, to_npy = samples.rows, arguments.output.lower().endswith(".npy")
    kept, group_size = list(samples.kept_schema), max(min(size, rows), group_rows(engine, rows))
    with (
        replacing(arguments.output) as file,
        npy_writer(file, engine, rows) if to_npy else parquet_writer(file, engine, kept, group_size) as write,
        progress(rows, " rows") as advance,
    ):
        try:
            for chunk, pooled in Pipeline(samples.chunks(size), Call(look_up, record)):
                write(chunk.kept, pooled)
                advance(len(pooled))
        except (ValueError, TypeError, IndexError) as error:
            places, cause = context_of(error)
            # A step of the pipeline means nothing to the user.
            own = tuple(place for place in places if not place.endswith("look_up(record)"))
            raise ValueError(str(Context(own, cause))) from error
    return _report(engine, rows, arguments.output, list(cells.notes.values()))
