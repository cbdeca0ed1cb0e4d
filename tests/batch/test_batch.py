import enum
import pickle

import numpy as np
import pytest
from reference import as_lists

import embedkit as ek

BAGS = {"a": [[1, 2], []], "b": [[3], [4, 5, 6]]}
IDS, OFFSETS, LENGTHS = [1, 2, 3, 4, 5, 6], [0, 2, 2, 3, 6], [2, 0, 1, 3]


@pytest.mark.parametrize(
    "batch",
    [
        ek.Batch(["a", "b"], IDS, OFFSETS),
        ek.Batch.from_lengths(("a", "b"), IDS, LENGTHS),
        ek.Batch.from_lengths(["a", "b"], np.array(IDS, np.int32), np.array(LENGTHS, np.uint8).reshape(2, 2)),
        ek.Batch.from_lists(BAGS),
        ek.Batch.from_lists({"a": ((1, np.int8(2)), ()), "b": [np.array([3], np.uint64), range(4, 7)]}),
        pickle.loads(pickle.dumps(ek.Batch.from_lists(BAGS))),
    ],
)
def test_every_constructor_gives_the_same_batch(batch):
    assert (batch.keys, batch.size, batch.weights) == (("a", "b"), 2, None)
    assert (batch.ids.tolist(), batch.offsets.tolist(), batch.lengths.tolist()) == (IDS, OFFSETS, LENGTHS)
    assert batch.positions.tolist() == [0, 1, 0, 0, 1, 2]
    assert (batch["b"].keys, as_lists(batch["b"])) == (("b",), BAGS["b"])
    assert "a" in batch and "c" not in batch and list(batch) == ["a", "b"]
    assert repr(batch) == "Batch(keys=['a', 'b'], size=2, 6 ids)"


def test_matrices_are_bags_of_equal_length():
    matrix = np.arange(4).reshape(2, 2)
    for batch in (ek.Batch(["a"], matrix, None, matrix), ek.Batch.from_lists({"a": matrix}, {"a": matrix})):
        assert as_lists(batch) == as_lists(batch, batch.weights) == matrix.tolist()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_clean_arrays_are_shared_and_cannot_be_written_through_the_batch(dtype):
    ids = np.array(IDS, dtype)
    batch = ek.Batch(["a", "b"], ids, OFFSETS)
    assert np.shares_memory(batch.ids, ids) and ids.flags.writeable and not batch.ids.flags.writeable


def test_keys_without_weights_get_ones():
    assert ek.Batch.from_lists(BAGS, weights={"a": [[0.5, 2], []]}).weights.tolist() == [0.5, 2, 1, 1, 1, 1]


def test_all_64_bits_of_an_id_survive():
    ids = [2**64 - 1, 2**53 + 1, 1]
    assert ek.Batch.from_lists({"a": [ids[:2]], "b": [ids[2:]]}).ids.tolist() == ids


def test_enum_members_are_keys():
    keys = enum.Enum("Keys", {"SEEN": "seen"}, type=str)
    assert repr(ek.Batch.from_lists({keys.SEEN: [(1,)]}).keys) == "('seen',)"


def test_keep_notices_changed_offsets():
    batch = ek.Batch(["a"], [1, 2], offsets := np.array([0, 1, 2]))
    offsets[1] = 99
    with pytest.raises(ValueError, match=r"offsets\[2\]"):
        batch.keep([True, True])


def test_keep_and_replace():
    batch = ek.Batch(["a", "b"], IDS, OFFSETS, IDS)
    kept = batch.keep(batch.ids % 2 == 0)
    assert as_lists(kept) == as_lists(kept, kept.weights) == [[2], [], [], [4, 6]]
    assert batch.replace(ids=batch.ids + 1).weights.tolist() == IDS
    assert batch.replace(weights=None).weights is None


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ek.Batch(["a", "b", "a"], [], [0]), ValueError, r"keys\[2\] repeats 'a'"),
        (lambda: ek.Batch("ab", IDS, OFFSETS), TypeError, "list of names"),
        (lambda: ek.Batch([], [], [0]), ValueError, "at least one key"),
        (lambda: ek.Batch([1], [], [0]), TypeError, r"keys\[0\] must be a string"),
        (lambda: ek.Batch(["a", "b"], [1, 2, 3], [0, 1, 2, 3]), ValueError, "3 bags do not divide among 2 keys"),
        (lambda: ek.Batch(["a"], IDS, [0, 2]), ValueError, "append 6"),
        (lambda: ek.Batch(["a"], IDS, OFFSETS, [1]), ValueError, "6 ids .* 1 weights"),
        (lambda: ek.Batch.from_lengths(["a"], IDS, [2, -1, 5]), ValueError, r"lengths\[1\] is -1"),
        (lambda: ek.Batch.from_lengths(["a"], IDS, [2**62] * 4 + [6]), ValueError, r"lengths\[0\] is 4611"),
        (lambda: ek.Batch.from_lengths(["a"], IDS, [2, 3]), ValueError, "add up to 5, but there are 6"),
        (lambda: ek.Batch.from_lengths(["a", "b"], IDS, [[1, 1]] * 3), ValueError, r"shape \(2, samples\)"),
        (lambda: ek.Batch.from_lists({"a": [[1]], "b": []}), ValueError, "'b' has 0 samples, but key 'a' has 1"),
        (lambda: ek.Batch.from_lists({"a": [[1], [[2]]]}), ValueError, "key 'a', sample 1: a bag must be a flat list"),
        (lambda: ek.Batch.from_lists({"a": [[1], [0.5]]}), ValueError, r"key 'a', sample 1: bag\[0\] is 0.5"),
        (lambda: ek.Batch.from_lists({"a": [[-1], [2**63]]}), ValueError, "no 64-bit integer type"),
        (lambda: ek.Batch(["a"], [np.float32([2**24 + 1])], None), ValueError, "may have been rounded"),
        (lambda: ek.Batch.from_lists([[1]]), TypeError, "must map each key"),
        (lambda: ek.Batch.from_lists(BAGS, {"a": [[1], [1]]}), ValueError, "'a', sample 0: 2 ids, but 1 weights"),
        (lambda: ek.Batch.from_lists(BAGS, {"c": [[], []]}), ValueError, "weights for 'c'"),
        (lambda: ek.Batch.from_lists(BAGS)["c"], KeyError, "no key 'c'"),
        (lambda: ek.Batch.from_lists(BAGS).keep([0, 1, 0, 1, 0, 1]), ValueError, "6 booleans"),
    ],
)
def test_bad_batches(build, error, message):
    with pytest.raises(error, match=message):
        build()
