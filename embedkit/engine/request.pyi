from collections.abc import Callable
from typing import Any, TypeVar

from .._checks.coerce import Array
from ..batch.jagged import Jagged

_Batch = TypeVar("_Batch", bound=Jagged)

def process(batch: _Batch, steps: list[Any]) -> _Batch: ...

class RequestPath:
    skipped: int
    def __init__(
        self,
        names: tuple[str, ...],
        keys: tuple[str, ...],
        chains: list[tuple[list[int], list[Any]]],
        tables: tuple[Array, ...],
        width: int,
        lookup: Callable[[Any, Any], int],
    ) -> None: ...
    def run(self, request: Jagged, out: object) -> Array: ...
