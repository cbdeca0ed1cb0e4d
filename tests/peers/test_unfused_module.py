"""`to_torch(trainer, fused=False)` under PyTorch's training tools, against the same model in plain PyTorch."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler
from twins import ROWS, assert_alike, batches, ours, rows_of, theirs, with_gradients, with_top  # noqa: F401

import embedkit as ek
from embedkit.engine.cpu_training import CpuTraining
from embedkit.processors import PositionWeighted
from embedkit.training import SGD, Adagrad, Adam, Trainer

BATCH = batches(1)[0]


pytestmark = pytest.mark.usefixtures("with_gradients")


def compare(loop, *, adagrad=False, dense_has_all=False):
    """Run `loop(model, the tables' optimizer, the dense optimizer)` on both models, which must end alike."""
    mine, plain = with_top(ours(Adagrad(0.1) if adagrad else SGD(0.1), fused=False)), with_top(theirs())
    weight = plain[0].parameters()
    optimizer = torch.optim.Adagrad(weight, 0.1, eps=1e-8) if adagrad else torch.optim.SGD(weight, 0.1)
    found = loop(mine, mine[0].optimizer, torch.optim.Adam((mine if dense_has_all else mine[1]).parameters(), 0.01))
    wanted = loop(plain, optimizer, torch.optim.Adam(plain[1].parameters(), 0.01))
    assert_alike(mine, plain)
    assert not np.allclose(rows_of(mine[0]), ROWS)
    np.testing.assert_allclose(found or [], wanted or [], rtol=1e-5)
    return mine[0]


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 5),
    "to zero": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1 / 3, 0, 5),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 + epoch)),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.2, total_steps=9, cycle_momentum=False),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.ConstantLR(optimizer, 0.1, 2), lr_scheduler.ExponentialLR(optimizer, 0.9)], [2]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    def loop(model, sparse, dense):
        scheduler, rates = SCHEDULERS[name](sparse), []
        for batch in batches(7):
            model.zero_grad()
            model(batch).square().mean().backward()
            sparse.step(), dense.step()
            scheduler.step(*[1.0] * (name == "plateau"))
            rates.append(round(sparse.param_groups[0]["lr"], 9))
        return rates

    module = compare(loop, adagrad=True)
    assert module.trainer.optimizer.lr == module.optimizer.param_groups[0]["lr"] != 0.1


def test_a_cycle_of_momentum_reaches_adam():
    mine, plain = with_top(ours(Adam(0.1), fused=False)), with_top(theirs(sparse=True))
    for model, optimizer in [(mine, mine[0].optimizer), (plain, torch.optim.SparseAdam(plain[0].parameters()))]:
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        for batch in batches(6):
            optimizer.zero_grad()
            optimizer.step(lambda model=model, batch=batch: model(batch).square().mean().backward())
            scheduler.step()
    assert_alike(mine, plain)


class Descent:
    """A plugin without an `lr`."""

    def initial_state(self, count, dim):
        return {}

    def update(self, values, grads, state, step):
        values -= getattr(self, "lr", 1) * grads


def test_an_optimizer_without_a_rate_steps_but_takes_no_schedule():
    module = ours(Descent(), fused=False)
    scheduler = lr_scheduler.StepLR(module.optimizer, 1, 0.5)
    module({"k": [0]}).sum().backward()
    module.optimizer.step()
    np.testing.assert_allclose(rows_of(module)[0], ROWS[0] - 1)
    with pytest.raises(RuntimeError, match="Descent has no attribute lr"):
        scheduler.step()


def test_every_optimizer_of_the_trainer_has_a_group():
    tables = {name: ek.Table(name, np.zeros((1, 1))) for name in "abcd"}
    features = [ek.Feature(name, table) for name, table in tables.items()]
    features.append(ek.Feature("e", ek.Table("e", np.ones((1, 1))), processors=[learner := PositionWeighted([1.0])]))
    twice, plugin = SGD(1), Descent()
    plugin.lr = 2
    trainer = Trainer(ek.Engine(features), {"a": twice, "b": twice, "c": plugin, "d": SGD(1)}, processors=SGD(4))
    module = ek.interop.to_torch(trainer, fused=False)
    scheduler = lr_scheduler.StepLR(module.optimizer, 1, 0.5)
    for _ in range(2):
        module(dict.fromkeys("abcde", (0,))).sum().backward()
        assert clip_grad_norm_(module.parameters(), 9) == pytest.approx(math.sqrt(5))
        module.optimizer.step()
        scheduler.step()
    assert [table.data.item() for table in tables.values()] == [-1.5, -1.5, -3, -1.5]
    assert learner.parameters()["weights"].item() == 1 - 4 - 2
    twice.lr = 7
    assert [group["lr"] for group in module.optimizer.state_dict()["param_groups"]] == [7, 0.5, 0.25, 1]
    with pytest.raises(ValueError, match="only the tables"):
        module.optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})


@pytest.mark.parametrize("dense_has_all", [False, True])
@pytest.mark.parametrize("foreach", [None, True, False])
def test_clipping_between_and_after_accumulated_batches(foreach, dense_has_all):
    def loop(model, sparse, dense):
        norms = []
        for place, batch in enumerate(batches(9)):
            model(batch).square().mean().backward()
            norms.append(clip_grad_norm_(model.parameters(), [0.5, 100, 1][place % 3], foreach=foreach).item())
            if place % 3 == 2:
                dense.step(), sparse.step()
                model.zero_grad()
        return norms

    assert compare(loop, dense_has_all=dense_has_all).trainer.steps == 3


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("through", ["model", "optimizer"])
def test_zero_grad_drops_what_was_accumulated(through, set_to_none):
    def loop(model, sparse, dense):
        for place, batch in enumerate(batches(6)):
            model(batch).square().mean().backward()
            if place % 3 == 2:
                sparse.step()
            if place % 3 != 1:
                (model if through == "model" else sparse).zero_grad(set_to_none)
        model(BATCH).sum().backward()
        (model if through == "model" else sparse).zero_grad(set_to_none)
        grad = next(model.parameters()).grad
        assert grad is None if set_to_none else not grad.any()

    assert compare(loop).trainer.gradient_norm() == 0


@pytest.mark.parametrize("dense_has_all", [False, True])
@pytest.mark.parametrize("clip", [False, True])
def test_loss_scaling_with_skipped_steps(clip, dense_has_all):
    def loop(model, sparse, dense):
        scaler, scales = torch.amp.GradScaler("cpu", growth_interval=2), []
        for place, batch in enumerate(batches(8)):
            model.zero_grad()
            for factor in (1, {2: math.inf, 5: math.nan}.get(place, 1)):
                scaler.scale(model(batch).square().mean() * factor).backward()
            if clip:
                scaler.unscale_(dense), scaler.unscale_(sparse)
                clip_grad_norm_(model.parameters(), 1)
            scaler.step(dense), scaler.step(sparse)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales

    assert compare(loop, dense_has_all=dense_has_all).trainer.steps == 6


def test_a_fused_dense_optimizer_that_holds_the_parameter_does_not_unscale_twice():
    model, scaler = with_top(module := ours(fused=False)), torch.amp.GradScaler("cpu")
    dense = torch.optim.Adam(model.parameters(), fused=True)
    scaler.scale(module({"k": [0]}).sum()).backward()
    scaler.step(dense), scaler.step(module.optimizer)
    np.testing.assert_allclose(rows_of(module)[0], ROWS[0] - 0.1, rtol=1e-6)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("factor", [math.inf, math.nan, 3e38])
def test_a_gradient_that_is_not_finite_reads_as_inf_and_never_reaches_a_row(factor, learns):
    feature = ek.Feature("k", ek.Table("t", ROWS * 9), processors=[PositionWeighted([1, 1])])
    trainer = Trainer(ek.Engine([feature]), SGD(1), processors=SGD(1) if learns else None)
    module = ek.interop.to_torch(trainer, fused=False)
    (module({"k": [[0, 0]]}) * factor).sum().backward()
    assert next(module.parameters()).grad.item() == math.inf
    for step in (module.optimizer.step, trainer.step):
        with pytest.raises(ValueError, match=r"finite|overflows|too large"):
            step()
    np.testing.assert_array_equal(rows_of(module), ROWS * 9)


SCALINGS = {
    "in place": lambda p: p.grad.mul_(0.25),
    "operator": lambda p: setattr(p, "grad", p.grad.__itruediv__(4)),
    "data": lambda p: p.grad.data.div_(4),
    "view": lambda p: p.grad.detach().view(-1).mul_(torch.tensor(-0.25)),
    "foreach": lambda p: torch._foreach_mul_([torch.ones(1), p.grad], [3, 0.25]),
}


@pytest.mark.parametrize("name", SCALINGS)
def test_scaling_by_hand(name):
    def loop(model, sparse, dense):
        model(BATCH).square().mean().backward()
        SCALINGS[name](parameter := next(model.parameters()))
        norm = parameter.grad.norm().item()
        sparse.step()
        return [norm]

    compare(loop)


REFUSED = {
    "value": lambda p: clip_grad_value_([p], 0.1),
    "foreach value": lambda p: clip_grad_value_([p], 0.1, foreach=True),
    "L1": lambda p: clip_grad_norm_([p], 0.1, norm_type=1),
    "max": lambda p: clip_grad_norm_([p], 0.1, norm_type="inf", foreach=True),
    "L1 of data": lambda p: p.grad.data.norm(1),
    "noise": lambda p: p.grad.add_(0.1),
    "item": lambda p: p.grad.__setitem__(0, 1),
    "out": lambda p: torch.mul(p.grad, 2, out=p.grad),
    "assignment": lambda p: setattr(p, "grad", torch.ones(1)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_norm_cannot_express_is_refused(name):
    module = ours(fused=False)
    module({"k": [0]}).sum().backward()
    with pytest.raises(RuntimeError, match="only by its L2 norm"):
        REFUSED[name](next(module.parameters()))
    assert module.trainer.gradient_norm() == pytest.approx(math.sqrt(3))


def test_a_copy_of_the_gradient_is_a_plain_tensor():
    module = ours(fused=False)
    (2 * module({"k": [0]})[0, 0]).backward()
    grad = next(module.parameters()).grad
    for copied in (grad.clone(), copy.deepcopy(grad), pickle.loads(pickle.dumps(grad))):
        assert copied.add_(1).tolist() == [3] and grad.tolist() == [2]


def test_the_norm_is_measured_only_when_it_is_read_and_only_once(monkeypatch):
    module, calls, norm = ours(fused=False), [], ek.training.run.Run.norm
    monkeypatch.setattr(ek.training.run.Run, "norm", lambda run: calls.append(run) or norm(run))
    for clip in (False, True):
        module(BATCH).sum().backward()
        if clip:
            clip_grad_norm_(module.parameters(), 0.1), clip_grad_norm_(module.parameters(), 0.01)
        module.optimizer.step()
        assert len(calls) == clip


@pytest.mark.parametrize("between", [None, "accumulate", "assign", "scale", "discard"])
def test_a_step_reuses_the_sums_of_the_norm_unless_something_has_changed(between, monkeypatch):
    def trained(measure):
        trainer = (module := ours(Adam(0.1), fused=False)).trainer
        module(BATCH).sum().backward()
        calls.clear()
        if measure:
            assert module.stand_in.grad > 0
        {
            "accumulate": lambda: trainer.accumulate({"k": [5]}, [[1, 2, 3]]),
            "assign": lambda: trainer.assign("k", [0], [[1, 2, 3]]),
            "scale": lambda: module.stand_in.grad.mul_(-1),
            "discard": trainer.discard,
        }.get(between, int)()
        module.optimizer.step()
        return rows_of(module).tolist(), trainer.steps

    calls, collect = [], CpuTraining.collect
    monkeypatch.setattr(CpuTraining, "collect", lambda *args: calls.append(1) or collect(*args))
    assert trained(False) == trained(True)
    assert len(calls) == (2 if between else 1)


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "pickle"])
def test_training_resumes_to_the_same_bits(how):
    def started():
        model = with_top(ours(Adam(0.1), fused=False))
        return model, model[0].optimizer, lr_scheduler.StepLR(model[0].optimizer, 1, 0.5)

    def train(model, optimizer, scheduler):
        for batch in batches(2):
            model(batch).square().mean().backward()
            optimizer.step(), scheduler.step()
        return rows_of(model[0]).tolist(), model[0].trainer.optimizer.lr

    train(*(first := started()))
    if how == "state_dict":
        torch.save([part.state_dict() for part in first], file := io.BytesIO())
        for part, state in zip(second := started(), torch.load(io.BytesIO(file.getvalue())), strict=True):
            part.load_state_dict(state)
    else:
        second = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
    assert train(*first) == train(*second)
    assert isinstance(second[1], torch.optim.Optimizer) and second[0][0].trainer.steps == 4


def test_two_modules_of_one_trainer_are_clipped_once():
    first = ours(SGD(1), fused=False)
    towers = torch.nn.ModuleList([first, ek.interop.to_torch(first.trainer, fused=False)])
    (3 * towers[0]({"k": [0]})[0, 0] + 4 * towers[1]({"k": [1]})[0, 0]).backward()
    assert clip_grad_norm_(towers.parameters(), 1) == 5
    towers[1].optimizer.step()
    np.testing.assert_allclose((ROWS - rows_of(first))[:2, 0], [0.6, 0.8], rtol=1e-5)


def test_a_model_in_float64():
    def loop(model, sparse, dense):
        model.to(torch.float64)
        model(BATCH).square().mean().backward()
        norm = clip_grad_norm_(model.parameters(), 0.1).item()
        sparse.step()
        return [norm]

    compare(loop)
