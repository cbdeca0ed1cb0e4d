"""Turning numbers into rows."""

import math

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce
from .._checks.coerce import Array
from ..plugins.protocols import ProcessorState
from .builtin import BuiltIn, frozen_vector
from .kernels import BucketizeKernel


def _checked_edges(value: ArrayLike) -> Array:
    # NumPy alone would round a list of small and very large integers to floats.
    all_whole = isinstance(value, list | tuple) and set(map(type, value)) == {int}
    edges = coerce.integers(value, "edges") if all_whole else coerce.array(value, "edges")
    if not coerce.is_float(edges.dtype) and edges.dtype.kind not in "iu":
        raise TypeError(f"edges must be numbers, not {edges.dtype}")
    edges = frozen_vector(edges if edges.dtype.kind in "iu" else edges.astype(np.float64), "edges")
    if (i := coerce.first_true(np.isnan(edges))) is not None:
        raise ValueError(f"edges[{i}] is nan")
    if (i := coerce.first_true(edges[1:] < edges[:-1])) is not None:
        raise ValueError(f"edges must be sorted, but edges[{i + 1}] is {edges[i + 1]}, less than {edges[i]} before it")
    return edges


def _ceilings(edges: Array, dtype: type[np.int64] | type[np.uint64]) -> Array:
    """The least integer of this type that reaches each edge, for the edges that one does."""
    limits = np.iinfo(dtype)
    return np.array([math.ceil(max(edge, limits.min)) for edge in edges.tolist() if edge <= limits.max], dtype)


class Bucketize(BuiltIn):
    """Maps a number or an id `x` to the row `searchsorted(edges, x, side="right")`. NaN is left out.

    The table needs `len(edges) + 1` rows. A value equal to an edge goes to the bucket above it.

    Raises:
        ValueError: The edges are not sorted.

    Example:
        >>> ek.processors.Bucketize([18, 65])(ek.Batch.from_lists({"k": [17, 18, 70]})).ids.tolist()
        [0, 1, 2]
    """

    takes_numbers = True
    takes_kinds = ("id", "number")
    _kernel_type = BucketizeKernel

    def __init__(self, edges: ArrayLike) -> None:
        edges = _checked_edges(edges)
        options = edges.astype(np.float64), _ceilings(edges, np.int64), _ceilings(edges, np.uint64)
        super().__init__(ProcessorState("bucketize", {}, {"edges": edges}), options)

    @property
    def table_rows(self) -> int:
        """The rows that its table needs: one more than there are edges."""
        return len(self._state.arrays["edges"]) + 1
