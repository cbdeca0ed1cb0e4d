"""A log of interactions: a frame with a row for each, or a SciPy sparse matrix."""

import sys
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from ..batch import reading, sources
from ..batch.kinds import AsNumbers
from ..processors.known_ids import RawIds, picked
from .columns import columns_of
from .ids import ids_in


class Names(NamedTuple):
    """Of a log's columns."""

    user: str
    item: str
    weight: str | None


class Log(NamedTuple):
    """The rows whose weight is not zero."""

    users: RawIds
    items: RawIds
    weights: Array


def is_sparse(log: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # without it, there are no sparse matrices
    return sparse is not None and bool(sparse.issparse(log))


def numbers_in(column: Any, what: str) -> Array:
    """One float64 for each row, which is NaN where the value is missing. A time is its Unix seconds."""
    read = reading.id_column(sources.of_column(column, what), what, AsNumbers.ALWAYS)
    if (row := coerce.first_true(read.lengths > 1)) is not None:
        raise ValueError(f"{what}, row {row}: it has a list, but each row needs one number")
    numbers = np.full(len(read.lengths), np.nan)
    numbers[read.lengths == 1] = read.values.view(np.float64) if len(read.values) else 0
    return numbers


def read_log(log: Any, names: Names, what: str = "log") -> Log:
    if is_sparse(log):
        if log.ndim != 2:
            raise ValueError(f"a sparse {what} must have a row for each user and a column for each item")
        pairs = log.tocoo()
        users, items, weights = pairs.row, pairs.col, coerce.floats(pairs.data, f"the {what}'s values")
    else:
        if names.user == names.item:
            raise ValueError(f"user and item are both the column {shown(names.user)}")
        columns = columns_of(log, what, [name for name in names if name is not None])
        users, items = (ids_in(columns[name], f"column {shown(name)}") for name in names[:2])
        weights = np.ones(len(columns[names.user]), np.float32)
        if names.weight is not None:
            weights = numbers_in(columns[names.weight], f"column {shown(names.weight)}")
    if (row := coerce.first_true(~((weights >= 0) & (weights <= np.finfo(np.float32).max)))) is not None:
        place = f"{what}[{users[row]}, {items[row]}]" if is_sparse(log) else f"column {shown(names.weight)}, row {row}"
        raise ValueError(f"{place}: the weight is {weights[row]:g}, but must be finite and not negative")
    if len(kept := np.flatnonzero(weights >= np.finfo(np.float32).tiny)) < len(weights):
        return Log(picked(users, kept), picked(items, kept), weights[kept])
    return Log(users, items, weights)
