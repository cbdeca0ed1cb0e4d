"""Whether a step can be left to the kernels, which cannot take it back if a value becomes too large for its table.

A bound on the update decides nearly every step without reading a row. The other steps go the way of a plugin's
optimizer, which works on copies and checks them.
"""

import math
from collections.abc import Mapping

import numpy as np

from .._checks.coerce import Array
from .._native.drivers.backward import Backward
from .._native.drivers.descriptors import TableUpdate
from ..plugins.protocols import Optimizer

LARGEST_VALUES = {"float32": np.inf, "float16": 65504.0, "bfloat16": 2.0**127 * (2 - 2**-7)}
# Under half of the format's last step. A value that moves no further than this past the largest is rounded back to it.
_HARMLESS_MOVES = {"float32": 2.0**102, "float16": 15.0, "bfloat16": 2.0**102}
_UNSQUARED = 1e-19  # a gradient this small has no square in float32, and is divided by `eps` alone


def _longest_direction(update: TableUpdate, dim: int) -> float:
    """A bound on what an adaptive rule multiplies by its rate."""
    first, second = update.betas
    if update.rule != "adam":
        bound = math.sqrt(dim) if update.rule == "rowwise_adagrad" else 1.0
    elif first**2 < second:  # by the Cauchy-Schwarz inequality
        bound = (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second))
    else:
        bound = 1e17 / update.eps
    return max(bound, _UNSQUARED / update.eps)


def _stays_in_range(update: TableUpdate, backward: Backward, index: int, rows: Array, format: str) -> bool:
    is_sgd, harmless = update.rule == "sgd", _HARMLESS_MOVES[format]
    if abs(update.keep - is_sgd * update.rate * update.l2) > 1 or update.l2 > 1:
        return False
    if not is_sgd:
        return update.rate * _longest_direction(update, rows.shape[1]) <= harmless
    if update.rate * backward.largest_sum() <= harmless:
        return True
    steep, bounds = backward.steep_rows(index, harmless / update.rate)
    sizes = np.abs(rows[steep].astype(np.float32)).max(axis=1, initial=0)
    return bool((sizes + update.rate * bounds <= min(LARGEST_VALUES[format], 2.0**127)).all())


def fused_update(
    optimizer: Optimizer,
    state: Mapping[str, Array],
    step: int,
    noise: int,
    backward: Backward,
    index: int,
    rows: Array,
    format: str,
) -> TableUpdate | None:
    """The kernels' update of `rows`, which are the backward pass's table number `index`, if they know the optimizer."""
    update = fused(state, step, noise) if (fused := getattr(optimizer, "__kernel_update__", None)) else None
    return update if update is not None and _stays_in_range(update, backward, index, rows, format) else None
