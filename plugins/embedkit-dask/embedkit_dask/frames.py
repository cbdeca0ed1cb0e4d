"""Lookups over a Dask DataFrame, a partition at a time."""

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import embedkit as ek


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


@lru_cache(maxsize=2)
def _engine(path: str, version: tuple[int, int], bad_ids: str) -> ek.Engine:
    engine = ek.load(path, bad_ids=bad_ids, threads=1)  # Dask already runs a task on each core
    if _version(path) != version:
        raise ValueError(f"{path} changed after lookup_partitions was called; partitions would mix two models")
    return engine


def _lookup(partition: Any, model: tuple[Any, ...], keep: list[str], weights: dict[str, str]) -> Any:
    import pandas as pd

    engine = _engine(*model)
    keys = list(dict.fromkeys(feature.key for feature in engine.features))
    vectors = engine.to_arrow(engine.lookup(ek.Batch.from_arrow(partition, keys, weights)))
    result = partition[keep].copy()
    for name, column in zip(vectors.schema.names, vectors.columns, strict=True):
        result.insert(result.shape[1], name, pd.arrays.ArrowExtensionArray(column))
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

    Each worker maps the whole model from `path`. `weights` is as in `Batch.from_arrow`.
    """
    path = os.path.abspath(path)
    arguments = (path, _version(path), bad_ids), [keep] if isinstance(keep, str) else list(keep), dict(weights or {})
    return frame.map_partitions(_lookup, *arguments, meta=_lookup(frame._meta, *arguments))
