"""An optimizer from a plugin works wherever a built-in does, and its mistakes never reach a table."""

import pickle

import numpy as np
import pytest
from example_plugins import Momentum

import embedkit as ek
from embedkit.cli.main import main
from embedkit.processors import PositionWeighted
from embedkit.testing import check_optimizer
from embedkit.training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer, make_optimizer
from embedkit.training.run_arrays import all_arrays
from embedkit.training.trainer import run_of

pytestmark = pytest.mark.usefixtures("example_plugins")
BUILT_INS = [SGD(0.1, weight_decay=0.5), Adagrad(0.1, initial=2), RowwiseAdagrad(0.1, initial=0.5), Adam(0.1)]
REQUEST = {"a": [[0, 4], [4]], "b": [[1], []]}


class Wrapped:
    """Hides a built-in's kernel from the backend."""

    def __init__(self, inner):
        self.initial_state, self.update = inner.initial_state, inner.update


def trainer_of(optimizer, format="float32", second=None):
    a, b = (ek.Table.random(name, 5, 20, std=1, format=format) for name in "ab")
    engine = ek.Engine([ek.Feature("a", a, processors=[PositionWeighted([1, 2])]), ek.Feature("b", b)])
    return Trainer(engine, {"a": optimizer, "b": second or optimizer}, processors=optimizer, seed=4)


def train(trainer, steps=3):
    for step in range(steps):
        trainer.step(REQUEST, np.random.default_rng(step).normal(size=(2, 40)))
    return {name: array.tobytes() for name, array in all_arrays(run_of(trainer)).items()}


@pytest.mark.parametrize("optimizer", [*BUILT_INS, Momentum(0.1)], ids=lambda its: type(its).__name__)
def test_they_conform(optimizer):
    check_optimizer(optimizer)


@pytest.mark.parametrize("format", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("optimizer", BUILT_INS, ids=repr)
def test_the_plugin_path_has_the_bits_of_the_fused_one(optimizer, format):
    fused, plugin = (list(train(trainer_of(its, format)).values()) for its in (optimizer, Wrapped(optimizer)))
    assert fused == plugin


def test_a_subclass_with_its_own_update_is_not_fused(tmp_path):
    class Still(SGD):
        def update(self, values, grads, state, step):
            pass

    trainer = trainer_of(Still(1))
    assert train(trainer, 0)["tables.a"] == train(trainer)["tables.a"]
    with pytest.raises(ValueError, match=r"needs its own settings\(\)"):
        trainer.save(tmp_path / "m")


@pytest.mark.parametrize("journey", ["file", "pickle"])
def test_a_run_resumes_to_the_same_bits(tmp_path, journey):
    trainer = trainer_of(make_optimizer("momentum", lr=0.1), "bfloat16", Adagrad(0.1, initial=1))
    train(trainer)
    trainer.save(tmp_path / "m")
    resumed = Trainer.load(tmp_path / "m") if journey == "file" else pickle.loads(pickle.dumps(trainer))
    assert train(resumed) == train(trainer) and resumed.processors is resumed.optimizer["a"]


def test_its_bytes_and_its_name_are_reported(capsys):
    assert ek.sharding.sizes.optimizer_bytes(ek.TableSpec("t", 10**9, 8, "float16"), Momentum(1)) == 36 * 10**9
    assert not main(["info"])
    assert "adagrad, adam, rowwise_adagrad, sgd" in (shown := capsys.readouterr().out) and "momentum" in shown


def broken(**members):
    return type("Broken", (Momentum,), members)(0.1)


def spoil(change):
    def update(self, values, grads, state, step):
        Momentum.update(self, values, grads, state, step)
        return change(values, state)

    return broken(update=update)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (spoil(lambda values, state: values.fill(np.nan)), "nan in the values of row"),
        (spoil(lambda values, state: state["visits"].fill(np.inf)), "inf in the state 'visits' of row"),
        (spoil(lambda values, state: state.clear()), "must have the arrays"),
        (spoil(lambda values, state: state.update(visits=np.ones(99, np.float32))), "'visits' must be"),
        (spoil(lambda values, state: values - 1), "in place"),
        (spoil(lambda values, state: int("x")), "invalid literal"),
    ],
)
def test_a_faulty_update_is_named_and_changes_nothing(optimizer, message):
    trainer = trainer_of(Adam(0.1), second=optimizer)
    before = train(trainer, 0)
    with pytest.raises((ValueError, TypeError), match=f"table 'b': optimizer Broken, update: .*{message}"):
        train(trainer)
    assert train(trainer, 0) == before
    with pytest.raises(AssertionError, match=f"optimizer Broken, update: .*{message}"):
        check_optimizer(optimizer)


def test_a_value_that_float16_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="too large for the table's format"):
        train(trainer_of(SGD(1), "float16", spoil(lambda values, state: values.fill(1e5))))


@pytest.mark.parametrize(
    "state",
    [
        lambda self, count, dim: [np.zeros(count, np.float32)],
        lambda self, count, dim: {"s": np.zeros(count)},
        lambda self, count, dim: {"s": np.zeros(count + 1, np.float32)},
        lambda self, count, dim: dict.fromkeys("st", np.zeros(count, np.float32)),
    ],
)
def test_a_faulty_initial_state_is_named(state):
    for use, error in [(trainer_of, (ValueError, TypeError)), (check_optimizer, AssertionError)]:
        with pytest.raises(error, match="optimizer Broken, initial_state: "):
            use(broken(initial_state=state))


def remembering(self, values, grads, state, step):
    self.lr /= 2
    values -= self.lr * grads


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"update": lambda self, values, grads, state, step: None}, "update: it must change values in place"),
        ({"update": remembering}, "update: it must keep all that it remembers in state"),
        ({"update": lambda self, v, g, state, step: np.subtract(v, g.mean(), out=v)}, "update: .* on the other rows"),
        ({"settings": lambda self: ("momentum", {"lr": 5})}, "settings: make_optimizer must rebuild it"),
        ({"settings": lambda self: ("nameless", {})}, "settings: unknown optimizer 'nameless'"),
        ({"settings": lambda self: {"lr": 5}}, r"settings: it must return \(name, options\)"),
    ],
)
def test_what_only_the_check_can_see(members, message):
    with pytest.raises(AssertionError, match=f"optimizer Broken, {message}"):
        check_optimizer(broken(**members))
