"""What the module refuses in one process. tests/distributed/torch_cases.py has the rest."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from twins import ROWS, ours, rows_of, with_gradients, with_top  # noqa: F401

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.training import SGD, Trainer

pytestmark = [pytest.mark.usefixtures("with_gradients"), pytest.mark.filterwarnings("ignore:torch.distributed is")]
BATCH = {"k": [0]}


def test_fused_must_be_stated_for_a_trainer():
    trainer = ours().trainer
    for options in ({}, {"fused": "no"}):
        with pytest.raises(TypeError, match=r"needs fused=False or fused=True.*GradScaler"):
            ek.interop.to_torch(trainer, **options)
    with pytest.raises(TypeError, match="needs a Trainer"):
        ek.interop.to_torch(trainer.engine, fused=False)


def averaging(update):
    def run(model):
        with torch.no_grad():
            for averaged, parameter in zip(copy.deepcopy(model).parameters(), model.parameters(), strict=True):
                update(averaged, parameter)

    return run


def step_from_a_dense_hook(model):
    optimizer = torch.optim.SGD(model.parameters(), 1)
    model[1].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    model(BATCH).sum().backward()


EITHER_KIND = [
    (lambda model: AveragedModel(model).update_parameters(model), "average only"),
    (lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn()).update_parameters(model), "average only"),
    (averaging(lambda mean, new: mean.lerp_(new, 0.1)), "average only"),
    (averaging(lambda mean, new: mean.data.mul_(0.9).add_(new.data, alpha=0.1)), "average only"),
    (averaging(lambda mean, new: mean.copy_(0.9 * mean + 0.1 * new)), "average only"),
    (lambda model: model.share_memory(), "share only"),
    (lambda model: torch.jit.trace(lambda ids: model({"k": ids}), torch.tensor([1])), "cannot be traced"),
    (lambda model: torch.autograd.grad(model(BATCH).sum(), list(model.parameters())), "use backward"),
    (get_model_state_dict, "Trainer.save"),
]
NOT_FUSED = [
    (lambda model: next(model.parameters()).register_hook(print), "no hook"),
    (lambda model: next(model.parameters()).register_post_accumulate_grad_hook(print), "no hook"),
    (step_from_a_dense_hook, "no hook"),
    (lambda model: torch.optim.LBFGS(model.parameters()).step(lambda: 0), "LBFGS"),
]


@pytest.mark.parametrize(
    ("fused", "use", "message"),
    [(True, *case) for case in EITHER_KIND] + [(False, *case) for case in EITHER_KIND + NOT_FUSED],
)
def test_a_refusal_changes_nothing(fused, use, message):
    module = ours(fused=fused)
    with pytest.raises(RuntimeError, match=f"embedkit's module: .*{message}"):
        use(with_top(module))
    assert module.trainer.gradient_norm() == 0
    np.testing.assert_array_equal(rows_of(module), ROWS)


def test_a_frozen_module_may_be_shared_and_averaged():
    model = with_top(ek.interop.to_torch(ours().engine)).share_memory()
    (averaged := AveragedModel(model)).update_parameters(model)
    torch.testing.assert_close(averaged(BATCH), model(BATCH))


@pytest.mark.parametrize("fused", [True, False])
def test_a_distributed_checkpoint_of_the_state_dict(fused, tmp_path):
    model, fresh = with_top(ours(fused=True)), with_top(ours(fused=fused))
    model(BATCH).sum().backward()
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    dcp.load(state := fresh.state_dict(), checkpoint_id=tmp_path)
    fresh.load_state_dict(state)
    assert fresh[0].trainer.steps == 1 and rows_of(fresh[0]).tolist() == rows_of(model[0]).tolist()


def test_a_vocabulary_is_saved_by_all_but_a_distributed_checkpoint(tmp_path):
    engine = ek.Engine([ek.Feature("k", ek.Table("t", ROWS.copy()), processors=[Vocabulary(4)])])
    (module := ek.interop.to_torch(Trainer(engine, SGD(1)), fused=True))({"k": ["ann"]})
    with pytest.raises(dcp.CheckpointException, match="cannot load a Vocabulary"):
        dcp.save(state := module.state_dict(), checkpoint_id=tmp_path)
    for twin in (load(save(state)), copy.deepcopy(state)):
        assert {name: its.tolist() for name, its in twin.items()} == {name: its.tolist() for name, its in state.items()}


@pytest.mark.parametrize("fused", [True, False])
def test_the_parameter_goes_to_the_device_of_the_dense_half(fused):
    model = with_top(module := ours(fused=fused))
    parameter = next(model.parameters())
    assert {its.device.type for its in copy.deepcopy(model.to("meta")).parameters()} == {"meta"}
    assert next(model.to_empty(device="cpu").parameters()) is parameter
    module(BATCH).sum().backward()
    torch.optim.SGD([parameter], 1).step()
    np.testing.assert_allclose(rows_of(module)[0], ROWS[0] - 0.1)
