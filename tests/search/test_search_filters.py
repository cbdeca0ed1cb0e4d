"""The forms that `exclude` and `allow` may take."""

import numpy as np
import pytest

import embedkit as ek

VALUES = np.arange(6, dtype=np.float32)[:, None]
QUERIES = np.ones((2, 1))
BAGS = [[5, 3], [4]]
MASK = np.array([[0, 0, 0, 1, 0, 1], [0, 0, 0, 0, 1, 0]], bool)
BEST = [[4, 2, 1], [5, 3, 2]]


def best(queries=QUERIES, **filters):
    return ek.top_k(VALUES, queries, 3, **filters)[0].tolist()


@pytest.mark.parametrize(
    "exclude",
    [
        BAGS,
        MASK,
        MASK.tolist(),
        list(MASK),
        np.asfortranarray(MASK),
        [{5, 3}, frozenset([4])],
        ({5: 0, 3: 0}.keys(), [4]),
        np.array([{5, 3}, {4}]),
        np.array([[5, 3, -1], [4, -1, -1]]),
        [[-1, 5, 3], [4]],
        ek.Batch.from_lists({"seen": [[5, -1, 3], [4, -1]]}),
    ],
)
def test_forms_of_exclude(exclude):
    assert best(exclude=exclude) == BEST


@pytest.mark.parametrize("exclude", [{5, 3}, [{5, 3}], MASK[0], MASK[:1], MASK[0].tolist(), np.array([5, 3, -1])])
def test_forms_of_exclude_for_one_query(exclude):
    assert best([1], exclude=exclude) == BEST[0]


def test_a_flat_list_is_one_row_for_each_query_and_a_flat_mask_is_for_all():
    assert best(exclude=[5, 4]) == [[4, 3, 2], [5, 3, 2]]
    assert best(exclude=MASK[0]) == [BEST[0]] * 2
    assert best([1], exclude=set()) == [5, 4, 3]


def test_an_earlier_result_gives_the_next_page():
    page = ek.top_k(VALUES, QUERIES, 5, allow=MASK)[0]
    assert page.tolist() == [[5, 3, -1, -1, -1], [4, -1, -1, -1, -1]]
    assert best(exclude=page) == BEST


@pytest.mark.parametrize("kind", ["csr_matrix", "csr_array", "csc_matrix", "coo_array", "lil_matrix", "dok_array"])
def test_a_sparse_matrix(kind):
    sparse = pytest.importorskip("scipy.sparse")
    ratings = sparse.coo_matrix(([4.5, -1, 2, 0], ([0, 0, 1, 1], [5, 3, 4, 5])), shape=(2, 6))  # with a stored zero
    assert best(exclude=getattr(sparse, kind)(ratings)) == BEST
    assert best([1], exclude=getattr(sparse, kind)(MASK[:1])) == BEST[0]
    with pytest.raises(ValueError, match=r"must have shape \(2, 6\).*not \(6, 2\)"):
        best(exclude=getattr(sparse, kind)(ratings.T))


@pytest.mark.parametrize("count", [1, 3, 70])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_allow_for_each_query(rng, count, dtype):
    values, queries = rng.standard_normal((20_000, 64)).astype(dtype), rng.standard_normal((count, 64))
    allow = rng.random((count, len(values))) < rng.choice([0.0002, 0.5], (count, 1))
    banned = rng.random(len(values)) < 0.3
    rows, scores = ek.top_k(values, queries, 8, allow=allow, exclude=banned, threads=2)
    for i in {0, count // 2, count - 1}:
        kept = np.flatnonzero(allow[i] & ~banned)
        places, expected = ek.top_k(values[kept], queries[i], 8)
        assert rows[i].tolist() == np.append(kept, -1)[places].tolist()
        assert scores[i].tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("filters", "error", "message"),
    [
        ({"exclude": ek.Batch.from_lists({"seen": [["Heat"], []]})}, TypeError, "holds text.*Engine.top_k"),
        ({"exclude": [["Heat"], {"Up"}]}, TypeError, "holds text.*Engine.top_k"),
        ({"exclude": ek.Batch.from_lists({"a": [[0.5], []]}, numbers=["a"])}, TypeError, "holds numbers"),
        ({"exclude": {1, 2}}, TypeError, "a set for each query"),
        ({"exclude": MASK.T}, ValueError, r"exclude must be 6 booleans.*shape \(6, 2\)"),
        ({"exclude": np.array([[2**64 - 1]] * 2, np.uint64)}, IndexError, "id 18446744073709551615 is outside"),
        ({"allow": MASK[:1]}, ValueError, r"or 2 such rows.*shape \(1, 6\)"),
        ({"allow": MASK.astype(int)}, ValueError, "allow must be 6 booleans"),
    ],
)
def test_filters_that_are_refused(filters, error, message):
    with pytest.raises(error, match=message):
        best(**filters)
