"""Every type of column in Arrow, pandas, NumPy, Polars and Python is read rightly, or refused by name."""

import datetime as dt
import tracemalloc
import uuid
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple

import hashing
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import as_lists

import embedkit as ek
from embedkit.batch.raw_ids import flat_values
from embedkit.processors import Hash, Modulo


class Holds(NamedTuple):
    """What a column of two values means: "id", "text", "time" or "number", or else the name in its refusal."""

    meaning: str
    values: tuple = ()


DAYS = [dt.date(1969, 12, 31), dt.date(2024, 1, 1)]
MOMENTS = [dt.datetime(1969, 12, 31), dt.datetime(2024, 1, 1)]
UUIDS = [uuid.UUID(int=1), uuid.UUID(int=2**127)]
IDS, HUGE = Holds("id", (3, 100)), Holds("id", (3, 2**64 - 1))
WORDS, BYTES = Holds("text", ("a\0", "longer than a view")), Holds("text", (b"a\0", b"\xffb"))
NUMBERS, TIMES = Holds("number", (0.5, -2.0)), Holds("time", (-86400, 1704067200))
CONVERT_UUIDS = Holds("convert UUIDs")
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
UNITS = ["s", "ms", "us", "ns"]


class Cents(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "shop.cents")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


class CentsDtype(pd.Int64Dtype):
    name = "cents"

    def __repr__(self):
        return self.name


class CentsArray(pd.arrays.IntegerArray):
    dtype = CentsDtype()


def arrow_columns():
    def of(holds, kind, values=None):
        return pa.array(holds.values if values is None else values, kind), holds

    yield from (of(IDS, pa.type_for_alias(name)) for name in INTEGERS)
    yield of(HUGE, pa.uint64())
    yield from (of(NUMBERS, None, np.array(NUMBERS.values, name)) for name in ("float16", "float32", "float64"))
    for name in ("decimal32", "decimal64", "decimal128", "decimal256"):
        if hasattr(pa, name):
            yield of(IDS, getattr(pa, name)(9, 0), map(Decimal, IDS.values))
            yield of(NUMBERS, getattr(pa, name)(9, 2), map(Decimal, NUMBERS.values))
    for name in ("string", "large_string", "string_view", "binary", "large_binary", "binary_view"):
        if hasattr(pa, name):
            texts, holds = of(WORDS if "string" in name else BYTES, getattr(pa, name)())
            yield texts, holds
            yield pa.DictionaryArray.from_arrays([0, 1], texts), holds
            yield pa.RunEndEncodedArray.from_arrays([3, 9], texts)[2:4], holds
    yield of(BYTES, pa.binary(2))
    yield pa.array(IDS.values).dictionary_encode(), IDS
    yield pa.RunEndEncodedArray.from_arrays([1, 2], IDS.values), IDS
    yield from (of(TIMES, pa.timestamp(unit, zone), MOMENTS) for unit in UNITS for zone in (None, "+09:00"))
    yield from (of(TIMES, kind, DAYS) for kind in (pa.date32(), pa.date64()))
    yield of(Holds("bool"), pa.bool_(), [True, False])
    for name, kind in [("time32", pa.time32("s")), ("time64", pa.time64("us")), ("duration", pa.duration("s"))]:
        yield of(Holds(name), kind, [1, 2])
    yield of(Holds("interval"), pa.month_day_nano_interval(), [(1, 2, 3), (4, 5, 6)])
    yield of(Holds("struct"), None, [{"x" * 9999: 1}] * 2)
    yield of(Holds("map"), pa.map_(pa.int8(), pa.int8()), [[(1, 2)]] * 2)
    tags, numbers = pa.array([0, 0], pa.int8()), pa.array(IDS.values)
    yield pa.UnionArray.from_sparse(tags, [numbers]), Holds("sparse_union")
    yield pa.UnionArray.from_dense(tags, pa.array([0, 1], pa.int32()), [numbers]), Holds("dense_union")
    cents = pa.ExtensionArray.from_storage(Cents(), numbers)
    yield cents, Holds("shop.cents")
    yield pa.DictionaryArray.from_arrays([0, 1], cents), Holds("shop.cents")
    yield pa.array(pd.period_range("2024-01", periods=2, freq="M").array), Holds("period.*to_timestamp")
    if hasattr(pa, "json_"):  # since pyarrow 19
        yield of(WORDS, pa.json_())
        yield of(CONVERT_UUIDS, pa.uuid(), [u.bytes for u in UUIDS])
        yield pa.ExtensionArray.from_storage(pa.bool8(), tags), Holds("arrow.bool8")
        yield pa.ExtensionArray.from_storage(pa.opaque(pa.int64(), "a", "b"), numbers), Holds("arrow.opaque")


def numpy_columns():
    yield from ((np.array(IDS.values, name), IDS) for name in [*INTEGERS, ">i4"])
    yield np.array(HUGE.values, np.uint64), HUGE
    yield from ((np.array(NUMBERS.values, name), NUMBERS) for name in ("f2", "f4", "f8", "g", ml_dtypes.bfloat16))
    yield from ((np.array(DAYS, f"datetime64[{unit}]"), TIMES) for unit in ["D", "h", *UNITS])
    yield np.array(["a\0b", "c"]), Holds("text", ("a\0b", "c"))
    yield np.array([b"a\0b", b"c"]), Holds("text", (b"a\0b", b"c"))
    if hasattr(np.dtypes, "StringDType"):
        yield np.array(WORDS.values, "T"), WORDS
    yield np.array([True, False]), Holds("bool")
    yield np.array([1, 2], "timedelta64[s]"), Holds("timedelta|duration")
    yield np.array([1, 2], complex), Holds("complex")
    yield np.zeros(2, [("field", "i4")]), Holds("field")


def python_columns():
    yield from ((list(holds.values), holds) for holds in (IDS, HUGE, WORDS, BYTES, NUMBERS))
    yield from ((list(map(Decimal, holds.values)), holds) for holds in (IDS, NUMBERS))
    yield from ((times, TIMES) for times in (DAYS, MOMENTS, list(map(pd.Timestamp, MOMENTS))))
    yield list(np.array(MOMENTS, "datetime64[s]")), TIMES
    yield [MOMENTS[0], 5], Holds("datetime|not object")
    yield [DAYS[0], MOMENTS[1]], Holds("datetime|not object")
    yield UUIDS, CONVERT_UUIDS
    yield [pd.Period("2024-01")] * 2, Holds("Period|not object")
    yield [dt.timedelta(1)] * 2, Holds("timedelta|duration|not object")
    yield [object()] * 2, Holds("object")


def pandas_columns():
    def of(holds, dtype, values=None):
        return pd.Series(holds.values if values is None else values, dtype=dtype), holds

    yield from (of(IDS, name.replace("u", "U").replace("i", "I")) for name in INTEGERS)
    yield of(HUGE, "UInt64")
    yield from (of(NUMBERS, name) for name in ("Float32", "Float64", "Sparse[float64]", "category"))
    yield from (of(IDS, name) for name in ("Sparse[int64]", "category"))
    yield from (of(WORDS, name) for name in (None, "string[python]", "string[pyarrow]"))
    yield of(Holds("text", ("b", "a")), "category")
    yield pd.Series(MOMENTS).dt.tz_localize("UTC").dt.tz_convert(dt.timezone(dt.timedelta(hours=9))), TIMES
    yield of(TIMES, "category", MOMENTS)
    yield of(CONVERT_UUIDS, "category", UUIDS)
    yield of(Holds("bool"), "boolean", [True, False])
    periods = pd.Series(pd.period_range("2024-01", periods=2, freq="M"))
    yield from ((series, Holds("period.*to_timestamp")) for series in (periods, periods.astype("category")))
    yield pd.Series(pd.interval_range(0, 2)), Holds("interval")
    yield pd.Series(pd.cut([1, 2], 2)), Holds("interval")
    yield pd.Series(CentsArray(np.array(IDS.values), np.zeros(2, bool))), Holds("cents")


def polars_columns():
    def of(holds, dtype, values=None):
        return pl.Series(list(holds.values) if values is None else values, dtype=dtype), holds

    for name in [*(name.replace("u", "U").replace("i", "I") for name in INTEGERS), "Int128", "UInt128"]:
        if hasattr(pl, name):
            yield of(IDS, getattr(pl, name))
    if hasattr(pl, "Int128"):
        yield of(HUGE, pl.Int128)
        yield of(Holds("Int128"), pl.Int128, [1, 2**100])
    yield from (of(NUMBERS, getattr(pl, name)) for name in ("Float16", "Float32", "Float64") if hasattr(pl, name))
    yield of(IDS, pl.Decimal(9, 0), list(map(Decimal, IDS.values)))
    yield from (of(WORDS, dtype) for dtype in (pl.String, pl.Categorical, pl.Enum(list(WORDS.values[::-1]))))
    yield of(BYTES, pl.Binary)
    yield of(TIMES, pl.Date, DAYS)
    yield from (of(TIMES, pl.Datetime(unit), MOMENTS) for unit in UNITS[1:])
    yield of(Holds("bool"), pl.Boolean, [True, False])
    yield of(Holds("time|not object"), pl.Time, [dt.time(1)] * 2)
    yield of(Holds("duration|timedelta|not object"), pl.Duration, [dt.timedelta(1)] * 2)
    yield of(Holds("Struct"), None, [{"a": 1}] * 2)
    if hasattr(pl, "Map"):
        yield pl.Series(pa.array([[(1, 2)]] * 2, pa.map_(pa.int8(), pa.int8()))), Holds("Map|Struct")
    if hasattr(pl, "Extension"):
        yield pl.Series(IDS.values).ext.to(pl.Extension("shop.cents", pl.Int64)), Holds("shop.cents")


def in_containers(column):
    """(the column's two values in some container, a frame of that container's library, whether they form one bag)."""
    if isinstance(column, pa.Array):
        lists = [kind.from_arrays([0, 2], column) for kind in (pa.ListArray, pa.LargeListArray)]
        lists.append(pa.FixedSizeListArray.from_arrays(column, 2))
        if hasattr(pa, "ListViewArray"):
            lists += [kind.from_arrays([0], [2], column) for kind in (pa.ListViewArray, pa.LargeListViewArray)]
        yield from ((array, pa.table, True) for array in lists)
        yield from ((array, pa.table, False) for array in (column, pa.chunked_array([column[:1], column[1:]])))
        yield pd.Series(pd.arrays.ArrowExtensionArray(column)), pd.DataFrame, False
        yield pd.Series(pd.arrays.ArrowExtensionArray(lists[0])), pd.DataFrame, True
    elif isinstance(column, pd.Series):
        yield column, pd.DataFrame, False
        yield from ((same, dict, False) for same in (column.array, pd.Index(column)))
    elif isinstance(column, pl.Series):
        yield column, pl.DataFrame, False
        yield column.implode(), pl.DataFrame, True
        with suppress(pl.exceptions.InvalidOperationError):  # older versions have no Array of Categorical
            yield column.implode().list.to_array(2), pl.DataFrame, True
    elif isinstance(column, np.ndarray):
        yield from [(column, dict, False), (column[None], dict, True), ([column], dict, True)]
        if column.dtype.kind in "iufMmcb" and column.dtype.isnative:
            yield pd.Series(column), pd.DataFrame, False
    else:
        yield from [(column, dict, False), ([column], dict, True), (np.array(column, object), dict, False)]
        yield pd.Series(column, dtype=object), pd.DataFrame, False
        yield pd.Series([column], dtype=object), pd.DataFrame, True
        yield pl.Series(column, dtype=pl.Object), pl.DataFrame, False


def readers(column, frame, ids):
    """Each reads `column` from a dict or from a frame, as "ids", as "numbers", or as the "weights" of `ids`."""
    for use, numbers in [("ids", []), ("numbers", ["k"])]:
        yield use, lambda numbers=numbers: ek.Batch.from_lists({"k": column}, numbers=numbers)
        yield use, lambda numbers=numbers: ek.Batch.from_arrow(frame({"k": column}), numbers=numbers)
    yield "weights", lambda: ek.Batch.from_lists({"k": ids}, {"k": column})
    yield "weights", lambda: ek.Batch.from_arrow(frame({"id": ids, "k": column}), weights={"id": "k"})


def unpacked(values):
    if isinstance(values, np.ndarray):
        return values.tolist()
    texts = [part.tobytes() for part in np.split(values.data, values.offsets[1:-1])]
    assert (values.data.dtype, values.offsets.dtype, values.offsets[-1]) == (np.uint8, np.int64, len(values.data))
    return texts if values.binary else [text.decode() for text in texts]


READ_AS = {"id": "ids numbers weights", "text": "ids", "time": "ids numbers", "number": "numbers weights"}
REFUSAL = {"text": "text|not <U|not .S|not object", "time": "datetime", "number": r"0\.5|whole"}
LIBRARIES = arrow_columns, numpy_columns, python_columns, pandas_columns, polars_columns
COLUMNS = {f"{columns.__name__}-{i}": case for columns in LIBRARIES for i, case in enumerate(columns())}


@pytest.mark.parametrize(("values", "holds"), COLUMNS.values(), ids=COLUMNS)
def test_every_type_is_read_or_refused_by_name(values, holds):
    for column, frame, one_bag in in_containers(values):
        lengths = [2] if one_bag else [1, 1]
        for use, read in readers(column, frame, [[1, 2]] if one_bag else [1, 2]):
            if use == "weights" and holds.meaning == "bool":
                continue  # NumPy's are weights of 0 and 1
            if use not in READ_AS.get(holds.meaning, ""):
                cause = REFUSAL.get(holds.meaning, holds.meaning)
                with pytest.raises((TypeError, ValueError), match=f"'k'.*({cause})") as caught:
                    read()
                assert len(str(caught.value)) < 600
                continue
            batch = read()
            assert batch.lengths.tolist() == lengths
            if use == "ids":
                assert batch.ids.tolist() == [
                    hashing.of_text(v) if holds.meaning == "text" else v for v in holds.values
                ]
                flat = flat_values(column, "k")
                assert (unpacked(flat.values), flat.lengths.tolist()) == (list(holds.values), lengths)
            else:
                assert getattr(batch, use).tolist() == list(map(float, holds.values))


def test_tensors_of_one_dimension_are_bags():
    rows = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(2, 2))
    assert as_lists(ek.Batch.from_lists({"k": rows})) == [[0, 1], [2, 3]]
    with pytest.raises(TypeError, match="tensors of 2 dimensions"):
        ek.Batch.from_lists({"k": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 2), int))})


@pytest.mark.parametrize("nested", [False, True])
def test_an_extension_type_that_pyarrow_does_not_know(tmp_path, nested):
    cents = pa.ExtensionArray.from_storage(Cents(), pa.array([3]))
    table = pa.table({"k": pa.ListArray.from_arrays([0, 1], cents) if nested else cents, "other": [1]})
    with pa.ipc.new_file(tmp_path / "table", table.schema) as writer:
        writer.write_table(table)
    table = pa.ipc.open_file(tmp_path / "table").read_all()
    assert "extension" not in str(table["k"].type)
    for frame in (table, table.to_batches()[0], table.to_reader()):
        with pytest.raises(TypeError, match=r"column 'k'.*shop\.cents"):
            ek.Batch.from_arrow(frame)
    assert ek.Batch.from_arrow(table, ["other"]).ids.tolist() == [1]


def test_storage_is_not_taken_as_an_array_or_as_one_bag():
    cents = pa.ExtensionArray.from_storage(Cents(), pa.array([3]))
    for array in (cents, pa.chunked_array([cents]), pd.Series(pd.arrays.ArrowExtensionArray(cents))):
        with pytest.raises(TypeError, match=r"ids .*shop\.cents"):
            ek.Batch(["k"], array, [0, 1])
        with pytest.raises(TypeError, match=r"sample 1 .*shop\.cents"):
            ek.Batch.from_lists({"k": [[1], array]})


@pytest.mark.parametrize("series", [pa.array, pl.Series, pd.array])
@pytest.mark.parametrize("values", [[2**60 + 1, None], ["a\0", None]])
def test_bags_that_are_other_libraries_arrays(series, values):
    flat = flat_values([series(values), series(values[:1])], "k")
    assert (unpacked(flat.values), flat.lengths.tolist(), flat.nulls_in_lists) == (values[:1] * 2, [1, 1], 1)


@pytest.mark.skipif(not hasattr(pl, "Int128"), reason="needs a later Polars")
def test_128_bit_integers_as_an_array_of_ids():
    assert ek.Batch(["k"], pl.Series(HUGE.values, dtype=pl.Int128), [0, 2]).ids.tolist() == list(HUGE.values)


def test_a_multi_index_has_a_bag_in_each_entry():
    assert as_lists(ek.Batch.from_lists({"k": pd.MultiIndex.from_tuples([(1, 2), (3, 4)])})) == [[1, 2], [3, 4]]


def test_a_bytearray_is_one_text():
    assert ek.Batch.from_lists({"k": [bytearray(b"ab")]}).ids.tolist() == [hashing.of_text(b"ab")]


@pytest.mark.parametrize("null", [np.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "s")], ids=repr)
@pytest.mark.parametrize("value", ["tea", 2**60 + 1])
def test_every_missing_value_is_like_none(null, value):
    feature = ek.Feature("k", ek.Table("t", np.eye(7)), processors=[Hash(7) if value == "tea" else Modulo(7)])
    strict, lenient = ek.Engine([feature]), ek.Engine([feature], bad_ids="skip")
    for form in (list, tuple, lambda cells: pd.Series(cells, dtype=object)):
        for engine, cells, same in [
            (strict, [value, null], [value, None]),
            (strict, [null], [None]),
            (strict, [[value], null], [[value], None]),
            (lenient, [[null, value], [null]], [[value], []]),
        ]:
            expected = engine.lookup({"k": same})
            np.testing.assert_array_equal(engine.lookup({"k": form(cells)}), expected)
            np.testing.assert_array_equal(engine.lookup(pd.DataFrame({"k": form(cells)}, dtype=object)), expected)
    with pytest.raises(ValueError, match="sample 0: the list holds a null"):
        strict.lookup({"k": [[value, null]]})


@pytest.mark.parametrize("dtype", ["Int64", "category", "int64[pyarrow]", "float64", "Sparse[float64]"])
def test_pandas_nulls_outside_a_frame(dtype):
    series = pd.Series([5, None], dtype=dtype)
    for column in (series, series.array, pd.Index(series)):
        assert as_lists(ek.Batch.from_lists({"k": column})) == [[5], []]


@pytest.mark.parametrize(
    "key",
    [
        pa.array(["a", None]).dictionary_encode(null_encoding="encode"),
        pa.RunEndEncodedArray.from_arrays([1, 2], [7, None]),
        pl.Series(["a", None], dtype=pl.Object),
    ],
)
def test_a_null_key_has_no_weight_in_any_encoding(key):
    assert ek.Batch.from_arrow({"k": key, "w": [2.0, np.nan]}, weights={"k": "w"}).weights.tolist() == [2]


@pytest.mark.parametrize("form", [list, pl.Series, lambda bags: pa.chunked_array([pa.array([["x"], *bags])[1:]])])
def test_flat_values_leave_out_nulls(form):
    flat = flat_values(form([["a", None, ""], None, [], ["b"]]), "k")
    assert (unpacked(flat.values), flat.lengths.tolist(), flat.nulls_in_lists) == (["a", "", "b"], [2, 0, 0, 1], 1)
    assert flat_values(form([None, []]), "k").values.dtype.kind == "i"


@pytest.mark.parametrize("form", [list, pl.Series, pd.Series, pa.array])
def test_one_long_text_does_not_widen_the_others(form):
    column = form([*map(str, range(20_000)), "x" * 2000])
    flat_values(column[:2], "k")  # imports what it needs
    tracemalloc.start()
    flat = flat_values(column, "k")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(flat.lengths) == 20_001 and peak < 3e6


def test_flat_values_need_no_pyarrow(python):
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import numpy as np, pandas as pd, polars as pl
        from embedkit.batch.raw_ids import flat_values
        texts = ["a", "bc"]
        for column in (["a", float("nan"), ["bc"]], np.array(texts), pd.Series(texts), pl.Series(texts)):
            print(flat_values(column, "k").values.data.tobytes().decode())
    """
    assert python(code).split() == ["abc"] * 4


LONG = "x" * 100_000


@pytest.mark.parametrize(
    "columns",
    [{LONG: [1, LONG]}, {"k": [[[LONG] * 99]]}, {"k": [10**5000]}, {"k": [{LONG: 1}]}, {LONG: [1], "k": [1, 2]}],
    ids=["mixed", "nested", "huge", "dict", "uneven"],
)
@pytest.mark.parametrize("read", [ek.Batch.from_lists, ek.Batch.from_arrow])
def test_errors_about_columns_are_short(read, columns):
    with pytest.raises((TypeError, ValueError)) as caught:
        read(columns)
    assert len(str(caught.value)) < 600
