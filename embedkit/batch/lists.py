"""Reads columns that are Python lists or NumPy arrays, in whatever form the compiled builder does not take."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from .._checks import coerce, require
from .._checks.coerce import Array
from .._native.runtime.arrays import as_weights
from . import arrow, builders
from .columns import Column, ids_or_numbers
from .jagged import Jagged
from .kinds import AsNumbers, Kind


def _holds_objects(value: Any) -> bool:
    """Whether this is an array or a pandas Series of Python objects or of text."""
    return getattr(getattr(value, "dtype", None), "kind", None) in ("O", "U", "S", "T")


def _check_column(column: Any, what: str) -> Any:
    if isinstance(column, str | bytes | Mapping) or not isinstance(column, Collection):
        raise TypeError(f"{what} must be a list with one bag for each sample, not {type(column).__name__}")
    return column.tolist() if _holds_objects(column) else require.ordered(column, what)  # type: ignore[attr-defined]


def _as_bag(bag: Any) -> Any:
    if _holds_objects(bag):
        bag = bag.tolist()
    if bag is None or (type(bag) is np.ndarray and bag.shape == (0,)):  # an empty array's type says nothing
        return []
    return [bag] if isinstance(bag, str | bytes) or getattr(bag, "ndim", 1) == 0 or np.isscalar(bag) else bag


def _split_nulls(column: Collection[Any]) -> tuple[list[Any], Array, Array | None]:
    """The bags without their Nones, the lengths with them, and where they were."""
    bags = [_as_bag(bag) for bag in column]
    lengths = np.array(
        [len(bag) if isinstance(bag, Collection) or hasattr(bag, "shape") else 1 for bag in bags], np.int64
    )
    nulls, starts = np.zeros(lengths.sum(), bool), np.cumsum(lengths) - lengths
    for sample, bag in enumerate(bags):
        if isinstance(bag, list | tuple) and type(None) in map(type, bag):
            nulls[starts[sample] : starts[sample] + len(bag)] = [item is None for item in bag]
            bags[sample] = [item for item in bag if item is not None]
    return bags, lengths, nulls if nulls.any() else None


def _flat(bag: Array, what: str, sample: int) -> Array:
    if bag.ndim != 1:
        raise ValueError(f"{what}, sample {sample}: a bag must be a flat list such as [7], not {bag.tolist()!r:.60}")
    return bag


def _plain_column(bags: Any, as_numbers: AsNumbers) -> Column | None:
    if (batch := builders.from_plain_lists(Jagged, ["key"], [bags], bytes([as_numbers]))) is None:
        return None
    kind = Kind(batch._kinds[0] if batch._kinds else batch.ids.dtype == np.uint64)
    return Column(batch.ids, np.diff(batch.offsets), kind)


def _refuse_text(bags: list[Any], what: str, as_numbers: AsNumbers) -> None:
    """Raise if there is text among bags that the compiled builder would not take."""
    lists = [(sample, bag) for sample, bag in enumerate(bags) if isinstance(bag, list | tuple)]
    text = next((item for _, bag in lists for item in bag if isinstance(item, str | bytes)), None)
    if text is not None and as_numbers is AsNumbers.ALWAYS:
        raise TypeError(f"{what} holds text, such as {text!r:.40}, not numbers")
    for sample, bag in enumerate(bags if text is not None else []):
        if isinstance(place := builders.pack_texts(items := tuple(bag)), int):
            cause = "is not valid Unicode" if isinstance(items[place], str) else f"is not text, as {text!r:.40} is"
            raise TypeError(f"{what}, sample {sample}: {items[place]!r:.60} {cause}; a column holds one kind of value")


def _values(bags: list[Any], what: str, as_numbers: AsNumbers) -> tuple[Array, Kind]:
    if plain := _plain_column(bags, as_numbers):
        return plain.values, plain.kind
    _refuse_text(bags, what, as_numbers)
    read = [ids_or_numbers(bag, f"{what}, sample {sample}: bag", as_numbers) for sample, bag in enumerate(bags)]
    parts = [_flat(values, what, sample) for sample, (values, _) in enumerate(read)]
    if any(kind is Kind.NUMBERS and values.size for values, kind in read):
        numbers = [values.view(np.float64) if kind is Kind.NUMBERS else values for values, kind in read]
        return ids_or_numbers(np.concatenate(numbers, dtype=np.float64), what, as_numbers)
    return ids_or_numbers(coerce.join_integers(parts, what), what, AsNumbers.NEVER)


def _equal_lengths(values: Array) -> Array:
    return np.full(len(values), values.shape[1] if values.ndim == 2 else 1)


def id_column(column: Any, what: str, as_numbers: AsNumbers) -> Column:
    """A key's bags: ids, text or numbers."""
    if arrow.is_column(column):
        return arrow.id_column(arrow.as_column(column), what, as_numbers)
    column = _check_column(column, what)
    if getattr(column, "ndim", None) in (1, 2):
        values, kind = ids_or_numbers(column, what, as_numbers)
        return Column(values.reshape(-1), _equal_lengths(values), kind)
    if plain := _plain_column(column, as_numbers):
        return plain
    bags, lengths, nulls = _split_nulls(column)
    values, kind = _values(bags, what, as_numbers)
    return Column(values, lengths, kind, nulls).with_stand_ins()


def weight_column(column: Any, what: str) -> Column:
    if arrow.is_column(column):
        return arrow.weight_column(arrow.as_column(column), what)
    column = _check_column(column, what)
    if getattr(column, "ndim", None) in (1, 2):
        values = as_weights(column, what)
        return Column(values.reshape(-1), _equal_lengths(values))
    bags, lengths, nulls = _split_nulls(column)
    parts = [_flat(as_weights(bag, f"{what}, sample {sample}: bag"), what, sample) for sample, bag in enumerate(bags)]
    return Column(np.concatenate([np.empty(0, np.float32), *parts]), lengths, nulls=nulls).with_stand_ins()
