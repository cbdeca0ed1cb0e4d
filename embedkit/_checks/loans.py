"""Memory that is on loan from PyTorch.

A reference to an array keeps its memory in place. A reference to a tensor does not: `share_memory_()`, which also
runs whenever a tensor is sent to another process, moves the values and frees the old memory under every NumPy view.
So what is small is copied, and what is large is checked before each use. `arrays.lender_of` finds such memory.
"""

from typing import Any

from .brevity import shortened
from .coerce import Array


class Loan:
    """Where a tensor's memory was when `array`, a view of it, was accepted."""

    __slots__ = ("_address", "_storage", "_what")

    def __init__(self, array: Array, tensor: Any, what: str) -> None:
        self._storage, self._what = tensor.untyped_storage(), shortened(what, 400)
        self._address = self._storage.data_ptr()
        if array.size and not 0 <= array.ctypes.data - self._address < self._storage.nbytes():
            raise ValueError(
                f"{self._what} is a NumPy view of memory that PyTorch has since moved, as share_memory() does; "
                "call tensor.numpy() again"
            )

    def check(self) -> None:
        if self._storage.data_ptr() != self._address:
            raise ValueError(
                f"PyTorch has moved the memory of {self._what}, as share_memory() and sending a tensor to another "
                "process do; build the Table after that, or give it memory of its own with astype()"
            )
