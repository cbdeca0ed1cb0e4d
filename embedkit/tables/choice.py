"""Choosing each table's format within a budget."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from .._system.text import parse_bytes, show_bytes
from . import formats
from .accuracy import ConversionError
from .knapsack import Option, least_error
from .table import Table

if TYPE_CHECKING:
    from ..engine import Engine

SAMPLE_VALUES = 1 << 18
LEAST_SAMPLE_ROWS = 64


def _sample(table: Table) -> Table:
    count = min(table.rows, max(LEAST_SAMPLE_ROWS, SAMPLE_VALUES // table.dim))
    rows = np.sort(np.random.default_rng(0).choice(table.rows, count, replace=False))
    return Table(table.name, table.data[rows], table.format)


def _formats_that_hold_every_row(table: Table) -> list[str]:
    """Every row is checked, not a sample, because one row that a format refuses would fail the conversion."""
    remaining = list(formats.FORMATS)
    for part in formats.row_ranges(table.rows, formats.FLOAT32.row_bytes(table.dim)):
        chunk = Table(table.name, table.data[part], table.format)
        values = chunk.data if chunk.format == "float32" else chunk.astype("float32").data
        if values.min() >= -formats.HELD_BY_EVERY_FORMAT and values.max() <= formats.HELD_BY_EVERY_FORMAT:
            continue
        for format in list(remaining):
            try:
                chunk.astype(format)
            except ValueError:
                remaining.remove(format)
    return remaining


def _options(table: Table, optimize: bool) -> dict[str, Option]:
    """The formats that the table can take, from the smallest to the largest. Errors are relative and squared."""
    sample, options = _sample(table), {}
    for format in _formats_that_hold_every_row(table):
        with suppress(ValueError):  # the width does not suit it
            converted, error = sample.astype(format, optimize=optimize), ConversionError()
            error.add(sample, converted)
            options[format] = Option(table.rows * converted.spec.row_bytes, error.relative**2)
    return dict(sorted(options.items(), key=lambda item: (item[1], item[0] != table.format)))


def formats_within(tables: Iterable[Table], budget: int, optimize: bool, taken: int = 0) -> dict[str, str]:
    """`taken` bytes of the budget belong to other tables."""
    options = {table.name: _options(table, optimize) for table in tables}
    groups = [list(its.values()) for its in options.values()]
    if (least := taken + sum(group[0].size for group in groups)) > budget:
        raise ValueError(
            f"the tables do not fit in {show_bytes(budget)}; they need at least {show_bytes(least)} ({least} bytes)"
        )
    chosen = least_error(groups, budget - taken) if groups else []
    return {name: list(its)[index] for (name, its), index in zip(options.items(), chosen, strict=True)}


def choose_formats(engine: "Engine", budget: int | str, *, optimize: bool = False) -> dict[str, str]:
    """The formats that lose the least within a size.

    It minimizes the sum of the tables' squared relative errors, measured on a sample of each one's
    rows. Formats that cannot hold a table's width, or any of its rows, are passed over.

    Args:
        engine: The model, best in its most precise formats.
        budget: The most that all the tables may take: bytes, or text such as "2GiB".
        optimize: Measure the errors as `astype(..., optimize=True)` would give them.

    Returns:
        `{table name: format}`, for `Engine.astype`.

    Raises:
        ValueError: Nothing fits. The message gives the smallest size that does.

    Example:
        >>> engine = ek.Engine([ek.Feature("seen", ek.Table("items", np.random.rand(1000, 64)))])
        >>> ek.choose_formats(engine, "40kB")
        {'items': 'int4'}
    """
    if not hasattr(engine, "tables"):
        raise TypeError(f"choose_formats takes an Engine, not {type(engine).__name__}")
    return formats_within(engine.tables.values(), parse_bytes(budget, "budget"), optimize)
