"""Random rows: repeatable, and normal and independent as far as a million values can show."""

import hashlib
import math
import struct

import numpy as np
import pytest

from embedkit.tables.random_rows import random_rows


def mix(bits):
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def reference_row(seed, name, row, dim):
    """The generator in Python's integers, with the float64 functions of `math`."""
    digest = hashlib.blake2b(struct.pack("<Q", seed) + name.encode(), digest_size=16).digest()
    first, second = struct.unpack("<QQ", digest)
    start = mix((mix(row % 2**64 ^ first) + second) % 2**64)
    values = []
    for pair in range(1, dim // 2 + 2):
        bits = mix(mix((start + pair * 0x9E3779B97F4A7C15) % 2**64) ^ mix(start ^ first))
        radius = math.sqrt(-2 * math.log(float(np.float32(bits >> 23 | 1)) / 2**41))
        angle = ((bits % 2**24 | 1) / 2**24 - 0.5) * math.pi
        values += [(-1) ** (bits & 1) * radius * math.cos(angle), radius * math.sin(angle)]
    return values[:dim]


@pytest.mark.parametrize("dim", [1, 7, 128, 301])
def test_rows_match_a_float64_reference(dim):
    rows = [0, 1, -1, 2**40, -(2**63), 2**63 - 1]
    expected = [reference_row(2**64 - 1, "filmé", row, dim) for row in rows]
    np.testing.assert_allclose(random_rows(2**64 - 1, "filmé", rows, dim, 1), expected, rtol=0, atol=2e-6)


def test_values_never_change():
    assert random_rows(0, "users", [5], 3, 0.01).view(np.uint32).tolist() == [[3164238252, 994086321, 1018444215]]
    digest = hashlib.sha256(random_rows(1, "films", range(3000), 33, 1.0).tobytes()).hexdigest()
    assert digest[:32] == "4964a42653e99c67d774ebefab7a097f"


def test_a_row_depends_only_on_its_number():
    whole = random_rows(3, "t", range(-5, 4000), 50, 0.1, threads=1)
    for threads in (2, 7):
        assert random_rows(3, "t", np.arange(-5, 4000), 50, 0.1, threads=threads).tobytes() == whole.tobytes()
    for rows in ([9, -1], np.int32([9, -1]), np.uint64([9, 2**64 - 1]), range(9, -2, -10)):
        np.testing.assert_array_equal(random_rows(3, "t", rows, 50, 0.1), whole[[14, 4]])
    assert random_rows(3, "t", range(0), 50, 0.1).shape == (0, 50)


def test_out_may_be_some_columns_of_an_array():
    wide = np.full((4, 9), 7, np.float32)
    random_rows(0, "t", range(4), 5, 1, out=wide[:, 2:7])
    np.testing.assert_array_equal(wide[:, 2:7], random_rows(0, "t", range(4), 5, 1))
    assert (wide[:, [0, 1, 7, 8]] == 7).all()


def test_the_largest_and_smallest_deviations():
    assert not random_rows(0, "t", range(50), 8, 0).view(np.uint32).any()
    assert np.isfinite(random_rows(0, "t", range(5000), 8, 1e37)).all()


def test_moments_and_tails_are_normal():
    values = random_rows(0, "t", range(1 << 15), 64, 1).astype(np.float64).ravel()
    powers = np.ones_like(values)
    for mean, variance in [(0, 1), (1, 2), (0, 15), (3, 96)]:
        powers *= values
        assert abs(powers.mean() - mean) < 4 * math.sqrt(variance / values.size)
    for edge in np.arange(-4.5, 4.6, 0.25):
        share = math.erfc(edge / math.sqrt(2)) / 2
        expected = values.size * share
        assert abs(np.count_nonzero(values > edge) - expected) < 4 * math.sqrt(expected * (1 - share))


def assert_columns_are_independent(values):
    """Squares are included, since the two values of a pair share a radius."""
    correlations = np.corrcoef(np.hstack([values, values**2]), rowvar=False)
    np.fill_diagonal(correlations, 0)
    # A value and its own square are uncorrelated too, but their sample correlation varies more.
    for sign in (1, -1):
        correlations[np.eye(len(correlations), k=sign * values.shape[1], dtype=bool)] /= math.sqrt(5)
    assert np.abs(correlations).max() < 5 / math.sqrt(len(values))


def test_rows_columns_seeds_and_names_are_independent():
    rows = np.arange(0, 40_000, 2)
    cases = [(0, "a", rows), (0, "a", rows + 1), (0, "a", rows + 2**32), (0, "a", ~rows), (1, "a", rows)]
    cases += [(0, "b", rows), (0, "a", (rows + 2) << 44)]
    assert_columns_are_independent(np.hstack([random_rows(*case, 6, 1) for case in cases]))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"std": -1}, ValueError, "std must be from 0"),
        ({"std": math.nan}, ValueError, "std must be from 0"),
        ({"std": "1"}, TypeError, "std must be a number"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"rows": [[1]]}, ValueError, "rows must be 1-D"),
        ({"rows": range(2**64, 2**64 + 1)}, ValueError, "a row number must be"),
        ({"out": np.empty((2, 4), np.float32)}, ValueError, r"out must have shape \(1, 4\)"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        random_rows(**{"seed": 0, "table_name": "t", "rows": [1], "dim": 4, "std": 1.0, **changes})
