"""What the layers above `tables` may ask of a table whose rows are spread over ranks. `distributed` provides it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._checks.coerce import Array


class Portion(NamedTuple):
    """Where the rows of one rank's array go in a longer one that the ranks make between them."""

    total: int  # rows in the longer one
    runs: Sequence[tuple[int, slice]]  # for each run, its first row in the longer array and its slice of this rank's


class SpreadRows(ABC):
    """A rank owns some whole rows: it keeps their optimizer state and their stamps.

    An array of state or stamps has the owned rows end to end, and a row's place is its index there. Each replica owns
    its rows, and only the first replica writes them to files.
    """

    @property
    @abstractmethod
    def owned(self) -> Sequence[range]:
        """The rows that this rank owns, in rising order."""

    @property
    @abstractmethod
    def changeable(self) -> bool:
        """Whether `stage` can replace rows."""

    @abstractmethod
    def portion(self) -> Portion:
        """Where an array of the owned rows goes in an array of all the table's rows."""

    @abstractmethod
    def places_of(self, rows: Array) -> Array:
        """The places of the given rows that this rank owns. Other rows are left out."""

    @abstractmethod
    def rows_at(self, places: Array) -> Array:
        """The inverse of `places_of`."""

    @abstractmethod
    def pieces(self) -> Iterator[tuple[int, Array]]:
        """Collective. This rank's share of the stored rows, in small pieces, each with the number of its first row."""

    @abstractmethod
    def picked(self, places: Array) -> tuple[Array, Array, Portion]:
        """Collective. For rising places: the rows' numbers, their stored values, and where they go among all ranks'."""

    @abstractmethod
    def stage(self, rows: Array, stored: Array) -> list[Callable[[], object]]:
        """The actions that put whole stored rows into this rank's shards. Every rank must be given the same rows."""
