"""Arrow columns that cannot be used as they lie: those with several chunks, nulls inside lists, times or decimals."""

import numpy as np

from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.runtime.arrays import as_weights
from .columns import Column
from .exports import ArrowColumn
from .kinds import AsNumbers, Kind, ids_or_numbers

_TIME_UNITS = {"tss": "s", "tsm": "ms", "tsu": "us", "tsn": "ns", "tdD": "D", "tdm": "ms"}
_LARGEST_SCALE = 100


def _from_decimals(rows: Array, format: str, as_numbers: bool) -> Array:
    """Decimals as integers or floats. Whole ones become integers, so a key can feed both Bucketize and a table."""
    (precision, scale), bits = map(int, format[2:].split(",")[:2]), 32 * rows.shape[1]
    name = f"decimal{bits}({precision}, {scale})"
    if abs(scale) > _LARGEST_SCALE:
        raise TypeError(f"it holds {name}, but a scale must be within {_LARGEST_SCALE} of zero")
    wide = rows.astype(np.int64) if bits == 32 else rows.view(np.int64)
    if (wide[:, 1:] != wide[:, :1] >> 63).any():
        stored = [int.from_bytes(row.tobytes(), "little", signed=True) for row in rows]
    elif scale == 0:
        return wide[:, 0]
    else:
        stored = wide[:, 0].tolist()
    factor, divisor = 10 ** max(-scale, 0), 10 ** max(scale, 0)
    if (not as_numbers or scale <= 0) and not any(number % divisor for number in stored):
        whole = [number * factor // divisor for number in stored]
        low, high = min(whole, default=0), max(whole, default=0)
        if low >= (0 if high >= 2**63 else -(2**63)) and high < 2**64:
            return np.array(whole, np.uint64 if high >= 2**63 else np.int64)
    if not as_numbers:
        raise ValueError(f"its {name} values must be whole, and all within int64 or all within uint64, to be ids")
    return np.array([number * factor / divisor for number in stored])  # dividing integers gives the nearest float


def _meaning(stored: Array, format: str | None, as_numbers: bool) -> Array:
    if format is None or format == "text":
        return stored
    if format.startswith("d:"):
        return _from_decimals(stored, format, as_numbers)
    if format[:3] not in _TIME_UNITS:
        raise TypeError(f"it holds times of an unknown unit, {format[:3]!r}")
    return stored.astype(f"datetime64[{_TIME_UNITS[format[:3]]}]")


def _read(column: ArrowColumn, as_numbers: bool) -> Column:
    """A column whose values are as Arrow has them, unless they are text. A null is an empty bag."""
    if not (parts := column.parts()):
        return Column(np.empty(0, np.int64), np.empty(0, np.int64))
    format = parts[0][3]
    values = _meaning(np.concatenate([part[0] for part in parts]), format, as_numbers)
    lengths = [np.ones(len(stored), np.int64) if offsets is None else np.diff(offsets) for stored, offsets, *_ in parts]
    nulls = np.concatenate(
        [np.zeros(its.sum(), bool) if part[2] is None else part[2] for its, part in zip(lengths, parts, strict=True)]
    )
    kind = Kind.TEXT if format == "text" else Kind.SIGNED_IDS
    return Column(values, np.concatenate(lengths), kind, nulls if nulls.any() else None)


def id_column(column: ArrowColumn, what: str, as_numbers: AsNumbers) -> Column:
    """A key's bags: ids, text or numbers."""
    with blaming(what):
        read = _read(column, bool(as_numbers))
        if read.kind is Kind.TEXT:
            if as_numbers is AsNumbers.ALWAYS and len(read.values):
                raise TypeError("it holds text, not numbers")
            return read
        values, kind = ids_or_numbers(read.values, "values", as_numbers)
    return read._replace(values=values, kind=kind)


def weight_column(column: ArrowColumn, what: str, unused_rows: Array | None = None) -> Column:
    """The weights in `unused_rows` are left out, and need not be finite."""
    with blaming(what):
        read = _read(column, as_numbers=True)
        if read.kind is Kind.TEXT and len(read.values):
            raise TypeError("it holds text, not weights")
        read = read.without_rows(unused_rows)
        return read._replace(values=as_weights(read.values, "values"))


def null_rows(column: ArrowColumn) -> Array:
    """Which samples are null. `id_column` has read them."""
    return np.concatenate([np.empty(0, bool), *column.null_rows()])


def packed_texts(column: ArrowColumn) -> tuple[Array, Array, bool]:
    """The bytes and offsets of the texts that are not null, and whether they are binary. `id_column` has found some."""
    data, lengths, binary = zip(*column.texts(), strict=True)
    return np.concatenate(data), np.cumsum(np.concatenate([[0], *lengths])), any(binary)
