"""Turning numbers into rows."""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .._checks import coerce, require
from .._checks.brevity import shortened
from .._checks.coerce import Array
from ..plugins.protocols import ProcessorState
from .builtin import BuiltIn, frozen_vector
from .fitting import quantile_edges
from .kernels import BucketizeKernel


def _checked_edges(value: ArrayLike) -> Array:
    # NumPy alone would round a list of small and very large integers to floats.
    all_whole = isinstance(value, list | tuple) and set(map(type, value)) == {int}
    edges = coerce.integers(value, "edges") if all_whole else coerce.array(value, "edges")
    if not coerce.is_float(edges.dtype) and edges.dtype.kind not in "iu":
        raise TypeError(f"edges must be numbers, not {shortened(str(edges.dtype), 120)}")
    if edges.dtype in (np.float32, np.float16):  # so that the decimal that it prints as reaches it too
        edges = np.minimum(edges.astype(np.float64), edges.astype(str).astype(np.float64))
    edges = frozen_vector(edges if edges.dtype.kind in "iu" else edges.astype(np.float64), "edges")
    if (i := coerce.first_true(np.isnan(edges))) is not None:
        raise ValueError(f"edges[{i}] is nan")
    if (i := coerce.first_true(edges[1:] < edges[:-1])) is not None:
        raise ValueError(f"edges must be sorted, but edges[{i + 1}] is {edges[i + 1]}, less than {edges[i]} before it")
    return edges


def _ceilings(edges: Array, dtype: type[np.int64] | type[np.uint64]) -> Array:
    """For each edge, the least integer of this type that reaches it. Edges above the type's range are left out."""
    limits = np.iinfo(dtype)
    return np.array([math.ceil(max(edge, limits.min)) for edge in edges.tolist() if edge <= limits.max], dtype)


def _for_narrow_numbers(edges: Array) -> list[Array]:
    """The edges for float32, float16 and bfloat16. Their 0.7 reaches the edge 0.7, though rounding has put it below."""
    with np.errstate(over="ignore", under="ignore"):
        single, half = edges.astype(np.float32), edges.astype(np.float16)
    bits = single.view(np.uint32)  # rounded by hand, because ml_dtypes is slow to import
    brain = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1) & np.uint32(0xFFFF0000)).view(np.float32)
    # Zero never reaches a tiny edge, which is there to tell it from other values.
    return [np.where(narrow == 0, edges, np.minimum(edges, narrow)) for narrow in (single, half, brain)]


class Bucketize(BuiltIn):
    """Maps a number or an id `x` to the row `searchsorted(edges, x, side="right")`. NaN is left out.

    The table needs `len(edges) + 1` rows. A value equal to an edge goes to the bucket above it.
    Floats are compared in their column's type, so 0.7 reaches the edge 0.7 as a float32 and as a Python float.

    Raises:
        ValueError: The edges are not sorted.

    Example:
        >>> ek.processors.Bucketize([18, 65])(ek.Batch.from_lists({"k": [17, 18, 70]})).ids.tolist()
        [0, 1, 2]
    """

    takes_kinds = ("id", "number")
    _kernel_type = BucketizeKernel

    def __init__(self, edges: ArrayLike) -> None:
        edges = _checked_edges(edges)
        numbers = edges.astype(np.float64)
        signed = _ceilings(edges, np.int64)
        options = [signed, _ceilings(edges, np.uint64), signed, numbers, *_for_narrow_numbers(numbers)]  # by `Kind`
        super().__init__(ProcessorState("bucketize", {}, {"edges": edges}), options)

    @classmethod
    def fit(cls, values: Any, buckets: int) -> Self:
        """A `Bucketize` whose edges are a column's quantiles, so that its buckets are about equally full.

        Each edge is one of the values. Edges never repeat and no bucket is empty, so many equal values give fewer
        buckets than were asked for; `table_rows` says how many.

        Args:
            values: A column as `lookup` takes it: numbers or times, or lists of them. NaN and nulls are ignored.
            buckets: At most this many.

        Raises:
            ValueError: There is no value.

        Example:
            >>> ek.processors.Bucketize.fit([5, 1, 9, 3, 7, 2], 3).edges.tolist()
            [3, 7]
        """
        return cls(quantile_edges(values, require.whole_number(buckets, "buckets", 1)))

    @property
    def edges(self) -> Array:
        """The edges, read-only: float64, or integers if they were given as integers."""
        edges: Array = self._state.arrays["edges"]
        return edges

    @property
    def table_rows(self) -> int:
        """The rows that its table needs: one more than there are edges."""
        return len(self._state.arrays["edges"]) + 1
