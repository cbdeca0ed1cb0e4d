import pickle
from dataclasses import replace

import hashing
import numpy as np
import pytest
import reference
from reference import T

import embedkit as ek
from embedkit.processors import Cross, Hash, Modulo, PositionWeighted, Remap, Truncate
from embedkit.sharding import Plan, ShardedBackend, Worker, plan, sizes

TABLE = ek.Table("t", T[:, :1])  # row r holds r + 1


def engine_with(*processors, **options):
    return ek.Engine([ek.Feature("f", TABLE, processors=processors, **options)])


def values(engine, ids):
    return engine.lookup({"f": ids})[:, 0].tolist()


@pytest.mark.parametrize("format", reference.FORMATS)
def test_rows_are_stored_in_the_tables_format(rng, tmp_path, format):
    before, vectors = rng.standard_normal((3, 16), np.float32), rng.standard_normal((2, 16), np.float32)
    feature = ek.Feature("f", ek.Table("t", before).astype(format), processors=[Remap(["a", "b", "c"])])
    ek.save(ek.Engine([feature]), tmp_path / "m")
    old = ek.load(tmp_path / "m", mmap=True)
    new = old.updated("f", ["é", "b"], vectors.astype(np.float64))
    after = np.stack([before[0], vectors[1], before[2], vectors[0]])
    expected = reference.pack(after, format) if format in reference.BITS else after.astype(reference.FLOATS[format])
    assert new.tables["t"].data.tobytes() == expected.tobytes() and new.tables["t"].data.ctypes.data % 64 == 0
    assert old.tables["t"].data.tobytes() == feature.table.data.tobytes() and not old.lookup({"f": ["é"]}).any()
    ek.save(new, tmp_path / "m")
    for engine in (new, ek.load(tmp_path / "m", verify=True), pickle.loads(pickle.dumps(new))):
        assert engine.prepare({"f": ["a", "b", "c", "é"]}).ids.tolist() == [0, 1, 2, 3]
        assert engine.features[0].processors[0].ids_of([3, 1]).tolist() == ["é", "b"]


@pytest.mark.parametrize(
    ("chain", "id"),
    [
        ([], 3),
        ([Modulo(5)], 2**64 - 2),
        ([Hash(5)], "Oslo"),
        ([Truncate(2), Remap(["a"], unknown=1), PositionWeighted([1])], "new"),
        ([Remap(np.int32([4, 5]), [1, 1], unknown="raise")], 2**64 - 1),
        ([Remap([])], "new"),
        ([Remap([])], -9),
        ([Hash(1000), Remap([1])], "new"),
        ([Remap([7], [12]), Modulo(5)], 7),
        ([lambda batch: batch.replace(ids=batch.ids - 1)], 5),
    ],
)
def test_ids_go_through_the_chain(chain, id):
    old = engine_with(*chain)
    new = old.updated("f", [id], [[9.0]])
    assert values(new, [id]) == [9]
    assert (new.tables["t"].data[:5] != TABLE.data).sum() + new.tables["t"].rows - 5 == 1


def test_other_tables_behind_the_remap_give_a_new_id_what_they_gave_before():
    ids, other = Remap([10], unknown=1), ek.Table("u", T[:, :1])
    parts = {"f": (TABLE, ids), "twin": (TABLE, ids), "own": (TABLE, Remap([10])), "apart": (other, ids)}
    features = [ek.Feature(name, table, key="f", processors=[remap]) for name, (table, remap) in parts.items()]
    old = ek.Engine(features, bad_ids="skip")
    new = old.updated("f", [20, 10], [[8], [7]])
    assert new.lookup({"f": [10, 20, 30]}).tolist() == [[7, 7, 7, 1], [8, 8, 0, 2], [2, 2, 0, 2]]
    assert new.tables["u"].rows == 6 and "skip" in repr(new)
    assert new.features[0].processors[0] is new.features[1].processors[0]


def test_a_prepared_batch_lasts_until_a_remap_grows():
    old = engine_with(Remap([10]))
    prepared = pickle.loads(pickle.dumps(old.prepare({"f": [10]})))
    assert old.updated("f", [10], [[7]]).lookup(prepared).tolist() == [[7]]
    with pytest.raises(ValueError, match="prepare it again"):
        old.updated("f", [11], [[7]]).lookup(prepared)


@pytest.mark.parametrize("kind", [int, str])
def test_many_updates_equal_a_dict(rng, kind):
    expected = {kind(i): i + 1.0 for i in range(5)}
    engine, everything = engine_with(Remap(list(expected))), [kind(i) for i in range(400)]
    for _ in range(60):
        ids = [kind(i) for i in rng.choice(400, rng.integers(12), replace=False).tolist()]
        vectors = rng.standard_normal((len(ids), 1), np.float32)
        engine = engine.updated("f", ids, vectors)
        expected |= dict(zip(ids, vectors[:, 0].tolist(), strict=True))
        assert values(engine, everything) == [expected.get(id, 0) for id in everything]
    assert engine.features[0].processors[0].ids_of(np.arange(engine.tables["t"].rows)).tolist() == list(expected)


FIRST, SECOND = hashing.collision()


@pytest.mark.parametrize(
    ("engine", "ids", "vectors", "message"),
    [
        (engine_with(), [1, 1], [[0], [0]], r"ids\[1\] repeats 1"),
        (engine_with(Remap(["a"])), ["b", "b"], [[0], [0]], "repeats 'b'"),
        (engine_with(Modulo(5)), [1, 6], [[0], [0]], r"ids\[0\], 1, and ids\[1\], 6, both have row 1"),
        (engine_with(Remap([FIRST])), [SECOND], [[0]], f"same hash as '{FIRST}'"),
        (engine_with(Remap(["a", FIRST], [3, 3])), [SECOND], [[0]], f"same hash as '{FIRST}'"),
        (engine_with(), [5], [[0]], "has row 5, but table 't' has 5 rows"),
        (engine_with(), [-1], [[0]], "has row -1"),
        (engine_with(padding_id=0), [0], [[0]], "is padding"),
        (engine_with(), ["1"], [[0]], "holds text"),
        (engine_with(Remap([1])), ["1"], [[0]], "holds text"),
        (engine_with(Remap(["1"])), [1], [[0]], "holds integers"),
        (engine_with(Remap(["a"])), [b"\xff"], [[0]], "utf-8"),
        (engine_with(), [1], [[0, 0]], r"shape \(1, 1\)"),
        (engine_with(), [1, 2], [[0]], r"shape \(2, 1\)"),
        (engine_with(), [1], [[np.nan]], r"vectors\[0, 0\] is nan"),
        (engine_with(), [1], [[1e39]], "vectors: .*row 0"),
        (engine_with().astype("float16"), [1, 2], [[0], [1e5]], "vectors: .*row 1"),
        (engine_with(Truncate(0)), [1], [[0]], r"gives ids\[0\] 0 rows"),
        (engine_with(Remap([1]), Modulo(5)), [2], [[0]], "Remap, which cannot take new ids here"),
        (
            engine_with(Remap([1]), lambda b: b.replace(ids=b.ids % 5)),
            [2],
            [[0]],
            "a later processor changes their rows",
        ),
        (engine_with(Remap([1], unknown=0), Remap([0])), [2], [[0]], "id 2 is not in the map"),
        (engine_with(Cross(5), key=("a", "b")), [1], [[0]], "reads several keys"),
    ],
)
def test_bad_updates(engine, ids, vectors, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=f"(?s)updating feature 'f': .*{message}"):
        engine.updated("f", ids, vectors)


def test_an_unknown_feature():
    with pytest.raises(ValueError, match="no feature 'g'; there are"):
        engine_with().updated("g", [1], [[0]])


def test_new_ids_never_take_a_row_that_the_remap_already_gives():
    engine = ek.Engine([pickle.loads(pickle.dumps(ek.Feature("f", TABLE, processors=[Remap([1], unknown=5)])))])
    with pytest.raises(ValueError, match="already gives row 5"):
        engine.updated("f", [2], [[0]])


def behind_caches(roomy):
    nbytes = sizes.cache_bytes(roomy.specs[0], range(64), 2)
    shards = tuple(replace(shard, nbytes=nbytes, cached=True) for shard in roomy.shards)
    return Plan(roomy.specs, roomy.workers, shards, 1)


@pytest.mark.parametrize("strategy", ["table_wise", "row_wise", "column_wise", "replicated", "cached"])
def test_a_plan_grows_with_its_table(rng, strategy):
    table, vectors = reference.table(rng, 40, 64, "int8"), rng.standard_normal((3, 64))
    workers = [Worker(name, "1MB", disk="1MB") for name in "xy"]
    placed = plan([table.spec], workers, strategies=["row_wise" if strategy == "cached" else strategy])
    backend = ShardedBackend(behind_caches(placed) if strategy == "cached" else placed)
    features, request = [ek.Feature("f", table, processors=[Remap(range(40))])], {"f": [0, 39, 50, 60]}
    old = ek.Engine(features, backend=backend)
    before = old.lookup(request)
    new, on_cpu = (engine.updated("f", [50, 0, 60], vectors) for engine in (old, ek.Engine(features)))
    np.testing.assert_allclose(new.lookup(request), on_cpu.lookup(request), atol=1e-6)
    assert (old.lookup(request) == before).all() and backend.plan.specs[0].rows == 40


def test_a_plan_without_room_says_so():
    placed = plan([TABLE.spec], [Worker("x", 100)], batch_size=1)
    engine = ek.Engine(engine_with(Remap([1])).features, backend=ShardedBackend(placed))
    with pytest.raises(ValueError, match="no room for table 't' to grow to 55 rows: worker 'x' would need"):
        engine.updated("f", range(100, 150), np.zeros((50, 1)))
