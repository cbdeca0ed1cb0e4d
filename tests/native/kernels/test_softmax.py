"""The softmax loss against a float64 reference."""

import tracemalloc

import numpy as np
import pytest
from test_memory_safety import fenced

from embedkit.training.losses import softmax_loss


def reference(queries, items, ids=None, log_q=0.0, temperature=1.0, query_ids=None, weights=None):
    queries, items = np.asarray(queries, np.float64), np.asarray(items, np.float64)
    logits = queries @ items.T / temperature - log_q
    positive = np.eye(*logits.shape, dtype=bool)
    if ids is not None:
        logits[(ids[: len(queries), None] == ids) & ~positive] = -np.inf
    if query_ids is not None:
        items_ids = np.arange(len(items)) if ids is None else ids
        for query, own in enumerate(query_ids):
            logits[query, np.isin(items_ids, items_ids[: len(queries)][query_ids == own]) & ~positive[query]] = -np.inf
    weights = np.ones((len(queries), 1)) if weights is None else weights[:, None]
    logits -= logits.max(axis=1, keepdims=True)
    totals = np.exp(logits).sum(axis=1, keepdims=True)
    slopes = weights * (np.exp(logits) / totals - positive) / temperature
    return weights[:, 0] @ (np.log(totals[:, 0]) - logits[positive]), slopes @ items, slopes.T @ queries


def assert_matches(queries, items, tolerance=2e-5, **options):
    loss, *grads = softmax_loss(queries, items, **options)
    expected_loss, *expected_grads = reference(queries, items, **options)
    assert type(loss) is float
    assert loss == pytest.approx(expected_loss, rel=tolerance)
    for grad, expected in zip(grads, expected_grads, strict=True):
        assert (grad.dtype, grad.shape) == (np.float32, expected.shape)
        np.testing.assert_allclose(grad, expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def vectors(seed, query_count, item_count, dim):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal((count, dim), np.float32) for count in (query_count, item_count))


def bits(result):
    return result[0], result[1].tobytes(), result[2].tobytes()


@pytest.mark.parametrize("dim", [0, 1, 7, 16, 33, 64, 120])
@pytest.mark.parametrize(("query_count", "item_count"), [(1, 1), (1, 9), (17, 23), (64, 96), (65, 97), (150, 203)])
def test_every_shape(query_count, item_count, dim):
    queries, items = vectors(dim, query_count, item_count, dim)
    rng = np.random.default_rng(item_count)
    assert_matches(queries, items, temperature=3.0)
    ids, log_q = rng.integers(-20, 20, item_count), rng.normal(-5, 2, item_count).astype(np.float32)
    assert_matches(queries, items, ids=ids, log_q=log_q, temperature=2.0)


@pytest.mark.parametrize("at_end", [True, False])
def test_arrays_beside_an_unreadable_page(at_end):
    for dim in (1, 9, 16, 70):
        queries, items = (fenced(values, at_end) for values in vectors(0, 5, 7, dim))
        ids, log_q = fenced(np.arange(7, dtype=np.int32) % 4, at_end), fenced(np.arange(7, dtype=np.float32), at_end)
        assert_matches(queries, items, ids=ids, log_q=log_q, temperature=4.0)


def test_no_queries():
    loss, to_queries, to_items = softmax_loss(np.empty((0, 3)), np.ones((2, 3)))
    assert (loss, to_queries.shape, to_items.tolist()) == (0, (0, 3), [[0, 0, 0]] * 2)


def test_the_same_bits_at_any_thread_count():
    for shape in [(300, 310, 40), (330, 2500, 5), (20, 5000, 24)]:
        queries, items = vectors(0, *shape)
        ids = np.arange(len(items)) % 200
        assert len({bits(softmax_loss(queries, items, ids=ids, threads=count)) for count in (1, 2, 3, 7)}) == 1


def test_any_layout_and_type_gives_the_same_bits():
    both = np.random.default_rng(0).integers(-4, 5, (30, 40)).astype(np.float32) / 4
    queries, items = np.hsplit(both, 2)
    expected = bits(softmax_loss(queries.copy(), items.copy()))
    changes = [np.asarray, np.asfortranarray, np.float16, np.float64, np.ndarray.tolist]
    changes += [lambda x: x.astype(">f4"), lambda x: x[::-1].copy()[::-1]]
    for change in changes:
        assert bits(softmax_loss(change(queries), change(items))) == expected


def test_ids_of_any_kind():
    queries, items = vectors(0, 5, 6, 4)
    ids = np.array([0, 1, 0, 2, 1, 2])
    expected = bits(softmax_loss(queries, items, ids=ids))
    texts = [["a", "é", ""][i] for i in ids]
    integers = [ids.tolist(), ids.astype(np.int8), ids << 40, ~ids.astype(np.uint64), ids.astype(object)]
    for given in [*integers, texts, np.array(texts), np.array(texts, object), [text.encode() for text in texts]]:
        assert bits(softmax_loss(queries, items, ids=given)) == expected


def test_a_query_without_negatives_has_no_loss():
    loss, to_queries, to_items = softmax_loss(*vectors(0, 3, 4, 5), ids=[7] * 4)
    assert (loss, to_queries.any(), to_items.any()) == (0, False, False)


def test_a_loss_near_zero_keeps_its_precision():
    for margin in np.linspace(0, 49, 200, dtype=np.float32).tolist():
        loss, to_queries, _ = softmax_loss([[1]], [[margin], [0]])
        assert loss == pytest.approx(np.log1p(np.exp(-margin)), rel=5e-7, abs=0)
        assert to_queries[0, 0] == pytest.approx(-margin / (1 + np.exp(margin)), rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("query_scale", "item_scale", "temperature"),
    [(30, 30, 1), (1e18, 1e18, 1), (1, 1, 1e-30), (1e-30, 1e-30, 1e-60), (1e30, 1e30, 1e60), (1e-25, 1e-25, 1)],
)
def test_extreme_scales(query_scale, item_scale, temperature):
    queries, items = vectors(1, 70, 100, 8)
    queries, items = queries * np.float32(query_scale), items * np.float32(item_scale)
    assert_matches(queries, items, tolerance=2e-4, temperature=temperature)


def test_logits_at_both_ends_of_float32():
    assert_matches([[1.0]], [[0.0], [0.0]], log_q=np.float32([3e38, -3e38]))


@pytest.mark.parametrize(
    ("queries", "items", "temperature"),
    [
        ([[1e20, 1e20]], [[1e20, -1e20], [0, 0]], 1),  # a logit
        ([[1]], [[1], [2]], 1e-320),
        ([[0]], [[1e30], [0]], 1e-20),  # the query's gradient
        ([[3e38]] * 3, [[0], [0], [0], [1e-30]], 1),  # the last item's gradient
    ],
)
def test_overflow_is_an_error(queries, items, temperature):
    with pytest.raises(ValueError, match="too large for float32"):
        softmax_loss(queries, items, temperature=temperature)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("threads", [1, 2])
def test_values_that_are_not_finite_are_named(bad, threads):
    for name, place in [("queries", (199, 2)), ("items", (0, 8)), ("items", (599, 0)), ("log_q", (599,))]:
        arrays = {"queries": np.zeros((200, 9)), "items": np.zeros((600, 9)), "log_q": np.zeros(600)}
        arrays[name][place] = bad
        with pytest.raises(ValueError, match=rf"{name}\[{', '.join(map(str, place))}\] is {bad}"):
            softmax_loss(**arrays, ids=np.zeros(600, int), threads=threads)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"queries": [1, 2]}, ValueError, "queries must be 2-D"),
        ({"queries": [[1]]}, ValueError, "queries have width 1, but items have width 2"),
        ({"queries": np.ones((3, 2))}, ValueError, "3 queries, but only 2 items"),
        ({"items": np.broadcast_to(np.float32([1, 2]), (2**30 + 1, 2))}, ValueError, "at most 1,073,741,824"),
        ({"items": [["a", "b"]]}, TypeError, "items must be numbers"),
        ({"ids": [1]}, ValueError, "ids must have one value for each of the 2 items"),
        ({"ids": ["1", 1]}, TypeError, r"ids\[1\] is 1, which is not valid text"),
        ({"ids": [1, 0.5]}, ValueError, r"ids\[1\] is 0.5"),
        ({"log_q": [[0, 0]]}, ValueError, "log_q must have one value"),
        *[({"temperature": value}, ValueError, "must be positive and finite") for value in (0, -1, np.nan, np.inf)],
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        softmax_loss(**{"queries": [[1, 2]], "items": [[1, 2], [3, 4]], **changes})


def test_memory_is_not_queries_times_items():
    queries, items = vectors(0, 1500, 1500, 1)
    tracemalloc.start()
    softmax_loss(queries, items, threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * 1500 * 4 / 5


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize(
    ("query_count", "item_count", "users"), [(2, 3, 1), (70, 70, 9), (200, 260, 150), (130, 140, 1)]
)
def test_a_querys_other_positives_are_no_negatives(query_count, item_count, users, with_ids, rng):
    queries, items = vectors(1, query_count, item_count, 20)
    options = {
        "query_ids": rng.integers(users, size=query_count),
        "weights": rng.random(query_count) * (rng.random(query_count) < 0.9),
    }
    options |= {"ids": rng.integers(3 * item_count, size=item_count)} if with_ids else {}
    assert_matches(queries, items, **options)
    as_text = options | {"query_ids": [f"user {id}" for id in options["query_ids"]]}
    assert bits(softmax_loss(queries, items, **options, threads=1)) == bits(
        softmax_loss(queries, items, **as_text, threads=2)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_ids": [1]}, "query_ids must have one value for each of the 2 queries"),
        ({"weights": [1, 1, 1]}, "weights must have one value for each of the 2 queries"),
        ({"weights": [1, -1]}, r"weights\[1\] is -1"),
        ({"weights": [np.nan, 1]}, r"weights\[0\] is nan"),
    ],
)
def test_bad_query_ids_and_weights(options, message):
    with pytest.raises(ValueError, match=message):
        softmax_loss(np.ones((2, 4)), np.ones((3, 4)), **options)
