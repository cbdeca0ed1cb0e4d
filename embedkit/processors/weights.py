"""Processors that change only weights."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks.coerce import Array
from .._native.runtime.arrays import as_weights
from ..batch import Batch
from ..plugins.protocols import ProcessorState
from .builtin import BuiltIn, frozen_vector
from .kernels import PositionKernel, UnweightKernel


class PositionWeighted(BuiltIn):
    """Weights each id by `weights[its position in the bag]`. A longer bag is an error.

    Existing weights are multiplied, or with `replace` discarded, as TorchRec does. A `Trainer` can
    learn `weights`.

    Example:
        >>> ek.processors.PositionWeighted([1, 0.5])(ek.Batch.from_lists({"k": [[7, 8]]})).weights.tolist()
        [1.0, 0.5]
    """

    keeps_ids = True
    _kernel_type = PositionKernel

    def __init__(self, weights: ArrayLike, *, replace: bool = False) -> None:
        self._use(frozen_vector(as_weights(weights, "weights"), "weights").copy(), bool(replace))

    def _use(self, weights: Array, replace: bool) -> None:
        self._learned, self._replaces, view = weights, replace, weights.view()
        view.flags.writeable = False  # callers of state() cannot write to it, but they see what a trainer writes
        state = ProcessorState("position_weighted", {"replace": replace}, {"weights": view})
        BuiltIn.__init__(self, state, (view, replace))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = super().__deepcopy__(memo)
        twin._use(twin._learned, self._replaces)  # noqa: SLF001
        return twin

    def parameters(self) -> dict[str, Array]:
        """What a `Trainer` updates in place: `{"weights": one for each position}`."""
        return {"weights": self._learned}

    def backward(self, batch: Batch, grad: Array) -> tuple[Array | None, dict[str, Array]]:
        """Given the gradient of the weights that it returned: (the gradient of `batch.weights` or None, its own)."""
        if self._has_own_call() and type(self).backward is PositionWeighted.backward:
            raise ValueError(f"{type(self).__name__} has its own __call__, so it needs its own backward()")
        positions, given = batch.positions, None if self._replaces else batch.weights
        own = np.bincount(positions, grad if given is None else grad * given, len(self._learned))
        return None if given is None else grad * self._learned[positions], {"weights": own}


class Unweighted(BuiltIn):
    """Discards the weights that a batch brings, as TorchRec's unweighted collections do."""

    keeps_ids = True
    _kernel_type = UnweightKernel

    def __init__(self) -> None:
        super().__init__(ProcessorState("unweighted"), None)
