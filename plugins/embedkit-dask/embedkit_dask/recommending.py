"""Recommendations over a Dask DataFrame, a partition at a time."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import embedkit as ek

from .frames import keys_of, names_of, with_kept_columns
from .models import Model, check_cluster, engine_of
from .strings import Strings

PLACES_AT_ONCE = 1 << 18  # a text id is a Python object until it reaches Arrow, so a partition is searched in pieces


class _Search(NamedTuple):
    query: list[str]
    items: str
    k: int
    metric: str
    exclude: str | None
    id_type: Any  # of Arrow


def _checked(engine: ek.Engine, query: list[str], items: str, k: int, metric: str, exclude: str | None) -> _Search:
    """Trial searches check the arguments, and show the ids' type, which every partition must share."""
    import pyarrow as pa

    table = engine.select(items).features[0].table
    engine.recommend({key: [] for key in keys_of(engine.select(*query))}, k, query=query, items=items, metric=metric)
    sample = engine.top_k(items, np.ones(table.dim), 1, metric=metric)[0].compressed()
    id_type = pa.array(sample).type
    id_type = pa.string() if pa.types.is_null(id_type) else id_type  # a vocabulary of text that is still empty
    return _Search(query, items, min(k, max(table.rows, 1)), metric, exclude, id_type)


def _best(engine: ek.Engine, search: _Search, rows: Any) -> Any:
    """An Arrow table with the items and scores for these rows of a partition."""
    import pyarrow as pa

    exclude = None if search.exclude is None else ek.Batch.from_arrow(rows, [search.exclude])
    found = engine.recommend(
        rows, search.k, query=search.query, items=search.items, metric=search.metric, exclude=exclude
    )
    offsets = pa.array(found.offsets, pa.int32())
    values = {"items": pa.array(found.ids, search.id_type), "scores": pa.array(found.scores)}
    return pa.table({name: pa.ListArray.from_arrays(offsets, its) for name, its in values.items()})


def _recommend(partition: Any, model: Model, search: _Search, keep: list[str], strings: Strings) -> Any:
    import pyarrow as pa

    engine, step = engine_of(model), PLACES_AT_ONCE // search.k + 1
    with strings.checked(partition):
        # An empty partition is searched too, which checks its columns and gives the result its types.
        starts = range(0, max(len(partition), 1), step)
        pieces = [_best(engine, search, partition.iloc[start : start + step]) for start in starts]
    return with_kept_columns(partition, keep, pa.concat_tables(pieces))


def recommend_partitions(
    frame: Any,
    model: str | os.PathLike[str],
    *,
    query: str | Sequence[str],
    items: str,
    k: int = 10,
    metric: str = "dot",
    exclude: str | None = None,
    keep: Sequence[str] = (),
) -> Any:
    """A Dask DataFrame with the `keep` columns, and each row's best `items` and their `scores` as Arrow lists.

    Each worker maps the whole model, as for `lookup_partitions`. A list is short when fewer than `k` items remain,
    and empty for a row of which the model knows nothing.

    Args:
        frame: It needs a column for each key that `query` reads.
        model: The path of a model file.
        query: The feature whose vector is the query, or several whose vectors are summed.
        items: The feature whose table is searched and whose raw ids are returned, as in `Engine.recommend`.
        k: The most items for each row.
        metric: "dot", "cosine" or "l2".
        exclude: A column with the raw ids that each row must not get. It may also be a key of `query`.
        keep: Columns to copy to the result.

    Raises:
        ValueError: A feature or a column is missing, a query is a sequence or has another width than the items, or
            the items' ids cannot be recovered. All are raised by this call, before any partition is read.
    """
    file = Model.at(os.path.abspath(model), "raise")
    search = _checked(engine_of(file), names_of(query), items, k, metric, exclude)
    read = keys_of(engine_of(file).select(*search.query)) + ([] if exclude is None else [exclude])
    arguments = file, search, names_of(keep), Strings.of(frame, read)
    meta = _recommend(frame._meta, *arguments)
    check_cluster(file)
    return frame.map_partitions(_recommend, *arguments, meta=meta)
