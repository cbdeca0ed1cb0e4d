"""The rows of a table that this process holds: all of them, unless a backend has spread the table over several."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import setitem
from typing import NamedTuple

from .._checks.coerce import Array
from .._system.files import file_under, require_intact
from . import formats

Action = Callable[[], object]  # one part of a commit. It cannot fail, and runs no Python code


class Portion(NamedTuple):
    """Where the rows of one process's array go in a longer array that all the processes make together."""

    total: int  # rows in the longer array
    runs: Sequence[tuple[int, slice]]  # for each run, its first row in the longer array and its slice of the own one

    @classmethod
    def whole(cls, rows: int) -> "Portion":
        return cls(rows, [(0, slice(None))])


class HeldRows(ABC):
    """A process owns some whole rows of a table, and keeps their optimizer state and the record of their changes.

    Such an array has the owned rows end to end, and a row's place is its index there. Each replica owns its rows, and
    only the first replica writes them to files.
    """

    changeable = True  # whether `stage` can replace rows

    @property
    @abstractmethod
    def owned(self) -> Sequence[range]:
        """The rows that this process owns, in rising order."""

    @property
    def count(self) -> int:
        return sum(map(len, self.owned))

    @abstractmethod
    def portion(self) -> Portion:
        """Where an array of the owned rows goes in an array of all the table's rows."""

    @abstractmethod
    def places_of(self, rows: Array) -> Array:
        """The places of the given rows that this process owns. Other rows are left out."""

    @abstractmethod
    def rows_at(self, places: Array) -> Array:
        """The inverse of `places_of`."""

    @abstractmethod
    def pieces(self) -> Iterator[tuple[int, Array]]:
        """Collective. This process's share of the stored rows, in small pieces, each with its first row's number."""

    @abstractmethod
    def picked(self, places: Array) -> tuple[Array, Array, Portion]:
        """Collective. For rising places: the rows' numbers, their stored values, and their portion of all such rows."""

    @abstractmethod
    def stage(self, rows: Array, stored: Array) -> list[Action]:
        """The actions that replace these rows with `stored`. Every process must be given the same rows."""


def _as_records(rows: Array) -> Array:
    """A view with each row as one item, which NumPy copies in one piece."""
    return rows.view("u1").view(f"V{rows.shape[1] * rows.itemsize}")[:, 0]


class AllRows(HeldRows):
    """The rows of an ordinary table, where a row's place is its number."""

    def __init__(self, data: Array, dim: int) -> None:
        self._data, self._dim = data, dim

    @property
    def owned(self) -> Sequence[range]:
        return [range(len(self._data))]

    def portion(self) -> Portion:
        return Portion.whole(len(self._data))

    def places_of(self, rows: Array) -> Array:
        return rows

    def rows_at(self, places: Array) -> Array:
        return places

    def pieces(self) -> Iterator[tuple[int, Array]]:
        require_intact(self._data)
        for part in formats.row_ranges(len(self._data), formats.FLOAT32.row_bytes(self._dim)):
            yield part.start, self._data[part]
        if file := file_under(self._data):
            file.require_unchanged()

    def picked(self, places: Array) -> tuple[Array, Array, Portion]:
        return places, self._data.take(places, axis=0), Portion.whole(len(places))

    def stage(self, rows: Array, stored: Array) -> list[Action]:
        for column in self._data[:, 0], self._data[:, -1]:  # this takes the page faults now, while lookups can run
            column[rows] = column[rows]
        return [partial(setitem, _as_records(self._data), rows, _as_records(stored))]
