"""What the commands that stream samples share: their input flags, their guards, and the loop over the batches."""

import os
import re
import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from .._checks import require
from .._checks.errors import Context, context_of
from ..pipeline import Call, Pipeline, record
from ..readers.cells import Cells
from ..readers.folders import is_hidden
from ..readers.options import Options
from ..readers.samples import Chunk, Samples
from .common import assignments, progress, refuse_overwriting

BATCH_ROWS = 8192
BATCH_VALUES = 1 << 22  # bounds the default batch's output, however wide the model
_SAMPLE = re.compile(r"\bsample ([0-9]+)\b")
Result = TypeVar("Result")


def add_arguments(parser: ArgumentParser, output_help: str) -> None:
    """MODEL, INPUT and OUTPUT, and the flags that say how to read the input."""

    def repeated(group: Any, flag: str, metavar: str, help: str, **more: Any) -> None:
        group.add_argument(flag, action="append", default=[], metavar=metavar, help=help, **more)

    parser.add_argument("model")
    parser.add_argument("input", help="a Parquet, CSV or TSV file with a column for each key, or a folder of them")
    parser.add_argument("output", help=output_help)
    repeated(parser, "--keep", "COLUMN", "copy this column to the output")
    repeated(parser, "--weights", "KEY=COLUMN", "weights for a key's ids")
    repeated(parser, "--column", "KEY=NAME", "the input's name for a key, or for a column that another flag names")
    parser.add_argument("--force", action="store_true", help="replace a .parquet file that is not an earlier output")
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="default: 8192, or fewer for a wide model")
    parser.add_argument("--bad-ids", choices=["raise", "skip"], default="raise")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--threads", type=int)

    cells = parser.add_argument_group("CSV and partition columns")
    repeated(
        cells, "--list", "COLUMN=FORM", "cells are lists: json, postgres, spark, python, numpy, or their separator"
    )
    repeated(cells, "--type", "COLUMN=KIND", "id, text or number; default: the model's")
    repeated(cells, "--null", "[COLUMN=]TEXT", "text that marks a missing value; default: \\N", nargs="?", const="\\N")
    cells.add_argument("--decimal-comma", action="store_true", help="4,5 is 4.5, and 1.299 is 1299")

    files = parser.add_argument_group("CSV files")
    files.add_argument("--separator", metavar="TEXT", help="between columns, such as :: or tab; default: the header's")
    files.add_argument("--names", metavar="A,B,C", help="the names of all columns, for a file without a header")
    files.add_argument("--row-names", action="store_true", help="rows start with a cell that the header lacks, as in R")
    files.add_argument("--empty-rows", choices=["skip", "keep"], help="for empty rows before the last row")
    files.add_argument("--encoding", help="default: UTF-8, or what a byte-order mark says")
    files.add_argument("--no-quotes", action="store_true", help="quotes are part of the text")
    files.add_argument("--backslash-quotes", action="store_true", help='within quotes, \\" is a quote, as in Spark')
    files.add_argument(
        "--backslash-escapes", action="store_true", help="a backslash escapes anywhere, as in PostgreSQL's text format"
    )


def _advice(option: str, value: str | bool) -> str:
    """How the command line spells an option of the readers."""
    if option == "encoding":
        return "pass its --encoding"
    flag = f"--{option.replace('_', '-')}"
    return f"pass {flag}" if value is True else f"pass {flag} {shlex.quote(str(value))}"


def _options(arguments: Namespace) -> Options:
    given = {field.name: getattr(arguments, field.name) for field in fields(Options) if field.name != "advice"}
    if arguments.names is not None:
        given["names"] = [name.strip() for name in arguments.names.split(",")]
    return Options(_advice, **given)


def weight_columns(arguments: Namespace) -> dict[str, str]:
    """The `weights` for `Engine.read`."""
    return assignments(arguments.weights, "--weights")


def batch_size(arguments: Namespace, width: int) -> int:
    """The most rows in a batch, where each row gives `width` values."""
    if arguments.batch_size is None:
        return min(BATCH_ROWS, BATCH_VALUES // width + 1)
    return require.whole_number(arguments.batch_size, "--batch-size", 1)


def open_samples(arguments: Namespace, keys: Sequence[str], kinds: Mapping[str, str]) -> Samples:
    """The input's `keys`, weights and kept columns. `kinds` says what a key holds, where the model settles that.

    An output that would replace an input or the model, or become a part of the input, is refused.
    """
    refuse_overwriting(arguments.output, arguments.input, arguments.model)
    output, folder = Path(os.path.realpath(arguments.output)), os.path.realpath(arguments.input)
    if output.is_relative_to(folder) and not any(map(is_hidden, output.relative_to(folder).parts)):
        raise ValueError(f"{arguments.output} is inside the input folder, where it would pass for a part")
    options, weights = _options(arguments), weight_columns(arguments).values()
    types, forms = assignments(arguments.type, "--type"), assignments(arguments.list, "--list")
    cells = Cells({**dict.fromkeys(weights, "number"), **kinds}, types, forms, options)
    renamed = assignments(arguments.column, "--column")
    samples = Samples(arguments.input, [*keys, *weights], arguments.keep, renamed, cells, options)
    refuse_overwriting(arguments.output, *samples.paths)
    return samples


def _placed(error: Exception, chunk: Chunk) -> ValueError:
    """Add the place in the file to a model's error, which counts samples only within one batch."""
    places, cause = context_of(error)
    sample = _SAMPLE.search(str(error))
    if chunk.lines is not None and sample and int(sample[1]) < len(chunk.lines):
        cause += f" (on line {chunk.lines[int(sample[1])]})"
    return ValueError(str(Context((f"{chunk.path}, where sample 0 is row {chunk.start}", *places), cause)))


def results(samples: Samples, size: int, work: Callable[[Any], Result]) -> Generator[tuple[Any, Result], None, None]:
    """The kept columns of each batch, and `work(the columns that were read)`, under a progress bar.

    Reading and working run a little ahead on another thread, while the caller writes.
    """

    def attempt(chunk: Chunk) -> Result | ValueError:
        # The error is returned, because the pipeline would name its own step in one that is raised.
        try:
            return work(chunk.columns)
        except (ValueError, TypeError, IndexError) as error:
            return _placed(error, chunk)

    done = 0
    with progress(samples.nbytes, "B") as advance:
        for chunk, result in Pipeline(samples.chunks(size), Call(attempt, record)):
            if isinstance(result, ValueError):
                raise result
            yield chunk.kept, result
            advance(max(0, chunk.bytes_done - done))
            done = max(done, chunk.bytes_done)


def show_notes(samples: Samples) -> str:
    return "".join(f"\n\nNote: {note}" for note in samples.notes)
