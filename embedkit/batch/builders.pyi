from collections.abc import Iterable
from typing import TypeVar

from .jagged import Jagged

_Batch = TypeVar("_Batch", bound=Jagged)

def from_lengths(cls: type[_Batch], keys: Iterable[str], ids: object, lengths: object, weights: object) -> _Batch: ...
def from_plain_lists(cls: type[_Batch], bags_by_key: object) -> _Batch | None: ...
