"""An engine or a trainer as a PyTorch module. Importing this imports PyTorch."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .._checks import coerce
from .._checks.coerce import Array
from ..batch import Batch
from ..engine import Engine
from ..engine.cpu import is_cpu_backend
from ..engine.engine import model_of
from ..training.trainer import Trainer, run_of


def _tensor_of(array: Array) -> Any:
    array = array if array.flags.writeable else array.copy()  # PyTorch has no read-only tensors
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class _PendingStep(threading.local):
    """The lookups that a backward pass has reached so far. Each thread has its own.

    Every lookup depends on one leaf, the anchor, and gives it a gradient of 1. Autograd calls the anchor's hook once,
    after them all, with their count. Any earlier ones are left from a backward pass that failed.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.examples = trainer, list[tuple[Batch, Any]]()

    def __call__(self, count: Any) -> None:
        examples, self.examples = self.examples, []
        if reached := int(count):
            run = run_of(self.trainer)
            run.step([run.observe(batch, grad, None) for batch, grad in examples[-reached:]])


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, anchor: Any, pending: _PendingStep, prepared: Batch) -> Any:
        context.pending, context.prepared = pending, prepared
        return torch.from_numpy(pending.trainer.engine.lookup(prepared))

    @staticmethod
    def backward(context: Any, grad: Any) -> tuple[Any, None, None]:
        context.pending.examples.append((context.prepared, grad.detach().clone()))
        return torch.ones((), dtype=torch.float64, device="cpu"), None, None


def _as_request(batch: Any) -> Any:
    if not hasattr(batch, "variable_stride_per_key"):
        return batch
    if torch.is_grad_enabled() and getattr(batch.weights_or_none(), "requires_grad", False):
        raise ValueError("the KeyedJaggedTensor's weights need a gradient, which only a processor can get; detach them")
    return Batch.from_torchrec(batch)


class EmbeddingModule(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, source: Trainer | Engine) -> None:
        super().__init__()
        self.trainer = source if isinstance(source, Trainer) else None
        self.engine = source.engine if isinstance(source, Trainer) else source
        if self.trainer is not None:
            # Not a parameter, which optimizers, `to` and DistributedDataParallel would take for theirs.
            self._anchor = torch.zeros((), dtype=torch.float64, device="cpu", requires_grad=True)
            self._pending = _PendingStep(self.trainer)
            self._anchor.register_hook(self._pending)

    def forward(self, batch: Any, *, shared: Any = None) -> Any:
        batch, shared = _as_request(batch), _as_request(shared)
        if self.trainer is None or not torch.is_grad_enabled():
            return torch.from_numpy(self.engine.lookup(batch, shared=shared))
        return _Lookup.apply(self._anchor, self._pending, self.engine.prepare(batch, shared=shared))

    def _arrays(self) -> dict[str, Array]:
        return (
            model_of(self.engine).arrays(self.engine.features)
            if self.trainer is None
            else run_of(self.trainer).all_arrays()
        )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: _tensor_of(array) for name, array in self._arrays().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Nothing is copied unless everything that is there fits."""
        arrays, copies, errors = {prefix + name: array for name, array in self._arrays().items()}, {}, []
        missing_keys += [name for name in arrays if name not in state_dict]
        for name in [name for name in state_dict if name.startswith(prefix)]:
            if name not in arrays:
                if self.trainer is not None or not name.startswith(f"{prefix}training."):
                    unexpected_keys.append(name)
                continue
            array, given = arrays[name], coerce.array(state_dict[name].cpu(), name)
            if (given.shape, given.dtype) != (array.shape, array.dtype):
                errors.append(f"{name} is {given.dtype}{list(given.shape)}, not {array.dtype}{list(array.shape)}")
            elif array.flags.writeable and is_cpu_backend(model_of(self.engine).options.backend):
                copies[name.removeprefix(prefix)] = given
            elif not np.array_equal(array, given):
                errors.append(f"{name} cannot be changed: it is read-only, or another backend has its own copy")
        error_msgs += errors
        if not errors:
            (model_of(self.engine) if self.trainer is None else run_of(self.trainer)).overwrite(copies)

    def extra_repr(self) -> str:
        return f"{len(self.engine.features)} features, width={self.engine.width}, {self.trainer or 'frozen'}"

    def __reduce__(self) -> tuple[Any, ...]:
        return EmbeddingModule, (self.trainer or self.engine,)
