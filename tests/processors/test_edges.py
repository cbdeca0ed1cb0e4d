"""Numbers near a bucket's edge, and bucketized numbers in a cross."""

import itertools
import math
import pickle
import tracemalloc
import warnings

import hashing
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from reference import T, as_lists

import embedkit as ek
from embedkit.plugins.members import kinds_of_keys
from embedkit.processors import Bucketize, Cross

TABLE = ek.Table("t", np.zeros((1000, 1), np.float32))


def engine_of(processor, key="k"):
    return ek.Engine([ek.Feature("f", TABLE, key=key, processors=[processor])])


@pytest.mark.parametrize(
    ("edges", "column", "edge"),
    [
        ([0.5, 0.7], np.float32([0.2, 0.7]), 0.7),
        ([-0.1], pa.array([[-0.1]], pa.list_(pa.float32())), -0.1),
        ([5 / 6], np.float32([5 / 6]), 5 / 6),
        ([1e11], np.float32([1e11]), 1e11),
        ([0.1], np.float16([0.1]), 0.1),
        (np.float32([0.1]), [0.1], float(np.float32(0.1))),
    ],
)
def test_a_number_that_only_rounding_keeps_below_an_edge_warns(edges, column, edge):
    for engine in engine_of(Bucketize(edges)), engine_of(Cross(5, edges={"k": edges}), ("k",)):
        with pytest.warns(UserWarning, match=f"holds .* below the edge {edge!r}") as caught:
            engine.prepare({"k": column})
    lowered = Bucketize([float(str(caught[0].message).split()[-1])])
    with warnings.catch_warnings(action="error"):
        assert engine_of(lowered).prepare({"k": column}).ids[-1] == 1


def test_float32_and_float64_get_one_bucket_or_a_warning():
    for edge, edge_type in itertools.product(np.arange(-150, 150) / 100, [np.float32, np.float64]):
        processor = Bucketize(np.array([edge], edge_type))
        with warnings.catch_warnings(record=True, action="always") as caught:
            batch = ek.Batch.from_lists({"k": [float(edge), float(np.float32(edge))]}, numbers=["k"])
            wide, narrow = processor(batch).ids
        assert bool(caught) == (wide != narrow)


def test_ordinary_numbers_below_an_edge_do_not_warn():
    edges = [0.7, 1000.1, 2049, 2**30, 1_704_067_201]
    values = [0.6999999, 1000.0, 2048.0, 1.0737418e9, 1_704_067_200.0, math.nan]
    with warnings.catch_warnings(action="error"):
        assert engine_of(Bucketize(edges)).prepare({"k": values}).ids.tolist() == [0, 1, 2, 3, 4]


EDGES = [-math.inf, 5, 10.5, math.inf]
REQUEST = {"city": [["Oslo", "Rome"], ["Oslo"], ["Rome"], []], "price": [[4.5, 12.0], [math.nan], [5.0], [1.0]]}
BUCKETS = [[1, 3], [], [2], [1]]


@pytest.mark.parametrize("edges", [EDGES, np.array(EDGES), Bucketize(EDGES)])
def test_a_cross_with_edges_crosses_the_bucket_numbers(edges, tmp_path):
    samples = zip(REQUEST["city"], BUCKETS, strict=True)
    expected = [[hashing.of_cross(one) % 1000 for one in itertools.product(*bags)] for bags in samples]
    engine = engine_of(Cross(1000, edges={"price": edges}), ("city", "price"))
    ek.save(engine, tmp_path / "m")
    for each in engine, ek.load(tmp_path / "m"), pickle.loads(pickle.dumps(engine)):
        assert repr(each.features[0].processors[0]) == "Cross(buckets=1000, edges={'price': <4 values>})"
        for request in REQUEST, pl.DataFrame(REQUEST), pa.table(REQUEST):
            assert as_lists(each.prepare(request)) == expected
    assert as_lists(engine.prepare({"price": [5.0, None]}, shared={"city": ["Rome"]})) == [expected[2], []]
    assert as_lists(engine.prepare({"city": ["Rome", "Rome"]}, shared={"price": [5.0]})) == [expected[2]] * 2
    assert kinds_of_keys(engine.features) == {"price": "number"}


def test_integer_edges_of_a_cross_stay_exact_in_a_file(tmp_path):
    ek.save(engine_of(Cross(1000, edges={"k": [2**60 + 1]}), ("k",)), tmp_path / "m")
    rows = ek.load(tmp_path / "m").prepare({"k": [2**60, 2**60 + 1]}).ids.tolist()
    assert rows == [hashing.of_cross([bucket]) % 1000 for bucket in (0, 1)]


def test_only_a_cross_with_edges_needs_the_newer_file_format():
    assert Cross(5, edges={"k": [1]}).__model_format__ == 3
    assert not hasattr(Cross(5, edges={}), "__model_format__") and Cross(5, edges={}).state().options == {"buckets": 5}


class Doubling(Bucketize):
    def __call__(self, batch):
        return super().__call__(batch.replace(ids=batch.ids * 2))


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([5, 10], "edges must be a dict"),
        ({"price": [2, 1]}, "edges of 'price': edges must be sorted"),
        ({0: [1]}, "a key must be a string"),
        ({"price": Doubling([1])}, "its own __call__"),
        ({"price": [1], "cty": [1]}, r"edges for 'cty', but crosses \['city', 'price'\]"),
        ({"price": [1], "city": [1]}, "'city' holds text"),
    ],
)
def test_bad_edges_of_a_cross(edges, message):
    with pytest.raises((ValueError, TypeError), match=message):
        engine_of(Cross(5, edges=edges), ("city", "price")).lookup(REQUEST)


@pytest.mark.parametrize("edges", [None, {"seen": [3]}])
@pytest.mark.parametrize(("candidates", "message"), [([1] * 20_000, "200,000,000 combinations"), ([[]] * 10_000, None)])
@pytest.mark.parametrize("padding_id", [None, -1])
def test_a_cross_does_not_repeat_a_shared_bag(candidates, message, edges, padding_id):
    options = {"key": ("seen", "item"), "processors": [Cross(5, edges=edges)], "padding_id": padding_id}
    engine = ek.Engine([ek.Feature("f", ek.Table("t", T), **options)])
    batch, shared = ek.Batch.from_lists({"item": candidates}), ek.Batch.from_lists({"seen": [list(range(10_000))]})
    tracemalloc.start()
    try:
        if message:
            with pytest.raises(ValueError, match=message):
                engine.lookup(batch, shared=shared)
        else:
            assert not engine.lookup(batch, shared=shared).any()
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
