"""`embedkit recommend`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._system.files import replacing
from .._system.text import printable
from ..batch import Batch
from ..batch.arrow import pyarrow
from ..batch.reading import read_frame
from ..engine import Engine
from ..plugins.members import kinds_of_keys
from ..readers.samples import Samples
from ..search.queries import METRICS
from ..storage.model import load
from . import inputs
from .common import Report
from .writers import parquet_writer, protect_other_data

VALUES_PER_PLACE = 16  # one place of a result, with its row, id and score, takes the memory of about this many floats


def arguments(parser: ArgumentParser) -> None:
    inputs.add_arguments(parser, "a .parquet file with the list columns items and scores")
    search = parser.add_argument_group("the search")
    search.add_argument(
        "--query", action="append", required=True, metavar="FEATURE", help="its vector is the query; several are summed"
    )
    search.add_argument("--items", required=True, metavar="FEATURE", help="its table is searched, and its ids returned")
    search.add_argument("-k", type=int, default=10, help="the most items for each row; default: 10")
    search.add_argument("--metric", choices=METRICS, default="dot")
    search.add_argument("--exclude", metavar="COLUMN", help="the raw ids of the items that a row must not get")


class _Search:
    """Finds the best items for each row of a batch. Making one checks the arguments against the model."""

    def __init__(self, engine: Engine, arguments: Namespace) -> None:
        with blaming("--query"):
            self.query = engine.select(*arguments.query)
        with blaming("--items"):
            (self._items,) = engine.select(arguments.items).features
        self._engine, self._metric, self._exclude = engine, arguments.metric, arguments.exclude
        self._weights, self._skips_nulls = inputs.weight_columns(arguments), arguments.bad_ids == "skip"
        self.k = min(require.whole_number(arguments.k, "-k", 1), max(self._items.table.rows, 1))
        self.zero_queries = 0
        self._check_query()
        pa = pyarrow()
        self.schema = pa.schema({"items": pa.list_(self._id_type()), "scores": pa.list_(pa.float32())})

    def _check_query(self) -> None:
        for feature in self.query.features:
            if feature.pooling is None:
                raise ValueError(f"--query {shown(feature.name)} is a sequence, but a query must be one pooled vector")
            if feature.table.dim != self._items.table.dim:
                raise ValueError(
                    f"--query {shown(feature.name)} has width {feature.table.dim}, "
                    f"but --items {shown(self._items.name)} has width {self._items.table.dim}"
                )

    def _id_type(self) -> Any:
        """The Arrow type of the items' ids, from a trial search, so that the schema does not depend on the input."""
        pa = pyarrow()
        ids = self._engine.top_k(self._items.name, np.zeros(self._items.table.dim), 1)[0].compressed()
        if ids.dtype.kind in "iu":
            return pa.uint64() if ids.dtype == np.uint64 else pa.int64()
        return pa.binary() if len(ids) and isinstance(ids[0], bytes) else pa.string()

    def open_samples(self, arguments: Namespace) -> Samples:
        keys = [key for feature in self.query.features for key in feature.keys]
        kinds = kinds_of_keys(self.query.features)
        if self._exclude is not None:
            keys.append(self._exclude)
            for kind in kinds_of_keys([self._items]).values():
                kinds.setdefault(self._exclude, kind)
        return inputs.open_samples(arguments, keys, kinds)

    def _queries(self, columns: Any) -> Array:
        pooled = self.query.lookup(self.query.read(columns, self._weights))
        first, *others = np.hsplit(pooled, len(self.query.features))
        with np.errstate(over="ignore", invalid="ignore"):  # the search refuses a query that is not finite
            return sum(others, first)

    def __call__(self, columns: Any) -> Any:
        queries, exclude = self._queries(columns), None
        if self._exclude is not None:
            exclude = read_frame(Batch, columns, [self._exclude], {}, {}, {} if self._skips_nulls else None)
        ids, scores = self._engine.top_k(self._items.name, queries, self.k, metric=self._metric, exclude=exclude)
        self.zero_queries += len(queries) - int(queries.any(axis=1).sum())
        return _as_lists([ids.data, scores], ~np.ma.getmaskarray(ids), self.schema)


def _as_lists(matrices: Sequence[Array], filled: Array, schema: Any) -> Any:
    """A table with a list column for each matrix. A list has the places of its row that are `filled`."""
    pa = pyarrow()
    offsets = pa.array(np.concatenate([[0], filled.sum(axis=1).cumsum()]), pa.int32())
    values = [pa.array(matrix[filled], kind.value_type) for matrix, kind in zip(matrices, schema.types, strict=True)]
    return pa.table([pa.ListArray.from_arrays(offsets, its) for its in values], schema=schema)


def _holds_scores(field: Any) -> bool:
    return bool(field.name == "scores" and pyarrow().types.is_list(field.type))


def _report(search: _Search, rows: int, output: str, samples: Samples) -> Report:
    zeros, skipped = search.zero_queries, search.query.skipped_ids
    text = f"Wrote up to {search.k:,} items for each of {rows:,} rows to {printable(output)}"
    if skipped:
        text += f", leaving out {skipped:,} bad ids"
    if zeros:
        text += (
            f"\n\nThe query was all zeros in {zeros:,} of the rows, as for an unknown user or an empty history. "
            "The items of those rows mean nothing."
        )
    data = {"output": output, "rows": rows, "k": search.k, "zero_queries": zeros, "skipped_ids": skipped}
    return Report(data | {"notes": samples.notes}, text + inputs.show_notes(samples))


def recommend(arguments: Namespace) -> Report:
    """Find the best items for every row of a Parquet or CSV file, or of a folder of them."""
    output = arguments.output
    if not output.lower().endswith(".parquet"):
        raise ValueError(f"{output} must end in .parquet")
    engine = load(arguments.model, bad_ids=arguments.bad_ids, backend=arguments.backend, threads=arguments.threads)
    search = _Search(engine, arguments)
    for name in search.schema.names:
        if name in arguments.keep:
            raise ValueError(f"the output has its own column {name}; pass --keep NEW_NAME --column NEW_NAME={name}")
    size = inputs.batch_size(arguments, search.query.width + VALUES_PER_PLACE * search.k)
    samples = search.open_samples(arguments)
    if not arguments.force:
        protect_other_data(output, samples.names, samples.kept_schema.names + search.schema.names, _holds_scores)

    rows, results = 0, inputs.results(samples, size, search)
    with (
        replacing(output) as file,
        closing(results),
        parquet_writer(file, samples.kept_schema, search.schema, size) as write_columns,
    ):
        for kept, found in results:
            write_columns(kept, found)
            rows += len(found)
    return _report(search, rows, output, samples)
