"""Finds and words what is wrong with ids, offsets or values, once a fast check has refused them."""

from typing import NoReturn

import numpy as np

from .brevity import shortened, shown
from .coerce import Array, first, first_true


def _reject_not_finite(values: Array, what: str, subject: str, narrowed: bool) -> NoReturn:
    place, index = first(~np.isfinite(values), what)
    raise ValueError(f"{place} is {values[index]}{' as float32' if narrowed else ''}; {subject} must be finite")


def check_finite(values: Array, what: str, subject: str, *, narrowed: bool = True) -> None:
    """Raise unless all values are finite. `narrowed` says that they were cast to float32, which can overflow."""
    if not np.isfinite(values).all():
        _reject_not_finite(values, what, subject, narrowed)


def reject_weights(weights: Array, what: str) -> NoReturn:
    _reject_not_finite(weights, what, "weights", narrowed=True)


def reject_product(feature: str, offsets: Array, place: int, weights: Array) -> NoReturn:
    sample = np.searchsorted(offsets, place, side="right") - 1
    raise ValueError(
        f"feature {shown(feature)}, sample {sample}: the weight {weights[place]:g} times that of position "
        f"{place - int(offsets[sample])} is too large for float32; weights must be finite"
    )


def reject_long_sequence(feature: str, offsets: Array, length: int) -> NoReturn:
    lengths = np.diff(offsets)
    if (sample := first_true(lengths > length)) is None:
        reject_changed()
    raise ValueError(
        f"feature {shown(feature)}, sample {sample} has {lengths[sample]} ids, but its sequence has room for {length}; "
        f"end its processors with Truncate({length})"
    )


def reject_offsets(offsets: Array, count: int, what: str = "offsets", unit: str = "ids") -> NoReturn:
    if offsets.ndim != 1:
        raise ValueError(f"{what} must be 1-D, not of shape {offsets.shape}")
    if offsets.size == 0:
        raise ValueError(f"{what} is empty; it needs one entry more than there are bags, starting with 0")
    if offsets[0] != 0:
        raise ValueError(f"{what}[0] is {offsets[0]}, but must be 0")
    if (i := first_true(offsets[1:] < offsets[:-1])) is not None:
        raise ValueError(f"{what}[{i + 1}] is {offsets[i + 1]}, less than {what}[{i}], which is {offsets[i]}")
    if (i := first_true(offsets > count)) is not None:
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


def outside(ids: Array, rows: int, padding_id: int | None = None) -> Array:
    """Which ids name no row and are not padding."""
    bad = (ids < 0) | (ids >= rows)
    return bad if padding_id is None else bad & (ids.astype(np.int64, copy=False) != padding_id)


def check_ids(ids: Array, offsets: Array, rows: int, padding_id: int | None, owner: str, table: str) -> None:
    """Raise for the first id outside its table. Kernels only report that there is one."""
    if (position := first_true(outside(ids, rows, padding_id))) is not None:
        sample = np.searchsorted(offsets, position, side="right") - 1
        message = f"{owner}sample {sample}: id {ids[position]} is outside {table}, which has {rows} rows"
        raise IndexError(shortened(message))


def check_half_result(out: Array, exact: Array) -> None:
    """Raise if a float16 result holds an infinity where the same result in float32 is finite."""
    if (overflows := np.isinf(out) & np.isfinite(exact)).any():
        place = first(overflows, "the result")[0]
        raise ValueError(f"{place} is too large for float16, which ends at 65,504; use float32 or bfloat16")
