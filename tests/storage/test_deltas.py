import copy
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from models import with_manifest

import embedkit as ek
from embedkit.processors import PositionWeighted, Remap, Vocabulary
from embedkit.sharding import ShardedBackend, Worker, plan
from embedkit.training import SGD, Trainer

EVERYONE = {"k": list("abcd"), "n": [0, 1, 2, 3]}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new_engine(seed=0):
    live = ek.Feature("k", ek.Table.random("t", 3, 16, seed=seed), processors=[Vocabulary(3)])
    return ek.Engine([live, ek.Feature("n", ek.Table.random("u", 1000, 16), processors=[PositionWeighted([1])])])


def started(format="int8", **options):
    trainer = Trainer(new_engine(), SGD(0.1), processors=SGD(0.1), track_changes=True)
    ek.save(trainer.engine.astype(format), "base")
    return trainer, ek.load("base", **options)


def learn(trainer, id="a", row=0):
    trainer.step(trainer.prepare({"k": [id], "n": [row]}), np.ones((1, 32)))


def values(engine):
    return engine.lookup(EVERYONE).tobytes()


def test_a_delta_has_only_what_changed_and_the_mapped_file_stays_as_it_was(tmp_path):
    trainer, served = started()
    base, other_reader, relative, item = (
        (tmp_path / "base").read_bytes(),
        ek.load("base", mmap=True),
        served.astype({}),
        served.select("n"),
    )
    before = values(served)
    learn(trainer, "a", 3)
    assert trainer.save_delta("d", served.version, format="int8") == trainer.engine.version != served.version
    assert (tmp_path / "d").stat().st_size < len(base) // 7
    assert served.apply("d") is True and served.apply("d") is False
    assert values(served) == values(trainer.engine.astype("int8")) != before
    assert (item.lookup(EVERYONE) == served.lookup(EVERYONE)[:, 16:]).all()
    assert values(other_reader) == values(relative) == before and (tmp_path / "base").read_bytes() == base
    later_relative, after = served.astype({}), values(served)
    learn(trainer, "b", 2)
    trainer.save_delta("d", served.version)
    served.apply("d")
    assert values(later_relative) == after != values(served)


def test_a_model_that_was_saved_before_tracking_began_takes_deltas(tmp_path):
    engine = new_engine()
    ek.save(engine.astype("int8"), "base")
    ek.save(new_engine().astype("int8"), "again")
    assert (tmp_path / "base").read_bytes() == (tmp_path / "again").read_bytes(), "saving is repeatable"
    served, trainer = ek.load("base", mmap=True), Trainer(engine, SGD(0.1), track_changes=True)
    learn(trainer)
    trainer.save_delta("d", served.version)
    assert served.apply("d") and values(served) == values(engine.astype("int8"))


def test_a_server_with_one_tower_takes_the_same_deltas():
    trainer, served = started()
    tower = served.select("k").astype({})
    learn(trainer)
    trainer.save_delta("d", tower.version)
    assert tower.apply("d") and values(tower) == values(trainer.engine.select("k").astype("int8"))


def refused(served, path, message):
    before = values(served), served.version
    with pytest.raises(ValueError, match=message):
        served.apply(path)
    assert (values(served), served.version) == before


def test_a_delta_from_after_a_gap_another_branch_or_another_model_names_both_versions():
    trainer, served = started()
    learn(trainer)
    first = trainer.save_delta("1", served.version)
    trainer.save("checkpoint")
    learn(trainer, "b")
    second = trainer.save_delta("2", first)
    refused(served, "2", f"from version {first} to {second}, but the engine is at {served.version}: a delta before")
    assert [served.apply(path) for path in "1212"] == [True, True, False, False]
    for branch in (Trainer.load("checkpoint"), copy.deepcopy(Trainer.load("checkpoint"))):
        learn(branch, "c")
        learn(branch, "c")
        branch.save_delta("other", first)
        refused(served, "other", f"the engine is at {second}: they are on different branches")
        with pytest.raises(ValueError, match=f"version {second} did not lead to this model's"):
            branch.save_delta("other", second)
    ek.save(new_engine(seed=1), "foreign")
    refused(ek.load("foreign"), "1", "it is for another model")
    refused(served.updated("n", [0], np.ones((1, 16))), "2", "it is for another model")
    refused(served, "base", "not a delta, but a whole model")
    with pytest.raises(ValueError, match="a delta, not a model"):
        ek.load("1")


def test_a_served_model_that_was_trained_is_another_model():
    trainer, served = started("float32", mmap=False)
    learn(trainer)
    trainer.save_delta("d", served.version)
    learn(Trainer(served, SGD(1)))
    refused(served, "d", "for another model")


def test_what_save_delta_refuses(tmp_path):
    untracked = Trainer(new_engine(), SGD(1))
    earlier = untracked.engine.version
    with pytest.raises(ValueError, match="track_changes=True"):
        untracked.save_delta("d", earlier)
    learn(untracked)
    trainer = Trainer(untracked.engine, SGD(1e6), track_changes=True)
    start = trainer.engine.version
    for since, message in [(earlier, "did not lead to"), ("yesterday", "is not a version"), (None, "is not a version")]:
        with pytest.raises(ValueError, match=message):
            trainer.save_delta("d", since)
    trainer.step(trainer.engine.select("n").prepare({"n": [7]}), np.ones((1, 16)))
    with pytest.raises(ValueError, match="table 'u': row 7 ranges from"):
        trainer.save_delta("d", start, format="float16")
    trainer.step(trainer.engine.select("n").prepare({"n": [9]}), np.full((1, 16), 1e9))
    with pytest.raises(ValueError, match="row 9 of table 'u' has grown to"):
        trainer.save_delta("d", start)
    assert not (tmp_path / "d").exists()


def test_every_trainer_of_a_tracked_model_is_tracked():
    trainer, served = started("float32")
    learn(Trainer(trainer.engine, SGD(1)), "a", 1)
    trainer.save_delta("d", served.version)
    assert served.apply("d") and values(served) == values(trainer.engine)


def test_formats_and_backends_that_cannot_take_a_delta():
    trainer, served = started()
    learn(trainer)
    trainer.save_delta("d", served.version, format={"u": "int4"})
    refused(served, "d", "table 'u': it is int8 here, but its rows came as int4")
    backend = ShardedBackend(plan([table.spec for table in served.tables.values()], [Worker("w", "1MB")]))
    refused(ek.load("base", backend=backend), "d", "the backend ShardedBackend cannot take a delta")


def test_a_damaged_delta_changes_nothing(tmp_path):
    trainer, served = started()
    learn(trainer)
    trainer.save_delta("d", served.version)
    raw = (tmp_path / "d").read_bytes()
    for damaged, message in [
        (raw[:-1], "truncated"),
        (raw[:100], "truncated"),
        (b"", "empty"),
        (raw[:-1] + bytes([raw[-1] ^ 1]), "does not match its checksum"),
        (with_manifest(raw, lambda m: m["tables"][1].update(rows=2000)), "1000 × 16 here, but 2000 × 16"),
        (with_manifest(raw, lambda m: m["vocabularies"][0].update(form="signed")), "the vocabulary of 'k'"),
        (with_manifest(raw, lambda m: m.update(since="0" * 16 + "-0")), "damaged: version"),
    ]:
        (tmp_path / "bad").write_bytes(damaged)
        refused(served, "bad", f"bad: .*{message}")


def test_readers_never_see_half_a_delta():
    """Each delta gives every id another row, and every row the delta's number."""
    ids, names = Vocabulary(2000), np.arange(2000)
    tables = [ek.Table(name, np.zeros((2000, 16), np.float32)) for name in "ab"]
    engine = ek.Engine([ek.Feature(table.name, table, key="k", processors=[ids]) for table in tables])
    trainer = Trainer(engine, SGD(1), init=0, track_changes=True)
    ek.save(engine, "base")
    version, rng = engine.version, np.random.default_rng(0)
    for number in range(1, 31):
        trainer.forget("a", names)
        order = rng.permutation(names)
        trainer.step(trainer.prepare({"k": order}), -np.repeat(order + 10_000.0 * number, 32).reshape(-1, 32))
        version = trainer.save_delta(f"{number}", version)
    served, done, faults, seen = ek.load("base", threads=1, mmap=True), threading.Event(), [], set()
    served.apply("1")

    def look_up():
        return served.lookup({"k": names}) - names[:, None]

    def search():
        found, scores = served.top_k("a", np.eye(1, 16), 2000)
        return scores - found

    def read(how):
        while not done.is_set():
            numbers = np.unique(how())
            (seen.add if len(numbers) == 1 else faults.append)(float(numbers[0]))

    readers = [threading.Thread(target=read, args=(how,)) for how in (look_up, look_up, search)]
    for reader in readers:
        reader.start()
    try:
        for number in range(2, 31):
            assert served.apply(f"{number}")
            time.sleep(0.001)
    finally:
        done.set()
        for reader in readers:
            reader.join()
    assert not faults and seen <= {10_000.0 * number for number in range(1, 31)} and len(seen) > 1


def test_a_lookup_that_a_delta_interrupts_starts_over_and_counts_once():
    def interrupt(batch):
        served.apply("d")
        return batch

    interrupt.pure = True
    tables = [ek.Table(name, np.zeros((1, 1))) for name in "ab"]
    features = [
        ek.Feature("a", tables[0], processors=[PositionWeighted([1])]),
        ek.Feature("b", tables[1], processors=[interrupt]),
    ]
    trainer = Trainer(
        ek.Engine([*features, ek.Feature("c", tables[0], processors=[Remap([5])])]),
        SGD(1),
        processors=SGD(1),
        track_changes=True,
    )
    served, first = trainer.engine.astype({}), trainer.engine.select("a")
    for _ in range(2):
        trainer.step(first.prepare({"a": [0]}), [[-1]])
    trainer.save_delta("d", served.version)
    assert served.lookup({"a": [0], "b": [0], "c": [6]}).tolist() == [[2 * 2, 0, 0]]
    assert served.stats()["c"] == {"ids": 1, "unknown": 1}


@pytest.mark.slow
def test_a_kill_leaves_the_old_delta_or_the_new_one(tmp_path, rng):
    code = """if True:
        import numpy as np, embedkit as ek
        engine = ek.Engine([ek.Feature("k", ek.Table("t", np.zeros((50_000, 16), np.float32)))])
        trainer = ek.training.Trainer(engine, ek.training.SGD(1), track_changes=True)
        ek.save(engine, "base")
        start = engine.version
        while True:
            trainer.step({"k": np.arange(50_000)[None]}, np.ones((1, 16)))
            trainer.save_delta("d", start)
            print(flush=True)
    """
    for delay in rng.random(8) * 0.05:
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(delay)
            writer.kill()
        served = ek.load("base", mmap=True)
        assert served.apply("d") and len(np.unique(served.tables["t"].data)) == 1 and served.tables["t"].data.any()
