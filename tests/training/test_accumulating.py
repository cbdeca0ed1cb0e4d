"""Accumulation, fixed rows, `updated`, and what keeps a copy or a checkpoint whole."""

import copy
import os
import pickle
import threading
import warnings

import numpy as np
import pytest
from example_plugins import Momentum
from reference import T

import embedkit as ek
from embedkit.processors import PositionWeighted, Remap
from embedkit.training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer
from embedkit.training.run_arrays import all_arrays
from embedkit.training.trainer import run_of

REQUEST = {"user": ["ann", "bob"], "item": [[0, 3], [3]]}


def model():
    users, items = ek.Table.random("users", 2, 3, std=1), ek.Table.random("items", 5, 3, std=1)
    user = ek.Feature("user", users, processors=[Remap(["ann", "bob"])])
    return ek.Engine([user, ek.Feature("item", items, pooling="mean", processors=[PositionWeighted([1, 2])])])


def arrays(trainer):
    return {name: array.copy() for name, array in all_arrays(run_of(trainer)).items()}


@pytest.mark.parametrize("optimizer", [Adam(0.1), Momentum(0.1)], ids=["fused", "plugin"])
def test_selections_accumulate_into_the_step_of_the_whole(rng, optimizer):
    parts, whole = (Trainer(model(), optimizer, processors=optimizer) for _ in range(2))
    grad, users = rng.standard_normal((2, 6), np.float32), parts.engine.select("user")
    parts.accumulate(users.prepare(REQUEST), buffer := grad[:, :3].copy())
    buffer[...] = np.nan
    parts.step(parts.engine.select("item").prepare(REQUEST), grad[:, 3:])
    parts.step()
    whole.step(REQUEST, grad)
    np.testing.assert_equal(arrays(parts), arrays(whole))


def test_the_norm_is_that_of_what_sgd_would_subtract(rng):
    trainer = Trainer(model(), SGD(1), processors=SGD(1), fixed_rows={"items": [0]})
    before = arrays(trainer)
    assert trainer.gradient_norm() == 0
    for _ in range(2):
        trainer.accumulate(REQUEST, rng.normal(size=(2, 6)))
    norm = trainer.gradient_norm()
    np.testing.assert_equal(arrays(trainer), before)
    trainer.step()
    changes = [(new - before[name]).ravel() for name, new in arrays(trainer).items() if "counters" not in name]
    assert norm == pytest.approx(np.linalg.norm(np.concatenate(changes)), rel=1e-5)


def test_what_is_accumulated_survives_errors_and_blocks_saving(tmp_path):
    trainer = Trainer(ek.Engine([ek.Feature("k", ek.Table("t", T.copy()), padding_id=-1)]), SGD(1))
    ids = np.array([0, -1])
    trainer.accumulate(ek.Batch(["k"], ids, [0, 2]), T[:1])
    ids[0] = 4
    for call in (trainer.accumulate, trainer.step):
        with pytest.raises(IndexError, match="id 5 is outside"):
            call({"k": [5]}, T[:1])
        with pytest.raises(ValueError, match="must be finite"):
            call({"k": [1]}, T[:1] * np.inf)
    with pytest.raises(TypeError, match="a batch and its grad"):
        trainer.step({"k": [1]})
    for refused in (lambda: trainer.save(tmp_path / "m"), lambda: trainer.updated("k", [0], T[:1])):
        with pytest.raises(ValueError, match="while gradients are accumulated"):
            refused()
    twin = copy.deepcopy(trainer)
    twin.step()
    trainer.discard()
    trainer.step()
    assert twin.engine.tables["t"].data[:, 0].tolist() == [0, 2, 3, 4, 5]
    assert (trainer.engine.tables["t"].data == T).all() and trainer.steps == 0 and not os.listdir(tmp_path)


@pytest.mark.parametrize("journey", ["none", "file", "pickle", "updated"])
def test_fixed_rows_never_change_but_count_in_a_mean(tmp_path, journey):
    engine = ek.Engine([ek.Feature("k", ek.Table("t", T.copy()), pooling="mean")])
    trainer = Trainer(engine, SGD(1, weight_decay=0.5), fixed_rows={"t": {0, 4}})
    if journey == "file":
        trainer.save(tmp_path / "m", metadata={"epoch": "3"})
        trainer = Trainer.load(tmp_path / "m")
        assert trainer.engine.metadata == {"epoch": "3"}
    elif journey != "none":
        trainer = pickle.loads(pickle.dumps(trainer)) if journey == "pickle" else trainer.updated("k", [2], T[2:3])
    trainer.step({"k": [[0, 1], [4]]}, np.ones((2, 4)))
    assert trainer.engine.tables["t"].data[:, 0].tolist() == [1, 0.5, 3, 4, 5]


@pytest.mark.parametrize(
    ("fixed_rows", "message"), [({"items": [5]}, "row 5 is outside"), ({"x": [0]}, "no table 'x'"), ([0], "must be {")]
)
def test_bad_fixed_rows(fixed_rows, message):
    with pytest.raises((IndexError, ValueError, TypeError), match=message):
        Trainer(model(), SGD(1), fixed_rows=fixed_rows)


@pytest.mark.parametrize("kind", [Adagrad, RowwiseAdagrad])
def test_the_accumulator_starts_at_initial(kind):
    trainer = Trainer(ek.Engine([ek.Feature("k", ek.Table("t", np.zeros((1, 2))))]), kind(1, initial=16))
    trainer.step({"k": [0]}, [[3, 3]])
    np.testing.assert_allclose(trainer.engine.tables["t"].data, -0.6, rtol=1e-6)


def test_updated_gives_new_state_only_to_the_rows_that_it_is_given(rng):
    old = Trainer(model(), Adagrad(0.1, initial=0.5), processors=Adam(0.1), seed=7)
    old.step(REQUEST, rng.normal(size=(2, 6)))
    before = arrays(old)
    new = old.updated("user", ["eve", "ann"], np.ones((2, 3)))
    state, vectors = "training.tables.users.0", "tables.users"
    expected = before | {
        state: np.float32([[0.5] * 3, before[state][1], [0.5] * 3]),
        vectors: np.float32([[1] * 3, before[vectors][1], [1] * 3]),
    }
    np.testing.assert_equal(arrays(new), expected)
    new.step(REQUEST | {"user": ["eve", "bob"]}, rng.normal(size=(2, 6)))
    np.testing.assert_equal(arrays(old), before)
    assert new.steps == 2


def is_whole(trainer):
    """Each step subtracts 1 from every row."""
    return all((table.data == -trainer.steps).all() for table in trainer.engine.tables.values())


def in_a_child(trainer):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking with threads
        if not (child := os.fork()):
            os._exit(0 if is_whole(trainer) else 1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    "copy_is_whole",
    [
        lambda trainer: is_whole(pickle.loads(pickle.dumps(trainer))),
        lambda trainer: is_whole(copy.deepcopy([trainer.engine, trainer])[1]),
        in_a_child,
    ],
    ids=["pickle", "deepcopy", "fork"],
)
def test_a_copy_has_whole_steps_while_another_thread_trains(copy_is_whole):
    features = [ek.Feature(name, ek.Table(name, np.zeros((20_000, 16))), key="k") for name in "abc"]
    trainer, done = Trainer(ek.Engine(features, threads=1), SGD(1)), threading.Event()
    batch, grad = ek.Batch(["k"], np.arange(20_000)[None], None), np.ones((1, 48), np.float32)

    def train():
        while not done.wait(1e-4):
            trainer.step(batch, grad)

    (thread := threading.Thread(target=train)).start()
    try:
        assert all(copy_is_whole(trainer) for _ in range(12))
    finally:
        done.set()
        thread.join()


def test_column_views_are_compared_only_with_their_neighbours(monkeypatch):
    whole, compared, shares_memory = np.zeros((9, 4000), np.float32), [], np.shares_memory
    features = [ek.Feature(f"f{i}", ek.Table(f"t{i}", whole[:, i : i + 2])) for i in range(0, 4000, 2)]
    monkeypatch.setattr(np, "shares_memory", lambda a, b: compared.append(1) or shares_memory(a, b))
    Trainer(ek.Engine(features), SGD(1))
    assert len(compared) <= len(features)
    for overlapping in (whole[3:, 7:9], whole.reshape(-1)[3999:4001][None], whole[::2, -1:]):
        with pytest.raises(ValueError, match="and 'x' share memory"):
            Trainer(ek.Engine([*features, ek.Feature("x", ek.Table("x", overlapping))]), SGD(1))


class Delegating:
    def __init__(self, **changes):
        self.changes = changes

    def compile(self, features, **options):
        return ek.backends.CpuBackend().compile(features, **options)

    def compile_training(self, features, optimizers, **options):
        return ek.backends.CpuBackend().compile_training(features, optimizers, **options | self.changes)


def test_training_goes_through_the_backend_and_is_checked_there():
    ek.testing.check_backend(Delegating())
    with pytest.raises(AssertionError, match="compile_training, with SGD"):
        ek.testing.check_backend(Delegating(fixed_rows={}))


def test_a_subclass_that_may_read_copies_does_not_inherit_training():
    class Copying(ek.backends.CpuBackend):
        def compile(self, features, **options):
            return super().compile(copy.deepcopy(features), **options)

    with pytest.raises(ValueError, match="Copying cannot train"):
        Trainer(ek.Engine(model().features, backend=Copying()), SGD(1))
