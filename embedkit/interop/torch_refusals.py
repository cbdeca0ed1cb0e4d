"""All that the PyTorch module refuses, and what to do instead. docs/pytorch.md has the same table."""

from collections.abc import Callable
from typing import NoReturn

_REFUSALS = {
    "gradient": "the tables' gradient is known to PyTorch only by its L2 norm, so it can be scaled or zeroed, but {} "
    "is not possible; use clip_grad_norm_ with norm_type=2, or pass only the dense parameters",
    "autograd.grad": "torch.autograd.grad cannot return the tables' gradient; use backward()",
    "hook": "the tables' gradient is not ready until backward() has ended, so no hook can see it or make their step; "
    "step after backward(), or use fused=True",
    "LBFGS": "LBFGS cannot train the tables; give it only the dense parameters, and call module.optimizer.step()",
    "schedule": "the optimizer {} has no attribute lr, so a schedule cannot change it; give it one",
    "averaging": "the tables cannot be averaged or copied through the module's parameter, as AveragedModel would do; "
    "average only the dense layers",
    "share_memory": "share_memory cannot share the tables, so each process would train its own copy; use a "
    "DistributedBackend, or share only the dense layers",
    "tracing": "a lookup cannot be traced, since its result would become a constant; trace only the dense layers",
    "checkpointing": "activation checkpointing cannot repeat this lookup, whose processors may give other rows the "
    "second time; call trainer.prepare(batch) outside the checkpoint, and pass that in",
    "ranks": "{} ranks train together, but the tables span {}, so their copies would drift apart; build the engine "
    "with backend=embedkit.distributed.DistributedBackend(group), on the group of DistributedDataParallel",
    "join": "join() cannot stand in for a rank that holds part of the tables; give a rank without data empty batches, "
    "or pass throw_on_early_termination=True",
    "unmeasured": "only backward() works out the gradient's norm on several ranks; after trainer.accumulate, call "
    "trainer.gradient_norm() on all of them",
    "spread state": "a state dict cannot hold tables that are spread over ranks; use Trainer.save and Trainer.load, "
    "and the state dict of the dense layers alone",
    "distributed.checkpoint": "torch.distributed.checkpoint cannot {}; use torch.save(model.state_dict()), or "
    "Trainer.save",
}


def refuse(case: str, *details: object) -> NoReturn:
    raise RuntimeError(f"embedkit's module: {_REFUSALS[case].format(*details)}")


def refusing(case: str, *details: object) -> Callable[..., NoReturn]:
    """A method that only refuses."""
    return lambda *_, **__: refuse(case, *details)
