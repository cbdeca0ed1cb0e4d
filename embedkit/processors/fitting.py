"""Choosing a vocabulary or bucket edges from a column of data."""

from typing import Any

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from ..batch import id_map, reading, sources
from ..batch.kinds import AsNumbers, Kind
from ..batch.raw_ids import PackedTexts, flat_values
from .kernels import first_unlike
from .known_ids import RawIds, Texts, bits_of, count_of, picked

_NARROW_TYPES = {Kind.FLOAT32_NUMBERS: np.float32, Kind.FLOAT16_NUMBERS: np.float16}


def frequent_ids(column: Any, min_count: int, max_size: int | None) -> RawIds:
    """The column's distinct values, the most frequent first. Ties are in order of first appearance."""
    values = flat_values(column, "values").values
    ids = Texts(*values) if isinstance(values, PackedTexts) else values
    if not count_of(ids):
        raise ValueError("there is nothing to fit: values is empty, or holds only missing values and empty lists")
    numbers = id_map.distinct(bits_of(ids))[1]  # distinct values are numbered as they appear
    first_places = np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))
    if isinstance(ids, Texts) and (place := first_unlike(ids.data, ids.offsets, first_places[numbers])) is not None:
        earlier, later = ids.item(first_places[numbers[place]]), ids.item(place)
        raise ValueError(f"the values {shown(earlier)} and {shown(later)} have the same hash; rename one")
    counts = np.bincount(numbers)
    if (most := int(counts.max())) < min_count:
        raise ValueError(f"there is nothing to fit: min_count is {min_count}, but no value's count is over {most}")
    order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= min_count)]
    return picked(ids, first_places[order[:max_size]])


def _sorted_numbers(column: Any) -> Array:
    """The column's values, sorted, without nulls and NaN.

    Integers stay integers, since a float64 would round a time in nanoseconds.
    """
    read = reading.id_column(sources.of_column(column, "values"), "values", AsNumbers.IF_FLOATS)
    values = read.values if read.nulls is None else read.values[~read.nulls]
    if read.kind is Kind.TEXT and len(values):
        raise TypeError("values holds text, not numbers; fit a Remap to text")
    if read.kind >= Kind.NUMBERS:
        values = values.view(np.float64)
        values = values[~np.isnan(values)]
        values = values.astype(_NARROW_TYPES.get(read.kind, np.float64), copy=False)
    return np.sort(values)


def quantile_edges(column: Any, buckets: int) -> Array:
    """Distinct values of the column that divide it into at most `buckets` parts, none of them empty."""
    values = _sorted_numbers(column)
    count = len(values)
    if not count:
        raise ValueError("there is nothing to fit: values is empty, or holds only NaN, missing values and empty lists")
    buckets = min(buckets, count)
    places = np.arange(1, buckets) * count // buckets
    # Nothing lies below an edge at the smallest value, so such an edge moves up to the next value.
    places = np.maximum(places, np.searchsorted(values, values[0], side="right"))
    return np.unique(values[places[places < count]])
