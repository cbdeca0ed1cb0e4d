import math

import numpy as np
import pytest

import embedkit as ek
from embedkit.training import Trainer, make_optimizer

SETTINGS = [{"lr": 0.1}, {"lr": 0.5, "beta": 0, "l1": 0.75}, {"lr": 0.05, "beta": 2, "l1": 1.5, "l2": 3}]


@pytest.mark.parametrize("options", SETTINGS)
def test_it_conforms(options):
    ek.testing.check_optimizer(make_optimizer("ftrl", **options))


def by_the_paper(w, gradients, lr, beta=1, l1=0, l2=0):
    """Algorithm 1 for one coordinate, in float64."""
    z = n = 0.0
    for g in gradients:
        sigma = (math.sqrt(n + g * g) - math.sqrt(n)) / lr
        z, n = z + g - sigma * w, n + g * g
        w = 0.0 if abs(z) <= l1 else -(z - math.copysign(l1, z)) / ((beta + math.sqrt(n)) / lr + l2)
    return w


def trainer_of(table, **options):
    return Trainer(ek.Engine([ek.Feature("k", table)]), make_optimizer("ftrl", **options))


@pytest.mark.parametrize("options", SETTINGS)
def test_steps_follow_the_papers_formulas(options):
    rng, table = np.random.default_rng(0), ek.Table.random("t", 12, 3, std=0.1)
    start, trainer, seen = table.data.astype(float), trainer_of(table, **options), [[] for _ in range(12)]
    for _ in range(40):
        ids, grad = rng.integers(0, 10, 4), rng.standard_normal((4, 3), np.float32)
        trainer.step({"k": ids}, grad)
        for row in set(ids):
            seen[row].append(grad[ids == row].sum(axis=0, dtype=float))
    expected = [[by_the_paper(start[r, c], [g[c] for g in seen[r]], **options) for c in range(3)] for r in range(12)]
    np.testing.assert_allclose(table.data, expected, atol=1e-5)
    assert ((table.data == 0) == (np.array(expected) == 0)).all() and (table.data == 0).any() == ("l1" in options)


def test_a_checkpoint_resumes_to_the_same_bits(tmp_path):
    trainer = trainer_of(ek.Table.random("t", 5, 4, format="bfloat16"), lr=0.1, l1=0.01)
    grads = np.random.default_rng(0).normal(size=(2, 2, 4))
    trainer.step({"k": [0, 3]}, grads[0])
    trainer.save(tmp_path / "m")
    resumed = Trainer.load(tmp_path / "m")
    for its in (trainer, resumed):
        its.step({"k": [3, 4]}, grads[1])
    assert resumed.engine.tables["t"].data.tobytes() == trainer.engine.tables["t"].data.tobytes()
    assert resumed.optimizer == trainer.optimizer


@pytest.mark.parametrize("options", [{"lr": 0}, {"lr": 1, "l1": -1}, {"lr": 1, "beta": math.nan}])
def test_bad_settings(options):
    with pytest.raises(ValueError, match=f"{list(options)[-1]} must be finite"):
        make_optimizer("ftrl", **options)
