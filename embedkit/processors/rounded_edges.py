"""Notices a number that only rounding keeps below a bucket's edge.

A float32 column holds 0.7 as 0.69999999, which does not reach the edge 0.7, although the 0.7 of a Python list does.
Trained tables depend on the exact comparison, so `Bucketize` keeps it, and warns when it meets such a number.
"""

import numpy as np

from .._checks.brevity import shown
from .._checks.coerce import Array
from .._checks.errors import warn


def _narrowed(edges: Array, dtype: type[np.float16] | type[np.float32]) -> tuple[Array, Array]:
    """Each edge rounded to `dtype`, and the shortest decimal that rounds to the same value; both in float64."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = edges.astype(dtype)
    return narrow.astype(np.float64), narrow.astype(str).astype(np.float64)


def near_misses(edges: Array) -> Array | None:
    """For each bucket, two numbers in it that probably stand for the edge above it, or NaN. None if there are none.

    Whole numbers are common in their own right, so they count only where nobody would write them, as with the
    99999997952 that float32 makes of 1e11.
    """
    single, single_decimal = _narrowed(edges, np.float32)
    half, half_decimal = _narrowed(edges, np.float16)
    edge_was_float32 = (single == edges) & (edges != np.floor(edges))
    misses = np.full((len(edges) + 1, 2), np.nan)
    from_single = np.where((single != np.floor(single)) | (single_decimal == edges), single, np.nan)
    misses[:-1, 0] = np.where(edge_was_float32, single_decimal, from_single)
    misses[:-1, 1] = np.where((half != np.floor(half)) & (half_decimal == edges), half, np.nan)
    misses[:-1][misses[:-1] >= edges[:, None]] = np.nan
    return None if np.isnan(misses).all() else misses


def warn_of_near_miss(key: str, edge: float, misses: Array, column: int) -> None:
    """`misses` is the bucket's row of `near_misses`, and `misses[column]` was met."""
    number = float(misses[column])
    if float(np.float32(edge)) == edge and column == 0:
        cause = f"the edge {edge!r}, which is {number!r} rounded to float32"
    else:
        cause = f"the edge {edge!r}, though it is what {('float32', 'float16')[column]} makes of that edge"
    warn(
        f"{shown(key)} holds {number!r}, which goes to the bucket below {cause}. "
        f"For the same bucket from every type of column, lower that edge to {number!r}"
    )
