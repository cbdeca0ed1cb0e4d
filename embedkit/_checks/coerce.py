"""Converts unusual input. `arrays.pyx` accepts clean arrays by itself and comes here for the rest."""

import sys
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import extensions
from .brevity import shortened, shown, shown_type

Array = NDArray[Any]


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # takes several times as long to import as NumPy, and most models never need it

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_float(dtype: np.dtype[Any]) -> bool:
    return issubclass(dtype.type, np.floating) or dtype.type.__name__ == "bfloat16"


def refuse_masked(items: Collection[Any], what: str) -> None:
    """Raise if any of `items` is an array with masked entries. NumPy and pyarrow would both drop the mask."""
    masked = sys.modules.get("numpy.ma")  # slow to import, and without it there are no such arrays
    if masked is None or not any(issubclass(kind, masked.MaskedArray) for kind in set(map(type, items))):
        return
    if any(map(masked.is_masked, items)):
        raise ValueError(f"{what} has masked entries; fill them or leave them out first")


def array(value: Any, what: str) -> Array:
    """`value` as an array, without a copy where it already has a buffer."""
    if type(value) is np.ndarray:
        return value
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise TypeError(f"{what} is on {value.device}; pass tensor.cpu()")
        value = value.detach()
        if value.dtype == torch.bfloat16:
            value = value.view(torch.int16).numpy().view(bfloat16())
    if hasattr(value, "filled"):
        refuse_masked([value], what)
    extensions.check_column(value, what)
    if type(getattr(value, "dtype", None)).__name__ in ("Int128", "UInt128"):  # Polars', which NumPy lacks
        value = np.array(value.to_list(), object)
    try:
        values = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not a rectangular array: {shortened(str(error), 400)}") from None
    if values.ndim > 1 and isinstance(value, Sequence) and not isinstance(value, memoryview):
        rows = value
        for _ in range(values.ndim - 2):
            refuse_masked(rows, what)
            rows = list(chain.from_iterable(row for row in rows if isinstance(row, list | tuple)))
        refuse_masked(rows, what)
    return values


def first(flags: Array, what: str) -> tuple[str, tuple[int, ...]]:
    """The name, such as "ids[3]", and the index of the first true flag."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))
    return (f"{what}[{', '.join(map(str, index))}]" if index else what), index


def first_true(flags: Array) -> int | None:
    """The first true place in a 1-D array, or None."""
    return int(np.argmax(flags)) if flags.any() else None


def _type_name(value: object, values: Array) -> str:
    return shown_type(values.dtype) if values.ndim else type(value).__name__


def _type_for(low: int, high: int, what: str) -> type[np.int64] | type[np.uint64]:
    if low < 0 and high >= 2**63:
        raise ValueError(f"{what} holds both {low} and {high}, which no 64-bit integer type can")
    return np.uint64 if high >= 2**63 else np.int64


def _from_objects(values: Array, what: str) -> Array:
    def whole(item: Any) -> bool:
        if isinstance(item, float | np.floating):
            return float(item).is_integer() and abs(float(item)) <= 2 ** (np.finfo(type(item)).nmant + 1)
        is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool | np.timedelta64)
        return is_integer and -(2**63) <= int(item) < 2**64

    bad = np.array([not whole(item) for item in values.flat], bool).reshape(values.shape)
    if bad.any():
        place, index = first(bad, what)
        is_uuid = type(values[index]).__name__ == "UUID"
        advice = extensions.UUID_ADVICE if is_uuid else "pass integers of at most 64 bits"
        raise ValueError(f"{place} is {shown(values[index])}; {advice}")
    numbers = [int(item) for item in values.flat]
    return np.array(numbers, _type_for(min(numbers), max(numbers), what)).reshape(values.shape)


def _from_floats(values: Array, what: str) -> Array:
    exact_up_to = 2 ** (8 if values.dtype.name == "bfloat16" else min(np.finfo(values.dtype).nmant, 52) + 1)
    wide = values.astype(np.float64)
    bad = (wide != np.floor(wide)) | ~(np.abs(wide) < exact_up_to)
    if bad.any():
        place, index = first(bad, what)
        cause = f"may have been rounded by {values.dtype}" if wide[index].is_integer() else "is not a whole number"
        raise ValueError(f"{place} is {values[index]}, which {cause}; pass integers")
    return wide.astype(np.int64, order="C")


def integers(value: Any, what: str) -> Array:
    """A contiguous, aligned int32, int64 or uint64 array of the same values."""
    values = array(value, what)
    kind = values.dtype.kind
    if kind in "iu":
        dtype = next(dtype for dtype in (np.int32, np.int64, np.uint64) if np.can_cast(values.dtype, dtype))
        return np.require(values, dtype, ["C", "A"])
    if values.size == 0:
        return np.empty(values.shape, np.int64)
    if kind == "O" or (values.dtype == np.float64 and isinstance(value, list | tuple)):
        # NumPy turns a list of small and very large integers into floats.
        objects = values if kind == "O" else np.array(value, object)
        items = objects.ravel().tolist()
        if set(map(type, items)) == {int} and min(items) >= 0 and 2**63 <= max(items) < 2**64:
            return objects.astype(np.uint64)  # these are hashes, and need no per-item check in Python
        return _from_objects(objects, what)
    if is_float(values.dtype):
        return _from_floats(values, what)
    raise TypeError(f"{what} must be integers, not {_type_name(value, values)}")


def join_integers(parts: Sequence[Array], what: str) -> Array:
    """Concatenate results of `integers`. NumPy alone would mix int64 and uint64 into floats."""
    parts = [part for part in parts if part.size]
    if not parts:
        return np.empty(0, np.int64)
    if np.result_type(*{part.dtype for part in parts}).kind != "f":
        return np.concatenate(parts)
    low = np.concatenate([part for part in parts if part.dtype.kind == "i"]).min()
    high = np.concatenate([part for part in parts if part.dtype.kind == "u"]).max()
    return np.concatenate(parts, dtype=_type_for(int(low), int(high), what), casting="unsafe")


def floats(value: Any, what: str) -> Array:
    """A contiguous, aligned float32 array. Values too large for it become infinite."""
    values = array(value, what)
    if not is_float(values.dtype) and values.dtype.kind not in "iub":
        raise TypeError(f"{what} must be numbers, not {_type_name(value, values)}")
    with np.errstate(over="ignore"):
        return np.require(values, np.float32, ["C", "A"])
