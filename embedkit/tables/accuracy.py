"""How far a converted table is from its source."""

import math
from dataclasses import dataclass

import numpy as np

from .._checks.coerce import Array
from .table import Table


def _sum_of_squares(values: Array) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))


@dataclass
class ConversionError:
    """Totals over all the chunks of rows that were added."""

    largest: float = 0.0
    squares: float = 0.0
    source_squares: float = 0.0

    def add(self, source: Table, converted: Table) -> None:
        before = source.astype("float32").data
        finite = np.isfinite(before)  # the others are copied as they are, or refused
        misses = np.subtract(converted.astype("float32").data, before, out=np.zeros_like(before), where=finite)
        self.largest = max(self.largest, float(np.abs(misses).max(initial=0)))
        self.squares += _sum_of_squares(misses)
        self.source_squares += _sum_of_squares(before if finite.all() else np.where(finite, before, 0))

    @property
    def relative(self) -> float:
        """The L2 norm of the misses over that of the source."""
        return math.sqrt(self.squares / self.source_squares) if self.source_squares else 0.0
