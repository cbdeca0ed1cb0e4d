"""One backward pass makes one step, on the rows that were looked up, or none."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from twins import ROWS, assert_alike, batches, ours, rows_of, theirs, with_gradients, with_top  # noqa: F401

import embedkit as ek
from embedkit.training import SGD, Adagrad, Trainer

pytestmark = pytest.mark.usefixtures("with_gradients")


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fused(request):
    return request.param


def finish(module):
    """Make the step if backward has not, and return how far each row's first column has fallen."""
    if hasattr(module, "optimizer"):
        module.optimizer.step()
    return (ROWS - rows_of(module))[:, 0].round(4).tolist()


@pytest.mark.parametrize("ids", [np.array, torch.tensor])
@pytest.mark.parametrize("prepare", [True, False])
def test_ids_and_weights_may_be_refilled_before_backward(fused, prepare, ids):
    module, given, weights = ours(SGD(1), fused=fused), ids([1]), np.float32([2])
    batch = ek.Batch(["k"], given, [0, 1], weights)
    result = module(module.engine.prepare(batch) if prepare else batch)
    given[0], weights[0] = 3, 7
    result.sum().backward()
    assert finish(module) == [0, 2, 0, 0, 0, 0]


def test_a_gradient_buffer_may_be_reused(fused):
    buffer = torch.zeros(1, 3)

    class Reusing(torch.autograd.Function):
        forward = staticmethod(lambda context, values: values.clone())
        backward = staticmethod(lambda context, grad: buffer.copy_(grad))

    module = ours(SGD(1), fused=fused)
    (Reusing.apply(module({"k": [0]})) + 5 * Reusing.apply(module({"k": [1]}))).sum().backward()
    assert finish(module) == [1, 5, 0, 0, 0, 0]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_pass_that_fails_after_every_lookup_leaves_nothing(fused, checkpointed):
    module, earlier = ours(SGD(1), fused=fused), torch.ones(1, requires_grad=True) * 1
    earlier.register_hook(lambda grad: 1 / 0)  # made first, so autograd comes to it last

    def block(values):
        return values * module({"k": [0]})

    with pytest.raises(ZeroDivisionError):
        (checkpoint(block, earlier, use_reentrant=True) if checkpointed else block(earlier)).sum().backward()
    assert module.trainer.steps == module.trainer.gradient_norm() == 0
    module({"k": [1]}).sum().backward()
    assert finish(module) == [0, 1, 0, 0, 0, 0]


def test_a_pass_whose_last_callback_fails_leaves_nothing(fused):
    module, earlier = ours(fused=fused), torch.ones(1, requires_grad=True) * 1
    earlier.register_hook(lambda grad: torch.autograd.Variable._execution_engine.queue_callback(lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        (earlier * module({"k": [0]})).sum().backward()
    assert not any(finish(module))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_makes_one_step(fused, reentrant):
    first, second, third = batches(3)

    def loss(model):
        def inner(values):
            return values * model(third)

        def outer(values):
            return checkpoint(inner, values * model(second), use_reentrant=reentrant)

        twice = checkpoint(inner, checkpoint(outer, model(first), use_reentrant=reentrant), use_reentrant=reentrant)
        return (twice + model(second)).sum()

    mine, plain = with_top(ours(Adagrad(0.1, initial=1), fused=fused)), with_top(theirs())
    loss(mine).backward(), loss(plain).backward()
    finish(mine[0])
    torch.optim.Adagrad(plain[0].parameters(), 0.1, initial_accumulator_value=1).step()
    assert mine[0].trainer.steps == 1
    assert_alike(mine, plain)


def test_two_modules_of_one_trainer_make_one_step():
    module = ours(SGD(1))
    (module({"k": [0]}) + ek.interop.to_torch(module.trainer, fused=True)({"k": [1]})).sum().backward()
    assert finish(module) == [1, 1, 0, 0, 0, 0] and module.trainer.steps == 1


def test_a_retained_graph_gives_its_gradient_each_time(fused):
    loss = (module := ours(SGD(1), fused=fused))({"k": [0]}).sum()
    loss.backward(retain_graph=True), loss.backward()
    assert finish(module) == [2, 0, 0, 0, 0, 0]


def test_a_pass_for_other_tensors_does_not_train(fused):
    model = with_top(ours(fused=fused))
    torch.autograd.grad(model({"k": [0]}).sum(), model[1].weight)
    model({"k": [0]}).sum().backward(inputs=[model[1].weight])
    result = model[0]({"k": [0]})
    torch.autograd.grad(result.square().sum(), result)
    assert not any(finish(model[0]))


def test_a_batch_that_a_selection_prepared(fused):
    table = ek.Table("t", ROWS.copy())
    engine = ek.Engine([ek.Feature("k", table), ek.Feature("item", table)])
    module = ek.interop.to_torch(Trainer(engine, SGD(1)), fused=fused)
    item = engine.select("item").prepare({"item": [2]})
    both = engine.select("item", "k").prepare({"item": [3], "k": [4]})
    with torch.no_grad():
        assert module(item).tolist() == [ROWS[2].tolist()]
    (module(item).sum() + 2 * module(both)[:, :3].sum()).backward()
    assert finish(module) == [0, 0, 1, 2, 0, 0]


def test_a_fused_module_in_eval_mode_passes_the_gradient_by():
    model = with_top(ours()).eval()
    model({"k": [0]}).sum().backward()
    assert model[1].weight.grad.any() and not any(finish(model[0]))
