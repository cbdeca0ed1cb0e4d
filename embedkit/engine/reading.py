"""Turns raw columns into batches, reading only what an engine's features need."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..batch import Batch, arrow
from ..batch.kinds import AsNumbers
from ..batch.reading import read_frame, read_lists
from ..plugins.members import takes_numbers
from .feature import Feature
from .matching import reject_key_in_both, reject_missing_key
from .preparation import PreparedBatch


def _with_names(data: Any) -> tuple[Any, Collection[str]]:
    if isinstance(data, Mapping):
        return data, data
    if isinstance(data, Batch) and data.keys is not None:
        if isinstance(data, PreparedBatch):
            raise ValueError("a prepared batch already has all its features; pass shared to prepare instead")
        return data, set(data.keys)
    if not arrow.is_table(data):
        raise TypeError(f"lookup takes a Batch, a dict of columns or a data frame, not {type(data).__name__}")
    table, names = arrow.with_named_columns(data)
    return table, dict.fromkeys(names)


class Reader:
    def __init__(self, features: Sequence[Feature], skip_nulls: bool) -> None:
        self._features, self._skip_nulls = features, skip_nulls
        self._readers = Counter(key for feature in features for key in feature.keys)  # how many features read each key
        self._numbers = {
            key: AsNumbers.IF_FLOATS
            for feature in features
            for key in feature.keys
            if takes_numbers(feature.processors, key)
        }

    def _read(self, data: Any, keys: Sequence[str], weights: Mapping[str, str]) -> tuple[Batch, int]:
        """The batch, and the number of nulls that were skipped, counted once for each feature that reads them."""
        if isinstance(data, Batch):
            return data, 0
        nulls: dict[str, int] | None = {} if self._skip_nulls else None
        if isinstance(data, Mapping):
            if weights:
                arrow.require_columns(list(weights.values()), list(data))
            weight_columns = {key: data[name] for key, name in weights.items()}
            batch = read_lists(Batch, {key: data[key] for key in keys}, weight_columns, self._numbers, nulls)
        else:
            batch = read_frame(Batch, data, keys, weights, self._numbers, nulls)
        return batch, sum(count * self._readers[key] for key, count in nulls.items()) if nulls else 0

    def __call__(
        self, data: Any, shared: Any, weights: Mapping[str, str] | None = None
    ) -> tuple[Batch, Batch | None, int]:
        data, names = _with_names(data)
        shared, shared_names = (None, ()) if shared is None else _with_names(shared)
        own, common = list[str](), list[str]()
        for key in self._readers:
            if key in shared_names and key in names:
                reject_key_in_both(key)
            if key not in shared_names and key not in names:
                reject_missing_key(self._features, key, [*names, *shared_names])
            (own if key in names else common).append(key)
        if not own and not isinstance(data, Batch):
            raise ValueError("every key is in shared, so the batch has none to give its number of samples")
        batch, nulls = self._read(data, own, weights or {})
        if not common:
            return batch, None, nulls
        one, shared_nulls = self._read(shared, common, {})
        if one.size != 1:
            raise ValueError(f"shared must hold one sample, not {one.size}; a list of ids goes in a list of its own")
        return batch, one, nulls + shared_nulls
