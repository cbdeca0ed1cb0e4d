"""`embedkit recommend`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from ..batch import Batch
from ..batch.arrow import pyarrow
from ..batch.reading import read_frame
from ..engine import Engine
from ..engine.feature import Feature
from ..engine.model import READY_MODEL
from ..models import ALS
from ..models.loading import of_engine
from ..plugins.members import known_ids
from ..readers.id_files import read_ids
from ..search import Recommendations
from . import inputs
from .common import Report, refuse_overwriting
from .job import Job, require_parquet_output
from .unknown_ids import first_vocabulary

VALUES_PER_PLACE = 16  # one place of a result, with its row, id and score, takes the memory of about this many floats


def arguments(parser: ArgumentParser) -> None:
    inputs.add_arguments(parser, "a .parquet file with the list columns items and scores")
    search = parser.add_argument_group("the search")
    inputs.add_search_arguments(search)
    search.add_argument("-k", type=int, default=10, help="the most items for each row; default: 10")
    search.add_argument("--exclude", metavar="COLUMN", help="the raw ids of the items that a row must not get")
    search.add_argument(
        "--allow", metavar="FILE", help="the raw ids of the only items that may be given, one on each line"
    )


class _Search:
    """Finds the best items for each row of a batch. Making one checks the arguments against the model."""

    def __init__(self, engine: Engine, arguments: Namespace) -> None:
        self._als = None if arguments.query or arguments.items else _als_of(engine, arguments)
        if self._als is None and not (arguments.query and arguments.items):
            raise ValueError("--query and --items go together")
        with blaming("--query"):
            self.query = engine.select(*arguments.query or ["user"])
        with blaming("--items"):
            (items,) = engine.select(arguments.items or "item").features
        self._exclude, self._skips_nulls, self.zero_queries = arguments.exclude, arguments.bad_ids == "skip", 0
        self.filters = {} if arguments.exclude is None else {arguments.exclude: items}
        self.k = min(require.whole_number(arguments.k, "-k", 1), max(items.table.rows, 1))
        self._recommend: Callable[..., Recommendations] = partial(
            engine.recommend, k=self.k, query=list(self.query.columns), items=items.name, metric=arguments.metric
        )
        self._recommend({key: [] for feature in self.query.features for key in feature.keys})
        self._allow = None if arguments.allow is None else engine.filter(items.name, _allowed_ids(arguments, items))
        pa = pyarrow()
        lists = {"items": pa.list_(_id_type(engine, items)), "scores": pa.list_(pa.float32())}
        self.schema = pa.schema(lists if self._als is None else {"source": pa.string(), **lists})

    def __call__(self, columns: Any, batch: Batch) -> Any:
        """The lists of items and scores for these columns, of which the query features have read `batch`."""
        exclude = None
        if self._exclude is not None:
            exclude = read_frame(Batch, columns, (self._exclude,), {}, {}, {} if self._skips_nulls else None)
        if self._als is None:
            found = self._recommend(batch, exclude=exclude, allow=self._allow)
        else:
            found = self._als.recommend(batch, self.k, exclude=exclude, allow=self._allow)
        self.zero_queries += int(np.count_nonzero(found.sources != "model"))
        pa = pyarrow()
        values = pa.array(found.ids, self.schema.field("items").type.value_type), pa.array(found.scores)
        lists = [pa.ListArray.from_arrays(pa.array(found.offsets, pa.int32()), its) for its in values]
        return pa.table(lists if self._als is None else [found.sources.tolist(), *lists], schema=self.schema)


def _als_of(engine: Engine, arguments: Namespace) -> ALS:
    model = of_engine(engine, None, arguments.model) if READY_MODEL in engine.metadata else None
    if not isinstance(model, ALS):
        raise ValueError(f"{arguments.model} is no ALS model, so it needs --query and --items")
    if arguments.metric != "dot" or arguments.weights:
        raise ValueError("--metric and --weights need --query and --items")
    return model


def _allowed_ids(arguments: Namespace, items: Feature) -> list[Any]:
    refuse_overwriting(arguments.output, arguments.allow)
    ids = read_ids(arguments.allow, items)
    vocabulary = first_vocabulary(items)
    if ids and vocabulary is not None and not known_ids(vocabulary, Batch.from_lists({"--allow": ids})).any():
        raise ValueError(
            f"{arguments.allow}: feature {shown(items.name)} knows none of its ids, such as {shown(ids[0])}"
        )
    return ids


def _id_type(engine: Engine, items: Feature) -> Any:
    """The Arrow type of the items' ids, from a trial search, so that the schema does not depend on the input."""
    pa, ids = pyarrow(), engine.top_k(items.name, np.ones(items.table.dim), 1)[0].compressed()
    if ids.dtype.kind in "iu":
        return pa.uint64() if ids.dtype == np.uint64 else pa.int64()
    return pa.binary() if len(ids) and isinstance(ids[0], bytes) else pa.string()


def _holds_scores(field: Any) -> bool:
    return bool(field.name == "scores" and pyarrow().types.is_list(field.type))


def recommend(arguments: Namespace) -> Report:
    """Find the best items for every row of a Parquet or CSV file, or of a folder of them."""
    search = _Search(inputs.load_model(arguments), arguments)
    require_parquet_output(arguments, search.schema.names)
    job = Job(arguments, search.query, search.query.width + VALUES_PER_PLACE * search.k, search.filters)
    job.to_parquet(lambda columns: search(columns, job.read(columns)), search.schema, _holds_scores)
    zeros, given = search.zero_queries, "no items" if arguments.query else "the most popular items"
    details = f"The model knows nothing of {zeros:,} of the rows, as of an unknown user, so those got {given}."
    written = f"up to {search.k:,} items for each of {job.rows:,} rows"
    return job.report(written, details if zeros else "", {"k": search.k, "zero_queries": zeros})
