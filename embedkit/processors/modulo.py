"""Folding any id into a table."""

from .._checks import require
from ..protocols import KernelPart, ProcessorState
from .builtin import BuiltIn
from .kernels import ModuloKernel


class Modulo(BuiltIn):
    """Maps any 64-bit id to the row `id % buckets`, as Python computes it."""

    def __init__(self, buckets: int) -> None:
        buckets = require.whole_number(buckets, "buckets", 1)
        super().__init__(ProcessorState("modulo", {"buckets": buckets}), KernelPart(ModuloKernel, buckets))

    def _largest_id(self, given: int | None) -> int:
        last: int = self._state.options["buckets"] - 1
        return last if given is None else min(given, last)
