from collections.abc import Iterable
from typing import TypeVar

from numpy.typing import ArrayLike

from .jagged import Jagged

_Jagged = TypeVar("_Jagged", bound=Jagged)

class Source: ...

def take(batch: _Jagged, samples: ArrayLike | slice) -> _Jagged: ...
def concat(batches: Iterable[_Jagged]) -> _Jagged: ...
