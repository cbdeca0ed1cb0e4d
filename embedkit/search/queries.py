"""The `queries` argument, as the kernels take it."""

import numpy as np

from .._checks import coerce, faults
from .._checks.coerce import Array
from ..ops.arguments import TableArgument

METRICS = ("dot", "cosine", "l2")


def _unit_length(queries: Array) -> Array:
    """A float64 matrix's rows, scaled to length 1 unless they are zero.

    Each row is first divided by its largest value, which keeps the squares in range.
    """
    largest = np.abs(queries).max(axis=1, keepdims=True)
    scaled = queries / np.where(largest, largest, 1)
    lengths: Array = np.maximum(np.sqrt(np.square(scaled).sum(axis=1, keepdims=True)), 1)
    return (scaled / lengths).astype(np.float32)


def query_matrix(given: Array, source: TableArgument, metric: str = "dot") -> Array:
    """A float32 matrix of finite queries."""
    if given.ndim not in (1, 2) or given.shape[-1] != source.dim:
        raise ValueError(
            f"queries must have shape (queries, {source.dim}) or ({source.dim},), "
            f"the width of {source.label}, not {given.shape}"
        )
    values = given if given.dtype == np.float32 else coerce.floats(given, "queries")
    faults.check_finite(values, "queries", "queries")
    if metric == "cosine":  # from the values as given, which may be too small for float32
        return _unit_length(np.ascontiguousarray(given, np.float64).reshape(-1, source.dim))
    return values.reshape(-1, source.dim)
