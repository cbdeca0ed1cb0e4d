"""Whether a step can be left to the kernels, which cannot take it back if a value becomes too large for its table.

A bound on the update decides nearly every step without reading a row. The other steps go the way of a plugin's
optimizer, which works on copies and checks them.
"""

import math

import numpy as np

from .._checks.coerce import Array
from .._native.drivers.backward import Backward
from .._native.drivers.descriptors import Rule
from ..plugins.protocols import Optimizer
from ..tables.table import TableSpec

LARGEST_VALUES = {"float32": np.inf, "float16": 65504.0, "bfloat16": 2.0**127 * (2 - 2**-7)}
# Under half of the format's last step. A value that moves no further than this past the largest is rounded back to it.
_HARMLESS_MOVES = {"float32": 2.0**102, "float16": 15.0, "bfloat16": 2.0**102}
_UNSQUARED = 1e-19  # a gradient this small has no square in float32, and is divided by `eps` alone


def _longest_direction(rule: Rule, dim: int) -> float:
    """A bound on what an adaptive rule multiplies by its rate."""
    first, second = rule.betas
    if rule.name != "adam":
        bound = math.sqrt(dim) if rule.name == "rowwise_adagrad" else 1.0
    elif first**2 < second:  # by the Cauchy-Schwarz inequality
        bound = (1 - first) / math.sqrt((1 - second) * (1 - first**2 / second))
    else:
        bound = 1e17 / rule.eps
    return max(bound, _UNSQUARED / rule.eps)


def _decays(rule: Rule) -> bool:
    """Whether weight decay and the penalty bring a row closer to zero."""
    return abs(rule.keep - (rule.name == "sgd") * rule.rate * rule.l2) <= 1 and rule.l2 <= 1


def fused_rule(optimizer: Optimizer, step: int, backward: Backward, spec: TableSpec) -> tuple[Rule | None, bool]:
    """The optimizer's rule if the kernels know it, and whether it is harmless to any table of this width and format."""
    rule = rule_at(step) if (rule_at := getattr(optimizer, "__kernel_rule__", None)) else None
    if rule is None or not _decays(rule):
        return None, False
    longest = backward.largest_sum() if rule.name == "sgd" else _longest_direction(rule, spec.dim)
    return rule, rule.rate * longest <= _HARMLESS_MOVES[spec.format]


def stays_in_range(rule: Rule, backward: Backward, index: int, rows: Array, format: str) -> bool:
    """For a rule that is not harmless, judging by `rows`, which are the backward pass's table number `index`."""
    if rule.name != "sgd":
        return False
    steep, bounds = backward.steep_rows(index, _HARMLESS_MOVES[format] / rule.rate)
    largest = min(LARGEST_VALUES[format], 2.0**127)
    sizes = np.abs(rows[steep].astype(np.float32)).max(axis=1, initial=0)
    return bool((sizes + rule.rate * bounds <= largest).all())
