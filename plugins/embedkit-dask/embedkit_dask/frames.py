"""Lookups over a Dask DataFrame, a partition at a time."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import dask

from . import printed_lists
from .models import Model, check_cluster, engine_of


def converts_strings() -> bool:
    """Whether Dask turns columns of Python objects, lists included, into strings."""
    return dask.config.get("dataframe.convert-string", None) is not False


def keys_of(engine: Any) -> list[str]:
    return list(dict.fromkeys(key for feature in engine.features for key in feature.keys))


def names_of(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def with_kept_columns(partition: Any, keep: list[str], results: Any) -> Any:
    """A pandas frame with the partition's index, its `keep` columns, and the columns of the Arrow table `results`."""
    import pandas as pd

    from .columns import StorableArray

    frame = partition[keep].copy()
    for place, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.ArrowDtype):
            frame.isetitem(place, StorableArray(frame.iloc[:, place].array.__arrow_array__()))
    for name, column in zip(results.schema.names, results.columns, strict=True):
        frame.insert(frame.shape[1], name, StorableArray(column))
    return frame


def _lookup(partition: Any, model: Model, keep: list[str], weights: dict[str, str], converted: bool) -> Any:
    engine = engine_of(model)
    with printed_lists.refused(partition, [*keys_of(engine), *weights.values()] if converted else []):
        pooled = engine.lookup(engine.read(partition, weights))
    return with_kept_columns(partition, keep, engine.to_arrow(pooled))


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
    arguments = model, names_of(keep), dict(weights or {}), converts_strings()
    meta = _lookup(frame._meta, *arguments)
    check_cluster(model)
    return frame.map_partitions(_lookup, *arguments, meta=meta)
