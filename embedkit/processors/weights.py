"""Processors that change only weights."""

from numpy.typing import ArrayLike

from .._native.runtime.arrays import as_weights
from ..protocols import KernelPart, ProcessorState
from .builtin import BuiltIn, frozen_vector
from .kernels import PositionKernel, UnweightKernel


class PositionWeighted(BuiltIn):
    """Weights each id by `weights[its position in the bag]`. A longer bag is an error.

    Existing weights are multiplied, or with `replace` discarded, as TorchRec does.
    """

    def __init__(self, weights: ArrayLike, *, replace: bool = False) -> None:
        weights = frozen_vector(as_weights(weights, "weights"), "weights")
        state = ProcessorState("position_weighted", {"replace": bool(replace)}, {"weights": weights})
        super().__init__(state, KernelPart(PositionKernel, (weights, bool(replace))))


class Unweighted(BuiltIn):
    """Discards the weights that a batch brings, as TorchRec's unweighted collections do."""

    def __init__(self) -> None:
        super().__init__(ProcessorState("unweighted"), KernelPart(UnweightKernel, None))
