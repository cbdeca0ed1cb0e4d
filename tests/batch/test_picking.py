"""Taking samples and joining batches, against the same done to Python lists."""

import numpy as np
import pytest

import embedkit as ek
from embedkit.batch.picking import concat, take
from embedkit.processors import Modulo


def contents(batch):
    """{key: a list of (ids, weights) for each sample}, with weights of 1 where there are none."""
    result = {}
    for key in batch.keys:
        one = batch[key]
        weights = np.ones(len(one.ids)) if one.weights is None else one.weights
        ends = zip(one.offsets[:-1], one.offsets[1:], strict=True)
        result[key] = [(one.ids[a:b].tolist(), weights[a:b].tolist()) for a, b in ends]
    return result


def picked(batch, samples):
    return {key: [bags[i] for i in samples] for key, bags in contents(batch).items()}


def random_batch(rng, size, dtype=np.int64, weighted=False):
    lengths = np.concatenate([np.ones(size, int), rng.integers(0, 4, size), rng.integers(0, 90, size)])
    ids = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, lengths.sum(), dtype)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(rng.choice(["i4", "i8"]))
    return ek.Batch(["one", "few", "many"], ids, offsets, rng.random(len(ids), np.float32) if weighted else None)


def prepared_view():
    """A view with a processed key, a weighted key that two features read, and a shared key."""
    table = ek.Table("t", np.arange(40, dtype=np.float32).reshape(10, 4))
    engine = ek.Engine(
        [
            ek.Feature("tags", table, processors=[Modulo(3)]),
            ek.Feature("seen", table),
            ek.Feature("again", table, key="seen"),
            ek.Feature("user", table),
        ]
    )
    bags = {"tags": [[1, 2], [], [3]], "seen": [[4], [5, 6], []], "unused": [[7], [8], [9]]}
    batch = ek.Batch.from_lists(bags, {"seen": [[0.5], [2, 3], []]})
    return engine.prepare(batch, shared={"user": [[8, 9]]})


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_take_equals_picking_from_lists(dtype, weighted):
    rng = np.random.default_rng(0)
    for size, count in [(1, 5), (3, 0), (7, 1), (50, 200)]:
        batch, samples = random_batch(rng, size, dtype, weighted), rng.integers(-size, size, count)
        taken = take(batch, samples)
        assert contents(taken) == picked(batch, samples)
        assert (type(taken), taken.size, taken.ids.dtype) == (ek.Batch, count, dtype)
        assert taken.keys is batch.keys
        assert (taken.weights is not None) == weighted
        assert not np.shares_memory(taken.ids, batch.ids)


@pytest.mark.parametrize("samples", [np.s_[:], np.s_[2:5], np.s_[::-2], np.s_[9:], np.s_[-3:99], np.s_[1 :: 10**30]])
def test_take_of_a_slice(samples):
    for size in (0, 7):
        batch = random_batch(np.random.default_rng(1), size)
        assert contents(take(batch, samples)) == picked(batch, range(size)[samples])


def test_indices_of_any_integer_type():
    batch = random_batch(np.random.default_rng(2), 5)
    for samples in ([4, 2], (4.0, 2.0), range(4, 0, -2), np.uint8([4, 2]), np.uint64([4, 2]), np.int32([4, 0, 2])[::2]):
        assert contents(take(batch, samples)) == picked(batch, [4, 2])
    assert take(batch, []).size == 0


@pytest.mark.parametrize(
    ("samples", "error", "message"),
    [
        ([0, 3], IndexError, r"samples\[1\] is 3, but the batch has 3 samples"),
        ([-4], IndexError, r"samples\[0\] is -4"),
        ([2**64 - 1], IndexError, rf"samples\[0\] is {2**64 - 1}"),
        ([True, False, True], TypeError, "flatnonzero"),
        (np.ones(3, bool), TypeError, "flatnonzero"),
        (1, ValueError, "a list of one index"),
        ([[0]], ValueError, "must be 1-D"),
        ([0.5], ValueError, r"samples\[0\] is 0.5"),
        (["a"], TypeError, "must be integers"),
    ],
)
def test_take_refuses_bad_samples(samples, error, message):
    with pytest.raises(error, match=message):
        take(ek.Batch.from_lists({"a": [1, 2, 3]}), samples)


def test_kinds_are_kept():
    columns = {"city": ["Oslo", ["Rome", "Bern"]], "price": [1.5, 2.5], "hash": [2**63, 1], "id": [-1, 2]}
    batch = ek.Batch.from_lists(columns, numbers=["price"])
    for result, samples in [(take(batch, [1, 1, 0]), [1, 1, 0]), (concat([batch, batch]), [0, 1, 0, 1])]:
        assert result.kinds == batch.kinds
        assert contents(result) == picked(batch, samples)


@pytest.mark.parametrize("samples", [[], [1], [2, 0, 0, 1]])
def test_take_from_a_view(samples):
    view = prepared_view()
    taken = take(view, samples)
    assert contents(taken) == picked(view, samples)
    assert taken.keys is view.keys
    assert [taken[key].weights is None for key in view.keys] == [view[key].weights is None for key in view.keys]
    assert contents(take(taken, np.s_[::-1])) == picked(view, samples[::-1])


def test_take_does_not_repeat_a_shared_bag():
    engine = ek.Engine([ek.Feature(name, ek.Table(name, np.ones((2, 1), np.float32))) for name in "ab"])
    view = engine.prepare({"a": [0, 1]}, shared={"b": [np.zeros(10**6, np.int64)]})
    assert take(view, np.zeros(10**6, np.int64)).size == 10**6  # repeating it would take eight terabytes


@pytest.mark.parametrize("bad", [-1, 1, 99])
def test_offsets_that_changed_are_refused(bad):
    offsets = np.array([0, 2, 3, 4])
    batch = ek.Batch(["a"], [1, 2, 3, 4], offsets)
    offsets[2] = bad
    for call in (lambda: take(batch, [1, 2]), lambda: concat([batch, batch])):
        with pytest.raises(ValueError, match=rf"offsets\[[23]\] is .*{bad}"):
            call()


def test_concat_equals_joining_lists():
    rng = np.random.default_rng(3)
    for _ in range(30):
        batches = [
            random_batch(rng, rng.integers(6), rng.choice([np.int32, np.int64]), rng.random() < 0.3)
            for _ in range(rng.integers(1, 4))
        ]
        joined = concat(iter(batches))
        parts = [contents(batch) for batch in batches]
        assert contents(joined) == {key: [bag for part in parts for bag in part[key]] for key in joined.keys}
        assert (joined.weights is None) == all(batch.weights is None for batch in batches)
        assert not np.shares_memory(joined.ids, batches[0].ids)


def test_concat_of_views_repeats_shared_bags():
    view = prepared_view()
    joined = concat([view, take(view, [2, 0])])
    assert contents(joined) == picked(view, [0, 1, 2, 2, 0])
    assert joined["user"].weights is None


def test_concat_matches_keys_by_name_and_lets_empty_keys_be_of_any_kind():
    joined = concat([ek.Batch.from_lists(bags) for bags in ({"a": [[]], "b": [1]}, {"b": [2], "a": ["x"]})])
    expected = ek.Batch.from_lists({"a": [[], "x"], "b": [1, 2]})
    assert (joined.kinds, contents(joined)) == (expected.kinds, contents(expected))


@pytest.mark.parametrize(("signed", "unsigned"), [(-1, 5), (1, 2**63), (1, 2)])
def test_concat_of_signed_and_unsigned_ids(signed, unsigned):
    batches = [ek.Batch(["a"], ids, [0, 1]) for ids in (np.int32([signed]), np.uint64([unsigned]))]
    assert concat(batches).ids.tolist() == [signed, unsigned]


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ([], ValueError, "no batches"),
        ([{"a": [1]}, {"a": [1], "b": [1]}], ValueError, r"batches\[1\] has the keys .* only one of them has 'b'"),
        ([{"a": [[]]}, {"a": [1]}, {"a": ["x"]}], TypeError, r"'text' in batches\[2\], .* 'id' in batches\[1\]"),
        ([{"a": [2**63]}, {"a": [-1]}], ValueError, r"negative ids in batches\[1\] and .* in batches\[0\]"),
    ],
)
def test_concat_refuses_batches_that_differ(columns, error, message):
    with pytest.raises(error, match=message):
        concat([ek.Batch.from_lists(bags) for bags in columns])


def test_concat_refuses_what_is_no_list_of_batches():
    batch = ek.Batch.from_lists({"a": [1]})
    with pytest.raises(TypeError, match="not one Batch"):
        concat(batch)
    with pytest.raises(TypeError, match=r"batches\[1\] is a dict"):
        concat([batch, {"a": [1]}])
