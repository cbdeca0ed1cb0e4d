"""What the layers above tell a driver."""

from typing import NamedTuple

from ..._checks.coerce import Array
from ..runtime.arrays import KeyedBags, RowBlock

RULES = ("write out", "sgd", "adagrad", "rowwise_adagrad", "adam", "assign")


class PooledFeature(NamedTuple):
    table: RowBlock
    pooling: str
    padding_id: int | None = None
    column: int = 0  # the feature's first column in the output


class FeatureUse(NamedTuple):
    """One feature's part in its table's gradient."""

    feature: PooledFeature  # `feature.column` counts columns of `grad`
    batch: KeyedBags
    key: int
    grad: Array  # float32 rows, one for each sample
    weight_grads: Array | None = None  # float32, to fill for each of the key's ids


class TableUses(NamedTuple):
    uses: list[FeatureUse]  # at least one
    wanted: bool = True  # False for a table that is not trained, whose uses are still checked
    fixed: Array | None = None  # uint8, with a bit for each row, lowest first; a set bit keeps the row as it is


class TableUpdate(NamedTuple):
    """What to do with the distinct rows of a collected gradient.

    "write out" fills `rows` with their numbers and `state[0]` with their gradients, and changes no table. "assign"
    stores `state[0]` in them. The other rules are optimizers, whose `state` has a row for each row of the table.
    """

    rule: str
    state: tuple[Array, ...]
    rate: float = 0.0
    keep: float = 1.0
    eps: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    noise: int = 0
    rows: Array | None = None
    l2: float = 0.0
