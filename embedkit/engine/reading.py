"""Turns raw columns into batches, reading only what an engine's features need."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from ..batch import Batch, frames
from ..batch.frames import Columns
from ..batch.kinds import AsNumbers
from ..batch.reading import Plan, read_keys, weights_in
from ..plugins.members import takes_numbers
from .feature import Feature
from .matching import reject_key_in_both, reject_missing_key
from .preparation import PreparedBatch

_Names = tuple[str, ...]


def _plans(features: Sequence[Feature], names: _Names, shared_names: _Names) -> tuple[Plan | None, Plan | None]:
    """What to read of a batch and of a shared sample whose columns have these names."""
    own, common, numbers = list[str](), list[str](), dict[str, AsNumbers]()
    for feature in features:
        numbers |= {key: AsNumbers.IF_FLOATS for key in feature.keys if takes_numbers(feature.processors, key)}
    in_batch, in_shared = set(names), set(shared_names)
    for key in dict.fromkeys(key for feature in features for key in feature.keys):
        if key in in_shared and key in in_batch:
            reject_key_in_both(key)
        if key not in in_shared and key not in in_batch:
            reject_missing_key(features, key, [*names, *shared_names])
        (own if key in in_batch else common).append(key)
    return Plan.of(names, own, numbers) if own else None, Plan.of(shared_names, common, numbers) if common else None


class Reader:
    def __init__(self, features: Sequence[Feature], skip_nulls: bool) -> None:
        self._skip_nulls = skip_nulls
        self._readers = Counter(key for feature in features for key in feature.keys)  # how many features read each key
        self._plans = lru_cache(maxsize=8)(partial(_plans, features))  # a pipeline sends the same names every time

    def _opened(self, data: Any) -> tuple[Columns | Batch, _Names]:
        if type(data) is dict or isinstance(data, Mapping):
            columns = frames.of_dict(data)
        elif isinstance(data, Batch) and data.keys is not None:
            if isinstance(data, PreparedBatch):
                raise ValueError("a prepared batch already has all its features; pass shared to prepare instead")
            return data, data.keys
        elif frames.is_table(data):
            columns = frames.of_table(data, len(self._readers))
        else:
            raise TypeError(f"lookup takes a Batch, a dict of columns or a data frame, not {type(data).__name__}")
        return columns, columns.names

    def _read(self, data: Columns | Batch, plan: Plan | None, weights: Mapping[str, str] | None) -> tuple[Batch, int]:
        """The batch, and the number of nulls that were skipped, counted once for each feature that reads them."""
        if isinstance(data, Batch):
            return data, 0
        if plan is None:
            raise ValueError("every key is in shared, so the batch has none to give its number of samples")
        nulls: dict[str, int] | None = {} if self._skip_nulls else None
        batch = read_keys(Batch, data, plan, weights_in(data, weights) if weights else {}, nulls)
        return batch, sum(count * self._readers[key] for key, count in nulls.items()) if nulls else 0

    def __call__(
        self, data: Any, shared: Any, weights: Mapping[str, str] | None = None
    ) -> tuple[Batch, Batch | None, int]:
        """The batch and the shared sample, which may view the columns' memory, and the number of nulls skipped."""
        data, names = self._opened(data)
        shared, shared_names = (None, ()) if shared is None else self._opened(shared)
        plan, shared_plan = self._plans(names, shared_names)
        batch, nulls = self._read(data, plan, weights)
        if shared_plan is None:
            return batch, None, nulls
        one, shared_nulls = self._read(shared, shared_plan, None)
        if one.size != 1:
            raise ValueError(f"shared must hold one sample, not {one.size}; a list of ids goes in a list of its own")
        return batch, one, nulls + shared_nulls
