"""`embedkit lookup`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from .._checks import require
from .._checks.coerce import Array
from .._checks.errors import Context, blaming, context_of
from ..batch import Batch
from ..batch.arrow import pyarrow, require_columns
from ..engine import Engine
from ..files import replacing
from ..pipeline import Call, Pipeline, record
from ..storage.model import load
from .common import Report, assignments, progress, refuse_overwriting

Write = Callable[[Any, Array], object]
BATCH_VALUES = 1 << 22  # bounds the default batch's output, however wide the model


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("input", help="a Parquet file with a column of ids, or of lists of ids, for each key")
    parser.add_argument(
        "output", help="a .parquet file with a column FEATURE_embedding for each feature, or a .npy matrix"
    )
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="copy this column to the output")
    parser.add_argument("--weights", action="append", default=[], metavar="KEY=COLUMN", help="weights for a key's ids")
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="default: 8192, or fewer for a wide model")
    parser.add_argument("--bad-ids", choices=["raise", "skip"], default="raise")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int)


@contextmanager
def _npy_writer(file: BinaryIO, engine: Engine, rows: int) -> Iterator[Write]:
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, engine.width)}
    np.lib.format.write_array_header_1_0(file, header)
    yield lambda source, pooled: file.write(pooled.data)


@contextmanager
def _parquet_writer(file: BinaryIO, engine: Engine, kept: list[Any]) -> Iterator[Write]:
    pa = pyarrow()
    schema = pa.schema([*kept, *engine.to_arrow(np.empty((0, engine.width), np.float32)).schema])
    require_columns(schema.names, schema.names)

    def write(source: Any, pooled: Array) -> None:
        vectors = engine.to_arrow(pooled).columns
        writer.write_batch(pa.record_batch([*(source.column(field.name) for field in kept), *vectors], schema=schema))

    # Dictionaries and statistics cost time on vectors, and gain nothing.
    names = [field.name for field in kept]
    with pyarrow(".parquet").ParquetWriter(file, schema, use_dictionary=names, write_statistics=names) as writer:
        yield write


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
    keys, weights = list(dict.fromkeys(f.key for f in engine.features)), assignments(arguments.weights, "--weights")
    columns = list(dict.fromkeys([*keys, *weights.values(), *arguments.keep]))
    with blaming(arguments.input):
        # Without a buffer size, pyarrow reads each row group whole.
        source = pyarrow(".parquet").ParquetFile(arguments.input, buffer_size=1 << 18, pre_buffer=False)
        require_columns(columns, source.schema_arrow.names)
    rows, done = source.metadata.num_rows, 0
    kept = [source.schema_arrow.field(name) for name in dict.fromkeys(arguments.keep)]
    pooled = Call(engine.lookup, Call(Batch.from_arrow, record, keys, weights))
    with (
        replacing(arguments.output) as file,
        _npy_writer(file, engine, rows) if to_npy else _parquet_writer(file, engine, kept) as write,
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
    return Report(data, f"Wrote {done:,} rows of {engine.width} values to {arguments.output}{skipped}")
