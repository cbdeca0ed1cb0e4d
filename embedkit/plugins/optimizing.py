"""Calls an optimizer's methods, and checks what they give. A plugin's mistake must never reach a table."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import combinations
from typing import Any

import numpy as np

from .._checks import coerce
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .protocols import Optimizer, label
from .registry import registry

State = dict[str, Array]


def require_optimizer(optimizer: Any, what: str) -> Optimizer:
    missing = [name for name in ("initial_state", "update") if not callable(getattr(optimizer, name, None))]
    if isinstance(optimizer, type) or missing:
        lack = f", which has no {missing[0]} method" if missing else ""
        raise TypeError(f"{what} must be an instance of an optimizer, such as SGD(0.1), not {shown(optimizer)}{lack}")
    return optimizer  # type: ignore[no-any-return]


@contextmanager
def _calling(optimizer: Optimizer, method: str) -> Iterator[None]:
    with blaming(f"optimizer {label(optimizer)}, {method}"):
        yield


def initial_state(optimizer: Optimizer, count: int, dim: int) -> State:
    with _calling(optimizer, "initial_state"):
        state = optimizer.initial_state(count, dim)
        if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
            raise TypeError(f"it must return {{name: array}}, not {shown(state)}")
        for name, array in state.items():
            if not (isinstance(array, np.ndarray) and array.dtype == np.float32 and array.shape[:1] == (count,)):
                found = f"{array.dtype}{list(array.shape)}" if isinstance(array, np.ndarray) else type(array).__name__
                raise ValueError(f"{shown(name)} must be a float32 array with {count} rows, not {found}")
        for (first, one), (second, other) in combinations(state.items(), 2):
            if np.shares_memory(one, other):
                raise ValueError(f"{shown(first)} and {shown(second)} must be separate arrays")
        return {name: np.require(array, requirements=["C", "A", "W"]) for name, array in state.items()}


def require_state(optimizer: Optimizer, state: Mapping[str, Any], count: int, dim: int) -> None:
    """Raise unless `state` has arrays like those of `initial_state(count, dim)`, which a kernel can write to."""
    shapes = {name: (count, *array.shape[1:]) for name, array in initial_state(optimizer, 1, dim).items()}
    if state.keys() != shapes.keys():
        raise ValueError(f"the state must have the arrays {list(shapes)}, not {list(state)!r:.200}")
    for name, shape in shapes.items():
        array = state[name]
        if not (
            isinstance(array, np.ndarray) and (array.dtype, array.shape) == (np.float32, shape) and array.flags.carray
        ):
            raise ValueError(f"the state {shown(name)} must be a writable, contiguous float32 array of shape {shape}")


def run_update(
    optimizer: Optimizer, values: Array, grads: Array, state: State, step: int, rows: Array, largest: float
) -> None:
    """Update copies of these rows of a table, whose format holds magnitudes up to `largest`."""
    with _calling(optimizer, "update"):
        result: object = optimizer.update(values, grads, state, step)  # type: ignore[func-returns-value]
        if result is not None and result is not values:
            raise TypeError("it must change values and state in place, and return None")
        require_state(optimizer, state, *values.shape)
        limits = [("the values", values, largest), *((f"the state {shown(n)}", a, np.inf) for n, a in state.items())]
        for what, array, limit in limits:
            if (bad := ~(np.isfinite(array) & (np.abs(array) <= limit))).any():
                index = coerce.first(bad, what)[1]
                fault = "too large for the table's format" if np.isfinite(array[index]) else "not finite"
                raise ValueError(f"it left {array[index]} in {what} of row {rows[index[0]]}, which is {fault}")


def optimizer_fact(optimizer: Optimizer) -> str:
    """Text that is equal on two ranks if their optimizers are."""
    with suppress(AttributeError, ValueError):  # one that cannot be saved can still be used
        name, options = optimizer.settings()
        return f"{name} with {dict(sorted(options.items()))}"
    return label(optimizer)


def settings_of(optimizer: Optimizer) -> tuple[str, dict[str, Any]]:
    with _calling(optimizer, "settings"):
        if not hasattr(optimizer, "settings"):
            raise ValueError("it has no such method, so it cannot be saved in a checkpoint")
        settings: Any = optimizer.settings()
        if not (isinstance(settings, tuple) and len(settings) == 2 and isinstance(settings[1], Mapping)):
            raise TypeError(f"it must return (name, options), not {shown(settings)}")
        registry.factory("optimizer", settings[0])  # better to fail now than when the checkpoint is loaded
        return settings[0], json.loads(json.dumps(dict(settings[1]), allow_nan=False))
