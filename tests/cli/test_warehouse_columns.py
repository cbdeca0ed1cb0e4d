"""Columns as warehouses hand them over. Each case goes through the library and through the command."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit.processors import Bucketize, Modulo, Remap

ROWS = ek.Table("t", np.arange(1, 11, dtype=np.float32)[:, None])  # row i holds i + 1, so 0 means no id
BIG = pa.decimal128(38, 0)


def feature(name, *processors, **options):
    return ek.Feature(name, ROWS, processors=processors, **options)


@pytest.fixture(params=["library", "polars", "command"])
def look_up(request, command):
    """Gives the vectors and the number of skipped ids."""

    def call(features, columns, bad_ids="raise", weights=None):
        engine, table = ek.Engine(features, bad_ids=bad_ids), pa.table(columns)
        if request.param != "command":
            frame = pl.from_arrow(table) if request.param == "polars" else table
            return engine.lookup(engine.read(frame, weights) if weights else frame).tolist(), engine.skipped_ids
        ek.save(engine, "m")
        pq.write_table(table, "in.parquet")
        flags = [f"--weights={key}={name}" for key, name in (weights or {}).items()]
        report = command(f"lookup m in.parquet o.npy --json --batch-size 2 --bad-ids {bad_ids}", *flags)
        if isinstance(report, tuple):
            raise ValueError(report[1])
        return np.load("o.npy").tolist(), report["skipped_ids"]

    return call


@pytest.mark.parametrize("kind", [BIG, pa.decimal128(22, 2)])
def test_whole_decimals_are_ids(look_up, kind):
    columns = {
        "a": pa.array([3, None, 0], kind),
        "b": pa.array([[Decimal(2**64 - 1), Decimal(2**53 + 1)], None, [1]], pa.list_(kind)),
        "c": pa.array([-(2**63), -1, 5], kind),
    }
    features = [feature("a"), feature("b", Modulo(10)), feature("c", Modulo(10))]
    assert look_up(features, columns) == ([[4, 10, 3], [0, 0, 10], [1, 2, 6]], 0)


@pytest.mark.parametrize("name", ["decimal32", "decimal64", "decimal256"])
def test_decimals_of_other_widths(name):
    if not hasattr(pa, name):
        pytest.skip("this pyarrow lacks the type")
    table = pa.table({"a": pa.array([3, None], getattr(pa, name)(9, 0))})
    assert ek.Engine([feature("a")]).lookup(table).tolist() == [[4], [0]]


@pytest.mark.parametrize("values", [[Decimal("1.5")], [Decimal(2**64)], [Decimal(-(2**63) - 1)], [-1, Decimal(2**63)]])
def test_other_decimals_are_not_ids(look_up, values):
    with pytest.raises(ValueError, match=r"column 'a'.*must be whole"):
        look_up([feature("a", Modulo(10))], {"a": pa.array(values, pa.decimal128(38, 2))})


def test_decimals_as_numbers_and_weights(look_up):
    cents = pa.array([Decimal("0.29"), Decimal("0.30"), Decimal("2.50")], pa.decimal128(9, 2))
    columns = {"price": cents, "a": pa.array([1, 2, 3], BIG), "huge": pa.array([Decimal(10**30), 0, 1], BIG)}
    features = [
        feature("price", Bucketize([0.3])),
        feature("a"),
        feature("band", Bucketize([2]), key="a"),
        feature("huge", Bucketize([1, 1e29])),
    ]
    assert look_up(features, columns)[0] == [[1, 2, 1, 3], [2, 3, 2, 1], [2, 4, 2, 2]]
    weighted = look_up([feature("a")], columns, weights={"a": "price"})[0]
    np.testing.assert_allclose(weighted, [[0.58], [0.9], [10]], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "one", "processors"),
    [
        (pa.int32(), 1, []),
        (BIG, 1, []),
        (pa.string(), "b", [Remap(["a", "b"])]),
        (pa.float64(), 0.5, [Bucketize([0])]),
    ],
)
def test_a_null_in_a_list_is_left_out_and_counted_under_skip(look_up, kind, one, processors):
    columns = {"a": pa.array([[None], [one, None, one], None, [None]], pa.list_(kind))}
    columns["w"] = [[None], [2.0, 7.0, 3.0], None, [1.0]]
    features = [feature("a", *processors), feature("mean", *processors, key="a", pooling="mean")]
    assert look_up(features, columns, "skip") == ([[0, 0], [4, 2], [0, 0], [0, 0]], 6)
    assert look_up(features[:1], columns, "skip", {"a": "w"}) == ([[0], [10], [0], [0]], 3)
    with pytest.raises(ValueError, match="'a', sample 0: the list holds a null"):
        look_up(features, columns)


def test_lists_of_nothing_but_nulls(look_up):
    for processors in [], [Remap(["a"])], [Bucketize([0])]:
        assert look_up([feature("a", *processors)], {"a": [[None], [None]]}, "skip") == ([[0], [0]], 2)


def test_keys_that_are_fine_alone_are_fine_together(look_up):
    columns = {
        "hash": pa.array([2**63 + 1, 5], pa.uint64()),
        "signed": [[1, -1], [-1]],
        "unsigned": pa.array([[2**64 - 1], [2, 2**64 - 1]], pa.list_(pa.uint64())),
    }
    features = [
        feature("hash", Modulo(10)),
        feature("known", Remap([5, 2**63 + 1]), key="hash"),
        feature("signed", padding_id=-1),
        feature("folded", Modulo(10), key="signed"),
        feature("unsigned", padding_id=2**64 - 1),
    ]
    expected = [[10, 2, 2, 12, 0], [6, 1, 0, 10, 3]]
    assert look_up(features, columns) == (expected, 0)
    assert ek.Engine(features).lookup(pa.table(columns).to_pydict()).tolist() == expected


def test_columns_that_nobody_reads_are_never_looked_at(command, refused):
    engine = ek.Engine([feature("a")])
    frame = pl.DataFrame({"a": [1, 2], "wide": pl.Series([2**100, 1], dtype=pl.Int128)})
    odd = {"a": [1, 2], "odd": [object(), {1}]}
    twice = pa.table([[1, 2], [0, 0], ["x", "y"]], ["a", "x", "x"])
    for source in frame, frame.with_columns(odd=pl.Series(odd["odd"], dtype=pl.Object)), pd.DataFrame(odd), odd, twice:
        assert engine.lookup(source).tolist() == engine.lookup(engine.read(source)).tolist() == [[2], [3]]
    assert ek.Batch.from_arrow(frame, ["a"]).ids.tolist() == [1, 2]
    ek.save(engine, "m")
    frame.write_parquet("wide.parquet")
    pq.write_table(twice, "twice.parquet")
    assert "'wide' holds 128-bit" in refused("lookup m wide.parquet o.parquet --keep wide")
    for name in ("wide", "twice"):
        assert "Wrote" in command(f"lookup m {name}.parquet o.npy") and np.load("o.npy").tolist() == [[2], [3]]
