"""The safetensors container: an 8-byte header length, a JSON header, then the tensors end to end."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._checks import coerce, require
from .._checks.brevity import shown, shown_type
from .._checks.coerce import Array
from .._native.runtime.arrays import aligned_empty
from .._native.runtime.forks import cached_property
from .._system.files import OpenFile, StrPath
from ..tables.formats import ALIGNMENT
from .file_kinds import TELLING_BYTES, is_safetensors, kind_of

MAX_HEADER_BYTES = 1 << 24
DTYPES = {  # safetensors' name: (NumPy's, bytes)
    "F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2),
    "I64": ("int64", 8), "I32": ("int32", 4), "I16": ("int16", 2), "I8": ("int8", 1),
    "U64": ("uint64", 8), "U32": ("uint32", 4), "U16": ("uint16", 2), "U8": ("uint8", 1), "BOOL": ("bool", 1),
}  # fmt: skip


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    nbytes: int

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def dtype_code(dtype: np.dtype[Any]) -> str:
    for code, (name, _) in DTYPES.items():
        if dtype.name == name:
            return code
    raise ValueError(f"a model file cannot hold an array of {shown_type(dtype)}")


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError("a name is repeated")
        return members

    try:
        parsed = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{what} is not valid JSON ({error})") from None
    return dict(require.typed(parsed, dict, what))


def _whole_numbers(value: object, what: str) -> tuple[int, ...]:
    if not isinstance(value, list) or len(value) > 32 or not all(type(n) is int and 0 <= n < 2**63 for n in value):
        raise ValueError(f"{what} must be a short list of sizes, not {shown(value)}")
    return tuple(value)


def _tensor(name: str, entry: Any, data_start: int) -> Tensor:
    what = f"tensor {name!r:.200}"
    require.typed(entry, dict, what)
    dtype = require.typed(entry.get("dtype"), str, f"the dtype of {what}")
    shape = _whole_numbers(entry.get("shape"), f"the shape of {what}")
    span = _whole_numbers(entry.get("data_offsets"), f"the offsets of {what}")
    if len(span) != 2 or span[0] > span[1]:
        raise ValueError(f"{what} has the offsets {list(span)}")
    tensor = Tensor(dtype, shape, data_start + span[0], span[1] - span[0])
    if dtype in DTYPES and math.prod(shape) * DTYPES[dtype][1] != tensor.nbytes:
        raise ValueError(f"{what} is {tensor}, which disagrees with its {tensor.nbytes} bytes")
    return tensor


class Container:
    """A safetensors file whose header has been checked against its size."""

    def __init__(self, path: StrPath) -> None:
        if os.path.isdir(path):
            raise ValueError(
                "a folder, not a regular file; make a model of a checkpoint with `embedkit convert --config`"
            )
        self.file = file = OpenFile(path)
        start = file.read(0, TELLING_BYTES)
        if not is_safetensors(start) and ((kind := kind_of(start)) or start[8:9] != b"{"):
            raise ValueError(f"not a safetensors file{f'; it is {kind}' if kind else ''}")
        header_size = int.from_bytes(start[:8], "little")
        if header_size > MAX_HEADER_BYTES:
            raise ValueError(f"its header claims {header_size} bytes, past the limit of {MAX_HEADER_BYTES}")
        end = 8 + header_size
        if end > file.size:
            raise ValueError(f"truncated: its header needs {end} bytes, but it has {file.size}")
        file.signature = file.read(0, end)
        header = parse_json(file.signature[8:], "its header")
        self.metadata: dict[str, Any] = require.typed(header.pop("__metadata__", None) or {}, dict, "its metadata")
        self.tensors = {name: _tensor(name, entry, end) for name, entry in header.items()}
        for name, tensor in sorted(self.tensors.items(), key=lambda item: item[1][2:]):
            if tensor.offset != end:
                raise ValueError(
                    f"tensor {shown(name)} starts at byte {tensor.offset}, but the one before ends at {end}"
                )
            end += tensor.nbytes
        if end != file.size:
            fault = "truncated" if end > file.size else "too long"
            raise ValueError(f"{fault}: its tensors end at byte {end}, but it has {file.size}")

    @cached_property
    def _mapped(self) -> Array:
        return self.file.map(0, self.file.size)

    def array(self, name: str, *, mmap: bool = True, as_bits: bool = False) -> Array:
        """With `as_bits`, bfloat16 values come as uint16."""
        tensor = self.tensors[name]
        if tensor.dtype not in DTYPES:
            raise ValueError(f"tensor {shown(name)} is {tensor.dtype}, which embedkit cannot read")
        code = "U16" if as_bits and tensor.dtype == "BF16" else tensor.dtype
        dtype = coerce.bfloat16() if code == "BF16" else np.dtype(DTYPES[code][0])
        if mmap:
            return self._mapped[tensor.offset : tensor.offset + tensor.nbytes].view(dtype).reshape(tensor.shape)
        return self.file.read_into(aligned_empty(tensor.shape, dtype), tensor.offset)


def build_header(shapes: Mapping[str, tuple[str, tuple[int, ...]]], metadata: Mapping[str, str]) -> bytes:
    """A header for tensors that each start on a cache line. The format allows no gaps, so padding is tensors too."""
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for index, (name, (dtype, shape)) in enumerate(shapes.items()):
        if name != name.encode(errors="replace").decode():
            raise ValueError(f"the name in {name!a:.200} is not valid Unicode, as a file's names must be; rename it")
        if gap := -end % ALIGNMENT:
            header[f"padding.{index}"] = {"dtype": "U8", "shape": [gap], "data_offsets": [end, end + gap]}
        start = end + gap
        end = start + math.prod(shape) * DTYPES[dtype][1]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header would take {len(text)} bytes, past the limit of {MAX_HEADER_BYTES}")
    return len(text).to_bytes(8, "little") + text
