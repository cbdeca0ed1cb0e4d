"""One large table's backward pass gives the same bits however many threads share it."""

import numpy as np
import pytest
import reference
from reference import POOLINGS

import embedkit as ek
from embedkit._native.drivers.backward import Backward
from embedkit._native.drivers.descriptors import (
    ASSIGN,
    WRITE_OUT,
    PooledFeature,
    Rule,
)
from embedkit.tables.formats import FLOAT32

THREADS = 1, 2, 3, 7
SIZE, DIM = 1500, 5


def long_bags(rng, rows, lengths=(20, 1, 0), weighted=False):
    """A key for each mean length, with the low rows popular."""
    counts = np.concatenate([rng.integers(0, 2 * length + 1, SIZE) for length in lengths])
    ids = (rows ** rng.random(counts.sum())).astype(rng.choice(["i4", "i8"])) - 1
    weights = rng.standard_normal(len(ids), np.float32) if weighted else None
    return [f"k{i}" for i in range(len(lengths))], ids, np.cumsum([0, *counts]).astype(ids.dtype), weights


def outcome(threads, values, batch, grad, pooling="sum", padding_id=None, skip=False, fixed=None, wanted=True):
    """The bytes of all that a backward pass makes, with every key in one table and the last also in a small one."""
    large, small = values.copy(), values.copy()
    uses = []
    for key, name in enumerate(batch.keys):
        weight_grads = None if batch.weights is None else np.empty(len(batch[name].ids), np.float32)
        feature = PooledFeature(FLOAT32.block(large, DIM), pooling, padding_id, key * DIM)
        uses.append((feature, batch, key, grad, weight_grads))
    last = PooledFeature(FLOAT32.block(small, DIM), "sum", padding_id), batch, len(uses) - 1, grad, None
    backward = Backward(threads)
    counts = backward.collect([([last], True, None), (uses, wanted, fixed)], skip)
    if counts is None:
        return None
    rows, sums = np.empty(counts[1], np.int64), np.empty((counts[1], DIM), np.float32)
    state = np.zeros(len(values), np.float32)
    backward.apply([(Rule("sgd", rate=0.1), (), 0, None), (WRITE_OUT, (sums,), 0, rows)])
    backward.apply([None, (ASSIGN, (sums,), 0, None)])
    np.testing.assert_array_equal(large[rows], sums)
    backward.apply([None, (Rule("rowwise_adagrad", rate=0.1, eps=0.01), (state,), 0, None)])
    made = [rows, sums, state, large, small, *(use[-1] for use in uses if batch.weights is not None)]
    return *counts, backward.largest_sum(), *(array.tobytes() for array in made)


def same_outcome(rng, rows, arrays, **options):
    batch = ek.Batch(*arrays)
    values, grad = (rng.standard_normal(shape, np.float32) for shape in [(rows, DIM), (SIZE, len(batch.keys) * DIM)])
    outcomes = {outcome(threads, values, batch, grad, **options) for threads in THREADS}
    assert len(outcomes) == 1
    return outcomes.pop()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_poolings_weights_and_ids_that_are_left_out(rng, pooling, weighted):
    keys, ids, offsets, weights = arrays = long_bags(rng, 9000, weighted=weighted)
    assert same_outcome(rng, 9000, arrays, pooling=pooling)[1] == len(np.unique(ids))
    fixed = rng.random(9000) < 0.3
    ids[::17], ids[5::31] = -4, 9000
    options = {"padding_id": 0, "skip": True, "fixed": np.packbits(fixed, bitorder="little")}
    count = same_outcome(rng, 9000, (keys, ids, offsets, weights), pooling=pooling, **options)[1]
    assert count == len(np.setdiff1d(ids, [-4, 0, 9000, *np.flatnonzero(fixed)]))


@pytest.mark.parametrize(("rows", "id"), [(1, 0), (50, 49), (50, -1)])
def test_every_id_is_the_same(rng, rows, id):
    keys, ids, offsets, _ = long_bags(rng, rows)
    assert same_outcome(rng, rows, (keys, np.full_like(ids, id), offsets), padding_id=-1)[1] == (id >= 0)


def test_few_ids_one_huge_bag_and_a_table_that_is_not_trained(rng):
    assert same_outcome(rng, 99, long_bags(rng, 99, lengths=[1, 1, 1, 0, 0, 0]))
    assert same_outcome(rng, 99, (["k", "none"], rng.integers(0, 99, 30_000), [0] + [30_000] * (2 * SIZE)))[1] == 99
    assert same_outcome(rng, 99, long_bags(rng, 99, weighted=True), wanted=False)[1] == 0


@pytest.mark.parametrize("place", [0, 0.5, 1])
def test_bad_input_anywhere_is_noticed(rng, place):
    values, grad = np.zeros((99, DIM), np.float32), np.zeros((SIZE, 3 * DIM), np.float32)
    _, ids, offsets, _ = arrays = long_bags(rng, 99)
    batch, sample = ek.Batch(*arrays), int(place * (SIZE - 2)) + 1
    faults = [(ids, int(place * (len(ids) - 1)), 99), (grad, sample, np.nan)]
    for array, index, bad in [*faults, (offsets, sample, -1), (offsets, sample, len(ids))]:
        good, array[index] = array[index].copy(), bad
        assert [outcome(threads, values, batch, grad) for threads in THREADS] == [None] * 4
        array[index] = good
    assert outcome(2, values, batch, grad)


@pytest.mark.parametrize("pooling", POOLINGS)
def test_a_split_pass_matches_the_reference(rng, pooling):
    table, ids = reference.table(rng, 3000, 40, "float32"), rng.integers(0, 3000, (800, 15))
    grad, weights = rng.standard_normal((800, 40), np.float32), rng.standard_normal(ids.shape, np.float32)
    rows, grads, to_weights = ek.embedding_bag_backward(
        table, ids, None, grad, pooling=pooling, weights=weights, threads=3
    )
    dense, touched, expected = reference.backward(
        table, ids.ravel(), np.arange(801) * 15, grad, pooling, weights=weights.ravel()
    )
    assert rows.tolist() == np.flatnonzero(touched).tolist()
    np.testing.assert_allclose(grads, dense[touched], atol=1e-4)
    np.testing.assert_allclose(to_weights.ravel(), expected, atol=1e-4)
