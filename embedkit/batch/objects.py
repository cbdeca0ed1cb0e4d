"""Python objects in columns: which are missing values, and which pyarrow can be trusted to convert."""

import sys
from collections.abc import Collection
from datetime import date, datetime
from itertools import chain
from typing import Any

import numpy as np

from .._checks import coerce
from .arrow import pyarrow


def null_types() -> set[type]:
    """The types of None, `pd.NA` and `pd.NaT`."""
    pandas = sys.modules.get("pandas")
    return {type(None)} if pandas is None else {type(None), type(pandas.NA), type(pandas.NaT)}


def leaf_types(cells: Collection[Any]) -> set[type]:
    """The types of the cells, and for a list or a tuple those of its items."""
    types = set(map(type, cells))
    lists = {kind for kind in types if issubclass(kind, list | tuple)}
    if not lists:
        return types
    return types - lists | set(map(type, chain.from_iterable(cell for cell in cells if type(cell) in lists)))


def are_times(types: Collection[type]) -> bool:
    """Whether the types are all times or all dates.

    pyarrow misreads a mixture: it takes an integer among times for a time, and a time among dates for a date.
    """
    are_days = all(issubclass(kind, date) and not issubclass(kind, datetime) for kind in types)
    return are_days or all(issubclass(kind, datetime | np.datetime64) for kind in types)


def to_arrow(cells: Any, what: str, *, nan_is_null: bool) -> Any:
    """The cells as a pyarrow array, or None if they must be read, or refused, one by one."""
    pa = pyarrow()
    is_typed = isinstance(cells, np.ndarray) and cells.dtype != object
    if not is_typed:
        coerce.refuse_masked(cells, what)
    try:
        array = pa.array(cells, from_pandas=nan_is_null)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None
    leaves = array
    if isinstance(array, pa.ListArray):
        leaves, first_bag = array.values, next((cell for cell in cells if hasattr(cell, "__len__")), None)
        if isinstance(first_bag, np.ndarray) and not first_bag.dtype.isnative:
            return None  # pyarrow 15 ignores the byte order of an array that is a cell
    if pa.types.is_temporal(leaves.type) and not is_typed:
        return array if are_times(leaf_types(cells) - null_types() - {float, np.ndarray}) else None
    if nan_is_null and pa.types.is_floating(leaves.type) and np.isnan(leaves.drop_null()).any():
        return None  # pyarrow does not take a NaN of NumPy's narrower types as null
    return array
