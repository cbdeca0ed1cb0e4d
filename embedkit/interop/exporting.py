"""Giving an engine or a trainer to PyTorch, which is imported only then."""

from typing import Any

from ..engine import Engine
from ..training import Trainer


def to_torch(source: Trainer | Engine, *, fused: bool | None = None) -> Any:
    """A `torch.nn.Module` that looks up and trains.

    `module(batch, shared=None)` takes what `Engine.lookup` takes, or a `KeyedJaggedTensor`, and returns the result
    without a copy. In training mode, a raw batch goes through `Trainer.prepare`, so a `Vocabulary` admits its new ids.
    One parameter stands for the tables. The `state_dict` has the tables, the vocabularies, what the processors learn
    and the optimizers' state.

    Args:
        source: A trainer, or an engine for a frozen module.
        fused: Required for a trainer. If false, `backward()` accumulates, and the step is made by `module.optimizer` or
            by any optimizer that holds the module's parameter. If true, each `backward()` in training mode makes a
            step, before PyTorch can unscale, clip or accumulate the gradient.

    Returns:
        The module, with the attributes `engine` and `trainer`.
    """
    if not isinstance(source, Trainer | Engine):
        raise TypeError(f"to_torch takes a Trainer or an Engine, not {type(source).__name__}")
    if isinstance(source, Trainer) and not isinstance(fused, bool):
        raise TypeError(
            "to_torch(trainer) needs fused=False or fused=True. With False, an optimizer's step() trains the tables, "
            "so GradScaler, clipping and accumulation work. With True, backward() trains them, before any of those"
        )
    if isinstance(source, Engine) and fused is False:
        raise TypeError("fused=False needs a Trainer; an Engine gives a frozen module, which has no optimizer")
    from .torch_module import EmbeddingModule

    return EmbeddingModule(source, fused is not False)
