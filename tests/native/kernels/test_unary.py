import numpy as np
import pytest
import reference
from reference import FLOATS

import embedkit as ek

WEIGHTS = np.arange(6, dtype=np.float32)[None]


@pytest.mark.parametrize("dtype", [*FLOATS.values(), np.float64])
@pytest.mark.parametrize(("samples", "threads"), [(0, 1), (5, 1), (3000, 3)])
def test_sums_match_the_reference(rng, dtype, samples, threads):
    table_offsets = [0, 7, 8, 30]
    weights = (rng.integers(-64, 64, (3, 60)) / 8).astype(dtype)[::-1, ::2]  # sums of eighths are exact
    lengths = rng.integers(0, 9, 3 * samples)
    owner = np.repeat(np.arange(3 * samples), lengths)
    table, sample = np.divmod(owner, max(samples, 1))
    ids = rng.integers(0, np.diff(table_offsets)[table])
    expected = np.zeros((3, samples, 3))
    for task in range(3):
        np.add.at(expected[task], (sample, table), weights[task, np.take(table_offsets, table) + ids].astype(float))
    expected = expected.astype(np.float32 if dtype is np.float64 else dtype)
    for form, id_type in [(weights, np.int32), (weights[..., None], np.int64)]:
        offsets = reference.offsets_of(lengths)
        result = ek.unary_embedding_bag(form, table_offsets, ids.astype(id_type), offsets, threads=threads)
        np.testing.assert_array_equal(result, expected, strict=True)


def test_strided_out():
    around = np.zeros((1, 2, 4), np.float32)
    ek.unary_embedding_bag(WEIGHTS, [0, 3, 6], [[1], [2], [0], [2]], None, out=around[..., 1:3])
    assert around.tolist() == [[[0, 1, 3, 0], [0, 2, 5, 0]]]


@pytest.mark.parametrize(
    ("table_offsets", "ids", "offsets", "error", "message"),
    [
        ([0, 3, 6], [3, 0], [0, 1, 2], IndexError, "sample 0: id 3 is outside table 0, which has 3 rows"),
        ([0, 3, 6], [0, -1], [0, 1, 2], IndexError, "id -1 is outside table 1"),
        ([0, 3, 6], [0, 0, 0], [0, 1, 2, 3], ValueError, "3 bags do not divide among 2 tables"),
        ([0, 3, 7], [0, 0], [0, 1, 2], ValueError, r"table_offsets\[2\] is 7, but there are only 6 rows"),
        ([0, 4, 3, 6], [0], [0, 1, 1, 1], ValueError, r"table_offsets\[2\] is 3"),
    ],
)
def test_bad_input(table_offsets, ids, offsets, error, message):
    with pytest.raises(error, match=message):
        ek.unary_embedding_bag(WEIGHTS, table_offsets, ids, offsets)


def test_a_very_long_bag_does_not_drift():
    ids = np.zeros(10_000_000, np.int32)
    total = ek.unary_embedding_bag(np.float32([[0.7]]), [0, 1], ids, [0, len(ids)])
    np.testing.assert_allclose(total, 7e6, rtol=2e-5)
    ids[-1] = 1
    with pytest.raises(IndexError, match="id 1 is outside"):
        ek.unary_embedding_bag(np.float32([[0.7]]), [0, 1], ids, [0, len(ids)])
