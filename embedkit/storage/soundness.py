"""Refuses values that no file should hold, since it might replace the last good one, or reach servers."""

import math
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from ..engine.change import DIVERGED
from ..engine.feature import Feature
from ..plugins.members import parameters_of
from ..plugins.protocols import label
from ..tables import formats
from ..tables.table import Table, limit_of


def _refuse(what: str, values: Array) -> NoReturn:
    largest = np.abs(values.astype(np.float64)).max()
    fault = f"has grown to {largest:.3g}" if np.isfinite(largest) else "is not finite"
    raise ValueError(
        f"{what} {fault}, so nothing is saved; if training has diverged, go back to a checkpoint and lower the rate"
    )


def first_reaching(rows: Array, limit: float = math.inf) -> int | None:
    """The first float row that has NaN or reaches `limit`. It compares bits, as NumPy is slow on 16-bit floats."""
    bits = rows.view(f"u{rows.itemsize}")
    with np.errstate(over="ignore"):
        least = np.array([limit]).astype(rows.dtype).view(bits.dtype)[0]
    magnitudes = bits & (np.iinfo(bits.dtype).max >> 1)
    if magnitudes.max(initial=0) < least:
        return None
    return coerce.first_true(magnitudes.reshape(len(rows), -1).max(axis=1) >= least)


def require_sound_rows(table: Table, stored: Array, numbers: Array | range) -> None:
    """`stored` holds the table's rows that have these numbers."""
    layout = formats.LAYOUTS[table.format]
    if layout.trailer_bytes:  # a row's values lie between those of its lowest and highest codes
        scale, bias = stored[:, -layout.trailer_bytes :].copy().view(layout.scale_dtype).astype(np.float64).T
        with np.errstate(invalid="ignore"):
            stored = np.stack([bias, bias + scale * (2**layout.bits - 1)], axis=1)
    elif layout.quantized:
        return
    if (place := first_reaching(stored, limit_of(table))) is not None:
        _refuse(f"row {numbers[place]} of table {shown(table.name)}", stored[place])


def require_sound_parameters(features: Sequence[Feature]) -> None:
    for feature in features:
        for processor in feature.processors:
            for name, values in parameters_of(processor).items():
                if first_reaching(values.reshape(-1), DIVERGED) is not None:
                    _refuse(f"feature {shown(feature.name)}: {label(processor)}'s {shown(name)}", values)
