"""What model files and deltas share: a safetensors file whose manifest lists every tensor with its checksum."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from .._checks import require
from .._checks.brevity import shown
from .._checks.coerce import Array
from .._peers import Peers, Pieces
from .._system.files import StrPath
from ..tables.held import HeldRows, Portion
from .container import DTYPES, Container, Tensor, build_header, dtype_code, parse_json

MODEL_KEY, DELTA_KEY = "embedkit_version", "embedkit_delta_version"  # each gives the version of its format
MANIFEST_KEY, CHECKSUM_KEY = "embedkit_manifest", "embedkit_manifest_crc32"


def _checksum(text: str) -> str:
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
        if _checksum(text) != metadata.get(CHECKSUM_KEY):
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

    def array(self, name: str, *, mmap: bool = False) -> Array:
        self.tensor(name)
        return self.container.array(name, mmap=mmap)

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


class Pending(NamedTuple):
    """A tensor that is yet to be written."""

    dtype: str
    shape: tuple[int, ...]
    pieces: Pieces  # each with the number of its first row
    scattered: bool = False  # whether each process has other pieces; if not, the first process writes them all

    @classmethod
    def of(cls, array: Array, portion: Portion | None = None) -> Self:
        dtype, array = dtype_code(array.dtype), array.astype(array.dtype.newbyteorder("="), copy=False)
        if portion is None:
            return cls(dtype, array.shape, [(0, array)])
        return cls(dtype, (portion.total, *array.shape[1:]), [(first, array[own]) for first, own in portion.runs], True)

    def bytes_for(self, peers: Peers) -> tuple[int, Pieces]:
        """Its size, and the pieces that this process writes, each with its first byte."""
        itemsize = DTYPES[self.dtype][1]
        pieces = self.pieces if self.scattered or peers.share_of([self]) else ()
        row_bytes = math.prod(self.shape[1:]) * itemsize
        return math.prod(self.shape) * itemsize, ((first * row_bytes, piece) for first, piece in pieces)


def write_file(
    path: StrPath,
    key: str,
    format_version: int,
    manifest: dict[str, Any],
    tensors: Mapping[str, Pending],
    finish: Callable[[], None] = lambda: None,
    *,
    peers: Peers,
) -> None:
    """Replace `path` in one step. `finish` may change the manifest once it has the checksums, but not its length."""

    def note(checksums: Mapping[str, int]) -> None:
        manifest["tensors"] = {
            name: {"dtype": tensor.dtype, "shape": tensor.shape, "crc32": f"{checksums[name]:08x}"}
            for name, tensor in tensors.items()
        }

    def header() -> bytes:
        text = json.dumps(manifest, separators=(",", ":"))
        strings = {key: str(format_version), MANIFEST_KEY: text, CHECKSUM_KEY: _checksum(text)}
        return build_header({name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}, strings)

    def finished_header(checksums: Mapping[str, int]) -> bytes:
        note(checksums)
        finish()
        return header()

    note(dict.fromkeys(tensors, 0))
    peers.write_file(path, header(), finished_header, {name: its.bytes_for(peers) for name, its in tensors.items()})
