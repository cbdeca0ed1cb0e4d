"""Lookups over a Dask DataFrame, a partition at a time."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import dask

from . import printed_lists
from .models import Model, check_cluster, engine_of


def _pooled(engine: Any, partition: Any, weights: dict[str, str], converts_strings: bool) -> Any:
    keys = dict.fromkeys(key for feature in engine.features for key in feature.keys)
    suspects = [*keys, *weights.values()] if converts_strings else []
    printed_lists.refuse_lists_of_text(partition, suspects)
    try:
        return engine.lookup(engine.read(partition, weights))
    except TypeError:
        printed_lists.refuse_lists_of_numbers(partition, suspects)
        raise


def _lookup(partition: Any, model: Model, keep: list[str], weights: dict[str, str], converts_strings: bool) -> Any:
    import pandas as pd

    from .columns import StorableArray

    engine = engine_of(model)
    vectors = engine.to_arrow(_pooled(engine, partition, weights, converts_strings))
    result = partition[keep].copy()
    for place, dtype in enumerate(result.dtypes):
        if isinstance(dtype, pd.ArrowDtype):
            result.isetitem(place, StorableArray(result.iloc[:, place].array.__arrow_array__()))
    for name, column in zip(vectors.schema.names, vectors.columns, strict=True):
        result.insert(result.shape[1], name, StorableArray(column))
    return result


def lookup_partitions(
    frame: Any,
    path: str | os.PathLike[str],
    *,
    keep: Sequence[str] = (),
    weights: Mapping[str, str] | None = None,
    bad_ids: str = "raise",
) -> Any:
    """A Dask DataFrame with the `keep` columns, and a column `FEATURE_embedding` for each feature.

    Each worker maps the whole model from `path`; one that lacks the room raises `MemoryError`. `weights` is as in
    `Batch.from_arrow`. Lists that Dask has turned into strings raise `TypeError`; give such a column an Arrow dtype.
    """
    model = Model.at(os.path.abspath(path), bad_ids)
    converts_strings = dask.config.get("dataframe.convert-string", None) is not False
    arguments = model, [keep] if isinstance(keep, str) else list(keep), dict(weights or {}), converts_strings
    meta = _lookup(frame._meta, *arguments)
    check_cluster(model)
    return frame.map_partitions(_lookup, *arguments, meta=meta)
