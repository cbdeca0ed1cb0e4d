"""The ends of the scores' range, and very large k."""

import tracemalloc

import numpy as np
import pytest
from search_interrupts import work_after_ctrl_c

import embedkit as ek
from embedkit.tables import formats


@pytest.mark.parametrize("count", [1, 200])
def test_a_cosine_stays_within_one(rng, count):
    values = rng.standard_normal((200, 48), np.float32)
    both = np.vstack([values, -values, values * np.float32(1e30), values * np.float32(1e-30)])
    for first in range(0, 200, count):
        scores = ek.top_k(both, values[first : first + count], len(both), metric="cosine")[1]
        assert 0.999999 < scores.max() <= 1 and -1 <= scores.min() < -0.999999


def test_cosines_that_are_clamped_tie(rng):
    query = rng.standard_normal(48)
    rows, scores = ek.top_k(query * rng.uniform(1, 2, (500, 1)), query, 20, metric="cosine")
    assert (scores == 1).all() and (np.diff(rows) > 0).all()


@pytest.mark.parametrize("count", [1, 5, 70])
def test_distances_far_from_the_origin(rng, count):
    values, queries = ((1e4 + rng.standard_normal((n, 40)) / 100).astype(np.float32) for n in (3000, count))
    rows, scores = ek.top_k(values, queries, 5, metric="l2")
    distances = np.array([np.square(values - query.astype(np.float64)).sum(axis=1) for query in queries])
    np.testing.assert_allclose(-scores, np.sort(distances)[:, :5], rtol=1e-6)
    np.testing.assert_allclose(-scores, np.take_along_axis(distances, rows, 1), rtol=1e-6)


def test_distances_that_are_zero_or_not_finite():
    rows, scores = ek.top_k(np.float32([[np.nan], [1e30], [np.inf], [2], [5]]), [2], 5, metric="l2")
    assert (rows.tolist(), scores.tolist()) == ([3, 4, 1, 2, -1], [0, -9, -np.inf, -np.inf, -np.inf])
    assert not np.signbit(scores[0])


@pytest.mark.parametrize(("count", "k"), [(1, 10**8), (0, 2**62), (1000, 10**6)])
def test_a_k_far_beyond_the_table_is_refused_before_memory_is_taken(count, k):
    tracemalloc.start()
    with pytest.raises(ValueError, match=f"k is {k}, but the table has only 3 rows.*k can be at most"):
        ek.top_k(np.ones((3, 2)), np.ones((count, 2)), k)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def test_every_size_of_heap(rng):
    values = rng.permutation(300).astype(np.float32)[:, None]
    for k in range(1, 301):
        assert ek.top_k(values, [1], k)[1].tolist() == list(range(299, 299 - k, -1))


def test_ranking_every_row_of_a_converted_table_keeps_one_set_of_heaps(rng, monkeypatch):
    """Merging the threads' heaps after each converted piece would take quadratic time, and copies of the heaps."""
    values = rng.standard_normal((200_000, 2))
    monkeypatch.setattr(formats, "row_ranges", lambda rows, _: (slice(i, i + 1000) for i in range(0, rows, 1000)))
    tracemalloc.start()
    rows, _ = ek.top_k(values, [1, 0], len(values), threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(rows, np.argsort(-values[:, 0].astype(np.float32), kind="stable"))
    assert peak < len(values) * (2 * 8 + 12 + 4)  # two heaps and the results


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_with_a_large_k(threads):
    """Rising scores make every row enter the heaps."""
    values, queries = np.arange(4_000_000, dtype=np.float32)[:, None], np.ones((256, 1))
    assert work_after_ctrl_c(lambda: ek.top_k(values, queries, 100_000, threads=threads), 0.5) < 0.5 * threads
