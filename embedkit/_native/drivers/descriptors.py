"""What the layers above tell a driver."""

from collections.abc import Mapping
from typing import NamedTuple

from ..._checks.coerce import Array
from ..runtime.arrays import KeyedBags, RowBlock

RULES = ("write out", "sgd", "adagrad", "rowwise_adagrad", "adam", "assign")


class PooledFeature(NamedTuple):
    table: RowBlock
    pooling: str
    padding_id: int | None = None
    column: int = 0  # the feature's first column in the output


class Rule(NamedTuple):
    """What to do with the distinct rows of a collected gradient: one of `RULES`, and an optimizer's settings."""

    name: str
    state_names: tuple[str, ...] = ()  # of the optimizer's arrays, in the order in which the kernel takes them
    rate: float = 0.0
    keep: float = 1.0
    eps: float = 0.0
    betas: tuple[float, float] = (0.0, 0.0)
    l2: float = 0.0

    def arrays_in(self, state: Mapping[str, Array]) -> tuple[Array, ...]:
        return tuple(map(state.__getitem__, self.state_names))


WRITE_OUT = Rule("write out")  # fills an update's `rows` with their numbers, and `state[0]` with their gradients
ASSIGN = Rule("assign")  # stores `state[0]` in the rows

# A step makes each of these for every table, so they are plain tuples, which are five times as quick to make.

# One feature's part in its table's gradient: (feature, batch, key, grad, weight_grads). `feature.column` counts columns
# of `grad`, which has a float32 row for each sample. `weight_grads` is None, or a float32 to fill for each id.
FeatureUse = tuple[PooledFeature, KeyedBags, int, Array, Array | None]
# (uses, wanted, fixed). A table that is not wanted is only checked. `fixed` is None, or a uint8 array with a bit for
# each row, lowest first; a set bit keeps the row as it is.
TableUses = tuple[list[FeatureUse], bool, Array | None]
# (rule, state, noise, rows). An optimizer's state has a row for each row of the table. `noise` seeds the rounding.
TableUpdate = tuple[Rule, tuple[Array, ...], int, Array | None]
