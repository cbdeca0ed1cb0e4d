"""Ranking metrics against a plain implementation, for every form of their arguments."""

import math
from statistics import fmean

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import embedkit as ek
from embedkit.training.metrics import ranking_metrics

FOUND = np.array([[3, 1, 4], [0, 2, -1], [5, 6, 7], [2, 2, 0]])
RELEVANT = [[4, 1, 9, 8], [5], [], [0, 2, 0]]


def plain(found, relevant):
    """From lists, with None in the places that are left over."""
    scores = []
    for ranking, bag in zip(found, map(set, relevant), strict=True):
        if bag:
            places = sorted(ranking.index(item) + 1 for item in bag if item in ranking)
            best = sum(1 / math.log2(place + 1) for place in range(1, min(len(bag), len(ranking)) + 1))
            gain = sum(1 / math.log2(place + 1) for place in places)
            scores.append((bool(places), len(places) / len(bag), gain / best, 1 / places[0] if places else 0))
    means = map(fmean, zip(*scores, strict=True))
    return pytest.approx(dict(zip(["hit_rate", "recall", "ndcg", "mrr"], means, strict=True)))


EXPECTED = plain(FOUND.tolist(), RELEVANT)


def test_random_rankings():
    rng = np.random.default_rng(0)
    for _ in range(100):
        found = rng.integers(-1, 12, rng.integers(1, 9, 2))
        relevant = [rng.integers(0, 12, rng.integers(query == 0, 10)).tolist() for query in range(len(found))]
        metrics = ranking_metrics(found, relevant)
        assert metrics == plain(found.tolist(), relevant)
        assert set(map(type, metrics.values())) == {float}


def test_the_forms_of_relevant():
    padded = np.array([bag + [-1] * (4 - len(bag)) for bag in RELEVANT])
    forms = [[set(bag) for bag in RELEVANT], [np.array(bag) for bag in RELEVANT], [[4, 1, 9, 8], 5, None, (0, 2)]]
    forms += [padded, np.ma.masked_less(padded, 0), ek.Batch.from_lists({"seen": RELEVANT})]
    forms += [pd.Series(RELEVANT), pd.Series(map(set, RELEVANT)), pl.Series(RELEVANT), pa.array(RELEVANT)]
    for relevant in forms:
        assert ranking_metrics(FOUND, relevant) == EXPECTED


def test_the_result_of_top_k():
    items = np.float32([[1], [3], [2]])
    assert ranking_metrics(ek.top_k(items, [[1], [-1]], 4), [2, 0]) == plain(
        [[1, 2, 0, None], [0, 2, 1, None]], [[2], [0]]
    )
    for relevant in ([2, 0], {2, 0}, np.array([2, 0]), [[2, 0]]):
        assert ranking_metrics(ek.top_k(items, [1], 2), relevant) == plain([[1, 2]], [[2, 0]])
    assert ranking_metrics(tuple(FOUND[:2]), RELEVANT[:2]) == plain(FOUND[:2].tolist(), RELEVANT[:2])


@pytest.mark.parametrize("dtype", [str, object])
def test_text_ids(dtype):
    found = np.ma.array(np.where(FOUND < 0, 5, FOUND).astype(str).astype(dtype), mask=FOUND < 0)
    relevant = [[str(item) for item in bag] for bag in RELEVANT]
    for bags in (relevant, pl.Series(relevant), ek.Batch.from_lists({"seen": relevant})):
        assert ranking_metrics((found, np.zeros(found.shape, np.float32)), bags) == EXPECTED
    assert ranking_metrics(found[0], set(relevant[0])) == plain(FOUND[:1].tolist(), RELEVANT[:1])


def test_a_raw_id_may_be_minus_one():
    found = np.ma.array([[5, -1, 0]], mask=[[0, 0, 1]])
    assert ranking_metrics(found, [[-1, 0]]) == plain([[5, -1, None]], [[-1, 0]])


def test_signed_and_unsigned_ids_are_compared_by_value():
    huge = np.ma.array(np.uint64([[2**64 - 1, 3]]))
    assert ranking_metrics(huge, [[-1, 3]])["mrr"] == 0.5
    assert ranking_metrics(huge, [[2**64 - 1]])["mrr"] == 1
    assert ranking_metrics(np.ma.array([[-1, 3]]), [[2**64 - 1, 3]])["mrr"] == 0.5


def test_nothing_found():
    assert set(ranking_metrics(np.ma.masked_all((1, 2), object), [["a"]]).values()) == {0}


@pytest.mark.parametrize(
    ("found", "relevant", "error", "message"),
    [
        (FOUND, RELEVANT[:3], ValueError, "3 bags, but found has 4 queries"),
        (FOUND, [[], None, [-1], []], ValueError, "no query has a relevant item"),
        ([[1]], [["a"]], TypeError, "found holds integers, but relevant holds text"),
        ([["a"]], [[1]], TypeError, "found holds text, but relevant holds integers"),
        ([[0.5]], [[1]], ValueError, r"found\[0, 0\] is 0.5"),
        ([["a", None]], [["a"]], ValueError, "mask the places"),
        (3, [[1]], ValueError, "found must have shape"),
        ([[1]], [[1, None]], ValueError, "relevant, sample 0: the list holds a null"),
        ([[1]], {0: [1]}, TypeError, "relevant must be a list"),
        ([1], {0: [1]}, TypeError, "relevant must be a list"),
        ([[1], [2]], {1, 2}, TypeError, "not a set"),
        ([[1]], ek.Batch.from_lists({"a": [1], "b": [1]}), ValueError, "one key, not 2"),
    ],
)
def test_bad_arguments(found, relevant, error, message):
    with pytest.raises(error, match=message):
        ranking_metrics(found, relevant)
