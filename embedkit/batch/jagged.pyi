from collections.abc import Iterable
from typing import Self

from numpy.typing import ArrayLike

from .._checks.coerce import Array
from .._native.runtime.arrays import KeyedBags

class Selection: ...

class Jagged(KeyedBags):
    def __init__(
        self, keys: Iterable[str], ids: ArrayLike, offsets: ArrayLike | None, weights: ArrayLike | None = None
    ) -> None: ...
    @property
    def ids(self) -> Array: ...
    @property
    def offsets(self) -> Array: ...
    @property
    def weights(self) -> Array | None: ...
    def __getitem__(self, key: str, /) -> Self: ...
