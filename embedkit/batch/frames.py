"""One way to name and take the columns of a dict, or of a table of pyarrow, Polars, pandas or another library."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from . import sources
from .arrow import exports_arrow, is_a
from .exports import ArrowTable

_Take = Callable[[Sequence[str], Sequence[int]], list[Any]]


class Columns(NamedTuple):
    """Only the columns that are taken are looked at, since the others may be of any type."""

    names: tuple[str, ...]
    take: _Take  # the columns with these names, which are at these places
    to_source: Callable[[Any, str, bool], Any]  # as `sources.of_column`, for a column that was taken
    is_table: bool = True


def _take_from_dict(columns: Mapping[str, Any], names: Sequence[str], _: Sequence[int]) -> list[Any]:
    return [columns[name] for name in names]


def of_dict(columns: Mapping[str, Any], *, is_table: bool = False) -> Columns:
    """As a table, a dict's columns follow pyarrow's own conversions."""
    to_source = sources.of_table_column if is_table else sources.of_column
    return Columns(tuple(columns), partial(_take_from_dict, columns), to_source, is_table)


def _take_from_pandas(frame: Any, names: Sequence[str], places: Sequence[int]) -> list[Any]:
    """Making a Series is most of the cost. Going through all the columns makes each more quickly than its name does."""
    if len(frame.columns) <= 1.5 * len(names):
        every = [series for _, series in frame.items()]
        return [sources.integers_or_same(every[place]) for place in places]
    return [sources.integers_or_same(frame[name]) for name in names]


def _take_from_polars(frame: Any, names: Sequence[str], places: Sequence[int]) -> list[Any]:
    """Exporting a whole frame is quickest, but only where none of its columns would lose its meaning."""
    if frame.width <= 2 * len(names) and sources.polars_exports_safely(frame.dtypes):
        return ArrowTable(frame).take(names, places)
    return list(map(frame.get_column, names))


def _take_from_wide(table: Any, names: Sequence[str], places: Sequence[int]) -> list[Any]:
    return ArrowTable(table.select(places)).take(names, range(len(names)))


def is_table(source: Any) -> bool:
    return exports_arrow(source) or isinstance(source, ArrowTable) or is_a(source, "pandas", "DataFrame")


def rereadable(source: Any) -> Any:
    """The same table, or for an Arrow stream, which gives its columns only once, all that it holds."""
    is_frame = is_a(source, "pandas", "DataFrame") or is_a(source, "polars", "DataFrame")
    return ArrowTable(source) if exports_arrow(source) and not is_frame else source


def of_table(table: Any, wanted: int | None = None) -> Columns:
    """`wanted` is about how many columns will be taken, if not all. Exporting a column costs as much as reading it."""
    if is_a(table, "pyarrow", "Table", "RecordBatch"):
        if wanted and table.num_columns > 2 * wanted:
            return Columns(tuple(table.schema.names), partial(_take_from_wide, table), sources.of_column)
    elif is_a(table, "polars", "DataFrame"):
        return Columns(tuple(table.columns), partial(_take_from_polars, table), sources.of_column)
    elif is_a(table, "pandas", "DataFrame"):
        return Columns(tuple(table.columns.tolist()), partial(_take_from_pandas, table), sources.of_table_column)
    elif not is_table(table):
        raise TypeError(f"expected an Arrow table or a data frame, not {type(table).__name__}")
    exported = table if isinstance(table, ArrowTable) else ArrowTable(table)
    return Columns(exported.names, exported.take, sources.of_column)
