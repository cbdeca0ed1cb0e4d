"""FTRL-Proximal, from "Ad Click Prediction: a View from the Trenches" (McMahan and others, 2013)."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import embedkit as ek

__all__ = ["Ftrl"]

Array = NDArray[Any]


@dataclass
class Ftrl:
    """A rate for each value, as in Adagrad, and an L1 term that holds the values of rare ids at exactly zero.

    `lr` and `beta` are the paper's alpha and beta. A touched row is worked out afresh from the state, so the row's
    starting values count only through their gradients and the first step's proximal term.
    """

    lr: float
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value < math.inf or (name == "lr" and not value):
                raise ValueError(
                    f"{name} must be finite and {'above' if name == 'lr' else 'at least'} 0, not {value!r}"
                )
            setattr(self, name, float(value))

    def initial_state(self, count: int, dim: int) -> dict[str, Array]:
        return {"z": np.zeros((count, dim), np.float32), "n": np.zeros((count, dim), np.float32)}

    def update(self, values: Array, grads: Array, state: dict[str, Array], step: int) -> None:
        z, n, squares = state["z"], state["n"], np.square(grads)
        root_before = np.sqrt(n)
        n += squares
        root = np.sqrt(n)
        # The paper's root - root_before, in a form that does not cancel once n is large.
        growth = np.divide(squares, root + root_before, out=np.zeros_like(n), where=root > 0)
        z += grads - growth / self.lr * values
        shrunk = np.sign(z) * self.l1 - z
        values[...] = 0
        denominator = (self.beta + root) / self.lr + self.l2
        np.divide(shrunk, denominator, out=values, where=(np.abs(z) > self.l1) & (denominator > 0))

    def settings(self) -> tuple[str, dict[str, float]]:
        return "ftrl", asdict(self)


@ek.hookimpl
def embedkit_optimizers() -> dict[str, Callable[..., Ftrl]]:
    return {"ftrl": Ftrl}
