"""What the layers above tell a driver."""

from typing import NamedTuple

from ..runtime.arrays import RowBlock


class PooledFeature(NamedTuple):
    table: RowBlock
    pooling: str
    padding_id: int | None = None
    column: int = 0  # its first, in the output
