"""Converts unusual input. `arrays.pyx` accepts clean arrays by itself and comes here for the rest."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # takes several times as long to import as NumPy, and most models never need it

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_float(dtype: np.dtype[Any]) -> bool:
    return issubclass(dtype.type, np.floating) or dtype.type.__name__ == "bfloat16"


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
    if hasattr(value, "filled") and np.ma.is_masked(value):
        raise ValueError(f"{what} has masked entries; fill them or leave them out first")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{what} is not a rectangular array: {error}") from None


def first(flags: Array, what: str) -> tuple[str, tuple[int, ...]]:
    """The name, such as "ids[3]", and the index of the first true flag."""
    index = tuple(int(i) for i in np.unravel_index(np.argmax(flags), flags.shape))
    return (f"{what}[{', '.join(map(str, index))}]" if index else what), index


def first_true(flags: Array) -> int | None:
    """The first true place in a 1-D array, or None."""
    return int(np.argmax(flags)) if flags.any() else None


def _from_objects(values: Array, what: str) -> Array:
    def whole(item: object) -> bool:
        if isinstance(item, float | np.floating):
            return float(item).is_integer() and abs(float(item)) <= 2 ** (np.finfo(type(item)).nmant + 1)
        return isinstance(item, int | np.integer) and not isinstance(item, bool) and -(2**63) <= int(item) < 2**64

    bad = np.array([not whole(item) for item in values.flat], bool).reshape(values.shape)
    if bad.any():
        place, index = first(bad, what)
        raise ValueError(f"{place} is {values[index]!r}; pass integers of at most 64 bits")
    numbers = [int(item) for item in values.flat]
    unsigned = max(numbers) >= 2**63
    if unsigned and min(numbers) < 0:
        raise ValueError(f"{what} holds both {min(numbers)} and {max(numbers)}, which no 64-bit integer type can")
    return np.array(numbers, np.uint64 if unsigned else np.int64).reshape(values.shape)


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
        return _from_objects(np.array(value, object), what)
    if is_float(values.dtype):
        return _from_floats(values, what)
    raise TypeError(f"{what} must be integers, not {values.dtype if values.ndim else type(value).__name__}")


def join_integers(parts: Sequence[Array], what: str) -> Array:
    """Concatenate results of `integers`. NumPy alone would mix int64 and uint64 into floats."""
    parts = [part for part in parts if part.size]
    if not parts:
        return np.empty(0, np.int64)
    if np.result_type(*{part.dtype for part in parts}).kind != "f":
        return np.concatenate(parts)
    low, high = min(int(part.min()) for part in parts), max(int(part.max()) for part in parts)
    return np.concatenate(parts, dtype=_from_objects(np.array([low, high], object), what).dtype, casting="unsafe")


def floats(value: Any, what: str) -> Array:
    """A contiguous, aligned float32 array. Values too large for it become infinite."""
    values = array(value, what)
    if not is_float(values.dtype) and values.dtype.kind not in "iub":
        raise TypeError(f"{what} must be numbers, not {values.dtype if values.ndim else type(value).__name__}")
    with np.errstate(over="ignore"):
        return np.require(values, np.float32, ["C", "A"])
