"""The built-in optimizers, and finding any optimizer by name. The built-ins' arithmetic is in the kernels."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._native.drivers.backward import Backward
from .._native.drivers.descriptors import PooledFeature, Rule
from .._native.runtime.arrays import aligned_empty
from ..batch import Batch
from ..ops.gradients import as_gradient, require_finite
from ..plugins.hooks import hookimpl
from ..plugins.optimizing import require_optimizer, require_state
from ..plugins.protocols import Optimizer
from ..plugins.registry import registry
from ..tables.formats import FLOAT32

# Each is within float32.
_LIMITS = {"lr": (0, 1e30), "weight_decay": (0, 1e30), "l2": (0, 1e30), "eps": (1e-30, 1e30), "initial": (0, 1e30)}


def _number(value: Any, what: str, low: float, high: float) -> float:
    number = require.number(value, what)
    if not low <= number <= high:
        raise ValueError(f"{what} must be from {low:g} to {high:g}, not {number}")
    return number


class FusedOptimizer:
    """An optimizer whose rule the kernels know. Its settings are checked whenever they are assigned."""

    _rule: ClassVar[str]
    lr: float
    weight_decay: float
    l2 = 0.0  # for pickles from before this setting

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "betas":
            if not isinstance(value, list | tuple) or len(value) != 2:
                raise TypeError(f"betas must be two numbers, not {shown(value)}")
            value = tuple(_number(beta, "each of betas", 0, 1 - 1e-7) for beta in value)
        elif name in _LIMITS and (name != "initial" or hasattr(type(self), name)):
            value = _number(value, name, *_LIMITS[name])
        else:
            raise AttributeError(f"{type(self).__name__} has no setting {shown(name)}")
        super().__setattr__(name, value)

    def _state_shapes(self, count: int, dim: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the state's arrays, in the order in which the kernel takes them."""
        return {}

    def _kernel_rule(self, step: int) -> Rule:
        rate, betas = self.lr, getattr(self, "betas", (0.0, 0.0))
        corrected = rate * (math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step))
        names, eps = tuple(self._state_shapes(0, 0)), getattr(self, "eps", 0.0)
        return Rule(self._rule, names, corrected, 1 - rate * self.weight_decay, eps, betas, self.l2)

    def __kernel_rule__(self, step: int) -> Rule | None:
        """The rule for the CPU backend to fuse with its backward pass; None if a subclass has its own arithmetic."""
        if type(self).update is FusedOptimizer.update and type(self).initial_state is FusedOptimizer.initial_state:
            return self._kernel_rule(step)
        return None

    def initial_state(self, count: int, dim: int) -> dict[str, Array]:
        """Its state for `count` rows that have not been trained yet."""
        state = {name: aligned_empty(shape, FLOAT32.dtype) for name, shape in self._state_shapes(count, dim).items()}
        for array in state.values():
            array.fill(getattr(self, "initial", 0))
        return state

    def update(self, values: Array, grads: Array, state: dict[str, Array], step: int) -> None:
        """Update float32 rows and their state in place, with the arithmetic of a trainer's step."""
        if not (
            isinstance(values, np.ndarray) and values.ndim == 2 and values.dtype == np.float32 and values.flags.carray
        ):
            raise ValueError("values must be a writable, contiguous float32 matrix")
        (count, dim), grads, backward = values.shape, as_gradient(grads, values.shape, "grads"), Backward(1)
        require_state(self, state, count, dim)
        if any(state[name].shape != shape for name, shape in self._state_shapes(count, dim).items()):
            raise ValueError(f"{type(self).__name__} has its own state, so it needs its own update()")
        require_finite(grads, "grads")
        every_row = Batch(["row"], np.arange(count)[:, None], None)
        use, rule = (
            (PooledFeature(FLOAT32.block(values, dim), "sum"), every_row, 0, grads, None),
            self._kernel_rule(step),
        )
        backward.collect([([use], True, None)], False)
        backward.apply([(rule, rule.arrays_in(state), 0, None)])

    def settings(self) -> tuple[str, dict[str, Any]]:
        """Its registered name and its options, for a checkpoint."""
        if type(self).update is not FusedOptimizer.update and type(self).settings is FusedOptimizer.settings:
            raise ValueError(f"{type(self).__name__} has its own update(), so it needs its own settings()")
        return self._rule, dict(vars(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class SGD(FusedOptimizer):
    """Plain gradient descent: `row -= lr * g`. It keeps no state.

    Args:
        lr: The learning rate. In every optimizer it can be assigned between steps.
        weight_decay: In every optimizer, a touched row is first multiplied by `1 - lr * weight_decay`.
        l2: In every optimizer, this times a touched row is added to its gradient. Prefer it with Adagrad, whose steps
            shrink while `weight_decay` does not, so that the decay wins in the end.
    """

    _rule = "sgd"

    def __init__(self, lr: float, *, weight_decay: float = 0, l2: float = 0) -> None:
        self.lr, self.weight_decay, self.l2 = lr, weight_decay, l2


class Adagrad(FusedOptimizer):
    """`s += g**2`, then `row -= lr * g / (sqrt(s) + eps)`. It keeps `s` for each value, starting at `initial`."""

    _rule = "adagrad"
    initial = 0.0  # for pickles from before this setting

    def __init__(
        self, lr: float, *, eps: float = 1e-8, weight_decay: float = 0, initial: float = 0, l2: float = 0
    ) -> None:
        self.lr, self.eps, self.weight_decay, self.initial, self.l2 = lr, eps, weight_decay, initial, l2

    def _state_shapes(self, count: int, dim: int) -> dict[str, tuple[int, ...]]:
        return {"squares": (count, dim)}


class RowwiseAdagrad(FusedOptimizer):
    """Adagrad with `s += mean(g**2)`, so that it keeps only one float32 for each row."""

    _rule = "rowwise_adagrad"
    initial = 0.0  # for pickles from before this setting

    def __init__(
        self, lr: float, *, eps: float = 1e-8, weight_decay: float = 0, initial: float = 0, l2: float = 0
    ) -> None:
        self.lr, self.eps, self.weight_decay, self.initial, self.l2 = lr, eps, weight_decay, initial, l2

    def _state_shapes(self, count: int, dim: int) -> dict[str, tuple[int, ...]]:
        return {"squares": (count,)}


class Adam(FusedOptimizer):
    """Adam on the rows that a batch touches, as PyTorch's `SparseAdam`. It keeps two float32 for each value."""

    _rule = "adam"

    def __init__(
        self,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        l2: float = 0,
    ) -> None:
        self.lr, self.betas, self.eps, self.weight_decay, self.l2 = lr, betas, eps, weight_decay, l2

    def _state_shapes(self, count: int, dim: int) -> dict[str, tuple[int, ...]]:
        return {"mean": (count, dim), "squares": (count, dim)}


@hookimpl
def embedkit_optimizers() -> dict[str, Callable[..., Optimizer]]:
    return {"sgd": SGD, "adagrad": Adagrad, "rowwise_adagrad": RowwiseAdagrad, "adam": Adam}


def make_optimizer(name: str, /, **options: Any) -> Optimizer:
    """The optimizer that a plugin, or embedkit itself, registered under `name`.

    Args:
        name: Such as "adagrad". `embedkit info` lists them.
        options: The optimizer's own arguments.

    Raises:
        ValueError: No plugin, or more than one, has that name.

    Example:
        >>> ek.training.make_optimizer("sgd", lr=0.5)
        SGD(lr=0.5, weight_decay=0.0, l2=0.0)
    """
    factory = registry.factory("optimizer", name)
    with blaming(f"optimizer {name!r}"):
        return require_optimizer(factory(**options), "what its factory returns")
