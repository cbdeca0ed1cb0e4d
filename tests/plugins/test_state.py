"""Plugins that hold state: `observe`, copies, deltas and the conformance check."""

import threading

import numpy as np
import pytest
from example_plugins import Counting, MergedScale, Scale

import embedkit as ek
from embedkit.processors import PositionWeighted, Remap, Vocabulary
from embedkit.testing import check_processor
from embedkit.training import SGD, Trainer

pytestmark = pytest.mark.usefixtures("example_plugins")


def engine_with(*chains):
    return ek.Engine(
        [ek.Feature(f"f{i}", ek.Table(f"t{i}", np.ones((4, 1))), key="k", processors=c) for i, c in enumerate(chains)]
    )


def test_prepare_lets_it_observe_all_its_features_before_any_runs():
    counting = Counting()
    trainer = Trainer(engine := engine_with([counting], [Remap([2, 1]), counting]), SGD(1))
    assert engine.lookup({"k": [1]}).tolist() == [[1, 1]] and len(engine.prepare({"k": [1]}).ids) and not counting.calls
    prepared = trainer.prepare({"k": [1, 3]})
    assert engine.lookup(prepared).tolist() == engine.lookup({"k": [1, 3]}).tolist() == [[3, 3], [2, 0]]
    assert counting.calls == 2 and engine.stats()["f1"]["unknown"] == 2


def test_after_a_vocabulary_it_observes_the_rows_of_new_ids():
    trainer = Trainer(engine_with([Vocabulary(4), counting := Counting()]), SGD(1))
    assert trainer.prepare({"k": ["a", "b", "b"]}).weights.tolist() == [2, 3, 3] and counting.counts[:2].tolist() == [
        1,
        2,
    ]


def test_an_impure_processor_before_it_runs_once():
    shifts = iter(range(4))
    trainer = Trainer(engine_with([lambda batch: batch.replace(ids=batch.ids + next(shifts)), Counting()]), SGD(1))
    assert [trainer.prepare({"k": [0]}).ids.tolist() for _ in range(2)] == [[0], [1]]


def test_a_call_that_fails_leaves_it_as_it_was():
    trainer = Trainer(engine := engine_with([counting := Counting()]), SGD(1))
    version = engine.version
    with pytest.raises(IndexError, match="id 9 is outside"):
        trainer.prepare({"k": [1, 9]})
    assert (counting.calls, counting.counts.any(), engine.version) == (0, False, version)
    trainer.prepare({"k": [1]})
    assert engine.version != version


def test_chains_must_agree_on_the_order():
    first, second = Counting(), Counting()
    with pytest.raises(ValueError, match="in the same order in every chain"):
        Trainer(engine_with([first, second], [second, first]), SGD(1)).prepare({"k": [1]})


def test_a_copy_has_its_own_plugins_and_shares_their_locks():
    counting, scale = Counting(), Scale(2)
    counting.lock = threading.Lock()
    trainer = Trainer(engine_with([counting], [scale]), SGD(1))
    copy = trainer.engine.astype({})
    trainer.prepare({"k": [1]})
    scale.factor = 5
    assert (trainer.engine.lookup({"k": [1]}).tolist(), copy.lookup({"k": [1]}).tolist()) == ([[2, 5]], [[1, 2]])


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("stepped", [False, True])
def test_a_delta_carries_state_that_changed_by_any_means(stepped, resumed, tmp_path):
    scale, merged = Scale(0.0), MergedScale(0.0)
    trainer = Trainer(engine_with([scale], [merged], [Counting()], [Scale(7)]), SGD(1), track_changes=True)
    ek.save(trainer.engine, tmp_path / "base")
    served = ek.load(tmp_path / "base")
    taken = served.features[0].processors[0]
    assert served.lookup({"k": [1]}).tolist() == [[0, 0, 1, 7]]
    scale.factor, merged.factor = 0.5, 0.25
    if stepped:
        trainer.step(trainer.prepare({"k": [1]}), np.zeros((1, 4)))
    if resumed:
        trainer.save(tmp_path / "run")
        trainer = Trainer.load(tmp_path / "run")
    trainer.save_delta(tmp_path / "delta", served.version)
    assert served.apply(tmp_path / "delta") and served.version == trainer.engine.version
    assert served.lookup({"k": [1]}).tolist() == [[0.5, 0.25, 1 + stepped, 7]] and taken.factor == 0.5
    assert (
        b'"factor\\":7' not in (tmp_path / "delta").read_bytes()
        and b'"factor\\":0.5' in (tmp_path / "delta").read_bytes()
    )


def test_learned_parameters_alone_do_not_send_the_state(tmp_path):
    trainer = Trainer(engine_with([PositionWeighted([1])]), {}, processors=SGD(1), track_changes=True)
    since = trainer.engine.version
    trainer.step({"k": [1]}, [[1]])
    trainer.save_delta(tmp_path / "delta", since)
    assert b"position_weighted" not in (tmp_path / "delta").read_bytes()


class Stateless:
    def observe(self, batch):
        self.seen = True

    def __call__(self, batch):
        return batch


def test_an_observer_without_a_state_cannot_be_sent(tmp_path):
    trainer = Trainer(engine_with([Stateless()]), SGD(1), track_changes=True)
    with pytest.raises(ValueError, match=r"Stateless can change, but has no state\(\)"):
        trainer.save_delta(tmp_path / "delta", trainer.engine.version)


class Forgetful(Counting):
    def state(self):
        return ek.ProcessorState("counting")


class Shared(Counting):
    def __deepcopy__(self, memo):
        return Shared(self.counts)


class Returning(Counting):
    def observe(self, batch):
        return batch


class Uncounted(Counting):
    def state(self):
        return ek.ProcessorState("counting", {"calls": self.calls**2}, {"counts": self.counts})


def test_the_check_passes_a_sound_observer_and_leaves_it_alone():
    check_processor(counting := Counting())
    assert counting.calls == 0


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (Stateless, "needs state"),
        (Forgetful, "must hold all that it has observed"),
        (Shared, "a state of its own"),
        (Returning, "return None"),
        (Uncounted, "go on as the original does"),
    ],
)
def test_the_check_catches_a_faulty_observer(processor, message):
    with pytest.raises(AssertionError, match=f"observe: .*{message}"):
        check_processor(processor())
