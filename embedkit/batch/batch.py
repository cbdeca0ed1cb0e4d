"""Batches: bags of ids under named keys."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.coerce import Array
from .._checks.names import listing
from .._native.runtime.arrays import as_integers, as_weights, check_offsets
from . import arrow, builders
from .jagged import Jagged

Column = Collection[ArrayLike] | ArrayLike  # a bag for each sample
_UNCHANGED: Any = object()


class Batch(Jagged):
    """Bags of ids, in TorchRec's layout: bag `k * size + s` belongs to key `k` and sample `s`.

    `Batch(keys, ids, offsets, weights=None)` takes one more offset than there are bags. Contiguous
    int32 and int64 arrays are used where they lie, unless their memory is PyTorch's, which may move
    it. `batch[key]` is a copy of that key alone.
    """

    __slots__ = ()

    @classmethod
    def from_lengths(
        cls, keys: Iterable[str], ids: ArrayLike, lengths: ArrayLike, weights: ArrayLike | None = None
    ) -> Self:
        """A batch from each bag's length instead of its offset."""
        return builders.from_lengths(cls, keys, ids, lengths, weights)

    @classmethod
    def from_lists(cls, bags: Mapping[str, Column], weights: Mapping[str, Column] | None = None) -> Self:
        """A batch from `{key: [ids of sample 0, ids of sample 1, ...]}`.

        `weights` has the same form. Keys that it leaves out get weights of 1.
        """
        batch = builders.from_plain_lists(cls, bags) if weights is None else None
        if batch is not None:
            return batch
        for what, value in [("bags", bags), ("weights", weights or {})]:
            if not isinstance(value, Mapping):
                raise TypeError(f"{what} must map each key to a list of bags, not be a {type(value).__name__}")
        return cls._from_columns(
            {key: _flatten(column, f"key {key!r}", as_integers) for key, column in bags.items()},
            {key: _flatten(column, f"weights of {key!r}", as_weights) for key, column in (weights or {}).items()},
        )

    @classmethod
    def from_arrow(
        cls, table: arrow.Frame, keys: Iterable[str] | None = None, weights: Mapping[str, str] | None = None
    ) -> Self:
        """A batch from the columns of a pyarrow, Polars or pandas table. It needs pyarrow.

        A column holds a list of ids or one id for each sample, and a null is an empty bag. `weights`
        maps a key to the column of its weights. `keys` defaults to all the other columns.
        """
        weights = dict(weights or {})
        names = None if keys is None else require.keys(keys)
        frame = arrow.as_table(table, names and [*names, *weights.values()])
        arrow.require_columns([*weights, *weights.values()], frame.column_names)
        weight_columns = set(weights.values())
        names = names or tuple(name for name in frame.column_names if name not in weight_columns)
        return cls._from_columns(
            {key: arrow.column_bags(frame, key, as_integers) for key in names},
            {key: arrow.column_bags(frame, column, as_weights, unless_null=key) for key, column in weights.items()},
        )

    @classmethod
    def from_torchrec(cls, keyed_jagged_tensor: Any) -> Self:
        """A batch with a copy of the bags of a TorchRec `KeyedJaggedTensor` on the CPU."""
        source = keyed_jagged_tensor
        if not hasattr(source, "variable_stride_per_key"):
            raise TypeError(f"expected a KeyedJaggedTensor, not {type(source).__name__}")
        if source.variable_stride_per_key() or source.inverse_indices_or_none() is not None:
            raise ValueError("a KeyedJaggedTensor with a variable stride or inverse indices has no single batch size")
        return cls(source.keys(), source.values(), source.offsets(), source.weights_or_none())

    @classmethod
    def _from_columns(cls, ids: Mapping[str, tuple[Array, Array]], weights: Mapping[str, tuple[Array, Array]]) -> Self:
        """A batch from each key's (values, lengths)."""
        keys = require.keys(ids)
        size = len(ids[keys[0]][1])
        for key, (_, lengths) in ids.items():
            if len(lengths) != size:
                raise ValueError(f"key {key!r} has {len(lengths)} samples, but key {keys[0]!r} has {size}")
        for key, (_, lengths) in weights.items():
            if key not in ids:
                raise ValueError(
                    f"there are weights for {key!r}, which is not among the keys {listing(keys, near=key)}"
                )
            if len(lengths) != size:
                raise ValueError(f"key {key!r} has {size} samples, but weights for {len(lengths)}")
            if (sample := coerce.first_true(lengths != ids[key][1])) is not None:
                raise ValueError(
                    f"key {key!r}, sample {sample}: {ids[key][1][sample]} ids, but {lengths[sample]} weights"
                )
        filled = [
            weights[key][0] if key in weights else np.ones(len(ids[key][0]), np.float32) for key in keys if weights
        ]
        return cls.from_lengths(
            keys,
            coerce.join_integers([values for values, _ in ids.values()], "the batch"),
            np.concatenate([lengths for _, lengths in ids.values()]),
            np.concatenate(filled) if weights else None,
        )

    @property
    def lengths(self) -> Array:
        """The number of ids in each bag."""
        return np.diff(self.offsets)

    @property
    def positions(self) -> Array:
        """For each id, its position within its bag, from 0."""
        return np.arange(len(self.ids)) - np.repeat(self.offsets[:-1].astype(np.int64), self.lengths.astype(np.int64))

    def replace(
        self, *, ids: ArrayLike = _UNCHANGED, offsets: ArrayLike = _UNCHANGED, weights: ArrayLike | None = _UNCHANGED
    ) -> Self:
        """A batch with the same keys and some arrays replaced. `weights=None` removes the weights."""
        return type(self)(
            self.keys,
            self.ids if ids is _UNCHANGED else ids,
            self.offsets if offsets is _UNCHANGED else offsets,
            self.weights if weights is _UNCHANGED else weights,
        )

    def keep(self, mask: ArrayLike) -> Self:
        """A batch with only the ids, and their weights, where the boolean `mask` is true."""
        mask, ids, weights = coerce.array(mask, "mask"), self.ids, self.weights
        if mask.shape != ids.shape or (mask.dtype != bool and mask.size):
            raise ValueError(
                f"mask must be {len(ids)} booleans, one for each id, not {mask.dtype} of shape {mask.shape}"
            )
        kept = np.flatnonzero(mask)
        offsets = np.searchsorted(kept, check_offsets(self.offsets, len(ids)))
        return self.replace(ids=ids[kept], offsets=offsets, weights=None if weights is None else weights[kept])

    def __contains__(self, key: object) -> bool:
        return self._place_of(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def __repr__(self) -> str:
        weighted = "" if self.weights is None else ", weighted"
        return f"Batch(keys={listing(self.keys)}, size={self.size}, {len(self.ids)} ids{weighted})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.keys, self.ids, self.offsets, self.weights)


def _flatten(column: Any, what: str, clean: Any) -> tuple[Array, Array]:
    """The (values, lengths) of a sequence of bags."""
    if isinstance(column, str | Mapping) or not isinstance(column, Collection):
        raise TypeError(f"{what} must be a list with one bag for each sample, not {type(column).__name__}")
    require.ordered(column, what)
    if getattr(column, "ndim", None) == 2:
        values = clean(column, what)
        return values.reshape(-1), np.full(len(values), values.shape[1])
    bags: Sequence[Array] = [clean(bag, f"{what}, sample {sample}: bag") for sample, bag in enumerate(column)]
    for sample, bag in enumerate(bags):
        if bag.ndim != 1:
            raise ValueError(
                f"{what}, sample {sample}: a bag must be a flat list such as [7], not {bag.tolist()!r:.60}"
            )
    lengths = np.array([len(bag) for bag in bags], np.int64)
    if clean is as_integers:
        return coerce.join_integers(bags, what), lengths
    return np.concatenate([np.empty(0, np.float32), *bags]), lengths
