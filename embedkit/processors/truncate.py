"""Shortening bags."""

from .._checks import require
from ..plugins.protocols import ProcessorState
from .builtin import BuiltIn
from .kernels import TruncateKernel


class Truncate(BuiltIn):
    """Keeps at most `length` ids of each bag: the "first" ones, or the "last".

    Example:
        >>> ek.processors.Truncate(2, keep="last")(ek.Batch.from_lists({"k": [[7, 8, 9]]})).ids.tolist()
        [8, 9]
    """

    keeps_ids = True
    _kernel_type = TruncateKernel

    def __init__(self, length: int, *, keep: str = "first") -> None:
        length = require.whole_number(length, "length")
        require.choice(keep, ("first", "last"), "keep")
        state = ProcessorState("truncate", {"length": length, "keep": keep})
        super().__init__(state, (length, keep == "last"))
