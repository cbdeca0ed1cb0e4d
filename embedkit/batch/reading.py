"""A batch from columns by name, in Python's containers or in a table that speaks Arrow."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from .._checks.brevity import shown
from .._checks.coerce import Array
from . import arrow_arrays, builders, lists, sources
from .arrow import require_columns
from .columns import Column, join_columns
from .jagged import Jagged
from .kinds import AsNumbers

_Batch = TypeVar("_Batch", bound=Jagged)


def id_column(source: Any, what: str, as_numbers: AsNumbers) -> Column:
    """A key's bags, from what a function of `sources` has returned."""
    read = arrow_arrays.id_column if arrow_arrays.is_array(source) else lists.id_column
    return read(source, what, as_numbers)


def _weight_column(source: Any, what: str, unused_rows: Array | None = None) -> Column:
    read = arrow_arrays.weight_column if arrow_arrays.is_array(source) else lists.weight_column
    return read(source, what, unused_rows)


def _null_rows(source: Any) -> Array:
    return arrow_arrays.null_rows(source) if arrow_arrays.is_array(source) else lists.null_rows(source)


def read_lists(
    cls: type[_Batch],
    bags: Mapping[str, Any],
    weights: Mapping[str, Any],
    numbers: Mapping[str, AsNumbers],
    skipped: dict[str, int] | None = None,
) -> _Batch:
    """See `join_columns` for `skipped`."""
    if not weights:
        modes = bytes([numbers.get(key, 0) for key in bags]) if numbers else None
        if (batch := builders.from_plain_lists(cls, bags, list(bags.values()), modes)) is not None:
            return batch
    ids = {}
    for key, column in bags.items():
        what, as_numbers = f"key {shown(key)}", numbers.get(key, AsNumbers.NEVER)
        ids[key] = id_column(sources.of_column(column, what, nan_is_null=not as_numbers), what, as_numbers)
    weight_columns = {}
    for key, column in weights.items():
        what = f"weights of {shown(key)}"
        weight_columns[key] = _weight_column(sources.of_column(column, what), what)
    return join_columns(cls, ids, weight_columns, "key", skipped)


def read_frame(
    cls: type[_Batch],
    source: Any,
    keys: Sequence[str] | None,
    weights: Mapping[str, str],
    numbers: Mapping[str, AsNumbers],
    skipped: dict[str, int] | None = None,
) -> _Batch:
    """`weights` names each weighted key's column. By default, the keys are all the other columns."""
    frame = sources.of_frame(source, keys and [*keys, *weights.values()])
    require_columns([*weights, *weights.values()], list(frame))
    weight_names = set(weights.values())
    ids = {
        key: id_column(frame[key], f"column {shown(key)}", numbers.get(key, AsNumbers.NEVER))
        for key in keys or [name for name in frame if name not in weight_names]
    }
    weight_columns = {}
    for key, name in weights.items():
        # A sample whose key is null has no weights either.
        unused_rows = None if key not in ids or ids[key].lengths.all() else _null_rows(frame[key])
        weight_columns[key] = _weight_column(frame[name], f"column {shown(name)}", unused_rows)
    return join_columns(cls, ids, weight_columns, "column", skipped)
