"""An engine or a trainer as a PyTorch module. Importing this imports PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import torch

from ..batch import Batch
from ..engine import Engine
from ..engine.preparation import PreparedBatch
from ..training.trainer import Trainer, run_of
from .torch_backward import Lookup, in_backward_pass
from .torch_gradient import Anchor, StandIn, stand_in_for
from .torch_optimizer import TableOptimizer
from .torch_ranks import check_wrapper, watch_later_wrappers
from .torch_refusals import refuse, refusing
from .torch_state import load_state, state_of


def _as_request(batch: Any) -> Any:
    if not hasattr(batch, "variable_stride_per_key"):
        return batch
    if torch.is_grad_enabled() and getattr(batch.weights_or_none(), "requires_grad", False):
        raise ValueError("the KeyedJaggedTensor's weights need a gradient, which only a processor can get; detach them")
    return Batch.from_torchrec(batch)


class EmbeddingModule(torch.nn.Module):  # type: ignore[misc]
    """`to_torch` describes it."""

    # `get_state_dict` calls this before it looks for an attribute for each key, and the tables are not attributes.
    _fqn_modifiers = refusing("distributed.checkpoint", "find the tables with get_state_dict or set_state_dict")

    def __init__(self, source: Trainer | Engine, fused: bool = True) -> None:
        super().__init__()
        self.trainer = source if isinstance(source, Trainer) else None
        self.engine = source.engine if isinstance(source, Trainer) else source
        self._output_device, self._output_dtype = torch.device("cpu"), torch.float32
        if self.trainer is not None:
            self.stand_in = Anchor(self.trainer) if fused else stand_in_for(self.trainer)
            if not fused:
                self.optimizer = TableOptimizer(self.stand_in)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.trainer is not None and "stand_in" in state:  # in release 0.2.0, a fused module's was no parameter
            self.stand_in = Anchor(self.trainer, state["stand_in"].requires_grad)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, batch: Any, *, shared: Any = None) -> Any:
        if torch.jit.is_tracing():
            refuse("tracing")
        batch, shared = _as_request(batch), _as_request(shared)
        engine = self._engine_for(batch)
        if self.trainer is not None and self.stand_in.requires_grad and torch.is_grad_enabled():
            run, repeated = run_of(self.trainer), in_backward_pass()  # by activation checkpointing
            trains = self.training or isinstance(self.stand_in, StandIn)
            unwrapped = trains and not repeated and not check_wrapper(run.model.peers.size)
            admits = self.training and engine is self.engine and not repeated
            prepared = (self.trainer if admits else engine).prepare(batch, shared=shared)
            may_vary = not (run.repeatable or isinstance(batch, PreparedBatch))
            result = Lookup.apply(self.stand_in, trains, engine, prepared, may_vary)
            if unwrapped:
                watch_later_wrappers(result, run.model.peers.size)
        else:
            result = torch.from_numpy(engine.lookup(batch, shared=shared))
        return result.to(self._output_device, self._output_dtype)

    def _engine_for(self, batch: Any) -> Engine:
        """The selection that prepared the batch, or else the whole engine."""
        if isinstance(batch, PreparedBatch):
            names = tuple(self.engine.columns)
            if batch.keys != names and set(batch.keys) <= set(names):
                return self.engine.select(*batch.keys)
        return self.engine

    @contextmanager
    def _hiding_stand_in(self) -> Iterator[None]:
        """`nn.Module` skips a parameter that is None. The stand-in has no value to convert, save or load."""
        hidden = {name: value for name, value in self._parameters.items() if isinstance(value, Anchor)}
        self._parameters.update(dict.fromkeys(hidden))
        try:
            yield
        finally:
            self._parameters.update(hidden)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """`to`, `half`, `share_memory` and the like all come here. What `fn` does to a sample says which it was."""
        sample = fn(torch.zeros(1, dtype=self._output_dtype, device=self._output_device))
        if self.trainer is not None and sample.is_cpu and sample.is_shared():
            refuse("share_memory")
        # DistributedDataParallel needs all parameters on one kind of device. Optimizers hold this one, so it is kept.
        if self.trainer is not None and self.stand_in.device != sample.device:
            moved = Anchor(self.trainer, self.stand_in.requires_grad, torch.zeros_like(sample, dtype=torch.float32))
            torch._C._swap_tensor_impl(self.stand_in, moved)  # noqa: SLF001
        self._output_device, self._output_dtype = sample.device, sample.dtype
        with self._hiding_stand_in():
            super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with self._hiding_stand_in():
            super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: tensor for name, tensor in state_of(self.engine, self.trainer).items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *arguments: Any) -> None:
        with self._hiding_stand_in():  # this runs the hooks, and loads whatever the user has added to the module
            super()._load_from_state_dict(state_dict, prefix, *arguments)
        load_state(self.engine, self.trainer, state_dict, prefix, *arguments[-3:])

    def extra_repr(self) -> str:
        return f"{len(self.engine.features)} features, width={self.engine.width}, {self.trainer or 'frozen'}"
