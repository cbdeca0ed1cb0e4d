import pickle

import numpy as np
import pytest

import embedkit as ek
from embedkit.testing import check_processor
from embedkit.training import SGD, Adam, Trainer


def test_it_conforms():
    check_processor(ek.make_processor("recency", half_life=2))


def test_weights_halve_with_age():
    batch = ek.Batch.from_lists({"seen": [[7, 8, 9], [], [4]]}, weights={"seen": [[1, 1, 3], [], [5]]})
    assert ek.make_processor("recency", half_life=1)(batch).weights.tolist() == [0.25, 0.5, 3, 5]


def test_a_pickle_from_before_it_could_learn():
    recency = pickle.loads(b"cembedkit_recency\nRecency\n)\x81}Vhalf_life\nF1.0\nsb.")
    assert recency(ek.Batch.from_lists({"seen": [[7, 8]]})).weights.tolist() == [0.5, 1]
    assert recency.state() == ("recency", {"half_life": 1}, {})


def test_half_life_must_be_positive():
    with pytest.raises(ValueError, match="half_life"):
        ek.make_processor("recency", half_life=0)


@pytest.mark.parametrize("learn", [False, True])
def test_time_decay_conforms(learn):
    check_processor(ek.make_processor("time_decay", half_life=3, learn=learn))


def test_time_decay_is_exact_to_the_second_and_is_saved(tmp_path):
    start, titles = 1_798_000_001, ek.processors.Remap(["a", "b", "c"])
    chain, table = [ek.make_processor("time_decay", half_life=1), titles], ek.Table("t", np.eye(3))
    keys = {"since newest": ("seen", "at"), "since now": ("seen", "at", "now")}
    ek.save(
        ek.Engine([ek.Feature(name, table, key=key, processors=chain) for name, key in keys.items()]), tmp_path / "m"
    )
    request = {"seen": [[], ["a", "b", "c"]], "at": [[], [start + 1, start + 3, start]]}
    result = ek.load(tmp_path / "m").lookup(request, shared={"now": [start + 2]})
    assert result.tolist() == [[0] * 6, [0.25, 1, 0.125, 0.5, 1, 0.25]]


def test_times_must_match_their_ids():
    decay = ek.make_processor("time_decay", half_life=1)
    with pytest.raises(ValueError, match="sample 1 has 1 times in 'at', and needs 2"):
        decay(ek.Batch.from_lists({"seen": [[1], [2, 3]], "at": [[5], [6]]}))
    with pytest.raises(TypeError, match="'at' must hold Unix seconds"):
        decay(ek.Batch.from_lists({"seen": [[1]], "at": [["2026-01-01"]]}))


def test_the_half_life_is_learned_and_saved(tmp_path):
    rng = np.random.default_rng(0)
    table, recency = ek.Table("t", rng.normal(size=(20, 8))), ek.make_processor("recency", half_life=9)
    truth = ek.Engine([ek.Feature("seen", table, processors=[ek.make_processor("recency", half_life=2)])])
    trainer = Trainer(ek.Engine([ek.Feature("seen", table, processors=[recency])]), {}, processors=Adam(0.05))
    for _ in range(200):
        batch = {"seen": rng.integers(0, 20, (16, 6))}
        trainer.step(batch, trainer.engine.lookup(batch) - truth.lookup(batch))
    trainer.save(tmp_path / "m")
    assert (
        ek.load(tmp_path / "m").features[0].processors[0].learned_half_life
        == recency.learned_half_life
        == pytest.approx(2, abs=0.01)
    )


def test_instances_merge_into_one_call_with_the_same_bits():
    each = [ek.make_processor("recency", half_life=half_life) for half_life in (1, 2.5, 7)]
    check_processor(each[0], others=each[1:])
    table, request = ek.Table.random("t", 9, 4), {"seen": [[7, 8, 2], [], [4, 4]]}
    features = [ek.Feature(f"f{i}", table, key="seen", processors=[one]) for i, one in enumerate(each)]
    apart = np.hstack([ek.Engine([feature]).lookup(request) for feature in features])
    assert ek.Engine(features).lookup(request).tobytes() == apart.tobytes()


def test_text_ids_with_fractional_times_are_admitted_trained_and_forgotten():
    chain = [ek.make_processor("time_decay", half_life=0.5), titles := ek.processors.Vocabulary()]
    engine = ek.Engine([ek.Feature("f", ek.Table.random("t", 0, 1), key=("seen", "at"), processors=chain)])
    trainer = Trainer(engine, SGD(1), init=0)
    trainer.step(trainer.prepare({"seen": [["a", "b"]], "at": [[1.7e9, 1.7e9 + 0.5]]}), [[-1]])
    assert engine.tables["t"].data.tolist() == [[0.5], [1]]
    assert trainer.forget("seen", ["a"]) == 1 and titles.ids_of([1]).tolist() == ["b"] and titles.count == 1


def test_ids_that_came_as_floats_stay_ids():
    decay = ek.make_processor("time_decay", half_life=1)
    engine = ek.Engine([ek.Feature("f", ek.Table("t", np.eye(3)), key=("seen", "at"), processors=[decay])])
    assert engine.lookup({"seen": [[2.0, 0.0]], "at": [[5, 6]]}).tolist() == [[1, 0, 0.5]]
    with pytest.raises(ValueError, match=r"'seen' holds 0\.5, which is no exact id"):
        engine.lookup({"seen": [[0.5]], "at": [[5]]})


def test_popularity_conforms():
    check_processor(ek.make_processor("popularity", half_life=10))


def test_a_server_follows_the_popularity_that_its_trainer_observes(tmp_path):
    chain = [ek.make_processor("popularity", half_life=4, power=1), ek.processors.Remap(["hit", "rare", "new"])]
    trainer = Trainer(
        ek.Engine([ek.Feature("seen", ek.Table("t", np.eye(3)), processors=chain)]), {}, track_changes=True
    )
    ek.save(trainer.engine, tmp_path / "base")
    served = ek.load(tmp_path / "base")
    for _ in range(2):
        trainer.prepare({"seen": [["hit", "hit"], ["hit", "rare"]]})
    trainer.save_delta(tmp_path / "delta", served.version)
    served.apply(tmp_path / "delta")
    np.testing.assert_allclose(served.lookup({"seen": [["hit", "rare", "new"]]}), [[1 / 5.5, 1 / 2.5, 1]], rtol=1e-6)
