import pickle

import numpy as np
import pytest
import reference
from reference import T, assert_lookup

import embedkit as ek

TABLE = ek.Table("t", T)
TWO = [ek.Feature("a", TABLE), ek.Feature("b", TABLE, pooling="mean")]


@pytest.mark.parametrize("size", [0, 1, 3, 70])
@pytest.mark.parametrize("weighted", [False, True])
def test_every_format_and_pooling_in_one_engine(rng, size, weighted):
    engine = ek.Engine(reference.mixed_features(rng))
    batch = reference.batch_for(rng, engine.features, size, weighted=weighted)
    result = engine.lookup(batch)
    assert result.dtype == np.float32 and result.shape == (size, engine.width)
    assert_lookup(engine, batch, result)


@pytest.mark.parametrize(("size", "longest"), [(1, 30_000), (3, 4000), (1500, 9)])
def test_same_bits_at_any_thread_count(rng, size, longest):
    features = reference.mixed_features(rng)
    batch = reference.batch_for(rng, features, size, longest, weighted=True)
    assert len({ek.Engine(features, threads=n).lookup(batch).tobytes() for n in (1, 2, 3, 16)}) == 1


def test_keys_are_matched_by_name_on_every_call():
    engine = ek.Engine([*TWO, ek.Feature("again", ek.Table("u", -T[:, :1]), key="a")])
    bags = {"a": [[0, 1]], "b": [[2, 4]], "unread": [[999]]}
    for keys in (["a", "b"], ["b", "a"], ["unread", "b", "a"], ["a", "b"]):
        assert engine.lookup(ek.Batch.from_lists({key: bags[key] for key in keys})).tolist() == [
            [3] * 4 + [4] * 4 + [-3]
        ]
    assert engine.columns == {"a": slice(0, 4), "b": slice(4, 8), "again": slice(8, 9)}
    assert list(engine.tables) == ["t", "u"]
    with pytest.raises(ValueError, match=r"feature 'b' reads key 'b', which the batch lacks; it has \['a'\]"):
        engine.lookup(ek.Batch.from_lists({"a": [[0]]}))


def test_a_bad_id_is_named_and_the_engine_still_works():
    engine = ek.Engine(TWO)
    with pytest.raises(IndexError, match="feature 'b', sample 1: id 5 is outside table 't', which has 5 rows"):
        engine.lookup(ek.Batch.from_lists({"a": [[0], []], "b": [[], [1, 5]]}))
    assert engine.lookup(ek.Batch.from_lists({"a": [[0]], "b": [[1]]})).tolist() == [[1] * 4 + [2] * 4]


@pytest.mark.parametrize("threads", [1, 3])
def test_skipped_ids_are_left_out_and_counted(rng, threads):
    engine = ek.Engine(reference.mixed_features(rng), bad_ids="skip", threads=threads)
    batch = reference.batch_for(rng, engine.features, 4, longest=1500, weighted=True)
    bad = rng.random(len(batch.ids)) < 0.01
    batch = batch.replace(ids=np.where(bad, rng.choice([-1, 50, 2**40], len(bad)), batch.ids))
    assert_lookup(engine, batch, engine.lookup(batch))
    engine.lookup(batch)
    assert engine.skipped_ids == 2 * bad.sum()


@pytest.mark.parametrize("bad_ids", ["raise", "skip"])
@pytest.mark.parametrize("processors", [[], [ek.processors.Truncate(9)], [ek.processors.PositionWeighted([1] * 9)]])
@pytest.mark.parametrize(("index", "value"), [(0, 1), (1, -5), (1, 10**12), (2, 0), (3, 9), (4, 3), (4, 5)])
def test_offsets_changed_after_the_batch_was_built(bad_ids, processors, index, value):
    engine = ek.Engine([ek.Feature(name, TABLE, processors=processors) for name in "ab"], bad_ids=bad_ids)
    offsets = np.arange(5)
    batch = ek.Batch(["a", "b"], [0, 1, 2, 3], offsets)
    offsets[index] = value
    with pytest.raises(ValueError, match=r"offsets\[\d\]"):
        engine.lookup(batch)


def test_astype_and_pickle_keep_everything_else(rng):
    features = [
        ek.Feature("a", TABLE, key="k", pooling="max", padding_id=4),
        ek.Feature("b", ek.Table("u", T), key="k"),
    ]
    engine = ek.Engine([*features, ek.Feature("c", TABLE, key="k")], bad_ids="skip", threads=1)
    batch = ek.Batch.from_lists({"k": [[1, 4, 9]]})
    for other, formats in [
        (engine.astype("int4"), ["int4", "int4"]),
        (engine.astype({"u": "float16"}), ["float32", "float16"]),
        (pickle.loads(pickle.dumps(engine)), ["float32", "float32"]),
    ]:
        assert [table.format for table in other.tables.values()] == formats
        assert other.lookup(batch).tolist() == [[2] * 4 + [7] * 8]
    assert "Feature('a', Table('t', rows=5" in repr(engine) and "key='k', padding_id=4" in repr(engine)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ek.Engine([]), ValueError, "at least one feature"),
        (lambda: ek.Engine([TABLE]), TypeError, r"features\[0\] is a Table"),
        (lambda: ek.Engine(TWO * 2), ValueError, r"features\[2\] repeats the name 'a'"),
        (lambda: ek.Engine([*TWO, ek.Feature("c", ek.Table("t", -T))]), ValueError, "second table named 't'"),
        (lambda: ek.Engine(TWO, bad_ids="ignore"), ValueError, "'raise', 'skip', not 'ignore'"),
        (lambda: ek.Engine(TWO, backend="tpu"), ValueError, "unknown backend 'tpu'; the known ones are: cpu"),
        (lambda: ek.Engine(TWO, backend=object()), TypeError, "compile method"),
        (lambda: ek.Engine(TWO).lookup([[0]]), TypeError, "or a data frame, not list"),
        (lambda: ek.Engine(TWO).astype({"x": "int8"}), ValueError, "no table 'x'"),
        (lambda: ek.Feature("a", T), TypeError, "feature 'a': table must be a Table"),
        (lambda: ek.Feature("a", TABLE, pooling="min"), ValueError, "feature 'a': pooling"),
        (lambda: ek.Feature("a", TABLE, processors=len), TypeError, "must be a list"),
        (lambda: ek.Feature("a", TABLE, processors=["truncate"]), TypeError, "make_processor"),
    ],
)
def test_bad_engines(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_astype_copies_subclasses_with_their_own_constructors():
    class Halves(ek.processors.PositionWeighted):
        def __init__(self, count):
            super().__init__([0.5] * count)

    class Seen(ek.Feature):
        def __init__(self, table):
            super().__init__("k", table, processors=[Halves(3)], padding_id=-1)

    engine, request = ek.Engine([Seen(ek.Table("t", T))]), {"k": [[0, 1, 2], []]}
    assert engine.astype("float16").lookup(request).tolist() == engine.lookup(request).tolist() == [[3] * 4, [0] * 4]
