"""The conformance check for optimizers."""

from typing import Any

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from ..plugins import optimizing
from ..plugins.optimizing import State
from ..plugins.protocols import Optimizer, label
from ..training import make_optimizer
from .cases import case

ROWS, STEPS = 7, 3


def _trained(optimizer: Optimizer, values: Array, grads: Array) -> State:
    """The values and the state after a step with each of `grads`."""
    values, state = values.copy(), optimizing.initial_state(optimizer, *values.shape)
    for step, grad in enumerate(grads, 1):
        optimizing.run_update(optimizer, values, grad.copy(), state, step, np.arange(len(values)), np.inf)
    return {"the values": values} | {f"the state {name!r}": array for name, array in state.items()}


def _expect(result: State, expected: State, rows: Any = slice(None)) -> None:
    for name, array in expected.items():
        if name not in result or not np.allclose(result[name], array[rows], rtol=1e-5, atol=1e-7):
            raise ValueError(f"{name} came out differently")


def _check_width(optimizer: Optimizer, dim: int) -> None:
    rng = np.random.default_rng(dim)
    values, grads = rng.standard_normal((ROWS, dim), np.float32), rng.standard_normal((STEPS, ROWS, dim), np.float32)
    first, second = (optimizing.initial_state(optimizer, ROWS, dim) for _ in range(2))
    optimizing.initial_state(optimizer, 0, dim)
    with case(f"optimizer {label(optimizer)}, initial_state"):
        for name, array in first.items():
            if np.shares_memory(array, second[name]):
                raise ValueError(f"it must make a new array for {shown(name)} each time")
            if not (array == second[name][:1]).all():
                raise ValueError(f"every row of {shown(name)} must start with the same finite values")
    expected = _trained(optimizer, values, grads)
    _trained(optimizer, 0 * values, 0 * grads)  # a row that is touched may well have no gradient
    with case(f"optimizer {label(optimizer)}, update"):
        if np.array_equal(expected["the values"], values) and getattr(optimizer, "lr", None) != 0:
            raise ValueError("it must change values in place")
        with case("it must keep all that it remembers in state"):
            _expect(_trained(optimizer, values, grads), expected)
        with case("a row's update must not depend on the other rows"):
            for rows in ([4], [6, 0, 3]):
                _expect(_trained(optimizer, values[rows], grads[:, rows]), expected, rows)
    name, options = optimizing.settings_of(optimizer)
    with case(f"optimizer {label(optimizer)}, settings: make_optimizer must rebuild it from them"):
        _expect(_trained(make_optimizer(name, **options), values, grads), expected)


def check_optimizer(optimizer: Optimizer) -> None:
    """Check that an optimizer is safe in any trainer, and that its `settings()` rebuild it.

    It cannot tell whether the arithmetic is what you meant, so test that as well.

    Raises:
        AssertionError: It names the method, and says what is wrong.

    Example:
        >>> ek.testing.check_optimizer(ek.training.Adam(0.1))
    """
    with case("check_optimizer"):
        optimizing.require_optimizer(optimizer, "its argument")
        for dim in (1, 5, 64):
            _check_width(optimizer, dim)
