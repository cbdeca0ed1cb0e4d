"""What the layers above tell a driver."""

from typing import NamedTuple

from ..._checks.coerce import Array
from ..runtime.arrays import KeyedBags, RowBlock

RULES = ("write out", "sgd", "adagrad", "rowwise_adagrad", "adam")


class PooledFeature(NamedTuple):
    table: RowBlock
    pooling: str
    padding_id: int | None = None
    column: int = 0  # its first, in the output


class FeatureUse(NamedTuple):
    """One feature's part in its table's gradient."""

    feature: PooledFeature  # its column is that in `grad`
    batch: KeyedBags
    key: int
    grad: Array  # float32 rows, one for each sample
    weight_grads: Array | None = None  # float32, to fill for each of the key's ids


class TableUses(NamedTuple):
    uses: list[FeatureUse]  # at least one
    wanted: bool = True  # whether the table's own gradient is


class TableUpdate(NamedTuple):
    rule: str
    state: tuple[Array, ...]
    rate: float = 0.0
    keep: float = 1.0
    eps: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    noise: int = 0
    rows: Array | None = None  # "write out" fills this with the distinct rows, and `state[0]` with their gradients
