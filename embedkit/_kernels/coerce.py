"""The slow half of input checking: converting unusual input, and wording errors.

`arrays.pyx` accepts clean arrays by itself and comes here for everything else.
"""

import operator
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
POOLINGS = ("sum", "mean", "max")


class RowError(ValueError):
    """A row that a format cannot hold."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause

    def __str__(self) -> str:
        return f"row {self.row} {self.cause}"


@contextmanager
def blaming(place: str, kind: type[Exception] | None = None) -> Iterator[None]:
    """Put `place` in front of the message of an error about input, and in a note on any other."""
    try:
        yield
    except Exception as error:
        found = ValueError if isinstance(error, RowError) else type(error)
        if found not in (ValueError, TypeError, IndexError):
            error.add_note(f"in {place}")
            raise
        kind = kind or found
        raise kind(f"{place}: {error}").with_traceback(error.__traceback__) from error.__cause__


def choice(value: object, options: Collection[str], what: str) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{what} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def typed(value: Any, kind: Any, what: str) -> Any:
    """A value from a file, if it is of `kind`."""
    if not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"{what} must be of type {getattr(kind, '__name__', kind)}, not {value!r:.80}")
    return value


def whole_number(value: Any, what: str, low: int = 0, high: int = 2**63 - 1) -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{what} must be from {low} to {high}, not {value}")
    return operator.index(value)


def padding(value: Any) -> int | None:
    return None if value is None else whole_number(value, "padding_id", -(2**63))


def name(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{what} must not be empty")
    return str(value)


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
    if kind == "O" or (kind == "f" and isinstance(value, list | tuple)):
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


def reject_weights(weights: Array, what: str) -> NoReturn:
    place, index = first(~np.isfinite(weights), what)
    raise ValueError(f"{place} is {weights[index]} as float32; weights must be finite")


def reject_offsets(offsets: Array, count: int, what: str = "offsets", unit: str = "ids") -> NoReturn:
    if offsets.ndim != 1:
        raise ValueError(f"{what} must be 1-D, not of shape {offsets.shape}")
    if offsets.size == 0:
        raise ValueError(f"{what} is empty; it needs one entry more than there are bags, starting with 0")
    if offsets[0] != 0:
        raise ValueError(f"{what}[0] is {offsets[0]}, but must be 0")
    for i in np.flatnonzero(offsets[1:] < offsets[:-1])[:1] + 1:
        raise ValueError(f"{what}[{i}] is {offsets[i]}, less than {what}[{i - 1}], which is {offsets[i - 1]}")
    for i in np.flatnonzero(offsets > count)[:1]:
        raise ValueError(f"{what}[{i}] is {offsets[i]}, but there are only {count} {unit}")
    if offsets[-1] < count:
        raise ValueError(
            f"the last offset is {offsets[-1]} ({what}[{offsets.size - 1}]), but there are {count} {unit}. "
            f"If {what} lacks the closing entry, as in PyTorch by default, append {count}"
        )
    reject_changed()


def reject_layout(ids: Array, offsets: object) -> NoReturn:
    raise ValueError(
        "pass 1-D ids with offsets, or 2-D ids with offsets=None, "
        f"not ids of shape {ids.shape} {'without' if offsets is None else 'with'} offsets"
    )


def reject_bag_count(bags: int, owners: int, unit: str) -> NoReturn:
    raise ValueError(f"{bags} bags do not divide among {owners} {unit}")


def reject_changed() -> NoReturn:
    raise ValueError("the ids or offsets were changed while they were being read")


def reject_lengths(lengths: Array, count: int) -> NoReturn:
    for bad, cause in [(lengths < 0, "which is negative"), (lengths > count, f"but there are only {count} ids")]:
        if bad.any():
            place, index = first(bad, "lengths")
            raise ValueError(f"{place} is {lengths[index]}, {cause}")
    raise ValueError(f"lengths add up to {lengths.sum()}, but there are {count} ids")


def keys(value: Any) -> tuple[str, ...]:
    if isinstance(value, str | set | frozenset):
        raise TypeError(f"keys must be a list of names, in the order of the bags, not {value!r}")
    names = tuple(name(key, f"keys[{i}]") for i, key in enumerate(value))
    if not names:
        raise ValueError("a batch needs at least one key")
    if len(set(names)) < len(names):
        i = next(i for i, key in enumerate(names) if key in names[:i])
        raise ValueError(f"keys[{i}] repeats {names[i]!r}, which is also keys[{names.index(names[i])}]")
    return names


def outside(ids: Array, rows: int, padding_id: int | None = None) -> Array:
    """Which ids name no row and are not padding."""
    bad = (ids < 0) | (ids >= rows)
    return bad if padding_id is None else bad & (ids.astype(np.int64, copy=False) != padding_id)


def check_ids(ids: Array, offsets: Array, rows: int, padding_id: int | None, owner: str, table: str) -> None:
    """Raise for the first id outside its table. Kernels only report that there is one."""
    bad = outside(ids, rows, padding_id)
    if bad.any():
        position = int(np.argmax(bad))
        sample = np.searchsorted(offsets, position, side="right") - 1
        raise IndexError(f"{owner}sample {sample}: id {ids[position]} is outside {table}, which has {rows} rows")
