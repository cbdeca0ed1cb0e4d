"""A checkpoint's tensors by name, whatever held them."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce
from .._checks.brevity import shortened, shown
from .._checks.coerce import Array
from .._checks.names import a_few, listing, suggestion
from ..containers.container import DTYPES

# What torch.compile, DataParallel, DistributedDataParallel and the like put into the names.
_WRAPPER_PARTS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# Where training loops keep the model, beside the optimizer and the epoch.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model")
_DEEPEST_NESTING = 32
_CODES = {name: code for code, (name, _) in DTYPES.items()}


class Entry(NamedTuple):
    """A tensor that has not been read yet."""

    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Array]
    identity: Hashable  # equal for tied weights
    borrowed: bool = False  # its memory may change later, so an engine needs a copy
    stored_as: str | None = None  # for a name that `save_model` dropped, the stored tensor whose memory it shared

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def short_dtype(dtype: object) -> str:
    """safetensors' name for a dtype of NumPy or PyTorch, if it has one."""
    name = str(dtype).removeprefix("torch.")
    return _CODES.get(name, name)


def _is_distributed(tensor: Any) -> bool:
    return any(cls.__module__.startswith("torch.distributed.") for cls in type(tensor).__mro__)


def tensor_values(tensor: Any, what: str) -> Array:
    """A PyTorch tensor as an array, which shares its memory if that is on the CPU."""
    if _is_distributed(tensor):
        raise ValueError(
            f"{what} is a {type(tensor).__name__}, of which each rank has a part; gather the full state dict first"
        )
    if tensor.is_meta:
        raise ValueError(f"{what} is on the meta device, and has no values")
    if tensor.is_quantized:
        raise ValueError(f"{what} is a quantized tensor; load it into its module, and use from_torch")
    try:
        return coerce.array(tensor.detach().cpu(), what)
    except RuntimeError as error:  # a subclass that keeps its values elsewhere, as TorchRec's UInt4Tensor does
        raise ValueError(
            f"{what} is a {type(tensor).__name__} that NumPy cannot read ({error!s:.200}); "
            "if it is quantized, use from_torch"
        ) from None


def tensor_identity(tensor: Any) -> Hashable:
    """Equal for tensors that view the same memory in the same way, for as long as they live."""
    if _is_distributed(tensor) or str(tensor.layout) != "torch.strided" or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _entry(name: str, value: Any) -> Entry | None:
    if isinstance(value, np.ndarray):
        identity = value.ctypes.data, value.dtype, value.shape, value.strides
        read = partial(coerce.array, value, f"tensor {shown(name)}")
        return Entry(short_dtype(value.dtype.name), value.shape, value.nbytes, read, identity, borrowed=True)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return None
    nbytes, read = value.shape.numel() * value.dtype.itemsize, partial(tensor_values, value, f"tensor {shown(name)}")
    return Entry(short_dtype(value.dtype), tuple(value.shape), nbytes, read, tensor_identity(value), borrowed=True)


def _flattened(state: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > _DEEPEST_NESTING:
        raise ValueError(f"its dicts are nested more than {_DEEPEST_NESTING} deep")
    model = None if prefix else next((key for key in _MODEL_KEYS if isinstance(state.get(key), Mapping)), None)
    for key, value in state.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, "" if model and key == model else f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def entries_of(state: object) -> dict[str, Entry]:
    """The tensors of a state dict in memory. Nested dicts give dotted names, and other values are passed over."""
    if not isinstance(state, Mapping):
        raise ValueError(f"it holds a {type(state).__name__}, not a state dict")
    entries: dict[str, Entry] = {}
    for name, value in _flattened(state):
        if (entry := _entry(name, value)) is not None and entries.setdefault(name, entry) is not entry:
            raise ValueError(f"two of its tensors are called {shown(name)}")
    if not entries:
        raise ValueError("it holds no NumPy arrays or PyTorch tensors")
    return entries


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


class StateDict:
    """Finds tensors by the ends of their dotted names. `files` are those that they come from.

    In one shard of several, an ending could match another tensor than was meant, so a `partial` one needs full names.
    """

    def __init__(self, entries: dict[str, Entry], files: list[str], *, partial: bool = False) -> None:
        self.entries, self.files, self._partial = entries, files, partial
        # Backwards and sorted, names with the same ending lie together.
        self._backward = sorted({(f".{form}"[::-1], name) for name in entries for form in (name, _unwrapped(name))})
        self._last_sought: str | None = None

    def ending_with(self, ending: str) -> list[str]:
        """The tensors whose dotted names, with or without the wrappers' parts, are `ending` or end with it."""
        start = bisect_left(self._backward, (ending[::-1] + ".",))
        stop = bisect_left(self._backward, (ending[::-1] + "/",))  # the character after the dot
        return sorted({name for _, name in self._backward[start:stop]})

    def find(self, name: str) -> str:
        """The full name of the tensor called `name`, or of the only one whose dotted name ends with it."""
        full_name = self._full_name(name)
        if self._partial and name not in (full_name, _unwrapped(full_name)):
            raise ValueError(
                f"this is one of several shards, and {shown(name)} may lie in another; open their folder, or if "
                f"{shown(full_name)} is meant, give that full name"
            )
        if (stored := self.entries[full_name].stored_as) is not None:
            raise ValueError(
                f"safetensors' save_model dropped {shown(full_name)}, and noted only that it shared memory with "
                f"{shown(stored)}. If the two were tied, give their features one table, with that tensor; if it was "
                "a view of some rows, save a clone of each tensor with save_file"
            )
        return full_name

    def _full_name(self, name: str) -> str:
        self._last_sought = name
        matches = [name] if name in self.entries else self.ending_with(name)
        if not matches:
            raise ValueError(f"there is no tensor {shown(name)}{suggestion(name, self.entries)}")
        if len({self.entries[match].identity for match in matches}) == 1:
            return max(matches, key=lambda match: self.entries[match].stored_as is not None)
        # A full name in the bare model still counts as a full name when the whole model is inside a wrapper.
        whole = [match for match in matches if _unwrapped(match) == name]
        if len(whole) == 1 and all(match.startswith(whole[0].removesuffix(name)) for match in matches):
            return whole[0]
        raise ValueError(f"{shown(name)} could be any of {listing(matches)}; give the full name")

    def contents(self) -> str:
        """A list of the tensors for an error message. If there are many, it has those nearest the last name sought."""
        # TorchRec's "tbes" entries are bookkeeping, and outnumber the rest.
        few, rest = a_few([name for name in self.entries if "tbes" not in name.split(".")], near=self._last_sought)
        return ", ".join(f"{shortened(name, 120)} {shortened(str(self.entries[name]), 40)}" for name in few) + rest
