"""One pass of a command over its input: the guards before it, the loop over the batches, and the report."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import Context, RowError, context_of
from .._checks.names import listing
from .._system.files import replacing
from .._system.progress import progress
from .._system.text import printable
from ..batch import Batch
from ..engine import Engine
from ..engine.feature import Feature
from ..pipeline import Call, Pipeline, record
from ..plugins.members import kinds_of_keys
from ..readers.cells import Cells
from ..readers.folders import is_hidden
from ..readers.samples import Chunk, Samples
from .common import Report, assignments, refuse_overwriting
from .inputs import reading_options
from .unknown_ids import IdCheck, first_vocabulary
from .writers import parquet_writer, protect_other_data

BATCH_ROWS = 8192
BATCH_VALUES = 1 << 22  # bounds the default batch's output, however wide the model
_SAMPLE = re.compile(r"\bsample ([0-9]+)\b")
Result = TypeVar("Result")


def _placed(error: Exception, chunk: Chunk) -> ValueError:
    """Add the place in the file to a model's error, which counts samples only within one batch."""
    places, cause = context_of(error)
    sample = _SAMPLE.search(str(error))
    if chunk.lines is not None and sample and int(sample[1]) < len(chunk.lines):
        cause += f" (on line {chunk.lines[int(sample[1])]})"
    return ValueError(str(Context((f"{chunk.path}, where sample 0 is row {chunk.start}", *places), cause)))


def require_parquet_output(arguments: Namespace, own_columns: Iterable[str]) -> None:
    if not arguments.output.lower().endswith(".parquet"):
        raise ValueError(f"{arguments.output} must end in .parquet")
    for name in own_columns:
        if name in arguments.keep:
            raise ValueError(f"the output has its own column {name}; pass --keep NEW_NAME --column NEW_NAME={name}")


class Job:
    """One pass over a command's input, from which it reads the keys of `engine`, their weights and the kept columns.

    Each row gives `width` values. `filters` has more columns, each with the feature whose ids it holds.
    `own_kinds` says what a column holds where its feature does not.
    An output that would replace an input or the model, or become a part of the input, is refused.
    """

    def __init__(
        self,
        arguments: Namespace,
        engine: Engine,
        width: int,
        filters: Mapping[str, Feature],
        own_kinds: Mapping[str, str] = {},
    ) -> None:
        self._arguments, self._engine, self.rows = arguments, engine, 0
        self._size = min(BATCH_ROWS, BATCH_VALUES // width + 1)
        if arguments.batch_size is not None:
            self._size = require.whole_number(arguments.batch_size, "--batch-size", 1)
        refuse_overwriting(arguments.output, arguments.input, arguments.model)
        output, folder = Path(os.path.realpath(arguments.output)), os.path.realpath(arguments.input)
        if output.is_relative_to(folder) and not any(map(is_hidden, output.relative_to(folder).parts)):
            raise ValueError(f"{arguments.output} is inside the input folder, where it would pass for a part")

        self._weights, options = assignments(arguments.weights, "--weights"), reading_options(arguments)
        readers = [*((key, feature) for feature in engine.features for key in feature.keys), *filters.items()]
        keys = [key for key, _ in readers]
        if unread := set(arguments.allow_unknown) - {*keys, None}:
            raise ValueError(f"--allow-unknown is for {listing(dict.fromkeys(keys))}, not {shown(min(unread))}")
        kinds = dict.fromkeys(self._weights.values(), "number")
        kinds |= {name: kind for name, feature in filters.items() for kind in kinds_of_keys([feature]).values()}
        kinds |= {**kinds_of_keys(engine.features), **own_kinds}
        unchecked = {key for key, its in readers if first_vocabulary(its) is None or key in its.keys[1:]}
        types, forms = assignments(arguments.type, "--type"), assignments(arguments.list, "--list")
        cells = Cells(kinds, types, forms, options, set(keys) - unchecked)
        self._checks = [
            IdCheck(key, feature, key not in cells.as_written, key in filters)
            for key, feature in [*((feature.keys[0], feature) for feature in engine.features), *filters.items()]
            if first_vocabulary(feature) is not None and self._is_strict(key)
        ]
        renamed = assignments(arguments.column, "--column")
        self._samples = Samples(
            arguments.input, [*keys, *self._weights.values()], arguments.keep, renamed, cells, options
        )
        refuse_overwriting(arguments.output, *self._samples.paths)

    def _is_strict(self, key: str) -> bool:
        return not {key, None} & set(self._arguments.allow_unknown)

    def read(self, columns: Any) -> Batch:
        return self._engine.read(columns, self._weights)

    def lookup(self, columns: Any) -> Array:
        return self._engine.lookup(self.read(columns))

    def _attempt(self, work: Callable[[Any], Result], chunk: Chunk) -> Result | ValueError:
        """An error is returned, because the pipeline would name its own step in one that is raised."""
        for check in self._checks:
            try:
                check.see(chunk.columns[check.column])
            except RowError as error:
                place = chunk.place_of(error.row)
                return ValueError(f"{chunk.path}: {place}, column {shown(check.column)}: {error.cause}")
        try:
            return work(chunk.columns)
        except (ValueError, TypeError, IndexError) as error:
            return _placed(error, chunk)

    def _refuse_if_none_known(self) -> None:
        for check in self._checks:
            check.refuse_if_none_known()
        # Behind a processor that changes the ids, such as `Cross`, only the model's counts tell.
        for feature, counts in zip(self._engine.features, self._engine.stats().values(), strict=True):
            is_unchecked = first_vocabulary(feature) is None and all(map(self._is_strict, feature.keys))
            if is_unchecked and 0 < counts["ids"] == counts["unknown"]:
                raise ValueError(
                    f"feature {shown(feature.name)} knows none of its {counts['ids']:,} ids; "
                    "if they really are all new, pass --allow-unknown"
                )

    def run(self, work: Callable[[Any], Result], write: Callable[[Any, Result], object]) -> None:
        """Call `write(kept columns, work(read columns))` for each batch. Reading and working run a little ahead."""
        done = 0
        with progress(self._samples.nbytes, "B") as advance:
            for chunk, result in Pipeline(self._samples.chunks(self._size), Call(partial(self._attempt, work), record)):
                if isinstance(result, ValueError):
                    raise result
                write(chunk.kept, result)
                advance(max(0, chunk.bytes_done - done))
                done, self.rows = max(done, chunk.bytes_done), self.rows + chunk.rows
        self._refuse_if_none_known()

    def to_parquet(self, work: Callable[[Any], Any], results: Any, is_result: Callable[[Any], bool]) -> None:
        """Write the kept columns and the tables of `work`, whose schema is `results`."""
        output, kept = self._arguments.output, self._samples.kept_schema
        if not self._arguments.force:
            protect_other_data(output, self._samples.names, kept.names + results.names, is_result)
        with replacing(output) as file, parquet_writer(file, kept, results, self._size) as write:
            self.run(work, write)

    def report(self, written: str, details: str, data: Mapping[str, Any]) -> Report:
        output, skipped, notes = self._arguments.output, self._engine.skipped_ids, self._samples.notes
        text = f"Wrote {written} to {printable(output)}" + (f", leaving out {skipped:,} bad ids" if skipped else "")
        data = {"output": output, "rows": self.rows, "skipped_ids": skipped, **data, "notes": notes}
        return Report(data, "\n\n".join(filter(None, [text, details, *(f"Note: {note}" for note in notes)])))
