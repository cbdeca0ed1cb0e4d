"""Hash, Cross, Bucketize and a Remap of strings."""

import itertools
import pickle

import hashing
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from reference import T, as_lists

import embedkit as ek
from embedkit.processors import Bucketize, Cross, Hash, Modulo, Remap, Truncate

TITLES = ["Heat", "", "Amélie", "Alien"]
TABLE = ek.Table("t", T)


def rows(processor, column, **options):
    return as_lists(processor(ek.Batch.from_lists({"k": column}, **options)))


@pytest.mark.parametrize("buckets", [1, 7, 2**31, 2**63 - 1])
def test_hash_is_the_positive_remainder(buckets):
    words = [f"word {i}" for i in range(50)]
    assert rows(Hash(buckets), [words]) == [[hashing.of_text(word) % buckets for word in words]]


def test_cross_takes_every_combination_and_multiplies_weights():
    bags = {"a": [[1, -2], [], [2**40]], "b": [["x", "y", "z"], ["x"], ["x"]], "c": [[2**64 - 1, 0], [1], [1]]}
    weights = {"a": [[2, 3], [], [5]], "c": [[7, 0.5], [1], [-1]]}
    crossed = Cross(1000)(ek.Batch.from_lists(bags, weights))
    samples = zip(*bags.values(), strict=True)
    assert as_lists(crossed) == [[hashing.of_cross(one) % 1000 for one in itertools.product(*s)] for s in samples]
    assert as_lists(crossed, crossed.weights) == [[14, 1] * 3 + [21, 1.5] * 3, [], [-5]]


def test_cross_does_not_depend_on_the_type_of_the_ids():
    narrow, wide = (ek.Batch(["a", "b"], np.array([-1, 5], t), [0, 1, 2]) for t in (np.int32, np.int64))
    assert Cross(10**9)(narrow).ids == Cross(10**9)(wide).ids == hashing.of_cross([-1, 5]) % 10**9


def test_the_limits_of_a_cross():
    def cross(lengths, weight=None):
        ids = np.zeros(np.sum(lengths), np.int32)
        keys = [f"k{i}" for i in range(len(lengths))]
        return Cross(5)(ek.Batch.from_lengths(keys, ids, lengths, weight and np.full(len(ids), weight)))

    assert len(cross([[1000], [1000]]).ids) == 10**6
    assert cross([[2]] * 1100 + [[0]]).lengths.tolist() == [0]
    with pytest.raises(ValueError, match="sample 1 crosses bags of 1000 and 1001 ids, past the limit of 1,000,000"):
        cross([[1, 1000], [1, 1001]])
    with pytest.raises(ValueError, match="past the limit of 1,000,000"):
        cross([[2]] * 1100)
    with pytest.raises(ValueError, match="101,000,000 combinations, past the limit"):
        cross([[1000] * 101] * 2)
    with pytest.raises(ValueError, match="sample 0: a product of weights is too large"):
        cross([[1], [1]], 1e30)


@pytest.mark.parametrize("edges", [[], [0], [1, 1, 2], [-np.inf, -0.5, 0.0, 2.5, 1e30, np.inf], list(range(-8, 9))])
def test_bucketize_is_searchsorted(edges):
    numbers, ids = [-np.inf, -1e300, -0.5, -0.0, 0.0, 1.0, 2.4, 2.5, 8.0, np.inf], list(range(-10, 11))
    assert rows(Bucketize(edges), [numbers], numbers=["k"]) == [np.searchsorted(edges, numbers, "right").tolist()]
    assert rows(Bucketize(edges), [ids]) == [np.searchsorted(edges, ids, "right").tolist()]


def test_small_edges_do_not_round_large_ones():
    assert rows(Bucketize([1, 2**63 + 1]), [[2**63, 2**63 + 1]]) == [[1, 2]]


def test_bucketize_leaves_nan_out_with_its_weight():
    result = Bucketize([0])(ek.Batch.from_lists({"k": [[np.nan, 1], [np.nan]]}, {"k": [[2, 3], [4]]}, numbers=["k"]))
    assert as_lists(result) == [[1], []] and result.weights.tolist() == [3]


@pytest.mark.parametrize("edge", [1_700_000_000_000_000_001, -(2**62) - 1, 2**63 - 2, 2**64 - 2])
def test_bucketize_compares_integers_exactly(edge):
    engine = ek.Engine([ek.Feature("k", TABLE, processors=[Bucketize([edge])])])
    values = [edge - 1, edge, edge + 1]
    for column in (values, np.array(values, np.int64 if edge < 2**63 - 1 else np.uint64)):
        assert engine.prepare({"k": column}).ids.tolist() == [0, 1, 1]
        assert engine.prepare(pa.table({"k": np.array(column, np.uint64 if edge > 0 else None)})).ids.tolist() == [
            0,
            1,
            1,
        ]


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([1, 3, 2], r"sorted, but edges\[2\] is 2"),
        ([0, np.nan], r"edges\[1\] is nan"),
        ([[1, 2]], "1-D"),
        (3, "1-D"),
        (["1"], "must be numbers"),
    ],
)
def test_bad_edges(edges, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Bucketize(edges)


def test_padding_is_the_same_among_integers_and_floats():
    engine = ek.Engine([ek.Feature("k", TABLE, processors=[Bucketize([0])], padding_id=-1)])
    assert as_lists(engine.prepare({"k": [-1, 3]})) == as_lists(engine.prepare({"k": [-1, 3.5]})) == [[], [1]]
    assert engine.stats()["k"]["ids"] == 2


@pytest.mark.parametrize("form", [list, np.array, pd.Series, pd.Index, pl.Series, pa.array])
def test_a_remap_of_strings(form):
    remap = Remap(form(TITLES))
    assert rows(remap, [["Alien", "alien", ""], [b"Heat", "Amélie"]]) == [[3, 1], [0, 2]]
    assert remap.ids_of([[3, 1], [2, 2]]).tolist() == [["Alien", ""], ["Amélie"] * 2]
    assert remap.ids_of(0) == "Heat" and remap.ids_of([]).shape == (0,)


def test_unknown_strings():
    assert rows(Remap(TITLES, unknown=4), [["Up", "Heat"]]) == [[4, 0]]
    with pytest.raises(IndexError, match="'k', sample 1: the text at position 1 is not in the map"):
        rows(Remap(TITLES, unknown="raise"), [["Heat"], ["Heat", "Up"]])
    assert rows(Remap([]), ["Up"]) == rows(Remap([]), [1]) == [[]]


def test_ids_of():
    assert Remap([2**64 - 1, 5]).ids_of([1, 0]).tolist() == [5, 2**64 - 1]
    assert Remap([b"\xff", b"a"]).ids_of([0]).tolist() == [b"\xff"]
    shared_rows = Remap(["a", "b", "c"], [7, 2, 7])
    assert shared_rows.ids_of([7, 2]).tolist() == ["a", "b"]
    for remap, row in itertools.product([shared_rows, Remap([4]), Remap([])], [-1, 3, 8, 2**64 - 1]):
        with pytest.raises(IndexError, match=rf"rows\[0\] is {row}, which is the row of no id"):
            remap.ids_of([row])


def test_two_strings_with_one_hash_are_refused_by_name():
    first, second = hashing.collision()
    assert first != second and hashing.of_text(first) == hashing.of_text(second)
    with pytest.raises(ValueError, match="have the same hash") as refusal:
        Remap(["Heat", first, "Up", second])
    assert f"ids[1], {first!r}, and ids[3], {second!r}" in str(refusal.value)


@pytest.mark.parametrize(
    ("ids", "message"),
    [(["a", "b", "a"], r"ids\[2\] repeats 'a'"), (["a", 1], r"ids\[1\] is 1"), (["a", None], r"ids\[1\] is None"),
     ([1, "a"], "integers"), ({"a", "b"}, "no order"), ("ab", "ids")],
)  # fmt: skip
def test_bad_vocabularies(ids, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Remap(ids)


@pytest.mark.parametrize(
    ("processor", "column"),
    [
        (Hash(5), TITLES),
        (Cross(5), TITLES),
        (Bucketize([2**60, 2**60 + 1]), [2**60]),
        (Remap(TITLES[1:], [4, 2, 2], unknown=1), TITLES),
        (Remap([b"\xff", b"a"]), ["a"]),
    ],
)
def test_pickles_and_states_give_the_same_processor(processor, column):
    name, options, arrays = processor.state()
    for twin in (pickle.loads(pickle.dumps(processor)), ek.make_processor(name, **options, **arrays)):
        assert repr(twin) == repr(processor) and rows(twin, column) == rows(processor, column)


@pytest.mark.parametrize("options", [{}, {"pooling": None, "length": 2}])
@pytest.mark.parametrize("bad_ids", ["raise", "skip"])
@pytest.mark.parametrize(
    ("chain", "value", "message"),
    [
        ([], "17", "text, which table 't' cannot take; use Hash"),
        ([Truncate(1)], "17", "text, which table 't' cannot take"),
        ([lambda batch: batch.keep(batch.ids != 0)], "17", "text, which table 't' cannot take"),
        ([Modulo(5)], "17", "text, which Modulo cannot take"),
        ([Remap([17])], "17", "text, which a Remap of integers cannot take"),
        ([Bucketize([1])], "17", "text, which Bucketize cannot take"),
        ([Hash(5)], 17, "integers, which Hash cannot take; use Modulo"),
        ([Remap(["17"])], 17, "integers, which a Remap of strings cannot take"),
        ([Hash(5), Hash(5)], "17", "integers, which Hash cannot take"),
        ([], 0.0, "numbers, which table 't' cannot take; use Bucketize"),
        ([Modulo(5)], 1.5, "numbers, which Modulo cannot take"),
        ([Cross(5)], 1.5, "numbers, which Cross cannot take"),
    ],
)
def test_kinds_that_do_not_match(chain, value, message, bad_ids, options):
    key = ("k",) if chain and isinstance(chain[0], Cross) else "k"
    engine = ek.Engine([ek.Feature("k", TABLE, key=key, processors=chain, **options)], bad_ids=bad_ids)
    batch = ek.Batch.from_lists({"k": [value]}, numbers=["k"] if isinstance(value, float) else ())
    for call in (engine.lookup, engine.prepare):
        with pytest.raises(TypeError, match=f"'k' holds {message}"):
            call(batch)
    assert not engine.lookup({"k": [None]}).any()
