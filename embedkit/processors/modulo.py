"""Folding any id, text or combination of them into a table."""

import math
from collections.abc import Mapping
from typing import Any

from numpy.typing import ArrayLike

from .._checks import require
from .._checks.brevity import shown
from .._checks.errors import blaming
from .._checks.names import a_few
from ..plugins.protocols import ProcessorState
from .bucketize import Bucketize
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
    """Maps text to the row `hash % buckets`. The hash is the signed XXH64 of its UTF-8 bytes, with seed 42.

    That equals Spark's `pmod(xxhash64(column), buckets)` for the values that are not null in a binary column, or in
    a string column with the default collation. It does not for nulls, numbers or arrays.

    Example:
        >>> ek.processors.Hash(1000)(ek.Batch.from_lists({"k": ["ABC"]})).ids.tolist()
        [27]
    """

    takes_kinds = ("text",)
    _kernel_type = HashKernel

    def __init__(self, buckets: int) -> None:
        self._fold("hash", buckets)


def _bucketize_of(edges: Any) -> Bucketize:
    if isinstance(edges, Bucketize):
        if type(edges).__call__ is not Bucketize.__call__:
            raise TypeError(f"{type(edges).__name__} has its own __call__, which Cross would not run; pass its edges")
        return edges
    if isinstance(edges, list):
        edges = [float(edge) if isinstance(edge, str) and edge in ("inf", "-inf") else edge for edge in edges]
    return Bucketize(edges)


def _saved_edges(bucketize: Bucketize) -> list[Any]:
    """JSON has no infinity, so that is saved as text."""
    return [str(edge) if math.isinf(edge) else edge for edge in bucketize.edges.tolist()]


class Cross(_Folding):
    """Maps every combination of one value from each key to a row. Their weights multiply.

    It comes first in a feature whose `key` is a tuple, of ids or text. XXH64 is chained over each
    id's eight little-endian bytes from seed 42, and the signed result is taken modulo `buckets`.
    A sample may have a million combinations, and a batch a hundred million.

    With `edges={key: its edges, or a Bucketize}`, that key holds numbers, and their bucket numbers are crossed.

    Example:
        >>> ek.processors.Cross(1000)(ek.Batch.from_lists({"a": [[1, 2]], "b": [["x", "y", "z"]]})).lengths.tolist()
        [6]
    """

    combines_keys = True
    takes_kinds: tuple[str, ...] | Mapping[str | None, tuple[str, ...]] = ("id", "text")
    _kernel_type = CrossKernel

    def __init__(self, buckets: int, *, edges: Mapping[str, ArrayLike | Bucketize] | None = None) -> None:
        buckets = require.whole_number(buckets, "buckets", 1)
        if not isinstance(edges, Mapping | None):
            raise TypeError(f"edges must be a dict such as {{'price': [5, 10]}}, not {type(edges).__name__}")
        bucketizers = {}
        for key, given in (edges or {}).items():
            with blaming(f"edges of {shown(key)}"):
                bucketizers[require.name(key, "a key")] = _bucketize_of(given)
        options: dict[str, Any] = {"buckets": buckets}
        if bucketizers:
            options["edges"] = {key: _saved_edges(one) for key, one in bucketizers.items()}
            self.takes_kinds = {None: ("id", "text"), **dict.fromkeys(bucketizers, Bucketize.takes_kinds)}
        kernels = {key: Bucketize.merged([one]) for key, one in bucketizers.items()}
        super().__init__(ProcessorState("cross", options), (buckets, kernels))

    def __repr__(self) -> str:
        edges = self._state.options.get("edges", {})
        keys, rest = a_few(edges)
        sizes = ", ".join(f"{shown(key)}: <{len(edges[key])} values>" for key in keys)
        return f"{type(self).__name__}(buckets={self.table_rows}{f', edges={{{sizes}{rest}}}' if edges else ''})"
