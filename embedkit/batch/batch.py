"""Batches: bags of ids under named keys."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shown, shown_type
from .._checks.coerce import Array
from .._checks.names import listing
from .._native.runtime.arrays import check_offsets
from . import arrow, builders, picking
from .jagged import Jagged, kind_codes
from .kinds import AsNumbers, Kind
from .reading import read_frame, read_lists

_Batch = TypeVar("_Batch", bound="Batch")
Column = Collection[ArrayLike | None] | ArrayLike  # a bag for each sample
_UNCHANGED: Any = object()


class Batch(Jagged):
    """Bags of ids, in TorchRec's layout: bag `k * size + s` belongs to key `k` and sample `s`.

    Contiguous int32 and int64 arrays are used where they lie, unless their memory is PyTorch's, which
    may move it. `batch[key]` is a copy of that key alone.

    Args:
        keys: Their names, in order.
        ids: Every bag's ids, end to end; or 2-D, with a bag in each row.
        offsets: Where each bag starts, and then the number of ids. None for 2-D ids.
        weights: One for each id.

    Raises:
        ValueError: The offsets do not rise from 0 to the number of ids, or a weight is not finite.

    Example:
        >>> batch = ek.Batch(["seen", "item"], [1, 2, 3, 7, 8], [0, 3, 3, 4, 5])
        >>> batch.size, batch["seen"].lengths.tolist()
        (2, [3, 0])
    """

    __slots__ = ()

    @classmethod
    def from_lengths(
        cls, keys: Iterable[str], ids: ArrayLike, lengths: ArrayLike, weights: ArrayLike | None = None
    ) -> Self:
        """A batch from each bag's length instead of its offset."""
        return builders.from_lengths(cls, keys, ids, lengths, weights)

    @classmethod
    def from_lists(
        cls, bags: Mapping[str, Column], weights: Mapping[str, Column] | None = None, *, numbers: Iterable[str] = ()
    ) -> Self:
        """A batch from Python lists, or from NumPy arrays.

        Args:
            bags: `{key: [bag of sample 0, bag of sample 1, ...]}`. A bag is a list of integers or of text,
                one such value, or None.
            weights: Of the same form. Keys that it leaves out get weights of 1.
            numbers: The keys that hold numbers.

        Raises:
            TypeError: A column mixes text and integers.
            ValueError: Keys differ in their number of samples, or an id is not a whole number.

        Example:
            >>> ek.Batch.from_lists({"seen": [[1, 2], None], "city": ["Oslo", "Rome"]}).kinds
            {'seen': 'id', 'city': 'text'}
        """
        if type(bags) is dict and weights is None and numbers == ():  # at batch size 1, saving one call matters
            batch = builders.from_plain_lists(cls, bags, list(bags.values()), None)
            if batch is not None:
                return batch
        for what, value in [("bags", bags), ("weights", weights or {})]:
            if not isinstance(value, Mapping):
                raise TypeError(f"{what} must map each key to a list of bags, not be a {type(value).__name__}")
        number_keys = _number_keys(numbers)
        return _require_keys(read_lists(cls, bags, weights or {}, number_keys), number_keys)

    @classmethod
    def from_arrow(
        cls,
        table: arrow.Frame,
        keys: Iterable[str] | None = None,
        weights: Mapping[str, str] | None = None,
        *,
        numbers: Iterable[str] = (),
    ) -> Self:
        """A batch from the columns of a table.

        Args:
            table: Of pyarrow, Polars or pandas. A column has a list or one value for each sample, and a
                null is an empty bag.
            keys: The columns to read; by default, all but those of weights.
            weights: `{key: the name of the column with its weights}`.
            numbers: The keys that hold numbers. The others hold ids or text.

        Raises:
            ValueError: A column is missing, or a list holds a null.
        """
        names, number_keys = None if keys is None else require.keys(keys), _number_keys(numbers)
        batch = read_frame(cls, table, names, require.weight_columns(weights), number_keys)
        return _require_keys(batch, number_keys)

    @classmethod
    def from_torchrec(cls, keyed_jagged_tensor: Any) -> Self:
        """A batch with a copy of the bags of a TorchRec `KeyedJaggedTensor` on the CPU."""
        source = keyed_jagged_tensor
        if not hasattr(source, "variable_stride_per_key"):
            raise TypeError(f"expected a KeyedJaggedTensor, not {type(source).__name__}")
        if source.variable_stride_per_key() or source.inverse_indices_or_none() is not None:
            raise ValueError("a KeyedJaggedTensor with a variable stride or inverse indices has no single batch size")
        return cls(source.keys(), source.values(), source.offsets(), source.weights_or_none())

    @property
    def kinds(self) -> dict[str, str]:
        """What each key holds: "id", "text" or "number". In `ids`, text is its hash and a number is its bits."""
        kinds = kind_codes(self) or bytes(len(self.keys))
        return {key: Kind(kind).public_name for key, kind in zip(self.keys, kinds, strict=True)}

    @property
    def numbers(self) -> Array:
        """Each value as a float64, in the order of `ids`. Integer ids are converted, and text is an error."""
        if (kinds := kind_codes(self)) is None:
            return self.ids.astype(np.float64)
        parts = []
        for key, kind in zip(self.keys, kinds, strict=True):
            values = self[key].ids
            if kind == Kind.TEXT and len(values):
                raise TypeError(f"{shown(key)} holds text, which has no numbers")
            parts.append(values.view(np.float64) if kind >= Kind.NUMBERS else values)
        return np.concatenate(parts, dtype=np.float64)

    @property
    def lengths(self) -> Array:
        """The number of ids in each bag."""
        offsets = self.offsets
        return offsets[1:] - offsets[:-1]

    @property
    def positions(self) -> Array:
        """For each id, its position within its bag, from 0."""
        return np.arange(len(self.ids)) - np.repeat(self.offsets[:-1].astype(np.int64), self.lengths.astype(np.int64))

    def replace(
        self, *, ids: ArrayLike = _UNCHANGED, offsets: ArrayLike = _UNCHANGED, weights: ArrayLike | None = _UNCHANGED
    ) -> Self:
        """A batch with the same keys and some arrays replaced. `weights=None` removes the weights.

        New `ids` make every key one of ids; otherwise the keys keep their kinds.
        """
        return self._remade(
            self.ids if ids is _UNCHANGED else ids,
            self.offsets if offsets is _UNCHANGED else offsets,
            self.weights if weights is _UNCHANGED else weights,
            kind_codes(self) if ids is _UNCHANGED else None,
        )

    def _remade(self, ids: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None, kinds: bytes | None) -> Self:
        return _restored(type(self), (self.keys, ids, offsets, weights), kinds)

    def keep(self, mask: ArrayLike) -> Self:
        """A batch with only the ids, and their weights, where the boolean `mask` is true."""
        mask, ids, weights = coerce.array(mask, "mask"), self.ids, self.weights
        if mask.shape != ids.shape or (mask.dtype != bool and mask.size):
            raise ValueError(
                f"mask must be {len(ids)} booleans, one for each id, not {shown_type(mask.dtype)} of shape {mask.shape}"
            )
        kept = np.flatnonzero(mask)
        offsets = np.searchsorted(kept, check_offsets(self.offsets, len(ids)))
        return self._remade(ids[kept], offsets, None if weights is None else weights[kept], kind_codes(self))

    def take(self, samples: ArrayLike | slice) -> Self:
        """A batch with copies of these samples, in this order. A prepared batch stays prepared.

        Args:
            samples: Indices, which may repeat, or a slice. Negative ones count from the end, as in NumPy.

        Raises:
            IndexError: An index is outside the batch.

        Example:
            >>> ek.Batch.from_lists({"seen": [[1, 2], [3], []]}).take([1, 0, 1]).ids.tolist()
            [3, 1, 2, 3]
        """
        return picking.take(self, samples)

    @staticmethod
    def concat(batches: Iterable["Batch"]) -> "Batch":
        """One batch with the samples of all these, in order. Prepared batches stay prepared.

        Args:
            batches: With the same keys. Beside a weighted batch, an unweighted one gets weights of 1.

        Raises:
            TypeError: A key holds another kind of value in one of them.
            ValueError: There are none, their keys differ, or they were not all prepared alike.

        Example:
            >>> ek.Batch.concat([ek.Batch.from_lists({"seen": bags}) for bags in ([[1, 2]], [[3]])]).lengths.tolist()
            [2, 1]
        """
        if isinstance(batches, Batch):
            raise TypeError("concat takes a list of batches, not one batch")
        parts = list(require.ordered(batches, "batches"))
        for index, part in enumerate(parts):
            if not isinstance(part, Batch):
                raise TypeError(f"batches[{index}] is a {type(part).__name__}, not a Batch")
        # A subclass that carries more than bags joins them itself, wherever in the list it comes.
        join = next((part.__concat_batches__ for part in parts if hasattr(part, "__concat_batches__")), picking.concat)
        joined: Batch = join(parts)
        return joined

    def __contains__(self, key: object) -> bool:
        return self._place_of(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys)

    def __repr__(self) -> str:
        weighted = "" if self.weights is None else ", weighted"
        return f"Batch(keys={listing(self.keys)}, size={self.size}, {len(self.ids)} ids{weighted})"

    def __reduce__(self) -> tuple[Any, ...]:
        arrays = self.keys, self.ids, self.offsets, self.weights
        return _restored, (type(self), arrays, kind_codes(self))


def _restored(cls: type[_Batch], arrays: tuple[Any, ...], kinds: bytes | None, preparation: Any = None) -> _Batch:
    """Only an earlier release's pickle of a prepared batch passes `preparation`."""
    batch = builders.with_kinds(cls(*arrays), kinds)
    return batch if preparation is None else preparation.mark(batch)


def _require_keys(batch: _Batch, number_keys: Iterable[str]) -> _Batch:
    for key in number_keys:
        if key not in batch:
            raise ValueError(f"numbers names {shown(key)}, which is not among the keys {listing(batch.keys, near=key)}")
    return batch


def _number_keys(numbers: Iterable[str]) -> dict[str, AsNumbers]:
    return dict.fromkeys([numbers] if isinstance(numbers, str) else numbers, AsNumbers.ALWAYS)
