"""What the 64 bits of a key's ids stand for."""

from enum import IntEnum
from typing import NoReturn

import numpy as np

from .._checks import coerce
from .._checks.brevity import shortened, shown
from .._checks.coerce import Array
from .._native.runtime.arrays import as_integers


class Kind(IntEnum):  # in the order of abi.pxd
    SIGNED_IDS = 0
    UNSIGNED_IDS = 1
    TEXT = 2
    NUMBERS = 3
    # Numbers are always held as float64. These remember a narrower column's type, in which edges are compared.
    FLOAT32_NUMBERS = 4
    FLOAT16_NUMBERS = 5
    BFLOAT16_NUMBERS = 6

    @property
    def public_name(self) -> str:
        return ("id", "id", "text", "number")[min(self, Kind.NUMBERS)]


_NARROW_KINDS = {"float32": Kind.FLOAT32_NUMBERS, "float16": Kind.FLOAT16_NUMBERS, "bfloat16": Kind.BFLOAT16_NUMBERS}


class AsNumbers(IntEnum):
    """When a column is read as numbers, and not as ids."""

    NEVER = 0
    IF_FLOATS = 1
    ALWAYS = 2


def ids_or_numbers(value: object, what: str, as_numbers: AsNumbers) -> tuple[Array, Kind]:
    """Numeric values as a batch holds them, in their own shape. Times become whole Unix seconds."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "M":
        if np.isnat(value).any():
            raise ValueError(f"{coerce.first(np.isnat(value), what)[0]} is not a time")
        value = value.astype("datetime64[s]").view(np.int64)
    if as_numbers:
        values = coerce.array(value, what)
        if coerce.is_float(values.dtype) or (as_numbers is AsNumbers.ALWAYS and values.dtype.kind in "iu"):
            kind = _NARROW_KINDS.get(values.dtype.type.__name__, Kind.NUMBERS)
            return np.array(values, np.float64, order="C").view(np.int64), kind
    ids = as_integers(value, what)
    return ids, Kind.UNSIGNED_IDS if ids.dtype == np.uint64 else Kind.SIGNED_IDS


_WAYS_TO_ROWS = {
    "id": ("integers", "use Modulo or a Remap of integers, or pass strings"),
    "text": ("text", "use Hash or a Remap of strings, or pass integers"),
    "number": ("numbers", "use Bucketize"),
}


def reject_kind(key: str, kind: int, taker: str) -> NoReturn:
    holds, advice = _WAYS_TO_ROWS[Kind(kind).public_name]
    raise TypeError(f"{shown(key)} holds {holds}, which {shortened(taker, 400)} cannot take; {advice}")
