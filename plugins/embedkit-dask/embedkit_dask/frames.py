"""Lookups over a Dask DataFrame, a partition at a time."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .models import Model, check_cluster, engine_of
from .strings import Strings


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


def _lookup(partition: Any, model: Model, keep: list[str], weights: dict[str, str], strings: Strings) -> Any:
    engine = engine_of(model)
    with strings.checked(partition):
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
    `Batch.from_arrow`. Lists and numbers that Dask has turned into strings raise `TypeError`; give them a dtype.
    """
    model = Model.at(os.path.abspath(path), bad_ids)
    weights = dict(weights or {})
    arguments = model, names_of(keep), weights, Strings.of(frame, [*keys_of(engine_of(model)), *weights.values()])
    meta = _lookup(frame._meta, *arguments)
    check_cluster(model)
    return frame.map_partitions(_lookup, *arguments, meta=meta)
