"""A column's values as they are before hashing, for the code that builds a vocabulary."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from .._checks.coerce import Array
from . import arrow_arrays, lists, sources
from .arrow import is_a
from .exports import ArrowColumn
from .kinds import AsNumbers, Kind
from .reading import id_column


class PackedTexts(NamedTuple):
    """Text `i` is `data[offsets[i]:offsets[i + 1]]`, in UTF-8 unless the texts are `binary`."""

    data: Array  # uint8
    offsets: Array  # int64, from 0
    binary: bool  # whether any text was given as bytes


class FlatValues(NamedTuple):
    values: Array | PackedTexts  # int32, int64 or uint64 ids may be the caller's own memory; text is a copy
    lengths: Array  # how many of the values each sample has: 0 for a null or an empty list
    nulls_in_lists: int  # these are left out of both `values` and `lengths`


def flat_values(column: Any, what: str) -> FlatValues:
    """All the ids or texts of a column that are not null, in order, by the rules by which `lookup` reads it.

    A column without any value gives an empty array of integers.
    """
    if is_a(column, "pandas", "Series") and find_spec("pyarrow") is None:
        column = sources.of_bag(column, what)  # a vocabulary is built once, so Python's objects will do
        column = column if isinstance(column, list) else np.asarray(column)
    source = sources.of_column(column, what, nan_is_null=True)
    read, nulls = id_column(source, what, AsNumbers.NEVER), 0
    if read.nulls is not None:
        nulls, read = int(read.nulls.sum()), read.without(read.nulls)
    lengths = read.lengths.astype(np.int64, copy=False)
    if read.kind is not Kind.TEXT or not len(read.values):
        return FlatValues(read.values, lengths, nulls)
    packed = arrow_arrays.packed_texts(source) if isinstance(source, ArrowColumn) else lists.packed_texts(source, what)
    return FlatValues(PackedTexts(*packed), lengths, nulls)
