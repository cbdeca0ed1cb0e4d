"""Giving an engine or a trainer to PyTorch, which is imported only then."""

from typing import Any

from ..engine import Engine
from ..training import Trainer


def to_torch(source: Trainer | Engine) -> Any:
    """A `torch.nn.Module` whose forward pass looks up, and whose backward pass makes the trainer's step.

    `module(batch, shared=None)` takes what `Engine.lookup` takes, or a `KeyedJaggedTensor`, and
    returns the result without a copy. All the lookups that one backward pass reaches make one step.
    The module has no parameters for a PyTorch optimizer; its `state_dict` has the tables, what the
    processors learn and the optimizers' state.

    Args:
        source: A trainer, or an engine for a frozen module.

    Returns:
        The module, with the attributes `engine` and `trainer`.
    """
    if not isinstance(source, Trainer | Engine):
        raise TypeError(f"to_torch takes a Trainer or an Engine, not {type(source).__name__}")
    from .torch_module import EmbeddingModule

    return EmbeddingModule(source)
