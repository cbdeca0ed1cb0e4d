"""A module's `state_dict` and `load_state_dict`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from .._checks.coerce import Array
from .._checks.names import listing
from ..engine import Engine
from ..engine.cpu import is_cpu_backend
from ..engine.engine import model_of
from ..engine.snapshots import arrays_of, checksums_of, growing_tables, stage_overwrite
from ..training.run_arrays import all_arrays, stage_restore
from ..training.trainer import Trainer, run_of
from .state_dict import tensor_values
from .torch_refusals import refuse, refusing

_MOST_ERRORS = 3  # that load_state_dict spells out


class _VaryingInSize(torch.Tensor):  # type: ignore[misc]
    """`torch.distributed.checkpoint` loads into tensors that exist, so it could save this one but never load it."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    __create_write_items__ = refusing("distributed.checkpoint", "load a Vocabulary or a plugin's state")
    __deepcopy__ = None  # so that `copy` uses `__reduce_ex__`

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(torch.Tensor).__reduce_ex__(protocol)


def _arrays(engine: Engine, trainer: Trainer | None) -> dict[str, Array]:
    if not model_of(engine).peers.whole_tables:
        refuse("spread state")
    return arrays_of(model_of(engine), engine.features) if trainer is None else all_arrays(run_of(trainer))


def _is_exact(name: str) -> bool:
    """Whether the array holds ids or a plugin's state, which their owners check, and not values to convert."""
    name = name.removeprefix("training.")
    return name.startswith("vocabularies.") or (name.startswith("processors.") and "state" in name.split(".")[-2:])


def state_of(engine: Engine, trainer: Trainer | None) -> dict[str, Any]:
    """Views, as in PyTorch, unless there is a `Vocabulary`: its rows change hands, and must stay with its ids."""
    tensors = {}
    with model_of(engine).lock:
        arrays = _arrays(engine, trainer) | checksums_of(engine.features)
        copies = any(name.startswith("vocabularies.") for name in arrays)
        for name, array in arrays.items():
            array = array.copy() if copies or not array.flags.writeable else array  # PyTorch has no read-only tensors
            tensor = torch.from_numpy(array.view(np.int16) if array.dtype.name == "bfloat16" else array)
            tensor = tensor.view(getattr(torch, array.dtype.name))
            varies = _is_exact(name) and name.endswith((".text", ".state"))
            tensors[name] = tensor.as_subclass(_VaryingInSize) if varies else tensor
    return tensors


def _values_for(array: Array, tensor: Any, name: str, *, exact: bool, grows: bool) -> Array:
    """A tensor's values in the dtype of the array that they will replace. Raises `ValueError` unless they fit.

    An `exact` array takes no other dtype. It may have another length, as may one that `grows`.
    """
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}, not a tensor")
    dtype = getattr(torch, array.dtype.name)
    # Ids and the bytes of quantized rows are not quantities, so a change of dtype may already have damaged them.
    convertible = not (exact or tensor.is_complex() or torch.uint8 in (dtype, tensor.dtype))
    any_length = (exact or grows) and (tensor.ndim, tensor.shape[1:]) == (array.ndim, array.shape[1:])
    if not (tensor.shape == array.shape or any_length) or not (tensor.dtype == dtype or convertible):
        found = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        raise ValueError(f"{name} is {found}, not {array.dtype}{list(array.shape)}")
    if tensor.dtype == dtype or tensor.is_meta or tensor.is_quantized:
        return tensor_values(tensor, name)  # which refuses meta and quantized tensors
    converted = tensor.to(dtype)
    if dtype.is_floating_point:
        lost = tensor.isfinite() & ~converted.isfinite()
    else:
        lost = converted.double() != tensor.double()
    if lost.any():
        place = np.unravel_index(int(lost.byte().argmax()), tensor.shape)
        raise ValueError(f"{name}{list(map(int, place))} is {tensor[place].item():g}, which {array.dtype} cannot hold")
    return tensor_values(converted, name)


def load_state(
    engine: Engine,
    trainer: Trainer | None,
    tensors: Mapping[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    messages: list[str],
) -> None:
    """Copy the tensors into the arrays of their names, or copy nothing. The three lists are `load_state_dict`'s."""
    model, arrays, checksums = model_of(engine), _arrays(engine, trainer), checksums_of(engine.features)
    known = {prefix + name for name in (*arrays, *checksums)}
    unused = (f"{prefix}training.",) if trainer is None else ()  # a frozen module has no optimizer state
    unexpected[:] = [key for key in unexpected if key not in known and not key.startswith(unused)]
    missing += [prefix + name for name in arrays if prefix + name not in tensors]  # release 0.2.0 wrote no checksums
    growing, copies, errors = {f"tables.{table}" for table in growing_tables(model)}, {}, {}
    for name, array in (checksums | arrays).items():
        if (key := prefix + name) not in tensors:
            continue
        grows = not growing.isdisjoint([name, name.removeprefix("training.").rpartition(".")[0]])
        try:
            values = _values_for(array, tensors[key], key, exact=_is_exact(name), grows=grows)
        except ValueError as error:
            errors[key] = str(error)
            continue
        if name in checksums:
            if not np.array_equal(array, values):
                errors[key] = (
                    f"{key.removesuffix('.checksum')} gives ids other rows than when the state dict was saved, as a "
                    "Remap that was fitted again does; build it as it was, or use Trainer.save, which stores it"
                )
        elif name.startswith("tables.") and not array.flags.writeable and np.array_equal(array, values):
            continue  # so that a mapped table stays shared
        elif is_cpu_backend(model.options.backend):
            copies[name] = values
        elif not np.array_equal(array, values):
            errors[key] = f"{key} cannot be changed: the backend {model.backend_name} has its own copy"
    messages += list(errors.values())[:_MOST_ERRORS]
    if others := list(errors)[_MOST_ERRORS:]:
        messages.append(f"{listing(others)} cannot be loaded either")
    if not errors:
        stage = stage_overwrite if trainer is None else partial(stage_restore, run_of(trainer))
        try:
            model.change(partial(stage, copies))
        except (ValueError, TypeError) as error:  # a vocabulary checks its own arrays, and their kind of id
            messages.append(f"{prefix}vocabularies cannot be loaded: {error}")
