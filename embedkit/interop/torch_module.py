"""An engine or a trainer as a PyTorch module. Importing this imports PyTorch."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.optim.swa_utils import AveragedModel

from .._checks.coerce import Array
from .._checks.errors import warn
from .._checks.names import listing
from ..batch import Batch
from ..engine import Engine
from ..engine.cpu import is_cpu_backend
from ..engine.engine import model_of
from ..engine.preparation import PreparedBatch
from ..engine.snapshots import arrays_of, growing_tables, stage_overwrite
from ..training.run_arrays import all_arrays, stage_restore
from ..training.trainer import Trainer, run_of
from .torch_backward import Lookup, Recipient, in_backward_pass
from .torch_gradient import StandIn, stand_in_for
from .torch_optimizer import TableOptimizer
from .torch_state import tensor_of, values_for

_MOST_ERRORS = 3  # that load_state_dict spells out


def _as_request(batch: Any) -> Any:
    if not hasattr(batch, "variable_stride_per_key"):
        return batch
    if torch.is_grad_enabled() and getattr(batch.weights_or_none(), "requires_grad", False):
        raise ValueError("the KeyedJaggedTensor's weights need a gradient, which only a processor can get; detach them")
    return Batch.from_torchrec(batch)


def _is_exact(name: str) -> bool:
    """Whether the array holds ids or a plugin's state, which their owners check, and not values to convert."""
    name = name.removeprefix("training.")
    return name.startswith("vocabularies.") or (name.startswith("processors.") and "state" in name.split(".")[-2:])


def _locals_of_caller(function: Any) -> Mapping[str, Any] | None:
    """The local variables of `function`, if a call of it has led to this one."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not function.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals


class EmbeddingModule(torch.nn.Module):  # type: ignore[misc]
    """When it is fused, every `backward()` is a step, so a loss that `GradScaler` has scaled makes a step that much
    too large. Use `to_torch(trainer, fused=False)` with loss scaling, clipping or accumulation.
    """

    def __init__(self, source: Trainer | Engine, fused: bool = True) -> None:
        super().__init__()
        self.trainer = source if isinstance(source, Trainer) else None
        self.engine = source.engine if isinstance(source, Trainer) else source
        self._fused, self._warned_of_ranks = fused, False
        self._output_device, self._output_dtype = torch.device("cpu"), torch.float32
        if self.trainer is None or fused:
            # Not a parameter, which optimizers and DistributedDataParallel would take for theirs.
            self.stand_in = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        else:
            self.stand_in = stand_in_for(self.trainer)
            self.optimizer = TableOptimizer(self.stand_in)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, batch: Any, *, shared: Any = None) -> Any:
        if torch.jit.is_tracing():
            raise RuntimeError("a lookup cannot be traced, since its result would become a constant")
        batch, shared = _as_request(batch), _as_request(shared)
        engine = self._engine_for(batch)
        if self.trainer is not None and self.stand_in.requires_grad and torch.is_grad_enabled():
            self._warn_of_other_ranks()
            if isinstance(self.stand_in, StandIn):
                self.stand_in.note_lookup()
            # A forward pass inside a backward pass is activation checkpointing's repeat, and must not count ids again.
            admits = self.training and engine is self.engine and not in_backward_pass()
            prepared = (self.trainer if admits else engine).prepare(batch, shared=shared)
            result = Lookup.apply(self.stand_in, Recipient(run_of(self.trainer), self._fused), engine, prepared)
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

    def _warn_of_other_ranks(self) -> None:
        distributed = torch.distributed
        if self._warned_of_ranks or not (distributed.is_available() and distributed.is_initialized()):
            return
        ranks = distributed.get_world_size()
        if ranks > 1 and not getattr(model_of(self.engine).backend, "trains_across_ranks", False):
            warn(
                f"each of the {ranks} ranks trains its own copy of the tables, and DistributedDataParallel does not "
                "keep them equal; build the engine with backend=embedkit.distributed.DistributedBackend()"
            )
            self._warned_of_ranks = True

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.stand_in.requires_grad_(requires_grad)
        super().requires_grad_(requires_grad)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """A parent's `requires_grad_` and `AveragedModel` look only for parameters, and so miss the tables.

        Their search for parameters calls this method and no other, so this is the one place to notice them.
        """
        if (call := _locals_of_caller(torch.nn.Module.requires_grad_)) is not None:
            self.stand_in.requires_grad_(call["requires_grad"])
        elif self.trainer is not None and _locals_of_caller(AveragedModel.update_parameters) is not None:
            warn(
                "AveragedModel does not average embedkit's tables: its copy keeps the rows that it was made with. "
                "Give it the newest with load_state_dict, or average only the dense layers"
            )
        return super().named_modules(*args, **kwargs)

    @contextmanager
    def _hiding_stand_in(self) -> Iterator[None]:
        """`nn.Module` skips a parameter that is None. The stand-in has no value to convert, save or load."""
        hidden = {name: value for name, value in self._parameters.items() if isinstance(value, StandIn)}
        self._parameters.update(dict.fromkeys(hidden))
        try:
            yield
        finally:
            self._parameters.update(hidden)

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Self:
        """`to`, `half`, `share_memory` and the like all come here. What `fn` does to a sample says which it was."""
        sample = fn(torch.zeros(1, dtype=self._output_dtype, device=self._output_device))
        if self.trainer is not None and sample.is_cpu and sample.is_shared():
            warn("share_memory does not share embedkit's tables: each process that trains them changes its own copy")
        self._output_device, self._output_dtype = sample.device, sample.dtype
        with self._hiding_stand_in():
            super()._apply(fn, recurse)
        return self

    def _arrays(self) -> dict[str, Array]:
        if not model_of(self.engine).peers.whole_tables:
            return {}
        if self.trainer is None:
            return arrays_of(model_of(self.engine), self.engine.features)
        return all_arrays(run_of(self.trainer))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        with self._hiding_stand_in():
            super()._save_to_state_dict(destination, prefix, keep_vars)
        if not model_of(self.engine).peers.whole_tables:
            warn("state_dict leaves out embedkit's tables, which are spread over ranks; save them with trainer.save")
        destination.update({prefix + name: tensor_of(array) for name, array in self._arrays().items()})

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        with self._hiding_stand_in():  # this runs the hooks, and loads whatever the user has added to the module
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        if local_metadata.get("assign_to_params_buffers"):
            warn("assign=True does not apply to embedkit's tables, which keep their memory and format and get a copy")
        arrays = {prefix + name: array for name, array in self._arrays().items()}
        unused = (f"{prefix}training.",) if self.trainer is None else ()  # a frozen module has no optimizer state
        unexpected_keys[:] = [name for name in unexpected_keys if name not in arrays and not name.startswith(unused)]
        missing_keys += [name for name in arrays if name not in state_dict]
        error_msgs += self._overwrite({name: arrays[name] for name in arrays if name in state_dict}, state_dict, prefix)

    def _overwrite(self, arrays: Mapping[str, Array], tensors: Mapping[str, Any], prefix: str) -> list[str]:
        """Copy the tensors into the arrays of their names, or copy nothing and return what is wrong."""
        model, copies, errors = model_of(self.engine), {}, {}
        growing = {f"tables.{table}" for table in growing_tables(model)}
        for name, array in arrays.items():
            own_name = name.removeprefix(prefix)
            grows = not growing.isdisjoint([own_name, own_name.removeprefix("training.").rpartition(".")[0]])
            try:
                values = values_for(array, tensors[name], name, exact=_is_exact(own_name), grows=grows)
            except ValueError as error:
                errors[name] = str(error)
                continue
            if own_name.startswith("tables.") and not array.flags.writeable and np.array_equal(array, values):
                continue  # so that a mapped table stays shared
            if is_cpu_backend(model.options.backend):
                copies[own_name] = values
            elif not np.array_equal(array, values):
                errors[name] = f"{name} cannot be changed: the backend {model.backend_name} has its own copy"
        if not errors and model.peers.whole_tables:
            stage = stage_overwrite if self.trainer is None else partial(stage_restore, run_of(self.trainer))
            try:
                model.change(partial(stage, copies))
            except (ValueError, TypeError) as error:  # a vocabulary checks its own arrays, and their kind of id
                return [f"{prefix}vocabularies cannot be loaded: {error}"]
        messages = list(errors.values())[:_MOST_ERRORS]
        if others := list(errors)[_MOST_ERRORS:]:
            messages.append(f"{listing(others)} cannot be loaded either")
        return messages

    def extra_repr(self) -> str:
        return f"{len(self.engine.features)} features, width={self.engine.width}, {self.trainer or 'frozen'}"
