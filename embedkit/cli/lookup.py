"""`embedkit lookup`."""

from argparse import ArgumentParser, Namespace

from .._checks import require
from .._checks.errors import Context, blaming, context_of
from ..batch.arrow import pyarrow, require_columns
from ..files import replacing
from ..pipeline import Call, Pipeline, record
from ..processors import Remap
from ..storage.model import load
from ..text import show_table
from .common import Report, assignments, progress, refuse_overwriting
from .writers import group_rows, npy_writer, parquet_writer

BATCH_VALUES = 1 << 22  # bounds the default batch's output, however wide the model


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("input", help="a Parquet file with a column of values, or of lists of values, for each key")
    parser.add_argument(
        "output", help="a .parquet file with a column FEATURE_embedding for each feature, or a .npy matrix"
    )
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="copy this column to the output")
    parser.add_argument("--weights", action="append", default=[], metavar="KEY=COLUMN", help="weights for a key's ids")
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="default: 8192, or fewer for a wide model")
    parser.add_argument("--bad-ids", choices=["raise", "skip"], default="raise")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int)


def lookup(arguments: Namespace) -> Report:
    """Look up every row of a Parquet file."""
    to_npy = arguments.output.lower().endswith(".npy")
    if not to_npy and not arguments.output.lower().endswith(".parquet"):
        raise ValueError(f"{arguments.output} must end in .parquet or .npy")
    if to_npy and arguments.keep:
        raise ValueError("--keep needs a .parquet output; a .npy file holds only the vectors")
    refuse_overwriting(arguments.output, arguments.input, arguments.model)
    engine = load(arguments.model, bad_ids=arguments.bad_ids, backend=arguments.backend, threads=arguments.threads)
    size = arguments.batch_size
    size = (
        min(8192, BATCH_VALUES // engine.width + 1) if size is None else require.whole_number(size, "--batch-size", 1)
    )
    keys, weights = (
        [key for feature in engine.features for key in feature.keys],
        assignments(arguments.weights, "--weights"),
    )
    columns = list(dict.fromkeys([*keys, *weights.values(), *arguments.keep]))
    with blaming(arguments.input):
        # Without a buffer size, pyarrow reads each row group whole.
        source = pyarrow(".parquet").ParquetFile(arguments.input, buffer_size=1 << 18, pre_buffer=False)
        schema = source.schema_arrow  # which is built anew on each access
        require_columns(columns, schema.names)
    rows, done = source.metadata.num_rows, 0
    kept = [schema.field(name) for name in dict.fromkeys(arguments.keep)]
    group_size = max(min(size, rows), group_rows(engine, rows))
    pooled = Call(engine.lookup, Call(engine.read, record, weights))
    with (
        replacing(arguments.output) as file,
        npy_writer(file, engine, rows) if to_npy else parquet_writer(file, engine, kept, group_size) as write,
        progress(rows, " rows") as advance,
    ):
        try:
            for part, result in Pipeline(source.iter_batches(size, columns=columns, use_threads=False), pooled):
                write(part, result)
                done += len(result)
                advance(len(result))
        except (ValueError, TypeError, IndexError) as error:
            places, cause = context_of(error)
            # The outermost place is a step of the pipeline, which means nothing to the user.
            where = f"{arguments.input}, where sample 0 is row {done}"
            raise ValueError(str(Context((where, *places[1:]), cause))) from error
    data = {"output": arguments.output, "rows": done, "width": engine.width, "skipped_ids": engine.skipped_ids}
    skipped = f", leaving out {engine.skipped_ids:,} bad ids" if engine.skipped_ids else ""
    text = f"Wrote {done:,} rows of {engine.width} values to {arguments.output}{skipped}"
    stats = {name: its | {"unknown_share": its["unknown"] / max(its["ids"], 1)} for name, its in engine.stats().items()}
    remapped = [f.name for f in engine.features if any(isinstance(processor, Remap) for processor in f.processors)]
    if remapped:
        shares = [
            [n, f"{stats[n]['ids']:,}", f"{stats[n]['unknown']:,}", f"{stats[n]['unknown_share']:.2%}"]
            for n in remapped
        ]
        text += "\n\n" + show_table(["feature", "ids", "unknown", "share"], shares)
    return Report(data | {"features": stats}, text)
