"""Numbers near a bucket's edge, and bucketized numbers in a cross."""

import itertools
import math
import pickle
import tracemalloc

import hashing
import ml_dtypes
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
    ("edges", "column"),
    [
        ([0.7], np.float32([0.7])),
        ([0.7], [[np.float32(0.7)]]),
        ([0.7], [np.float32([0.7]), np.float64([0.7])]),
        ([-0.1], pa.array([[-0.1]], pa.list_(pa.float32()))),
        ([1e11], np.float32([1e11])),
        ([0.1], np.float16([0.1])),
        ([0.7], np.array([0.7], ml_dtypes.bfloat16)),
        (np.float32([0.1]), [0.1]),
        (Bucketize.fit(np.float32([0, 0.1]), 2).edges, [0.1]),
    ],
)
def test_a_number_reaches_its_edge_in_every_type(edges, column):
    batch = ek.Batch.from_lists({"k": column}, numbers="k")
    crossed = engine_of(Cross(1000, edges={"k": edges}), ("k",))
    for request in {"k": column}, pickle.loads(pickle.dumps(batch)).take([0]), ek.Batch.concat([batch, batch]):
        assert set(engine_of(Bucketize(edges)).prepare(request).ids) == {1}
        assert set(crossed.prepare(request).ids) == set(crossed.prepare({"k": [1e12]}).ids)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_numbers_are_compared_in_their_columns_type(dtype, rng):
    edges = np.sort(rng.normal(size=200))
    column = np.concatenate([edges, np.nextafter(edges, -9), rng.normal(size=500)]).astype(dtype)
    expected = np.searchsorted(edges.astype(dtype).astype(float), column.astype(float), "right")
    assert engine_of(Bucketize(edges)).prepare({"k": column}).ids.tolist() == expected.tolist()


def test_float64_is_compared_exactly_and_zero_stays_below_a_tiny_edge():
    edges = [0.7, 1000.1, 2049, 2**30, 1_704_067_201]
    values = [float(np.float32(0.7)), 1000.0, 2048.0, 1.0737418e9, 1_704_067_200.0, math.nan]
    assert engine_of(Bucketize(edges)).prepare({"k": values}).ids.tolist() == [0, 1, 2, 3, 4]
    assert engine_of(Bucketize([1e-60, 1e60])).prepare({"k": np.float32([0, 1, np.inf])}).ids.tolist() == [0, 1, 2]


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
    assert Cross(5, edges={}).state().options == {"buckets": 5}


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
