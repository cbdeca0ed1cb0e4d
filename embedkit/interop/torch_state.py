"""Between a model's arrays and the tensors of a `state_dict`."""

from typing import Any

import numpy as np
import torch

from .._checks.coerce import Array
from .state_dict import tensor_values


def tensor_of(array: Array) -> Any:
    array = array if array.flags.writeable else array.copy()  # PyTorch has no read-only tensors
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def values_for(array: Array, tensor: Any, name: str, *, exact: bool, grows: bool) -> Array:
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
