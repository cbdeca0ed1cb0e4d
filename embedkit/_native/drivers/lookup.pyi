from collections.abc import Callable
from typing import Any

from ..._checks.coerce import Array
from ..runtime.arrays import KeyedBags, RowBlock

class GroupedLookup:
    def __init__(
        self,
        features: list[tuple[RowBlock, str, int | None]],
        skip_bad_ids: bool,
        threads: int | None,
        explain: Callable[[Any], None],
    ) -> None: ...
    def __call__(self, batch: KeyedBags, out: Array) -> int: ...

def check_bags(ids: object, offsets: object, weights: object) -> tuple[Array, Array | None, Array | None, int]: ...
def pool(
    table: RowBlock,
    ids: Array,
    offsets: Array | None,
    weights: Array | None,
    pooling: str,
    padding_id: int | None,
    out: Array,
    threads: int | None,
) -> bool: ...
