"""Remap.fit and Bucketize.fit."""

import math
from collections import Counter

import hashing
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import embedkit as ek
from embedkit.processors import Bucketize, Remap

COLUMNS = [list, pd.Series, pl.Series, pa.array, lambda values: pa.chunked_array([pa.array(values)]).slice(0)]


def known(remap):
    return remap.ids_of(np.flatnonzero(remap.row_mask())).tolist()


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("spell", [int, lambda id: "é" * (id % 4) + str(id)])
@pytest.mark.parametrize("in_lists", [False, True])
def test_remap_fit_orders_by_count_then_first_appearance(rng, column, spell, in_lists):
    bags = [[spell(int(id)) for id in rng.integers(-20, 20, rng.integers(4) if in_lists else 1)] for _ in range(80)]
    counts = Counter(id for bag in bags for id in bag).most_common()
    values = column([*(bag if in_lists else bag[0] for bag in bags), None])
    for min_count, max_size in [(1, None), (3, None), (2, 5), (3, 1000)]:
        expected = [id for id, count in counts if count >= min_count][:max_size]
        remap = Remap.fit(values, min_count=min_count, max_size=max_size)
        assert known(remap) == expected and remap.table_rows == len(expected)


def test_remap_fit_keeps_the_kind_of_its_values():
    assert known(Remap.fit(np.array([[1, 2**64 - 1], [2**64 - 1, 0]], np.uint64))) == [2**64 - 1, 1, 0]
    assert known(Remap.fit(np.array([9, 0, -4, 0, -4], np.int32)[::2])) == [-4, 9]
    assert known(Remap.fit([b"\xff", b"", b""])) == [b"", b"\xff"]
    assert known(Remap.fit(pa.array([["a", None], ["b", "b"]]))) == ["b", "a"]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_rows_for_unknown_ids_follow_the_known_ones(count):
    remap = Remap.fit([7, 8, 8, 9], max_size=2, unknown_rows=count)
    assert remap.table_rows == 2 + count
    assert set(remap(ek.Batch.from_lists({"k": list(range(9, 99))})).ids.tolist()) == set(range(2, 2 + count))


def test_fit_refuses_two_strings_with_one_hash():
    first, second = hashing.collision()
    with pytest.raises(ValueError, match=f"{first}.*same hash"):
        Remap.fit([first, "a", first, second])


@pytest.mark.parametrize("values", [[], [None, []], [math.nan], np.empty(0), pa.array([None], pa.string())])
def test_nothing_to_fit(values):
    for fit in Remap.fit, lambda values: Bucketize.fit(values, 2):
        with pytest.raises(ValueError, match="nothing to fit"):
            fit(values)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: Remap.fit([1, 1, 2], min_count=3), "min_count is 3, but no value's count is over 2"),
        (lambda: Remap.fit([1], max_size=0), "max_size must be from 1"),
        (lambda: Remap.fit([1], unknown_rows=-1), "unknown_rows must be from 0"),
        (lambda: Remap.fit([1.5]), "values.*1.5"),
        (lambda: Remap.fit("tea"), "values must be a list"),
        (lambda: Bucketize.fit([1], 0), "buckets must be from 1"),
        (lambda: Bucketize.fit(["1"], 2), "holds text"),
    ],
)
def test_bad_arguments(fit, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit()


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("buckets", [1, 2, 7, 70])
def test_bucketize_fit_fills_its_buckets_equally(rng, column, buckets):
    values = rng.lognormal(size=70)
    for given in [*values.tolist(), math.nan, None], [*values.reshape(-1, 2).tolist(), [], None, [math.nan]]:
        edges = Bucketize.fit(column(given), buckets).edges
        assert np.bincount(np.searchsorted(edges, values, side="right")).tolist() == [70 // buckets] * buckets
        assert not edges.flags.writeable


@pytest.mark.parametrize(
    ("values", "buckets", "edges"),
    [
        ([5] * 9, 4, []),
        ([0] * 98 + [1, 2], 4, [1]),
        ([0] + [1] * 99, 4, [1]),
        ([3, 1, 2], 10**15, [2, 3]),
        ([-math.inf, 0.0, math.inf], 3, [0, math.inf]),
        ([2**60, 2**60 + 1], 2, [2**60 + 1]),
        ([1, 2**64 - 1], 2, [2**64 - 1]),
        (np.array(["1970-01-01", "1970-01-02"], "datetime64[D]"), 2, [86_400]),
    ],
)
def test_edges_never_repeat_and_leave_no_bucket_empty(values, buckets, edges):
    fitted = Bucketize.fit(values, buckets)
    assert fitted.edges.tolist() == edges and fitted.table_rows == len(edges) + 1
