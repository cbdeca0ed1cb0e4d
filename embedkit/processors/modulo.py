"""Folding any id, text or combination of them into a table."""

from .._checks import require
from ..plugins.protocols import ProcessorState
from .builtin import BuiltIn
from .kernels import CrossKernel, HashKernel, ModuloKernel


class _Folding(BuiltIn):
    def _fold(self, name: str, buckets: int) -> None:
        buckets = require.whole_number(buckets, "buckets", 1)
        BuiltIn.__init__(self, ProcessorState(name, {"buckets": buckets}), buckets)

    @property
    def table_rows(self) -> int:
        """The rows that its table needs: `buckets`."""
        return int(self._state.options["buckets"])


class Modulo(_Folding):
    """Maps any 64-bit id to the row `id % buckets`, as Python computes it.

    Example:
        >>> ek.processors.Modulo(10)(ek.Batch.from_lists({"k": [[42, -1]]})).ids.tolist()
        [2, 9]
    """

    takes_kinds = ("id",)
    keeps_small_ids = True
    _kernel_type = ModuloKernel

    def __init__(self, buckets: int) -> None:
        self._fold("modulo", buckets)


class Hash(_Folding):
    """Maps text to the row `hash % buckets`, which is Spark's `pmod(xxhash64(column), buckets)`.

    The hash is the signed XXH64 of the text's UTF-8 bytes, with seed 42.

    Example:
        >>> ek.processors.Hash(1000)(ek.Batch.from_lists({"k": ["ABC"]})).ids.tolist()
        [27]
    """

    takes_kinds = ("text",)
    _kernel_type = HashKernel

    def __init__(self, buckets: int) -> None:
        self._fold("hash", buckets)


class Cross(_Folding):
    """Maps every combination of one value from each key to a row. Their weights multiply.

    It comes first in a feature whose `key` is a tuple, of ids or text. XXH64 is chained over each
    id's eight little-endian bytes from seed 42, and the signed result is taken modulo `buckets`.
    A sample may have a million combinations, and a batch a hundred million.

    Example:
        >>> ek.processors.Cross(1000)(ek.Batch.from_lists({"a": [[1, 2]], "b": [["x", "y", "z"]]})).lengths.tolist()
        [6]
    """

    combines_keys = True
    takes_kinds = ("id", "text")
    _kernel_type = CrossKernel

    def __init__(self, buckets: int) -> None:
        self._fold("cross", buckets)
