"""Text and numbers on their way into a batch."""

import pickle

import hashing
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import as_lists

import embedkit as ek

# Short and long for Arrow's views, and for each of XXH64's loops.
WORDS = ["Heat", None, "", "Amélie 🎬", "twelve bytes", "thirteen byte", "Heat", None, "a\0b", "long " * 30]
BAGS = [WORDS[2:5], None, [], WORDS[5:7], WORDS[8:]]
HAS_VIEWS = hasattr(pa, "string_view")  # since pyarrow 16
TEXT_TYPES = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()]
TEXT_TYPES += [pa.string_view(), pa.binary_view()] if HAS_VIEWS else []
TEXT_TYPES += [pa.dictionary(pa.int8(), pa.string()), pa.dictionary(pa.uint32(), pa.binary())]
LIST_TYPES = [pa.list_, pa.large_list] + ([pa.list_view, pa.large_list_view] if HAS_VIEWS else [])


def hashed(column):
    bags = [[] if bag is None else [bag] if isinstance(bag, str | bytes) else bag for bag in column]
    return [[hashing.of_text(text) for text in bag] for bag in bags]


def assert_text(batch, column):
    assert as_lists(batch) == hashed(column)
    assert batch.kinds == {"k": "text"} or not len(batch.ids)


def test_the_hash_is_sparks():
    assert ek.Batch.from_lists({"k": ["ABC"]}).ids.tolist() == [4105715581806190027]


def test_every_length_hashes_as_xxhash_does(rng):
    column = [rng.bytes(length) for length in range(200)]
    assert_text(ek.Batch.from_lists({"k": column}), column)
    assert_text(ek.Batch.from_arrow(pa.table({"k": column})), column)


@pytest.mark.parametrize(
    "form",
    [
        *(list, tuple, np.array, pd.Series, pd.Index, pd.Categorical, pd.array, pl.Series, pa.array),
        lambda words: np.array(words, object),
        lambda words: np.array(words, "T" if hasattr(np.dtypes, "StringDType") else "U"),
        lambda words: np.char.encode(words, "utf-8"),
        lambda words: np.array(words)[:, None],
        lambda words: [np.array([word]) for word in words],
        lambda words: [np.str_(word) for word in words],
        lambda words: [(word.encode(),) for word in words],
        lambda words: pd.Series(words, dtype=object),
        lambda words: pd.Series(words, dtype="category"),
    ],
)
def test_text_in_python_and_numpy(form):
    words = [word for word in WORDS if word is not None]
    assert_text(ek.Batch.from_lists({"k": form(words)}), words)


@pytest.mark.parametrize("column", [WORDS, BAGS, ["one", ["two", "three"], None], [None, []], []])
def test_values_bags_and_nulls_in_lists(column):
    assert_text(ek.Batch.from_lists({"k": column}), column)


def arrow_forms(array, column):
    yield array, column
    for start, stop in [(1, 4), (3, 99), (2, 2), (1, 2)]:
        yield array[start:stop], column[start:stop]
    yield pa.chunked_array([array[3:], array[:0], array[:3]]), column[3:] + column[:3]
    yield pa.chunked_array([], array.type), []


@pytest.mark.parametrize("kind", TEXT_TYPES, ids=str)
@pytest.mark.parametrize("nest", [None, *LIST_TYPES])
def test_text_in_arrow(kind, nest):
    column = BAGS if nest else WORDS
    for array, expected in arrow_forms(pa.array(column, nest(kind) if nest else kind), column):
        assert_text(ek.Batch.from_arrow(pa.table({"k": array})), expected)
        assert_text(ek.Batch.from_lists({"k": array}), expected)


@pytest.mark.parametrize(
    ("array", "column"),
    [
        (
            pa.DictionaryArray.from_arrays([2, None, 1, 0, 2], pa.array(["x", "a", None, "b"])[1:]),
            ["b", None, None, "a", "b"],
        ),
        (pa.array([b"ab", None, b"cd", b"ef"], pa.binary(2)), [b"ab", None, b"cd", b"ef"]),
        (
            pa.array([["a", "b"], None, ["c", "d"], ["e", "f"]], pa.list_(pa.string(), 2)),
            [["a", "b"], None, ["c", "d"], ["e", "f"]],
        ),
        (pa.RunEndEncodedArray.from_arrays([2, 3, 5], ["a", None, "b"]), ["a", "a", None, "b", "b"]),
    ],
)
def test_rarer_arrow_forms(array, column):
    for part, expected in arrow_forms(array, column):
        assert_text(ek.Batch.from_arrow(pa.table({"k": part})), expected)


@pytest.mark.parametrize(
    ("frame", "column"),
    [
        *((pd.DataFrame({"k": pd.Series(WORDS, dtype=t)}), WORDS) for t in (object, "string", "category", None)),
        *((pl.DataFrame({"k": pl.Series(WORDS, dtype=t)}), WORDS) for t in (pl.String, pl.Categorical)),
        (pl.DataFrame({"k": pl.Series(["b", None, "a"], dtype=pl.Enum(["a", "b"]))}), ["b", None, "a"]),
        (pd.DataFrame({"k": BAGS}), BAGS),
        (pl.DataFrame({"k": BAGS}), BAGS),
        (pl.DataFrame({"k": pl.Series(BAGS, dtype=pl.List(pl.Categorical))}), BAGS),
    ],
)
def test_text_in_data_frames(frame, column):
    assert_text(ek.Batch.from_arrow(frame), column)
    assert_text(ek.Batch.from_arrow(frame[1:]), column[1:])
    assert_text(ek.Batch.from_lists({"k": frame["k"]}), column)


def test_a_series_of_integers_needs_no_pyarrow(python):
    code = """
        import sys
        sys.modules["pyarrow"] = None
        import pandas as pd, embedkit as ek
        print(ek.Batch.from_lists({"k": pd.Series([4, 5])}).ids.tolist())
    """
    assert python(code) == "[4, 5]"


def test_arrow_offsets_that_leave_their_buffer_are_refused():
    offsets = np.int32([0, 2, 3])
    array = pa.Array.from_buffers(pa.string(), 2, [None, pa.py_buffer(offsets), pa.py_buffer(b"abc")])
    offsets[1] = 2**30
    with pytest.raises(ValueError, match="key 'k': its text is damaged"):
        ek.Batch.from_lists({"k": array})


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["17", 17], "sample 1: 17 is not text, as '17' is"),
        ([[17], ["17"]], "sample 0: 17 is not text"),
        ([["a", 1.5]], "sample 0: 1.5 is not text"),
        ([np.array([1]), ["a"]], "sample 0: .*1.* is not text"),
        (["a", "\ud800"], "sample 1: .* is not valid Unicode"),
        ([["a", None]], "sample 0: the list holds a null"),
        ([[["a"]]], "sample 0"),
        ([{"a", "b"}], "sample 0"),
        ("Oslo", "must be a list with one bag for each sample"),
        ([1.5], "1.5; pass integers"),
    ],
)
def test_a_column_holds_one_kind(column, message):
    with pytest.raises((TypeError, ValueError), match=f"key 'k'.*{message}"):
        ek.Batch.from_lists({"k": column})


MIXED = {"id": [[-1, 2], []], "huge": [[2**64 - 1], [3]], "text": [["a"], ["b"]], "number": [[1, 2.5], [-0.5]]}
KINDS = {"id": "id", "huge": "id", "text": "text", "number": "number"}


@pytest.mark.parametrize(
    "batch",
    [
        ek.Batch.from_lists(MIXED, numbers=["number"]),
        ek.Batch.from_lists(MIXED, {"text": [[2], [3]]}, numbers="number"),
        ek.Batch.from_arrow(MIXED | {"huge": pa.array(MIXED["huge"], pa.list_(pa.uint64()))}, numbers=["number"]),
    ],
)
def test_kinds_stay_with_their_keys(batch):
    everything = np.ones(len(batch.ids), bool)
    for same in (batch, batch.keep(everything), batch.replace(weights=None), pickle.loads(pickle.dumps(batch))):
        assert same.kinds == KINDS
        assert same["number"].numbers.tolist() == [1, 2.5, -0.5]
        assert same["huge"].ids.tolist() == [2**64 - 1, 3] and same["id"].numbers.tolist() == [-1, 2]
    assert set(batch.replace(ids=batch.ids).kinds.values()) == {"id"}
    with pytest.raises(TypeError, match="'text' holds text"):
        _ = batch.numbers


@pytest.mark.parametrize("read", [ek.Batch.from_lists, ek.Batch.from_arrow])
def test_bad_number_keys(read):
    with pytest.raises(TypeError, match=r"'k'.* holds text.* not numbers"):
        read({"k": ["1.5"]}, numbers=["k"])
    with pytest.raises(ValueError, match="numbers names 'j'"):
        read({"k": [1]}, numbers=["j"])


def test_times_become_unix_seconds():
    times = np.array(["2001-09-09T01:46:40.9"], "datetime64[ns]")
    for column in (times, pd.Series(times), pa.array(times)):
        assert ek.Batch.from_lists({"k": column}).ids.tolist() == [10**9]
