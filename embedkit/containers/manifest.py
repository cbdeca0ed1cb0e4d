"""What model files and deltas share: a safetensors file whose manifest lists every tensor with its checksum."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from ..tables.held import HeldRows
from .container import Container, Tensor, dtype_code, parse_json

MODEL_KEY, DELTA_KEY = "embedkit_version", "embedkit_delta_version"  # each gives the version of its format
MANIFEST_KEY, CHECKSUM_KEY = "embedkit_manifest", "embedkit_manifest_crc32"


def checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def digest(manifest: Mapping[str, Any]) -> str:
    """Sixteen hex digits that stand for a whole file, since its manifest has its tensors' checksums."""
    from hashlib import blake2s  # this loads OpenSSL, which a server rarely needs

    return blake2s(json.dumps(manifest).encode(), digest_size=8).hexdigest()


class ManifestFile:
    """A file whose manifest is intact and agrees with its header. `key` has the version of its format."""

    def __init__(self, container: Container, key: str, newest: int) -> None:
        self.container, metadata = container, container.metadata
        if metadata[key] not in [str(version) for version in range(1, newest + 1)]:
            raise ValueError(
                f"it has format version {shown(metadata[key])}, "
                f"and this embedkit reads up to {newest}; upgrade embedkit"
            )
        self.format_version = int(metadata[key])
        text = require.typed(metadata.get(MANIFEST_KEY), str, "its manifest")
        if checksum(text) != metadata.get(CHECKSUM_KEY):
            raise ValueError("damaged: its manifest does not match its checksum")
        self.manifest = parse_json(text, "its manifest")
        for name, entry in require.typed(self.manifest.get("tensors"), dict, "the manifest's tensors").items():
            tensor, entry = container.tensors.get(name), require.typed(entry, dict, f"the entry for {shown(name)}")
            if tensor is None or (entry.get("dtype"), entry.get("shape")) != (tensor.dtype, list(tensor.shape)):
                raise ValueError(f"tensor {shown(name)} is {tensor or 'missing'}, but the manifest says {entry!r:.200}")
            container.file.checksums[name] = range(tensor.offset, tensor.offset + tensor.nbytes), entry.get("crc32")

    def tensor(self, name: object) -> Tensor:
        if not isinstance(name, str) or name not in self.manifest["tensors"]:
            raise ValueError(f"the manifest does not list the tensor {shown(name)}")
        return self.container.tensors[name]

    def array(self, name: str, *, mmap: bool = False, as_bits: bool = False) -> Array:
        self.tensor(name)
        return self.container.array(name, mmap=mmap, as_bits=as_bits)

    def read_into(self, out: Array, name: str, held: HeldRows | None = None) -> None:
        """Fill `out` with a tensor, or with the rows of it that this process owns."""
        total, blocks = (len(out), [range(len(out))]) if held is None else (held.portion().total, held.owned)
        tensor, shape, filled = self.tensor(name), (total, *out.shape[1:]), 0
        if (tensor.dtype, tensor.shape) != (dtype_code(out.dtype), shape):
            raise ValueError(f"tensor {shown(name)} is {tensor}, not {dtype_code(out.dtype)}{list(shape)}")
        for rows in blocks:
            offset = tensor.offset + rows.start * math.prod(shape[1:]) * out.itemsize
            self.container.file.read_into(out[filled : filled + len(rows)], offset)
            filled += len(rows)
