from collections.abc import Callable
from typing import Any, Self

from ..._checks.coerce import Array
from ..runtime.arrays import KeyedBags
from .descriptors import PooledFeature

class GroupedLookup:
    def __new__(
        cls,
        features: list[PooledFeature],
        skip_bad_ids: bool,
        threads: int | None,
        explain: Callable[[Any], None],
    ) -> Self: ...
    def __call__(self, batch: KeyedBags, out: Array) -> int: ...

def check_bags(ids: object, offsets: object, weights: object) -> tuple[Array, Array | None, Array | None, int]: ...
def pool(
    descriptor: PooledFeature, ids: Array, offsets: Array | None, weights: Array | None, out: Array, threads: int | None
) -> bool: ...
