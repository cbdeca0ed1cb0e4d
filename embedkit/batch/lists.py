"""Reads columns that are Python lists or NumPy arrays, in whatever form the compiled builder does not take."""

from collections.abc import Callable, Collection, Mapping
from itertools import chain
from typing import Any

import numpy as np

from .._checks import coerce, extensions
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.runtime.arrays import as_weights
from . import arrow_arrays, builders, objects, sources
from .columns import Column
from .exports import ArrowColumn
from .jagged import Jagged, kind_codes
from .kinds import AsNumbers, Kind, ids_or_numbers


def _as_bag(cell: Any, what: str, sample: int) -> Any:
    """A list or an array. A single value, even NaN or `pd.NA`, becomes a list of one."""
    if cell is None:
        return []
    if type(cell) is np.ndarray and cell.ndim == 1 and cell.dtype.kind in "iuf":
        return cell if len(cell) else []  # an empty array's type says nothing
    if isinstance(cell, list | tuple):
        return cell
    if isinstance(cell, bytearray):  # how some database drivers give binary values
        return [bytes(cell)]
    if isinstance(cell, str | bytes | np.generic) or not hasattr(cell, "__len__"):
        return [cell]
    if isinstance(cell, Mapping | set | frozenset):
        raise TypeError(f"{what}, sample {sample}: a bag must be a list, not a {type(cell).__name__}")
    bag = sources.of_bag(cell, f"{what}, sample {sample}")
    if getattr(cell, "ndim", 1) == 0:
        return [bag]
    return bag if len(bag) else []


def _sometimes_null(nan_is_null: bool) -> tuple[type, ...]:
    """The types whose NaT or NaN, the one value that differs from itself, is a missing value."""
    return (np.datetime64, float, np.floating) if nan_is_null else (np.datetime64,)


def _null_test(nan_is_null: bool) -> Callable[[Any], bool]:
    always, sometimes = objects.null_types(), _sometimes_null(nan_is_null)
    return lambda item: type(item) in always or (isinstance(item, sometimes) and bool(item != item))


def _split_nulls(column: Collection[Any], what: str, nan_is_null: bool) -> tuple[list[Any], Array, Array | None]:
    """The bags without their nulls, the lengths with them, and where they were. Among text, NaN is always null."""
    bags = [_as_bag(cell, what, sample) for sample, cell in enumerate(column)]
    types = objects.leaf_types(bags)
    nan_is_null = nan_is_null or any(issubclass(kind, str | bytes) for kind in types)
    if not types & objects.null_types() and not any(issubclass(kind, _sometimes_null(nan_is_null)) for kind in types):
        return bags, np.array(list(map(len, bags)), np.int64), None
    is_null = _null_test(nan_is_null)
    bags = [[] if is_null(cell) else bag for cell, bag in zip(column, bags, strict=True)]
    lengths = np.array(list(map(len, bags)), np.int64)
    nulls, starts = np.zeros(lengths.sum(), bool), np.cumsum(lengths) - lengths
    for sample, bag in enumerate(bags):
        if isinstance(bag, list | tuple) and any(map(is_null, bag)):
            nulls[starts[sample] : starts[sample] + len(bag)] = list(map(is_null, bag))
            bags[sample] = [item for item in bag if not is_null(item)]
    return bags, lengths, nulls if nulls.any() else None


def _flat(bag: Array, what: str, sample: int) -> Array:
    if bag.ndim != 1:
        raise ValueError(f"{what}, sample {sample}: a bag must be a flat list such as [7], not of shape {bag.shape}")
    return bag


def _plain_column(bags: Any, as_numbers: AsNumbers) -> Column | None:
    if (batch := builders.from_plain_lists(Jagged, ["key"], [bags], bytes([as_numbers]))) is None:
        return None
    kind = Kind(codes[0] if (codes := kind_codes(batch)) else batch.ids.dtype == np.uint64)
    return Column(batch.ids, np.diff(batch.offsets), kind)


def _refuse_uuids(types: set[type], what: str) -> None:
    if any(kind.__name__ == "UUID" for kind in types):
        raise TypeError(f"{what} holds UUID objects; {extensions.UUID_ADVICE}")


def _through_arrow(bags: list[Any], types: set[type], what: str) -> Any:
    """All the values as an Arrow column if they are times or decimals, so that one rule reads those. Else None."""
    if not any(kind.__name__ == "Decimal" for kind in types) and not (types and objects.are_times(types)):
        return None
    array = objects.to_arrow(list(chain.from_iterable(bags)), what, nan_is_null=False)
    return None if array is None or array.null_count else ArrowColumn(array)


def _refuse_text(bags: list[Any], what: str, as_numbers: AsNumbers) -> None:
    """Raise if there is text among bags that the compiled builder would not take."""
    lists = [(sample, bag) for sample, bag in enumerate(bags) if isinstance(bag, list | tuple)]
    text = next((item for _, bag in lists for item in bag if isinstance(item, str | bytes)), None)
    if text is not None and as_numbers is AsNumbers.ALWAYS:
        raise TypeError(f"{what} holds text, such as {shown(text)}, not numbers")
    for sample, bag in enumerate(bags if text is not None else []):
        if isinstance(place := builders.pack_texts(items := tuple(bag)), int):
            cause = "is not valid Unicode" if isinstance(items[place], str) else f"is not text, as {shown(text)} is"
            raise TypeError(f"{what}, sample {sample}: {shown(items[place])} {cause}; a column holds one kind of value")


def _values(bags: list[Any], what: str, as_numbers: AsNumbers) -> tuple[Array, Kind]:
    if plain := _plain_column(bags, as_numbers):
        return plain.values, plain.kind
    types = objects.leaf_types(bags)
    _refuse_uuids(types, what)
    _refuse_text(bags, what, as_numbers)
    if (array := _through_arrow(bags, types, what)) is not None:
        converted = arrow_arrays.id_column(array, what, as_numbers)
        return converted.values, converted.kind
    read = [ids_or_numbers(bag, f"{what}, sample {sample}: bag", as_numbers) for sample, bag in enumerate(bags)]
    parts = [_flat(values, what, sample) for sample, (values, _) in enumerate(read)]
    if (narrowest := max((kind for values, kind in read if values.size), default=Kind.TEXT)) >= Kind.NUMBERS:
        numbers = [values.view(np.float64) if kind >= Kind.NUMBERS else values for values, kind in read]
        return np.concatenate(numbers, dtype=np.float64).view(np.int64), narrowest
    return ids_or_numbers(coerce.join_integers(parts, what), what, AsNumbers.NEVER)


def _equal_lengths(values: Array) -> Array:
    return np.full(len(values), values.shape[1] if values.ndim == 2 else 1)


def id_column(column: Any, what: str, as_numbers: AsNumbers) -> Column:
    """A key's bags: ids, text or numbers."""
    if getattr(column, "ndim", None) in (1, 2):
        values, kind = ids_or_numbers(column, what, as_numbers)
        return Column(values.reshape(-1), _equal_lengths(values), kind)
    if plain := _plain_column(column, as_numbers):
        return plain
    bags, lengths, nulls = _split_nulls(column, what, nan_is_null=not as_numbers)
    values, kind = _values(bags, what, as_numbers)
    return Column(values, lengths, kind, nulls).with_stand_ins()


def weight_column(column: Any, what: str, unused_rows: Array | None = None) -> Column:
    """The weights in `unused_rows` are left out."""
    if getattr(column, "ndim", None) in (1, 2):
        values = as_weights(column, what)
        return Column(values.reshape(-1), _equal_lengths(values)).without_rows(unused_rows)
    bags, lengths, nulls = _split_nulls(column, what, nan_is_null=False)
    types = objects.leaf_types(bags)
    _refuse_uuids(types, what)
    if (array := _through_arrow(bags, types, what)) is not None:
        parts = [arrow_arrays.weight_column(array, what).values]
    else:
        parts = [_flat(as_weights(bag, f"{what}, sample {i}: bag"), what, i) for i, bag in enumerate(bags)]
    read = Column(np.concatenate([np.empty(0, np.float32), *parts]), lengths, nulls=nulls)
    return read.with_stand_ins().without_rows(unused_rows)


def null_rows(column: Collection[Any]) -> Array:
    """Which samples have a missing value in place of a bag."""
    return np.fromiter(map(_null_test(nan_is_null=True), column), bool, len(column))


def packed_texts(column: Collection[Any], what: str) -> tuple[Array, Array, bool]:
    """The bytes and offsets of the texts that are not null, and whether any is bytes. `id_column` has read them."""
    texts = tuple(column)
    if isinstance(packed := builders.pack_texts(texts), int):
        texts = tuple(chain.from_iterable(_split_nulls(column, what, nan_is_null=True)[0]))
        packed = builders.pack_texts(texts)
    assert not isinstance(packed, int)
    return *packed, not all(issubclass(kind, str) for kind in set(map(type, texts)))
