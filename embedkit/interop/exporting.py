"""Giving an engine or a trainer to PyTorch, which is imported only then."""

from typing import Any

from ..engine import Engine
from ..training import Trainer


def to_torch(source: Trainer | Engine, *, fused: bool = True) -> Any:
    """A `torch.nn.Module` that looks up and trains. With a scaled loss, as from `GradScaler`, pass `fused=False`.

    A fused module makes the trainer's step inside every `backward()`, before PyTorch can unscale, clip or accumulate
    gradients. A loss that is scaled by 65,536 then makes an SGD step that is 65,536 times too large.

    `module(batch, shared=None)` takes what `Engine.lookup` takes, or a `KeyedJaggedTensor`, and returns the result
    without a copy. In training mode, a raw batch goes through `Trainer.prepare`, so a `Vocabulary` admits its new ids.
    The `state_dict` has the tables, those vocabularies, what the processors learn and the optimizers' state.

    Args:
        source: A trainer, or an engine for a frozen module.
        fused: If true, the module has no parameters, and all the lookups that a backward pass reaches make one step.
            If false, `backward()` only accumulates, and `module.optimizer` is a `torch.optim.Optimizer` that makes the
            step. One parameter then stands for the tables, for `zero_grad`, `clip_grad_norm_` and `GradScaler`.

    Returns:
        The module, with the attributes `engine` and `trainer`.
    """
    if not isinstance(source, Trainer | Engine):
        raise TypeError(f"to_torch takes a Trainer or an Engine, not {type(source).__name__}")
    if not fused and isinstance(source, Engine):
        raise TypeError("fused=False needs a Trainer; an Engine gives a frozen module, which has no optimizer")
    from .torch_module import EmbeddingModule

    return EmbeddingModule(source, fused)
