import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import as_lists

import embedkit as ek

BAGS = [[1, 2], None, [], [3]]
SCALARS = [1, None, 2**40, 3]
NULL_WITH_IDS = pa.ListArray.from_arrays([0, 2, 4, 4, 5], [1, 2, 8, 9, 3], mask=pa.array([False, True, False, False]))


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array(BAGS), BAGS),
        (pa.array(BAGS, pa.large_list(pa.uint16())), BAGS),
        (pa.array(BAGS, pa.list_(pa.float64())), BAGS),
        (pa.array([[7], *BAGS, [9]])[1:-1], BAGS),
        (pa.chunked_array([BAGS[:1], [], BAGS[1:]], pa.list_(pa.int32())), BAGS),
        (NULL_WITH_IDS, BAGS),
        (pa.ListArray.from_arrays([0, 2, 3], pa.array([7, 7, 5]).dictionary_encode()), [[7, 7], [5]]),
        (pa.array([[0, 0], [1, 2], None, [3, 4]], pa.list_(pa.int64(), 2))[1:], [[1, 2], None, [3, 4]]),
        (pa.array(SCALARS), [[1], [], [2**40], [3]]),
        (pa.array(SCALARS).dictionary_encode(null_encoding="encode")[1:], [[], [2**40], [3]]),
        (pa.chunked_array([pa.array([n]).dictionary_encode() for n in (5, 6)]), [[5], [6]]),
        (pa.array([2**64 - 1], pa.uint64()), [[2**64 - 1]]),
        (pa.RunEndEncodedArray.from_arrays([2, 3], [7, None]), [[7], [7], []]),
        (pa.array([None, None]), [[], []]),
        (pa.array([[], None]), [[], []]),
        (pa.chunked_array([], pa.list_(pa.int64())), []),
    ],
)
def test_every_kind_of_column(column, expected):
    assert as_lists(ek.Batch.from_arrow(pa.table({"a": column}))) == [bag or [] for bag in expected]


@pytest.mark.parametrize("frame", [pa.table, pa.RecordBatch.from_pydict, pl.DataFrame, pd.DataFrame, dict])
def test_every_kind_of_frame(frame):
    columns = {"a": BAGS, "b": SCALARS, "wa": [[0.5, 2.0], None, None, [4.0]], "wb": [5.0, 6.0, 7.0, 8.0]}
    batch = ek.Batch.from_arrow(frame(columns), weights={"a": "wa", "b": "wb"})
    assert batch.keys == ("a", "b")
    assert as_lists(batch) == [[1, 2], [], [], [3], [1], [], [2**40], [3]]
    assert batch.weights.tolist() == [0.5, 2, 4, 5, 7, 8]


def test_pandas_index_categories_and_unread_columns():
    frame = pd.DataFrame({"a": pd.Categorical([9, None]), "b": [np.array([1.0]), np.nan], "c": [1, "x"]}, index=[5, 3])
    assert as_lists(ek.Batch.from_arrow(frame, ["b", "a"])) == [[1], [], [9], []]
    assert ek.Batch.from_arrow(frame[["a"]]).keys == ("a",)


@pytest.mark.parametrize(
    ("columns", "options", "error", "message"),
    [
        ({"a": [[1], [2, None]]}, {}, ValueError, "column 'a', sample 1: the list holds a null"),
        ({"a": [1.0, 2.5]}, {}, ValueError, r"column 'a': values\[1\] is 2.5"),
        ({"a": [2.0**60]}, {}, ValueError, "may have been rounded"),
        ({"a": [True]}, {}, TypeError, "column 'a': it holds bool"),
        ({"a": [[[1]]]}, {}, TypeError, "lists of numbers"),
        ({"a": [1]}, {"keys": ["b"]}, ValueError, r"no column 'b' among \['a'\]"),
        ({"a": [1]}, {"weights": {"a": "w"}}, ValueError, "no column 'w'"),
        ({"a": [[1], [2]], "w": [[1.0], None]}, {"weights": {"a": "w"}}, ValueError, "sample 1: 1 ids, but 0 weights"),
    ],
)
def test_bad_columns(columns, options, error, message):
    with pytest.raises(error, match=message):
        ek.Batch.from_arrow(pa.table(columns), **options)


def test_pandas_lists_beyond_int64():
    assert as_lists(ek.Batch.from_arrow(pd.DataFrame({"a": [[2**63], np.nan]}))) == [[2**63], []]


def test_polars_and_plain_pandas_need_no_pyarrow(python):
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import decimal, pandas as pd, polars as pl, embedkit as ek
        frame = pl.DataFrame({"a": [[1, 2], None], "b": [decimal.Decimal(7), None], "c": [None, "x"]})
        print(ek.Batch.from_arrow(frame).lengths.tolist(), ek.Batch.from_arrow(pd.DataFrame({"a": [4]})).ids.tolist())
        ek.Batch.from_arrow(pd.DataFrame({"a": pd.array([4, None])}))
    """
    assert "pip install pyarrow" in python(code, fails=True)
    assert python(code.rpartition("ek.Batch")[0]) == "[2, 0, 1, 0, 0, 1] [4]"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_result_as_arrow_columns(dtype):
    engine = ek.Engine([ek.Feature("a", ek.Table("t", [[1.0, 2.0]])), ek.Feature("b", ek.Table("u", [[3.0]]))])
    pooled = engine.lookup(ek.Batch.from_lists({"a": [[0], []], "b": [[0, 0], [0]]}), out=np.empty((2, 3), dtype))
    vectors = engine.to_arrow(pooled)
    assert vectors.to_pydict() == {"a_embedding": [[1, 2], [0, 0]], "b_embedding": [[6], [3]]}
    assert vectors.schema.types == [pa.list_(pa.float32(), 2), pa.list_(pa.float32(), 1)]
    with pytest.raises(ValueError, match=r"must have shape \(samples, 3\), not \(2, 2\)"):
        engine.to_arrow(pooled[:, :2])
