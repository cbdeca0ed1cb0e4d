"""The optimizers' settings. Their arithmetic is in the kernels, and their state is the trainer's."""

import math
from numbers import Real
from typing import Any, ClassVar

from .._checks.coerce import Array
from .._native.drivers.descriptors import TableUpdate

_LIMITS = {"lr": (0, 1e30), "weight_decay": (0, 1e30), "eps": (1e-30, 1e30)}  # well within float32


def _number(value: Any, what: str, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number, not {value!r:.80}")
    if not low <= float(value) <= high:
        raise ValueError(f"{what} must be from {low:g} to {high:g}, not {value}")
    return float(value)


class Optimizer:
    """Settings, which are checked whenever they are assigned."""

    _rule: ClassVar[str]
    lr: float
    weight_decay: float

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "betas":
            if not isinstance(value, list | tuple) or len(value) != 2:
                raise TypeError(f"betas must be two numbers, not {value!r:.80}")
            value = tuple(_number(beta, "each of betas", 0, 1 - 1e-7) for beta in value)
        elif name in _LIMITS:
            value = _number(value, name, *_LIMITS[name])
        else:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        super().__setattr__(name, value)

    def __state_shapes__(self, rows: int, dim: int) -> list[tuple[int, ...]]:
        """Of the float32 arrays that it keeps for a table."""
        return []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class SGD(Optimizer):
    """Plain gradient descent: `row -= lr * g`. It keeps no state.

    Args:
        lr: The learning rate. In every optimizer it can be assigned between steps.
        weight_decay: In every optimizer, a touched row is first multiplied by `1 - lr * weight_decay`.
    """

    _rule = "sgd"

    def __init__(self, lr: float, *, weight_decay: float = 0) -> None:
        self.lr, self.weight_decay = lr, weight_decay


class Adagrad(Optimizer):
    """`s += g**2`, then `row -= lr * g / (sqrt(s) + eps)`. It keeps a float32 for each value."""

    _rule = "adagrad"

    def __init__(self, lr: float, *, eps: float = 1e-8, weight_decay: float = 0) -> None:
        self.lr, self.eps, self.weight_decay = lr, eps, weight_decay

    def __state_shapes__(self, rows: int, dim: int) -> list[tuple[int, ...]]:
        return [(rows, dim)]


class RowwiseAdagrad(Optimizer):
    """Adagrad with `s += mean(g**2)`, so that it keeps only one float32 for each row."""

    _rule = "rowwise_adagrad"

    def __init__(self, lr: float, *, eps: float = 1e-8, weight_decay: float = 0) -> None:
        self.lr, self.eps, self.weight_decay = lr, eps, weight_decay

    def __state_shapes__(self, rows: int, dim: int) -> list[tuple[int, ...]]:
        return [(rows,)]


class Adam(Optimizer):
    """Adam on the rows that a batch touches, as PyTorch's `SparseAdam`. It keeps two float32 for each value."""

    _rule = "adam"

    def __init__(
        self, lr: float, *, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0
    ) -> None:
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay

    def __state_shapes__(self, rows: int, dim: int) -> list[tuple[int, ...]]:
        return [(rows, dim)] * 2


OPTIMIZERS: dict[str, type[Optimizer]] = {kind._rule: kind for kind in (SGD, Adagrad, RowwiseAdagrad, Adam)}


def check_optimizer(optimizer: object, what: str) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        kinds = "SGD, Adagrad, RowwiseAdagrad or Adam"
        raise TypeError(f"{what} must be an instance of embedkit.training's {kinds}, not {optimizer!r:.80}")
    return optimizer


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    return {"name": optimizer._rule, "options": dict(vars(optimizer))}


def update_of(optimizer: Optimizer, state: tuple[Array, ...], step: int, noise: int) -> TableUpdate:
    """`step` counts from 1."""
    rate, betas = optimizer.lr, getattr(optimizer, "betas", (0.0, 0.0))
    rate *= math.sqrt(1 - betas[1] ** step) / (1 - betas[0] ** step)
    keep = 1 - optimizer.lr * optimizer.weight_decay
    return TableUpdate(optimizer._rule, state, rate, keep, getattr(optimizer, "eps", 0.0), betas, noise)
