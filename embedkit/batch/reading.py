"""A batch from columns by name."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.names import listing
from . import arrow_arrays, builders, frames, lists
from .arrow import require_columns
from .columns import Column, one_key
from .exports import ArrowColumn
from .frames import Columns
from .jagged import Jagged
from .kinds import AsNumbers

_Batch = TypeVar("_Batch", bound=Jagged)
Weights = Mapping[str, tuple[str, Any]]  # for each weighted key, what errors call its weights, and their column


class Plan(NamedTuple):
    """Which columns to read, and how. It holds for every table whose columns have the same names."""

    keys: tuple[str, ...]
    places: tuple[int, ...]
    as_numbers: bytes  # an `AsNumbers` for each key

    @classmethod
    def of(cls, names: tuple[str, ...], keys: Iterable[str], numbers: Mapping[str, AsNumbers]) -> "Plan":
        keys, places = require.keys(keys), {name: place for place, name in enumerate(names)}
        require_columns(keys, names)
        return cls(keys, tuple(map(places.__getitem__, keys)), bytes([numbers.get(key, 0) for key in keys]))


def id_column(source: Any, what: str, as_numbers: AsNumbers) -> Column:
    """A key's bags, from what a function of `sources` has returned."""
    read = arrow_arrays.id_column if isinstance(source, ArrowColumn) else lists.id_column
    return read(source, what, as_numbers)


def _weight_column(source: Any, what: str, unused_rows: Array | None) -> Column:
    read = arrow_arrays.weight_column if isinstance(source, ArrowColumn) else lists.weight_column
    return read(source, what, unused_rows)


def _null_rows(source: Any) -> Array:
    return arrow_arrays.null_rows(source) if isinstance(source, ArrowColumn) else lists.null_rows(source)


def _read_key(
    cls: type[_Batch],
    columns: Columns,
    weights: Weights,
    skipped: dict[str, int] | None,
    key: str,
    column: Any,
    mode: int,
) -> _Batch:
    """One key that the compiled reader does not take as it is, or whose fault it leaves to be worded here."""
    what = f"{'column' if columns.is_table else 'key'} {shown(key)}"
    source = columns.to_source(column, what, not mode)
    if key not in weights and source is not column and (plain := builders.from_column(cls, source, mode)) is not None:
        return plain
    ids, its_weights = id_column(source, what, AsNumbers(mode)), None
    if key in weights:
        # In a table, a sample whose key is null has no weights either.
        unused_rows = _null_rows(source) if columns.is_table and not ids.lengths.all() else None
        name, column = weights[key]
        its_weights = _weight_column(columns.to_source(column, name, False), name, unused_rows)
    return one_key(cls, key, what, ids, its_weights, skipped)


def weights_in(columns: Columns, named: Mapping[str, str]) -> Weights:
    """`named` has the name of each weighted key's column."""
    if not named:
        return {}
    require_columns([*(named if columns.is_table else ()), *named.values()], columns.names)
    plan = Plan.of(columns.names, dict.fromkeys(named.values()), {})
    taken = dict(zip(plan.keys, columns.take(plan.keys, plan.places), strict=True))
    return {
        key: (f"column {shown(name)}" if columns.is_table else f"weights of {shown(key)}", taken[name])
        for key, name in named.items()
    }


def read_keys(
    cls: type[_Batch], columns: Columns, plan: Plan, weights: Weights, skipped: dict[str, int] | None = None
) -> _Batch:
    """A batch that may view the columns' own memory.

    A null inside a list is an error, or with `skipped` is left out and counted there.
    """
    if weights and (strays := weights.keys() - plan.keys):
        keys = listing(plan.keys, near=(key := min(strays, key=str)))
        raise ValueError(f"there are weights for {shown(key)}, which is not among the keys {keys}")
    read_key = partial(_read_key, cls, columns, weights, skipped)
    return builders.from_columns(
        cls, plan.keys, columns.take(plan.keys, plan.places), plan.as_numbers, weights, read_key
    )


def read_lists(
    cls: type[_Batch], bags: Mapping[str, Any], weights: Mapping[str, Any], numbers: Mapping[str, AsNumbers]
) -> _Batch:
    columns, named = frames.of_dict(bags), {key: (f"weights of {shown(key)}", its) for key, its in weights.items()}
    return builders.owning(read_keys(cls, columns, Plan.of(columns.names, bags, numbers), named))


def read_frame(
    cls: type[_Batch],
    table: Any,
    keys: tuple[str, ...] | None,
    weights: Mapping[str, str],
    numbers: Mapping[str, AsNumbers],
    skipped: dict[str, int] | None = None,
) -> _Batch:
    """`weights` names each weighted key's column. By default, the keys are all the other columns."""
    columns = (
        frames.of_dict(table, is_table=True) if isinstance(table, dict) else frames.of_table(table, len(keys or ()))
    )
    named, of_weights = weights_in(columns, weights), set(weights.values())
    plan = Plan.of(
        columns.names, keys or [name for name in dict.fromkeys(columns.names) if name not in of_weights], numbers
    )
    return builders.owning(read_keys(cls, columns, plan, named, skipped))
