"""`fused=False` with one optimizer over `model.parameters()`, against the same loop in plain PyTorch."""

import math

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_
from torch.optim import lr_scheduler
from twins import ROWS, assert_alike, batches, ours, rows_of, theirs, with_gradients, with_top  # noqa: F401

pytestmark = pytest.mark.usefixtures("with_gradients")


def compare(loop, **options):
    """Run `loop(model, optimizer)` on both models, which must end alike. Returns how many steps the tables made."""
    mine, plain = with_top(ours(fused=False)), with_top(theirs())
    for model in (mine, plain):
        loop(model, torch.optim.SGD(model.parameters(), 0.1, **options))
    assert_alike(mine, plain)
    assert not np.allclose(rows_of(mine[0]), ROWS) and mine[0].trainer.optimizer.lr == 0.1
    return mine[0].trainer.steps


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("clip", [False, True])
def test_accumulation_scaling_and_clipping(clip, options):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for place, batch in enumerate(batches(6)):
            optimizer.zero_grad()
            for factor in (1, math.inf if place == 2 else 1):
                scaler.scale(model(batch).square().mean() * factor).backward()
            if clip:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer), scaler.update()

    assert compare(loop, **options) == 5


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure(by_keyword):
    def loop(model, optimizer):
        for batch in batches(3):

            def closure(batch=batch):
                optimizer.zero_grad()
                (loss := model(batch).square().mean()).backward()
                return loss

            assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) > 0

    assert compare(loop) == 3


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "warm-up": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 4),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9, cycle_momentum=False),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_the_tables_follow_its_schedule(name):
    def loop(model, optimizer):
        scheduler = SCHEDULERS[name](optimizer)
        for batch in batches(7):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step(), scheduler.step(*[1.0] * (name == "plateau"))

    assert compare(loop) == 7


@pytest.mark.parametrize("order", [1, -1])
def test_with_the_modules_own_optimizer_too_there_is_one_step_and_one_schedule(order):
    def loop(model, optimizer):
        optimizers = [optimizer, *([model[0].optimizer] if hasattr(model[0], "optimizer") else [])][::order]
        schedulers = [lr_scheduler.CosineAnnealingLR(each, 2) for each in optimizers]
        for batch in batches(4):
            model.zero_grad()
            model(batch).square().mean().backward()
            for each in (*optimizers, *schedulers):
                each.step()
        for each in optimizers:
            assert each.param_groups[0]["lr"] == pytest.approx(0.1)
            each.param_groups[0]["lr"] = 0.1

    assert compare(loop) == 4


@pytest.mark.parametrize("part", ["model", "step", "clipping", "all"])
def test_compiling(part):
    def loop(model, optimizer):
        def compiled(name, function):
            return torch.compile(function, backend="aot_eager") if part == name else function

        forward, step = compiled("model", model), compiled("step", optimizer.step)
        clip = compiled("clipping", lambda: clip_grad_norm_(model.parameters(), 0.5))

        def round(batch):
            optimizer.zero_grad()
            forward(batch).square().mean().backward()
            clip(), step()

        torch.compiler.reset()
        for batch in batches(3):
            compiled("all", round)(batch)

    assert compare(loop) == 3


def test_a_gradient_that_is_not_finite_stops_the_dense_step_too():
    model = with_top(ours(fused=False))
    (model({"k": [0]}) * math.inf).sum().backward()
    with pytest.raises(ValueError, match="finite"):
        torch.optim.SGD(model.parameters(), 1).step()
    assert model[1].weight.isfinite().all()


def test_it_leaves_a_fused_module_alone():
    mine, plain = with_top(ours()), with_top(theirs())
    for model in (mine, plain):
        model(batches(1)[0]).square().mean().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_alike(mine, plain)
