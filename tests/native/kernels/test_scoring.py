"""`top_k` and `score`, against a float64 search of the unpacked table."""

import signal
import threading
import tracemalloc

import numpy as np
import pytest
import reference
from hard_searches import METRICS, same_bits
from reference import BITS, FLOATS, FORMATS
from test_memory_safety import fenced

import embedkit as ek


def exact_scores(table, queries, metric="dot"):
    """Every query's score for every row, and how far float32 rounding may move it."""
    rows, queries = reference.decode(table.data, table.format), np.asarray(queries, np.float64)
    if metric == "l2":
        distances = np.array([np.square(rows - query).sum(axis=1) for query in queries])
        return -distances, 1e-6 * distances
    if metric == "cosine":
        lengths = [np.linalg.norm(matrix, axis=1, keepdims=True) for matrix in (rows, queries)]
        rows, queries = rows / np.where(lengths[0], lengths[0], 1), queries / np.where(lengths[1], lengths[1], 1)
    return queries @ rows.T, 1e-6 * np.abs(queries) @ np.abs(rows).T


def assert_best(table, queries, k, metric="dot", exclude=None, allow=None, threads=None):
    found = ek.top_k(table, queries, k, metric=metric, exclude=exclude, allow=allow, threads=threads)
    assert [(array.shape, array.dtype) for array in found] == [((len(queries), k), kind) for kind in ("i8", "f4")]
    for query, (rows, scores, exact, slack) in enumerate(
        zip(*found, *exact_scores(table, queries, metric), strict=True)
    ):
        eligible = np.ones(table.rows, bool) if allow is None else allow.copy()
        eligible[[] if exclude is None else exclude[query]] = False
        count = min(k, eligible.sum())
        assert (rows[count:] == -1).all() and (scores[count:] == -np.inf).all()
        rows, scores = rows[:count], scores[:count]
        assert (rows >= 0).all() and eligible[rows].all() and len(set(rows)) == count
        assert (np.abs(scores - exact[rows]) <= slack[rows]).all()
        assert np.lexsort((rows, -scores)).tolist() == list(range(count))
        eligible[rows] = False
        assert ((exact - slack)[eligible] <= scores.min(initial=np.inf)).all()
    return found


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("metric", METRICS)
def test_top_k_at_any_width(rng, format, metric):
    for dim in [1, 3, 8, 15, 16, 20, 32, 37, 64, 100, 130, 300, 1030]:
        table = reference.table(rng, rng.choice([1, 5, 64, 67, 333]), dim, format)
        for count, k in [(1, 10), (7, rng.choice([1, 2, 5, 400]))]:
            assert_best(table, rng.standard_normal((count, table.dim), np.float32), k, metric)


@pytest.mark.parametrize("format", FORMATS)
def test_score_at_any_width(rng, format):
    for dim in [1, 7, 16, 20, 64, 100, 300]:
        table = reference.table(rng, 50, dim, format)
        lengths = [0, 1, 3, 0, 0, 65, 700, 2, 0]
        ids, offsets = reference.bags(rng, table.rows, lengths)
        queries = rng.standard_normal((len(lengths), table.dim), np.float32)
        exact, slack = (values[np.repeat(range(len(lengths)), lengths), ids] for values in exact_scores(table, queries))
        kind = np.int32 if dim % 2 else np.uint64
        assert (np.abs(ek.score(table, queries, ids.astype(kind), offsets.astype(kind)) - exact) <= slack).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dim", [20, 64, 100])
def test_a_score_depends_only_on_its_row_and_query(rng, format, dim):
    table = reference.table(rng, 6000, dim, format)
    queries = rng.standard_normal((141, dim), np.float32)
    for metric in METRICS[::-1]:
        rows, scores = ek.top_k(table, queries, 30, metric=metric, threads=1)
        for count, threads in [(1, 1), (1, 2), (2, 3), (9, 2), (141, 2), (141, 7)]:
            found = ek.top_k(table, queries[-count:], 30, metric=metric, threads=threads)
            assert same_bits(found, (rows[-count:], scores[-count:]))
    for threads in (1, 2, 5):
        assert ek.score(table, queries, rows, None, threads=threads).tobytes() == scores.tobytes()
    assert same_bits(ek.top_k(table.astype("float32"), queries, 30), (rows, scores))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [1, 3, 70])
def test_ties_go_to_the_lower_row(threads, count):
    values = np.zeros((50_000, 4), np.float32)
    values[::2], values[[7, 30_000, 49_999]] = -0.0, 1
    rows, scores = ek.top_k(values, np.ones((count, 4)), 6, threads=threads)
    assert rows.tolist() == [[7, 30_000, 49_999, 0, 1, 2]] * count
    assert scores.tolist() == [[4, 4, 4, 0, 0, 0]] * count


@pytest.mark.parametrize(("rows", "count"), [(70_000, 1), (40_000, 130)])
def test_large_searches(rng, rows, count):
    table = reference.table(rng, rows, 128, "int4")
    queries = rng.standard_normal((count, 128), np.float32)
    found = assert_best(table, queries[:2], 50, threads=2)
    assert same_bits([array[:2] for array in ek.top_k(table, queries, 50, threads=1)], found)
    assert ek.score(table, queries[:2], found[0], None).tobytes() == found[1].tobytes()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99, None])
@pytest.mark.parametrize("count", [1, 5, 40])
def test_exclude_and_allow(rng, metric, share, count):
    table = reference.table(rng, 3000, 40, "int8")
    queries = rng.standard_normal((count, 40), np.float32)
    allow = None if share is None else rng.random(table.rows) < share
    best = ek.top_k(table, queries, 60, metric=metric, allow=allow)[0]
    exclude = [rng.choice(np.abs(rows), 20 * ((i + 1) % 3)).tolist() for i, rows in enumerate(best)]
    found = assert_best(table, queries, 40, metric, exclude, allow, threads=2)
    batch = ek.Batch.from_lists({"other": exclude[::-1], "seen": exclude})["seen"]
    assert same_bits(ek.top_k(table, queries, 40, metric=metric, exclude=batch, allow=allow), found)


@pytest.mark.parametrize("exclude", [[4, 2], [[4, 2]], np.array([4, 2]), ek.Batch.from_lists({"k": [[2, 4]]})])
def test_one_query_gives_flat_results(exclude):
    rows, scores = ek.top_k(reference.T, [1, 0, 0, 0], 4, exclude=exclude)
    assert (rows.tolist(), scores.tolist()) == ([3, 1, 0, -1], [4, 2, 1, -np.inf])
    assert ek.top_k(reference.T, [1, 0, 0, 0], 1, exclude=[])[0].tolist() == [4]
    assert ek.score(reference.T, [1, 0, 0, 0], [4, 0], [0, 2]).tolist() == [5, 1]


def test_nothing_to_search():
    for values in (np.zeros((0, 4), np.float32), np.zeros((0, 4))):
        rows, scores = ek.top_k(values, np.ones((2, 4)), 1, allow=[], exclude=[[], []])
        assert (rows.tolist(), scores.tolist()) == ([[-1]] * 2, [[-np.inf]] * 2)
        assert ek.score(values, np.ones((2, 4)), [], [0, 0, 0]).shape == (0,)
    assert ek.top_k(reference.T, np.ones((0, 4)), 3, metric="cosine", exclude=[])[0].shape == (0, 3)
    assert ek.score(reference.T, np.ones((0, 4)), [], [0]).shape == (0,)


@pytest.mark.parametrize("format", FLOATS)
@pytest.mark.parametrize("count", [1, 5])
def test_rows_that_are_not_finite(format, count):
    values = np.array([[np.nan, 9, 9], [-np.inf, 0, 0], [1, 0, 0], [np.inf, 0, 0], [0, 0, np.inf], [0, 0, 0]])
    values, queries = values.astype(FLOATS[format]), np.tile([1, 0, 0], (count, 1))
    rows, scores = ek.top_k(values, queries, 5)
    assert (rows[-1].tolist(), scores[-1].tolist()) == ([3, 2, 5, 1, -1], [np.inf, 1, 0, -np.inf, -np.inf])
    assert ek.top_k(values, queries, 3, metric="cosine")[0][-1].tolist() == [2, 5, -1]
    np.testing.assert_array_equal(ek.score(values, [1, 0, 0], [[0, 1, 2]], None), [[np.nan, -np.inf, 1]])


@pytest.mark.parametrize("count", [1, 5])
def test_a_sum_that_overflows_on_its_way(count):
    values = np.float32([[1, 0, 0], [2.0**100, -(2.0**100), 3], [-(2.0**98), 2.0**97, 2.0**127]])
    queries = np.tile([2.0**30, 2.0**30, 1], (count, 1))
    assert ek.top_k(values, queries, 3)[1][-1].tolist() == [2**30, 3, 0]
    assert ek.score(values, queries[0], [1, 2], [0, 2]).tolist() == [3, 0]


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("count", [1, 6])
def test_cosines_of_any_magnitude(rng, format, count):
    sizes = np.array([0, 1e-42, 1e-30, 1e-22, 1e-19, 1e-12, 1, 1e18, 1e20, 1e38])
    table = ek.Table("t", rng.uniform(-1, 1, (100, 40)) * rng.choice(sizes, (100, 1))).astype(format)
    for size in [*sizes, 1e-70]:
        _, scores = assert_best(table, rng.uniform(-1, 1, (count, 40)) * size, 100, "cosine")
        assert scores.any() == bool(size)


@pytest.mark.parametrize("format", BITS)
def test_a_bias_that_cancels_its_codes(rng, format):
    """The query misses the one far column, so the score is tiny beside the bias."""
    values = np.zeros((40, 64))
    values[:, 0] = -rng.integers(1, 9, 40) * 15 * 255 / 4
    values[:, 1:] = rng.integers(0, 2, (40, 63)) * (rng.random((40, 63)) < 0.05) * values[:, :1] / 3
    queries = rng.standard_normal((5, 64), np.float32)
    queries[:, 0] = 0
    for count in (1, 5):
        assert_best(ek.Table("t", values).astype(format), queries[:count], 40)


def test_arrays_that_kernels_cannot_read_in_place(rng):
    values = rng.standard_normal((40_000, 64), np.float32)
    queries, ids = rng.standard_normal((3, 64)), rng.integers(0, len(values), (3, 9))
    options = {"allow": (rng.random(2 * len(values)) < 0.7)[::2], "exclude": ek.top_k(values, queries, 5)[0]}
    expected = ek.top_k(values, queries, 20, **options)
    for odd in (values.astype(np.float64), np.asfortranarray(values), np.hstack([values, values])[:, 64:]):
        for threads in (1, 2):
            assert same_bits(ek.top_k(odd, np.asfortranarray(queries), 20, threads=threads, **options), expected)
        np.testing.assert_array_equal(ek.score(odd, queries, ids, None), ek.score(values, queries, ids, None))
    wide = values.astype(np.float64)
    wide[39_000, 3] = 1e300
    for call in (lambda: ek.top_k(wide, queries, 1), lambda: ek.score(wide, queries[0], [39_000], [0, 1])):
        with pytest.raises(ValueError, match="row 39000 ranges"):
            call()


def test_arrays_do_not_grow_with_rows_times_queries(rng):
    table, queries = reference.table(rng, 20_000, 16, "int4"), rng.standard_normal((200, 16), np.float32)
    tracemalloc.start()
    ek.top_k(table, queries, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("at_end", [True, False])
def test_scoring_beside_an_unreadable_page(rng, format, at_end):
    for dim in sorted({reference.fit_width(dim, format) for dim in [*range(1, 36), 48, 63, 64, 66, 100, 130]}):
        table = reference.table(rng, rng.choice([1, 2, 9, 64, 67]), dim, format)
        guarded = ek.Table("t", fenced(table.data, at_end), format)
        queries, allow = rng.standard_normal((5, dim), np.float32), np.arange(table.rows) != 1
        for count, metric, flags in [(1, "dot", None), (1, "dot", allow), (5, "dot", None), (5, "cosine", allow)]:
            expected = ek.top_k(table, queries[:count], 4, metric=metric, allow=flags)
            flags = None if flags is None else fenced(flags, at_end)
            assert same_bits(
                ek.top_k(guarded, fenced(queries[:count], at_end), 4, metric=metric, allow=flags), expected
            )
        ids, offsets = reference.bags(rng, table.rows, rng.choice([1, 3, 30, 600], 5))
        ids[:2] = ids[-2:] = 0, table.rows - 1
        arrays = queries, ids.astype([np.int32, np.int64][dim % 3 % 2]), offsets
        expected = ek.score(table, *arrays)
        out = fenced(0 * expected, at_end)
        assert ek.score(guarded, *(fenced(array, at_end) for array in arrays), out=out) is out
        np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"queries": [[0, 1, 2, 3], [0, np.nan, 0, 0]]}, ValueError, r"queries\[1, 1\] is nan"),
        ({"queries": [1e39, 0, 0, 0], "metric": "cosine"}, ValueError, r"queries\[0\] is inf as float32"),
        ({"queries": np.ones((2, 5))}, ValueError, r"shape \(queries, 4\) or \(4,\).*not \(2, 5\)"),
        ({"queries": np.ones((1, 2, 4))}, ValueError, "queries must have shape"),
        ({"queries": list("abcd")}, TypeError, "queries must be numbers"),
        ({"k": 0}, ValueError, "k must be from 1"),
        ({"k": 2.0}, TypeError, "k must be an integer"),
        ({"metric": "l1"}, ValueError, "metric must be one of 'dot', 'cosine', 'l2'"),
        ({"threads": 0}, ValueError, "threads must be"),
        ({"exclude": [[1]]}, ValueError, "exclude has 1 bags, but there are 2 queries"),
        ({"exclude": [[[1]], [2]]}, ValueError, "a bag must be a flat list"),
        ({"exclude": [[], [0, 5]]}, IndexError, "exclude, sample 1: id 5 is outside the table, which has 5 rows"),
        ({"exclude": [[-2], []]}, IndexError, "sample 0: id -2"),
        ({"exclude": ek.Batch.from_lists({"a": [[], []], "b": [[], []]})}, ValueError, "one key, not 2"),
        ({"allow": [True] * 4}, ValueError, "allow must be 5 booleans"),
        ({"allow": [0, 1, 2, 3, 4]}, ValueError, "allow must be 5 booleans"),
        ({"table": np.broadcast_to(np.ones(4, np.float32), (2**32 + 1, 4))}, ValueError, "at most 4294967296 rows"),
    ],
)
def test_top_k_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        ek.top_k(**{"table": reference.T, "queries": np.ones((2, 4)), "k": 2} | changes)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ids": [0, 1, 5]}, IndexError, "sample 1: id 5 is outside the table"),
        ({"ids": [-1, 1, 2], "table": reference.T.astype(np.float64)}, IndexError, "sample 0: id -1"),
        ({"offsets": [0, 3]}, ValueError, "1 bags, but 2 queries"),
        ({"offsets": [0, 4, 3]}, ValueError, r"offsets\[2\] is 3"),
        ({"queries": np.full((2, 4), np.inf)}, ValueError, "queries must be finite"),
        ({"queries": np.ones((2, 3))}, ValueError, "queries must have shape"),
        ({"out": np.empty(3)}, TypeError, "dtype float32"),
        ({"out": np.empty(4, np.float32)}, ValueError, "out must have shape"),
        ({"ids": [[0], [1]], "offsets": None, "out": np.empty((2, 2), np.float32)[:, :1]}, ValueError, "contiguous"),
    ],
)
def test_score_refuses(changes, error, message):
    with pytest.raises(error, match=message):
        ek.score(**{"table": reference.T, "queries": np.ones((2, 4)), "ids": [0, 1, 2], "offsets": [0, 1, 3]} | changes)


@pytest.mark.parametrize("count", [1, 64])
def test_ctrl_c_ends_a_long_search(count):
    """The whole search would take minutes."""
    endless = np.broadcast_to(np.ones(1024, np.float32), (2**32, 1024))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            ek.top_k(endless, np.ones((count, 1024)), 3, threads=2)
    finally:
        signal.signal(signal.SIGINT, previous)
