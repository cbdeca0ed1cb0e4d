"""Processors that change only weights."""

import numpy as np
from numpy.typing import ArrayLike

from .._checks.coerce import Array
from .._native.runtime.arrays import as_weights
from ..batch import Batch
from ..protocols import KernelPart, ProcessorState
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

    def __init__(self, weights: ArrayLike, *, replace: bool = False) -> None:
        self._weights, self._replace = frozen_vector(as_weights(weights, "weights"), "weights").copy(), bool(replace)
        weights = self._weights.view()  # read-only for others, and still what a trainer changes
        weights.flags.writeable = False
        state = ProcessorState("position_weighted", {"replace": bool(replace)}, {"weights": weights})
        super().__init__(state, KernelPart(PositionKernel, (weights, bool(replace))))

    def parameters(self) -> dict[str, Array]:
        """What a `Trainer` updates in place: `{"weights": one for each position}`."""
        return {"weights": self._weights}

    def backward(self, batch: Batch, grad: Array) -> tuple[Array | None, dict[str, Array]]:
        """From the gradient of its result's weights, that of `batch`'s weights or None, and that of its own."""
        if self.__kernel_part__() is None and type(self).backward is PositionWeighted.backward:
            raise ValueError(f"{type(self).__name__} has its own __call__, so it needs its own backward()")
        positions, given = batch.positions, None if self._replace else batch.weights
        own = np.bincount(positions, grad if given is None else grad * given, len(self._weights))
        return None if given is None else grad * self._weights[positions], {"weights": own}


class Unweighted(BuiltIn):
    """Discards the weights that a batch brings, as TorchRec's unweighted collections do."""

    def __init__(self) -> None:
        super().__init__(ProcessorState("unweighted"), KernelPart(UnweightKernel, None))
