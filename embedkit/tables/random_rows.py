"""The rows that a table starts with. Any of them can be made alone, so a shard never needs the others."""

import struct

import numpy as np
from numpy.typing import ArrayLike

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._native.drivers import normals
from .._native.runtime.arrays import as_integers, check_apart, check_out

LARGEST_STD = 1e37  # no value lies more than 7.6 deviations from zero, so all fit in float32


def check_std(std: object, what: str = "std") -> float:
    """A standard deviation that `random_rows` can use."""
    deviation = require.number(std, what)
    if not 0 <= deviation <= LARGEST_STD:
        raise ValueError(f"{what} must be from 0 to {LARGEST_STD:g}, not {shown(std)}")
    return deviation


def random_rows(
    seed: int,
    table_name: str,
    rows: ArrayLike | range,
    dim: int,
    std: float,
    *,
    out: Array | None = None,
    threads: int | None = None,
) -> Array:
    """A float32 row of normal values with mean 0 for each number in `rows`.

    A row depends only on the seed, the name and the 64 bits of its number, and is the same on every machine.
    """
    keys, deviation = _keys(seed, table_name), check_std(std)
    numbers = _row_numbers(rows)
    out = check_out(out, (len(numbers), require.whole_number(dim, "dim")), np.dtype(np.float32))
    check_apart(out, (numbers,))
    normals.fill(out, numbers, keys, deviation, threads)
    return out


def _keys(seed: int, table_name: str) -> tuple[int, ...]:
    from hashlib import blake2b  # loads OpenSSL, which a program that only serves does not need

    seed_bytes = require.whole_number(seed, "seed", high=2**64 - 1).to_bytes(8, "little")
    name_bytes = require.name(table_name, "a table's name").encode(errors="surrogatepass")
    return struct.unpack("<QQ", blake2b(seed_bytes + name_bytes, digest_size=16).digest())


def _row_numbers(rows: ArrayLike | range) -> Array:
    if isinstance(rows, range):
        for end in (*rows[:1], *rows[-1:]):
            require.whole_number(end, "a row number", -(2**63), 2**64 - 1)
        # Unsigned arithmetic wraps around, which gives negative numbers their bits too.
        return np.arange(len(rows), dtype=np.uint64) * np.uint64(rows.step % 2**64) + np.uint64(rows.start % 2**64)
    numbers = as_integers(rows, "rows")
    if numbers.ndim != 1:
        raise ValueError(f"rows must be 1-D, not of shape {numbers.shape}")
    return numbers if numbers.itemsize == 8 else numbers.astype(np.int64)
