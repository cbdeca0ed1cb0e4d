"""The containers that a Remap's ids come in."""

import array
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import T

import embedkit as ek
from embedkit.processors import Bucketize, Cross, Hash, PositionWeighted, Remap, Truncate

TEXTS = ["a\0", "a", "\0", "", "é"]
COLUMNS = [
    list,
    tuple,
    lambda values: np.array(values, object),
    lambda values: dict.fromkeys(values).keys(),
    lambda values: pd.Series(values, dtype=object),
    lambda values: pd.Series(values, dtype="category"),
    pd.array,
    pl.Series,
    pa.array,
    lambda values: pa.array(values).dictionary_encode(),
    lambda values: pa.chunked_array([values[:2], values[2:]]),
]


@pytest.mark.parametrize("ids", [["a", "b\0", "é"], [5, -1, 2**62 + 1]])
@pytest.mark.parametrize("column", COLUMNS)
def test_every_container_means_the_same(column, ids):
    assert Remap(column(ids)).ids_of(range(3)).tolist() == ids
    assert Remap([]).with_ids(column(ids), [2, 1, 0]).ids_of([2, 1, 0]).tolist() == ids
    engine = ek.Engine([ek.Feature("k", ek.Table("t", T), processors=[Remap(ids[:1])])])
    updated = engine.updated("k", column(ids), T[::2] * 10)
    assert updated.lookup({"k": ids})[:, 0].tolist() == [10, 30, 50]


@pytest.mark.parametrize("column", [list, pl.Series, pa.array])
def test_texts_that_differ_only_in_a_final_nul_are_different_ids(column):
    assert Remap(column(TEXTS)).ids_of(range(5)).tolist() == TEXTS


class OnlyAnArray:
    def __array__(self, dtype=None, copy=None):
        return np.array([3, 4])


@pytest.mark.parametrize("ids", [range(3, 5), array.array("i", [3, 4]), [np.int8(3), 4], [3.0, 4.0], OnlyAnArray()])
def test_other_sequences_of_integers(ids):
    assert Remap(ids).ids_of([0, 1]).tolist() == [3, 4]


def test_times_are_the_unix_seconds_that_lookup_reads():
    days = pd.Series(pd.to_datetime(["2024-01-02", "2024-01-01"]))
    assert Remap(days, unknown="raise")(ek.Batch.from_lists({"k": days[::-1]})).ids.tolist() == [1, 0]


@pytest.mark.parametrize("column", [list, pd.Series, pl.Series, pa.array])
@pytest.mark.parametrize("ids", [["a", None], [1, None]])
def test_a_missing_id_is_refused(column, ids):
    with pytest.raises((ValueError, TypeError), match=r"ids\[1\] is None"):
        Remap(column(ids))


@pytest.mark.parametrize("ids", [[["a", "b"]], [["a", None]], np.ones((2, 1), int), pa.array([[1, 2]]), 7, None])
def test_ids_must_be_a_flat_column(ids):
    with pytest.raises((ValueError, TypeError), match=r"^ids.*(list|1-D)"):
        Remap(ids)


@pytest.mark.parametrize("mapping", [{"tea": 1, "jam": 0}, {10: 4, 2**64 - 1: 4}, {}])
def test_a_dict_gives_each_id_its_row(mapping):
    for remap in Remap(mapping), ek.make_processor("remap", ids=mapping):
        assert remap(ek.Batch.from_lists({"k": [list(mapping)]})).ids.tolist() == list(mapping.values())
    with pytest.raises(TypeError, match="rows must be None"):
        Remap(mapping, list(mapping.values()))


def test_a_series_with_its_own_index_is_refused_and_the_advice_works():
    series = pd.Series([1, 0], index=[10, 20])
    with pytest.raises(ValueError, match=r"Remap\(series.index, series\)"):
        Remap(series)
    assert Remap(series.index, series).ids_of([0, 1]).tolist() == [20, 10]
    assert Remap(series, series.index).ids_of([10, 20]).tolist() == [1, 0]
    assert Remap(series.array).table_rows == Remap(pd.Series([1, 0], index=[0, 1])).table_rows == 2


def test_one_long_string_does_not_widen_the_others():
    column = pl.Series(["x" * 2000, *map(str, range(20_000))])
    Remap(column[:2])  # so that imports are not counted
    tracemalloc.start()
    try:
        remap = Remap(column)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000 and remap.ids_of(0) == "x" * 2000


def test_a_large_hash_table_grows_without_changing_the_old_one():
    old = Remap(np.arange(100_000) * 7)  # large enough for pages of its own
    new, batch = old.with_ids([1], [100_000]), ek.Batch.from_lists({"k": [[1, 699_993]]})
    assert (old(batch).ids.tolist(), new(batch).ids.tolist()) == ([99_999], [100_000, 99_999])


LONG, MANY = "x" * 50_000, [f"key {i}" for i in range(2000)]


@pytest.mark.parametrize(
    "fault",
    [
        lambda: Remap({**dict.fromkeys(MANY, 0), LONG: -1}),
        lambda: Remap(dict.fromkeys(MANY, LONG[:500])),
        lambda: Remap([dict.fromkeys(MANY)]),
        lambda: Remap([LONG, LONG]),
        lambda: Remap([1], unknown=LONG),
        lambda: Remap([1], [dict.fromkeys(MANY)]),
        lambda: Remap([1], unknown="raise")(ek.Batch.from_lists({LONG: [2]})),
        lambda: Remap.fit([LONG, 1]),
        lambda: Remap.fit([1], min_count=MANY),
        lambda: Hash(MANY),
        lambda: Truncate(1, keep=LONG),
        lambda: Bucketize(np.zeros(1, [(name, "f4") for name in MANY])),
        lambda: PositionWeighted([1])(ek.Batch.from_lists({LONG: [[1, 2]]})),
        lambda: Cross(5)(ek.Batch.from_lists({key: [[1, 2]] for key in MANY})),
        lambda: Cross(5, edges={LONG: [1]})(ek.Batch.from_lists({key: [1] for key in MANY})),
        lambda: Cross(5, edges={LONG: MANY}),
    ],
)
def test_no_message_is_longer_than_a_screen(fault):
    with pytest.raises((ValueError, TypeError, IndexError)) as refusal:
        fault()
    assert len(str(refusal.value)) < 1000
