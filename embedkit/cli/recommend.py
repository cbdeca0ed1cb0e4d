"""`embedkit recommend`."""

from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from ..batch import Batch
from ..batch.arrow import pyarrow
from ..batch.reading import read_frame
from ..engine import Engine
from ..search.queries import METRICS
from . import inputs
from .common import Report
from .job import Job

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
        self._skips_nulls = arguments.bad_ids == "skip"
        self.filters = {} if arguments.exclude is None else {arguments.exclude: self._items}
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
        ids = self._engine.top_k(self._items.name, np.ones(self._items.table.dim), 1)[0].compressed()
        if ids.dtype.kind in "iu":
            return pa.uint64() if ids.dtype == np.uint64 else pa.int64()
        return pa.binary() if len(ids) and isinstance(ids[0], bytes) else pa.string()

    def __call__(self, columns: Any, pooled: Array) -> Any:
        """The lists of items and scores for these columns, whose query features gave `pooled`."""
        first, *others = np.hsplit(pooled, len(self.query.features))
        with np.errstate(over="ignore", invalid="ignore"):  # the search refuses a query that is not finite
            queries, exclude = sum(others, first), None
        if self._exclude is not None:
            exclude = read_frame(Batch, columns, (self._exclude,), {}, {}, {} if self._skips_nulls else None)
        ids, scores = self._engine.top_k(self._items.name, queries, self.k, metric=self._metric, exclude=exclude)
        # An unknown user's query is all zeros, and no metric's best items for that say anything about them.
        is_known = np.count_nonzero(queries, axis=1) > 0
        self.zero_queries += len(queries) - int(is_known.sum())
        pa, filled = pyarrow(), ~np.ma.getmaskarray(ids) & is_known[:, None]
        offsets = pa.array(np.append(0, filled.sum(axis=1).cumsum()), pa.int32())
        values = pa.array(ids.data[filled], self.schema.types[0].value_type), pa.array(scores[filled])
        return pa.table([pa.ListArray.from_arrays(offsets, its) for its in values], schema=self.schema)


def _holds_scores(field: Any) -> bool:
    return bool(field.name == "scores" and pyarrow().types.is_list(field.type))


def recommend(arguments: Namespace) -> Report:
    """Find the best items for every row of a Parquet or CSV file, or of a folder of them."""
    if not arguments.output.lower().endswith(".parquet"):
        raise ValueError(f"{arguments.output} must end in .parquet")
    search = _Search(inputs.load_model(arguments), arguments)
    for name in search.schema.names:
        if name in arguments.keep:
            raise ValueError(f"the output has its own column {name}; pass --keep NEW_NAME --column NEW_NAME={name}")
    job = Job(arguments, search.query, search.query.width + VALUES_PER_PLACE * search.k, search.filters)
    job.to_parquet(lambda columns: search(columns, job.lookup(columns)), search.schema, _holds_scores)
    zeros = search.zero_queries
    details = f"The query was all zeros in {zeros:,} of the rows, as for an unknown user, so those got no items."
    written = f"up to {search.k:,} items for each of {job.rows:,} rows"
    return job.report(written, details if zeros else "", {"k": search.k, "zero_queries": zeros})
