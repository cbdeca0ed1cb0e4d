"""A batch from columns by name, in Python's containers or in a table that speaks Arrow."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from . import arrow, builders, lists
from .columns import join_columns
from .jagged import Jagged
from .kinds import AsNumbers

_Batch = TypeVar("_Batch", bound=Jagged)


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
    ids = {key: lists.id_column(bags[key], f"key {key!r}", numbers.get(key, AsNumbers.NEVER)) for key in bags}
    weight_columns = {key: lists.weight_column(column, f"weights of {key!r}") for key, column in weights.items()}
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
    frame = arrow.as_table(source, keys and [*keys, *weights.values()])
    arrow.require_columns([*weights, *weights.values()], frame.column_names)
    weight_names = set(weights.values())
    ids = {
        key: arrow.id_column(frame.column(key), f"column {key!r}", numbers.get(key, AsNumbers.NEVER))
        for key in keys or [name for name in frame.column_names if name not in weight_names]
    }
    weight_columns = {
        key: arrow.weight_column(frame.column(name), f"column {name!r}", frame.column(key))
        for key, name in weights.items()
    }
    return join_columns(cls, ids, weight_columns, "column", skipped)
