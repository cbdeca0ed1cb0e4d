import pickle

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import T, as_lists, assert_lookup

import embedkit as ek
from embedkit.processors import Modulo, PositionWeighted, Remap, Truncate
from embedkit.testing import check_processor

TABLE = ek.Table("t", T)


def bags_of(ids):
    return st.lists(st.lists(ids, max_size=6), max_size=5)


def run(processor, bags, weighted):
    """Bags of (id, weight) after a processor. An id's weight starts as its position + 2."""
    weights = {"f": [list(range(2, len(bag) + 2)) for bag in bags]} if weighted else None
    result = processor(ek.Batch.from_lists({"f": bags}, weights))
    weights = np.ones(len(result.ids)) if result.weights is None else result.weights
    return [list(zip(*pair, strict=True)) for pair in zip(as_lists(result), as_lists(result, weights), strict=True)]


def pairs(bag, weighted):
    return [(id, position + 2 if weighted else 1) for position, id in enumerate(bag)]


@given(bags_of(st.integers(0, 99)), st.booleans(), st.integers(0, 7))
def test_truncate(bags, weighted, length):
    assert run(Truncate(length), bags, weighted) == [pairs(bag, weighted)[:length] for bag in bags]
    assert run(Truncate(length, keep="last"), bags, weighted) == [pairs(b, weighted)[::-1][:length][::-1] for b in bags]


@given(bags_of(st.integers(0, 99)), st.booleans(), st.booleans())
def test_position_weighted(bags, weighted, replace):
    expected = [[(id, w * 2**i) for i, (id, w) in enumerate(pairs(bag, weighted and not replace))] for bag in bags]
    assert run(PositionWeighted(2 ** np.arange(6), replace=replace), bags, weighted) == expected


@given(
    bags_of(st.integers(-(2**63), 2**63 - 1)) | bags_of(st.integers(0, 2**64 - 1)),
    st.booleans(),
    st.integers(1, 9) | st.integers(1, 2**63 - 1),
)
def test_modulo(bags, weighted, buckets):
    assert run(Modulo(buckets), bags, weighted) == [[(id % buckets, w) for id, w in pairs(b, weighted)] for b in bags]


@given(
    bags_of(st.integers(-3, 3)),
    st.booleans(),
    st.dictionaries(st.integers(-3, 3), st.integers(0, 9)),
    st.integers(0, 60),
)
def test_remap(bags, weighted, mapping, shift):
    bags, mapping = [[id << shift for id in bag] for bag in bags], {id << shift: row for id, row in mapping.items()}
    arrays, given_pairs = (list(mapping), list(mapping.values())), [pairs(bag, weighted) for bag in bags]
    assert run(Remap(*arrays), bags, weighted) == [[(mapping[i], w) for i, w in b if i in mapping] for b in given_pairs]
    assert run(Remap(*arrays, unknown=7), bags, weighted) == [
        [(mapping.get(i, 7), w) for i, w in b] for b in given_pairs
    ]


def test_remap_finds_every_id_of_a_large_map(rng):
    ids = np.unique(rng.integers(0, 2**64, 100_000, np.uint64))
    order = rng.permutation(len(ids))
    np.testing.assert_array_equal(Remap(ids, unknown="raise")(ek.Batch(["f"], ids[order][None], None)).ids, order)


def drop_odd(batch):
    return batch.keep(batch.ids % 2 == 0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_chains_leave_column_order_and_other_features_alone(rng, weighted, dtype):
    chains = [
        lambda i: [],
        lambda i: [Truncate(i % 5, keep=["first", "last"][i % 2]), PositionWeighted(rng.random(4), replace=i % 4 > 1)],
        lambda i: [drop_odd, Modulo(i)],
        lambda i: [Remap(rng.permutation(50)[:30], unknown=["drop", 2][i % 2]), drop_odd],
        lambda i: [lambda batch: batch.replace(ids=batch.ids // 2, weights=None)],
    ]
    features = [
        ek.Feature(
            f.name, f.table, pooling=f.pooling, key=f"k{i % 4}", processors=chains[i % 5](i), padding_id=f.padding_id
        )
        for i, f in enumerate(reference.mixed_features(rng))
    ]
    batch = reference.batch_for(rng, features, 9, weighted=weighted)
    batch = batch.replace(ids=batch.ids.astype(dtype), offsets=batch.offsets.astype(dtype))
    assert_lookup(engine := ek.Engine(features), batch, engine.lookup(batch))


def test_features_that_share_a_chain_reach_it_in_one_call():
    seen = []

    class Spy(Truncate):
        def __call__(self, batch):
            seen.append((batch.keys, as_lists(batch)))
            return super().__call__(batch)

    spy = Spy(1)
    features = [ek.Feature(name, TABLE, key="k", processors=[spy] if name != "b" else []) for name in "abc"]
    assert ek.Engine(features).lookup(ek.Batch.from_lists({"k": [[0, 4]]}))[0, ::4].tolist() == [1, 6, 1]
    assert seen == [(("a", "c"), [[0, 4], [0, 4]])]


@pytest.mark.parametrize(
    ("padding_id", "processor", "bag", "expected"),
    [
        (-1, Modulo(5), [1, -1, -1], 2),
        (0, Modulo(5), [5, 10, 0], 2),
        (0, Modulo(5), [2**64 - 2, 0], 5),
        (0, Remap([100, 200]), [100, 0], 1),
        (-1, Remap([100, 200], unknown=4), [100, -1], 1),
        (-1, Truncate(2, keep="last"), [1, 2, -1, -1], 5),
        (-1, PositionWeighted([10, 1]), [-1, 1, 2], 23),
    ],
)
def test_padding_is_removed_before_processors_run(padding_id, processor, bag, expected):
    engine = ek.Engine([ek.Feature("f", TABLE, padding_id=padding_id, processors=[processor])])
    assert engine.lookup(ek.Batch.from_lists({"f": [bag]}))[0, 0] == expected


def write_in_place(batch):
    batch.ids[:] = 0
    return batch


@pytest.mark.parametrize(
    ("processor", "error", "message"),
    [
        (PositionWeighted([1, 1]), ValueError, r"PositionWeighted .*'f', sample 1 has 4 ids, .* 2 .*Truncate\(2\)"),
        (Remap([0, 1], unknown="raise"), IndexError, "Remap .*'f', sample 1: id 2 is not in the map"),
        (lambda b: None, ValueError, "<lambda> on feature 'f' returned NoneType"),
        (lambda b: ek.Batch(["g"], b.ids, b.offsets), ValueError, "on feature 'f' returned the keys"),
        (lambda b: b.replace(offsets=[0, 5]), ValueError, "on feature 'f' returned 1 samples for 2"),
        (lambda b: b.replace(weights=[1]), ValueError, "on feature 'f': there are 5 ids"),
        (lambda b: b.replace(ids=b.ids / 2), ValueError, r"on feature 'f': ids\[2\] is 0.5"),
        (lambda b: b.replace(ids=b.ids + 2), IndexError, "feature 'f' after <lambda>, sample 1: id 5"),
        (write_in_place, ValueError, "write_in_place on feature 'f': .*read-only"),
        (lambda b: 1 / 0, ZeroDivisionError, "in processor <lambda> on feature 'f'"),
    ],
)
def test_errors_name_the_processor_and_the_feature(processor, error, message):
    engine = ek.Engine([ek.Feature("f", TABLE, key="k", processors=[processor])])
    with pytest.raises(error, match=message):
        engine.lookup(ek.Batch.from_lists({"k": [[0], [0, 1, 2, 3]]}))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Truncate(-1), ValueError, "length must be from 0"),
        (lambda: Truncate(2, keep="middle"), ValueError, "'first', 'last'"),
        (lambda: Modulo(0), ValueError, "buckets must be from 1"),
        (lambda: Modulo(1e6), TypeError, "must be an integer"),
        (lambda: PositionWeighted([[1.0]]), ValueError, "1-D"),
        (lambda: PositionWeighted([1, np.inf]), ValueError, r"weights\[1\] is inf"),
        (lambda: Remap([5, 6, 5]), ValueError, r"ids\[2\] repeats 5"),
        (lambda: Remap([5, 6], [0]), ValueError, "2 ids, but 1 rows"),
        (lambda: Remap([5, 6], [0, -1]), ValueError, r"rows\[1\] is -1"),
        (lambda: Remap([5], unknown="keep"), ValueError, "'drop', 'raise'"),
        (lambda: Truncate(2)([[1]]), TypeError, "takes a Batch"),
    ],
)
def test_bad_options(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    ("processor", "text"),
    [
        (Truncate(3, keep="last"), "Truncate(length=3, keep='last')"),
        (Modulo(7), "Modulo(buckets=7)"),
        (PositionWeighted(np.arange(9), replace=True), "PositionWeighted(weights=<9 values>, replace=True)"),
        (Remap([4, 2], [1, 9], unknown=3), "Remap(ids=<2 values>, rows=<2 values>, unknown=3)"),
    ],
)
def test_built_ins_conform_and_pickle(processor, text):
    check_processor(processor)
    assert repr(processor) == repr(pickle.loads(pickle.dumps(processor))) == text
