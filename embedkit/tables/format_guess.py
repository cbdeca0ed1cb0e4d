"""Whether packed bytes whose format was not stated can safely be read as int8."""

import numpy as np

from .._checks.coerce import Array

SAMPLE_ROWS = 64


def looks_like_int8(packed: Array) -> bool:
    """False if the first rows cannot be int8, or could as well be int4 or int2.

    An int8 row ends in a float32 scale and bias, and the narrower formats in a float16 scale and bias.
    """
    if packed.ndim == 0 or packed.size == 0 or packed.shape[-1] <= 8:
        return True  # there is nothing to misread, or the caller refuses the shape
    # Not reshape, which would copy the whole of a strided array.
    rows = packed.flat[: SAMPLE_ROWS * packed.shape[-1]].reshape(-1, packed.shape[-1])
    codes = rows[:, :-8]
    with np.errstate(all="ignore"):
        scales, biases = rows[:, -8:].copy().view(np.float32).T
        if not (np.isfinite(scales) & (scales >= 0) & np.isfinite(biases)).all():
            return False
        half_scales, half_biases = rows[:, -4:].copy().view(np.float16).T
        if not (np.isfinite(half_scales) & (half_scales > 0) & np.isfinite(half_biases)).all():
            return True
        # Either reading is possible, as often happens with a row or two. An int8 row uses both ends of its range of
        # codes, and the span of its values is comparable in size to its bias.
        spans = (codes.min(axis=1) == 0) & (codes.max(axis=1) == 255)
        return bool((spans & (np.abs(np.log2(255 * scales / np.abs(biases))) < 16)).all())
