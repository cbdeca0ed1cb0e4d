"""`assign`, growth, clocks, erasing and tracking, as a user meets them."""

import gc

import numpy as np
import pytest
from example_plugins import SortedIds
from live_models import answers, contents, learn, live_trainer

import embedkit as ek
from embedkit.engine.engine import model_of
from embedkit.processors import Cross, PositionWeighted, Remap, Truncate, Vocabulary
from embedkit.sharding import ShardedBackend, Worker, plan
from embedkit.training import SGD, Adagrad, Trainer
from embedkit.training.deltas import gather

pytestmark = pytest.mark.usefixtures("example_plugins")
DAY, NOW = 86_400, 1.7e9


def one(*processors, rows=8, **options):
    return ek.Engine([ek.Feature("x", ek.Table("t", np.zeros((rows, 1))), processors=processors, **options)])


def values(engine, ids):
    return engine.lookup({"x": ids})[:, 0].tolist()


def known(processor):
    return set(processor.ids_of(np.flatnonzero(processor.row_mask())).tolist())


def follow(trainer, served, folder):
    """Send a delta, and check that the server is then a full export."""
    trainer.save_delta(folder / "delta", served.version)
    served.apply(folder / "delta")
    ek.save(served, folder / "served")
    ek.save(trainer.engine.astype({name: table.format for name, table in served.tables.items()}), folder / "export")
    assert (folder / "served").read_bytes() == (folder / "export").read_bytes()


def served_copy(trainer, folder, format="float32"):
    ek.save(trainer.engine.astype(format), folder / "base")
    return ek.load(folder / "base", mmap=True)


@pytest.mark.parametrize(
    "mapping",
    [
        lambda: Remap([7, 8]),
        lambda: Remap([7, 8], [1, 1], unknown=0),
        lambda: Remap.fit([7], unknown_rows=1),
        lambda: Vocabulary(),
        lambda: Vocabulary(unknown=range(2), min_count=5),
        lambda: SortedIds([7, 8]),
    ],
)
def test_assigned_ids_reach_a_mapped_server_in_a_delta(mapping, tmp_path):
    trainer = Trainer(engine := one(mapping(), rows=2), None, track_changes=True)
    served = served_copy(trainer, tmp_path)
    taken, selection = served.tables["t"], served.select("x")
    for start in (100, 103):
        trainer.assign("x", [start, 7, start + 1, start + 2], [[1], [2], [3], [4]])
        follow(trainer, served, tmp_path)
    assert values(engine, [100, 7, 105]) == values(selection, [100, 7, 105]) == [1, 2, 4]
    assert (
        taken.data.tobytes() == engine.tables["t"].data.tobytes()
        and taken.rows == served.features[0].processors[0].table_rows
    )
    assert served.top_k("x", [1.0], 2)[0].tolist() == [102, 105]


def test_a_table_taken_from_a_mapped_model_follows_a_delta(tmp_path):
    trainer = Trainer(one(), SGD(1), track_changes=True)
    served = served_copy(trainer, tmp_path)
    taken, other = served.tables["t"], ek.Engine(served.features)
    trainer.step({"x": [3]}, [[-5]])
    follow(trainer, served, tmp_path)
    assert taken.data[3] == 5 and values(other, [3]) == [5]


def test_assign_starts_the_optimizer_afresh_and_changes_nothing_when_it_fails():
    trainer = Trainer(engine := one(Remap([1, 2]), rows=2), Adagrad(1))
    trainer.step({"x": [1, 2]}, [[-3], [-3]])
    trainer.assign("x", [1, 9], [[10], [20]])
    trainer.step({"x": [1, 2, 9]}, [[-4], [-4], [-4]])
    assert values(engine, [1, 2, 9]) == pytest.approx([11, 1.8, 21])
    before = contents(trainer := live_trainer())
    for name, ids, vectors in [("user", ["new", "ann"], [[0] * 4, [np.nan] * 4]), ("item", [5, 6, 7], np.ones((3, 4)))]:
        with pytest.raises(ValueError, match=r"is nan|3 ids do not fit in a Vocabulary with the capacity 2"):
            trainer.assign(name, ids, vectors)
    assert contents(trainer) == before


def test_a_trainer_without_an_optimizer_makes_no_step_and_can_be_resumed(tmp_path):
    trainer = Trainer(one(Vocabulary(), rows=0), None, track_changes=True)
    served = served_copy(trainer, tmp_path)
    trainer.assign("x", ["a"], [[1]])
    with pytest.raises(ValueError, match="has no optimizer, so its rows change only by assign"):
        trainer.step(trainer.prepare({"x": ["a", "b"]}), [[1], [1]])
    trainer.save(tmp_path / "run")
    (resumed := Trainer.load(tmp_path / "run")).assign("x", ["b"], [[2]])
    follow(resumed, served, tmp_path)
    assert resumed.optimizer is None and values(served, ["a", "b"]) == [1, 2]


def test_a_remap_that_grew_before_a_checkpoint_is_in_the_next_delta(tmp_path):
    trainer = live_trainer()
    served = served_copy(trainer, tmp_path)
    trainer.assign("tag", ["z"], np.ones((1, 4)))
    trainer.save(tmp_path / "run")
    follow(Trainer.load(tmp_path / "run"), served, tmp_path)
    assert answers(served) == answers(trainer.engine)


def test_a_table_wraps_the_users_array_until_it_grows_and_then_moves_rarely(tmp_path):
    array, ids = np.zeros((3, 2), np.float32), Vocabulary()
    table = ek.Table("t", array)
    engine = ek.Engine([ek.Feature("x", table, processors=[ids]), ek.Feature("row", table)])
    trainer, addresses = Trainer(engine, Adagrad(1), init=0), set()
    for id in range(1000):
        trainer.step(trainer.prepare({"x": [id]}, features="x"), [[-1, -1]])
        assert (table.data is array) == (id < 3)
        addresses.add(table.data.ctypes.data)
    assert len(addresses) < 20 and table.rows == ids.table_rows == 1000 and (table.data == 1).all()
    with pytest.raises(IndexError, match="id 1000 is outside"):
        engine.select("row").lookup({"row": [1000]})
    ek.save(engine, tmp_path / "m")
    assert ek.load(tmp_path / "m").tables["t"].rows == 1000 and (tmp_path / "m").stat().st_size < 1000 * 56


def test_a_growing_vocabulary_feeds_a_sequence_and_reuses_freed_rows():
    trainer = Trainer(engine := one(Truncate(2), ids := Vocabulary(), rows=0, pooling=None, length=2), SGD(1), init=0)
    trainer.step(trainer.prepare({"x": [["a", "b", "cut"]]}), [[-1, -2]])
    assert engine.lookup({"x": [["b", "a"]]}).tolist() == [[2, 1]]
    trainer.forget("x", ["a"])
    assert trainer.prepare({"x": ["c", "d"]}).ids.tolist() == [0, 2] and known(ids) == {"b", "c", "d"}


def test_a_backend_that_cannot_grow_a_table_says_so():
    features = one(Vocabulary()).features
    engine = ek.Engine(features, backend=ShardedBackend(plan([features[0].table.spec], [Worker("a", "1MB")])))
    with pytest.raises(ValueError, match=r"the backend ShardedBackend cannot grow .* give it a capacity"):
        Trainer(engine, SGD(1))


def test_tracked_rows_change_only_through_their_own_engine():
    array, weights = np.zeros((2, 1), np.float32), PositionWeighted([1])
    engine = ek.Engine([ek.Feature("x", table := ek.Table("t", array), processors=[weights])])
    other = Trainer(ek.Engine([ek.Feature("x", table)]), SGD(1))
    tracked = Trainer(engine, SGD(1), track_changes=True)
    for rows in (table.data, array):
        with pytest.raises(ValueError, match="read-only"):
            rows[0] = 1
    for change in (lambda: other.step({"x": [0]}, [[1]]), lambda: other.assign("x", [0], [[1]])):
        with pytest.raises(ValueError, match="another engine tracks or indexes table 't'"):
            change()
    with pytest.raises(ValueError, match="is read-only"):
        Trainer(ek.Engine([ek.Feature("x", ek.Table("twin", array))]), SGD(1))
    with pytest.raises(ValueError, match="PositionWeighted of feature 'x' is also in another engine"):
        Trainer(one(weights), {}, processors=SGD(1)).step({"x": [0]}, [[1]])
    tracked.step({"x": [0]}, [[-2]])
    Trainer(engine.select("x"), SGD(1)).step({"x": [1]}, [[-3]])
    assert array.tolist() == [[2], [3]]
    del tracked, engine
    gc.collect()
    other.step({"x": [0]}, [[1]])
    array[1] = 0
    assert table.data.tolist() == [[1], [0]]


def test_a_remap_in_two_engines_takes_no_new_id():
    first, second = one(ids := Remap([1])), one(ids, rows=20)
    with pytest.raises(ValueError, match="the Remap of feature 'x' is also in another engine"):
        Trainer(first, None).assign("x", [2], [[1]])
    Trainer(first, None).assign("x", [1], [[1]])
    assert (values(first, [1, 2]), values(second, [1, 2])) == ([1, 0], [0, 0])


def test_on_the_users_clock_a_call_without_now_is_at_the_latest_time():
    trainer = Trainer(one(ids := Vocabulary(8)), SGD(1))
    learn(trainer, {"x": [1]}, now=NOW - 2 * DAY)
    learn(trainer, {"x": [2]}, now=NOW)
    learn(trainer, {"x": [3]})
    trainer.assign("x", [4], [[1]])
    assert (trainer.expire(NOW - DAY), known(ids), ids.now) == (1, {2, 3, 4}, NOW)


def test_a_time_on_the_other_clock_is_refused():
    trainer = Trainer(one(ids := Vocabulary(8)), SGD(1))
    learn(trainer, {"x": [1]})
    with pytest.raises(ValueError, match="its clock counts steps and stands at 1"):
        trainer.expire(NOW)
    with pytest.raises(ValueError, match="its clock counts steps"):
        trainer.prepare({"x": [2]}, now=NOW)
    assert known(ids) == {1} and trainer.expire(np.inf) == 1


def test_the_clock_belongs_to_the_model():
    engine = one(ids := Vocabulary(8))
    a, b = Trainer(engine, SGD(1)), Trainer(engine, SGD(1))
    for _ in range(1000):
        learn(a, {"x": [1]})
    b.prepare({"x": [1]})
    a.prepare({"x": [2]})
    assert a.expire(a.steps - 500) == 0 and known(ids) == {1, 2}


def test_a_step_is_a_sighting():
    trainer = Trainer(one(ids := Vocabulary(8)), SGD(1))
    prepared = trainer.prepare({"x": [1, 2]}).take([0])
    for _ in range(100):
        trainer.step(prepared, [[1]])
    assert trainer.expire(trainer.steps - 10) == 1 and known(ids) == {1}


def test_expire_takes_the_vocabularies_of_some_features():
    trainer = live_trainer()
    assert trainer.expire(1, features=["bias"]) == 2
    assert [feature.processors[-2 if feature.name == "item" else 0].count for feature in trainer.engine.features] == [
        0,
        0,
        2,
        2,
    ]


@pytest.mark.parametrize("name", ["u", "second"])
def test_forget_erases_a_key_from_every_vocabulary(name, tmp_path):
    chains = {"first": [Vocabulary(4)], "second": [Truncate(1), Vocabulary()], "third": [Remap(["bob", "ann smith"])]}
    features = [ek.Feature(n, ek.Table.random(n, 4, 4), key="u", processors=chain) for n, chain in chains.items()]
    crossed = ek.Feature("crossed", ek.Table.random("c", 4, 4), key=("u", "u2"), processors=[Cross(99), Vocabulary(4)])
    trainer = Trainer(engine := ek.Engine([*features, crossed]), Adagrad(1), track_changes=True)
    served, request = served_copy(trainer, tmp_path), {"u": ["ann smith", "bob"], "u2": [1, 1]}
    learn(trainer, request)
    hers, his = engine.lookup(request)
    assert trainer.forget(name, ["ann smith"]) == 3
    follow(trainer, served, tmp_path)
    trainer.save(tmp_path / "run")
    later = b"".join((tmp_path / file).read_bytes() for file in ("run", "delta", "served"))
    assert not any(trace in later for trace in [b"ann smith", *(row.tobytes() for row in hers.reshape(4, 4)[:3])])
    assert served.lookup(request).tolist() == [[0] * 12 + hers[12:].tolist(), his.tolist()]


def test_forgetting_keeps_a_row_that_other_ids_have():
    trainer = Trainer(engine := one(Remap([1, 2, 3, 4], [0, 0, 1, 2], unknown=2)), None)
    trainer.assign("x", [1, 3, 4], [[5], [6], [7]])
    assert trainer.forget("x", [1, 3, 4]) == 3 and engine.tables["t"].data[:3, 0].tolist() == [5, 0, 7]
    assert values(engine, [1, 2, 3]) == [7, 5, 7]


def test_forgetting_an_unknown_id_spares_the_one_that_stands_in_for_it():
    trainer = Trainer(one(Remap([5, 6], unknown=0), ids := Vocabulary(8)), SGD(1))
    trainer.prepare({"x": [5, 6]})
    assert trainer.forget("x", [99]) == 0 and ids.count == 2


def test_a_table_that_is_not_trained_admits_nothing():
    users, items = Vocabulary(2), Vocabulary(1)
    tables = {"user": (users, 2), "item": (items, 1)}
    engine = ek.Engine(
        [ek.Feature(n, ek.Table.random(n, rows, 2), processors=[ids]) for n, (ids, rows) in tables.items()]
    )
    learn(Trainer(engine, SGD(1)), {"user": [1], "item": [1]})
    trained = engine.tables["item"].data.copy()
    learn(Trainer(engine, {"user": SGD(0.1)}), {"user": [2], "item": [2]})
    assert (known(users), known(items)) == ({1, 2}, {1}) and (engine.tables["item"].data == trained).all()


def test_text_ids_are_admitted_beside_a_key_of_numbers():
    class Aged:
        combines_keys, takes_kinds = True, {"seen": ("text",), "age": ("number",)}

        def __call__(self, batch):
            return batch["seen"].replace(weights=0.5 ** batch["age"].numbers)

    trainer = Trainer(engine := one(Aged(), Vocabulary(8), key=("seen", "age")), SGD(1), init=0)
    trainer.step(trainer.prepare({"seen": [["a", "b"]], "age": [[0.5, 2.0]]}), [[-1]])
    assert engine.tables["t"].data[:2, 0] == pytest.approx([0.5**0.5, 0.25])


def colliding_ids(count, slots):
    """Integers whose first slots, by docs/formats.md, are all below 200."""
    bits = ids = np.arange(1, 2_000_000, dtype=np.uint64)
    for _ in range(2):
        bits = bits * np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(32)
    return ids[bits % np.uint64(2**32) * np.uint64(slots) >> np.uint64(32) < 200][:count].astype(np.int64)


@pytest.mark.parametrize("calls", [1, 30])
def test_ids_that_were_made_to_collide_do_not_affect_others(calls, tmp_path):
    crafted, ordinary = colliding_ids(1500, 200_001), -np.arange(1, 50_001)
    trainer = Trainer(engine := one(ids := Vocabulary(100_000), rows=100_000), SGD(1), init=0, track_changes=True)
    served = served_copy(trainer, tmp_path)
    for part in [*np.split(crafted, calls), *np.split(ordinary, 5)]:
        learn(trainer, {"x": part})
    follow(trainer, served, tmp_path)
    everyone = np.concatenate([crafted, ordinary])
    assert len(crafted) == 1500 and known(ids) == set(everyone.tolist()) and ids.index_arrays()["summary"][2] != 0
    for its in (engine, served, ek.load(tmp_path / "export")):
        assert values(its, everyone) == [-1] * len(everyone)


def test_a_remap_takes_ids_that_were_made_to_collide():
    crafted = colliding_ids(1500, 3001)
    assert Remap(crafted)(ek.Batch.from_lists({"x": crafted})).ids.tolist() == list(range(1500))
    assert Remap.fit(crafted).ids_of(np.arange(1500)).tolist() == crafted.tolist()


def test_a_delta_of_a_few_rows_of_a_large_table_has_just_those(rng):
    engine = ek.Engine([ek.Feature("k", ek.Table("t", np.zeros((100_001, 1), np.float32)))])
    trainer, history = Trainer(engine, SGD(1), track_changes=True), []
    for rows in ([5], [100_000, 255, 256], rng.integers(0, 100_001, 20), rng.integers(0, 100_001, 9000), [0]):
        history.append((engine.version, set()))
        trainer.step({"k": rows}, np.ones((len(rows), 1)))
        for since, changed in history:
            changed.update(np.asarray(rows).tolist())
            assert gather(model_of(engine), since, None).tables[0].rows.tolist() == sorted(changed)
