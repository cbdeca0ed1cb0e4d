"""Opens a checkpoint: safetensors, whole or in shards, NumPy's .npz, or what torch.save wrote."""

import math
import os
import pickle
import re
import sys
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np

from .._checks import require
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._checks.names import listing
from .._system.files import StrPath
from ..containers.container import Container, parse_json
from ..containers.file_kinds import is_old_torch, is_safetensors, is_zip, start_of
from ..containers.manifest import MODEL_KEY
from .config import read_document
from .state_dict import Entry, StateDict, entries_of, short_dtype

_TORCH_PROTOCOL = 2  # of the pickles that torch.save writes by default
_SAFE_TORCH = "2.6"  # before it, a crafted file could run code despite weights_only (CVE-2025-32434)
_SHARD_NUMBER = re.compile(r"-[0-9]+-of-([0-9]+)")
_DCP_KEY = "DCP_SHARDING_INFO"
_PART_OF_A_TABLE = (
    "it was written by one rank of torch.distributed.checkpoint, so its tensors may be parts of tables; consolidate "
    "the ranks' files first, as HuggingFaceStorageWriter(enable_consolidation=True) does"
)


class _Contents(NamedTuple):
    entries: dict[str, Entry]
    metadata: Mapping[str, Any]


def is_model(path: StrPath) -> bool:
    """Whether it is one of embedkit's own files."""
    return os.path.isfile(path) and is_safetensors(start_of(path)) and MODEL_KEY in Container(path).metadata


def _safetensors(path: Path) -> _Contents:
    container = Container(path)
    entries = {
        name: Entry(tensor.dtype, tensor.shape, tensor.nbytes, partial(container.array, name), (path, name))
        for name, tensor in container.tensors.items()
    }
    return _Contents(entries, container.metadata)


@contextmanager
def _unzipping(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"it is a damaged or truncated zip archive ({error!s:.200})") from None
    except RuntimeError as error:  # encryption, or a method of compression that Python lacks
        raise ValueError(f"it is a zip archive that cannot be read ({error!s:.200})") from None


def _npz_array(path: Path, member: str) -> Array:
    with blaming(member), _unzipping(path) as archive, archive.open(member) as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _npz_entry(path: Path, archive: zipfile.ZipFile, member: str) -> Entry:
    npy = np.lib.format
    with blaming(member), archive.open(member) as file:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        nbytes = math.prod(shape) * dtype.itemsize
        if not dtype.hasobject and nbytes > archive.getinfo(member).file_size:  # NumPy would allocate them first
            raise ValueError("it is truncated: its header claims more values than it holds")
    return Entry(short_dtype(dtype.name), shape, nbytes, partial(_npz_array, path, member), (path, member))


def _why_not_unpickled(error: Exception, pickle_start: bytes) -> str:
    """PyTorch's own message is long, and advises turning its protection off."""
    if "Unsupported operand" not in str(error):
        found = re.search(r"GLOBAL (\S{1,200})", str(error))
        return (
            f"it holds more than tensors{f' ({found[1]})' if found else ''}, and unpickling that could run any code; "
            "save model.state_dict() alone, or use from_torch"
        )
    protocol = pickle_start[1] if pickle_start.startswith(b"\x80") else "0 or 1"
    if protocol == _TORCH_PROTOCOL:
        return "its pickle is damaged, or holds a value that PyTorch cannot read safely; save model.state_dict() alone"
    return (
        f"it was saved with pickle_protocol={protocol}, which PyTorch cannot read safely (weights_only=True); "
        "save it again without pickle_protocol, or as safetensors"
    )


def _torch_load(path: Path, pickle_start: bytes, *, mmap: bool) -> object:
    try:
        torch = import_module("torch")
    except ImportError:
        raise ValueError("torch.save wrote it, so it needs PyTorch; install that, or save as safetensors") from None
    if torch.__version__ < _SAFE_TORCH:
        raise ValueError(f"only PyTorch {_SAFE_TORCH} or later reads it safely; upgrade, or save as safetensors")
    # Mapping needs a path, and PyTorch takes any path with this suffix for a safetensors file.
    mmap = mmap and not path.name.endswith(".safetensors")
    with path.open("rb") as file:
        try:
            return torch.load(path if mmap else file, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            raise ValueError(_why_not_unpickled(error, pickle_start)) from None
        except MemoryError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"PyTorch cannot read it as a state dict ({error!r:.200})") from None


def _can_be_mapped(archive: zipfile.ZipFile, folder: str) -> bool:
    """Whether the archive is uncompressed and in this machine's byte order.

    PyTorch maps an entry's bytes even if they are compressed, and swaps bytes of the other order in place.
    """
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        return False
    order = f"{folder}/byteorder"
    return (archive.read(order) if order in archive.namelist() else b"little") == sys.byteorder.encode()


def _zipped(path: Path) -> dict[str, Entry]:
    with _unzipping(path) as archive:
        members = archive.namelist()
        if members and all(member.endswith(".npy") for member in members):
            return {member.removesuffix(".npy"): _npz_entry(path, archive, member) for member in members}
        folders = {name: folder for folder, _, name in (member.partition("/") for member in members)}
        if "constants.pkl" in folders:
            raise ValueError("it is a TorchScript program; save the module's state_dict() instead")
        if "data.pkl" not in folders:
            raise ValueError("it is a zip archive, but not of torch.save or numpy.savez; unpack it first")
        # torch.save can be told to leave checksums out, so reading a small entry through zipfile could fail.
        for member in archive.infolist():
            del member.CRC
        with archive.open(f"{folders['data.pkl']}/data.pkl") as pickled:
            pickle_start = pickled.read(2)
        mmap = _can_be_mapped(archive, folders["data.pkl"])
    return entries_of(_torch_load(path, pickle_start, mmap=mmap))


def _one_file(path: Path) -> _Contents:
    start = start_of(path)
    if is_zip(start):
        return _Contents(_zipped(path), {})
    is_pickle = start.startswith(b"\x80") and not is_safetensors(start)
    if is_old_torch(start) or (is_pickle and path.suffix.lower() in (".pt", ".pth")):
        return _Contents(entries_of(_torch_load(path, start, mmap=False)), {})
    return _safetensors(path)  # which says what else it is


def _with_ties(entries: dict[str, Entry], metadata: Mapping[str, Any]) -> dict[str, Entry]:
    """Of tensors that share memory, `save_model` stores one, and puts `{dropped name: stored name}` in the metadata."""
    return entries | {
        name: entries[stored]._replace(stored_as=stored)
        for name, stored in metadata.items()
        if isinstance(stored, str) and stored in entries and name not in entries
    }


def _shards(folder: Path, names: list[str], metadata: Mapping[str, Any]) -> StateDict:
    """The shards as one state dict. `metadata` is that of their index."""
    entries: dict[str, Entry] = {}
    merged = dict(metadata)
    for name in names:
        # Links are followed, since Hugging Face's cache is made of them.
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ValueError(f"the shard {name!r:.200} is outside the index's folder")
        with blaming(name):
            if not (folder / name).exists():
                raise ValueError("this shard is missing")
            shard = _one_file(folder / name)
            if repeated := [tensor for tensor in shard.entries if tensor in entries]:
                of_ranks = _DCP_KEY in shard.metadata
                raise ValueError(_PART_OF_A_TABLE if of_ranks else f"an earlier shard also has {listing(repeated)}")
        entries |= shard.entries
        merged |= shard.metadata
    # A rank's parts look like whole tables. Only the index's total tells them apart.
    if _DCP_KEY in merged and metadata.get("total_size") != sum(entry.nbytes for entry in entries.values()):
        raise ValueError(_PART_OF_A_TABLE)
    return StateDict(_with_ties(entries, merged), [str(folder / name) for name in names])


def _indexed(path: Path) -> StateDict:
    index = parse_json(read_document(path), "it")
    if "weight_map" not in index:
        raise ValueError("it is JSON, but not an index of shards, which has a weight_map")
    homes = require.typed(index["weight_map"], dict, "its weight_map")
    names = sorted({require.typed(name, str, "the name of a shard") for name in homes.values()})
    state = _shards(path.parent, names, require.typed(index.get("metadata") or {}, dict, "its metadata"))
    if missing := [tensor for tensor in homes if tensor not in state.entries]:
        raise ValueError(f"it lists {listing(missing)}, which its shards lack")
    state.files.append(str(path))
    return state


def _shard_count(name: str) -> int:
    """How many shards there are, if the file has a name like model-00001-of-00002.safetensors."""
    return int(found[1]) if (found := _SHARD_NUMBER.search(name)) else 1


def _folder(folder: Path) -> StateDict:
    def named(*patterns: str) -> list[str]:
        return sorted(path.name for pattern in patterns for path in folder.glob(pattern) if path.name[0] != ".")

    if named("*.distcp"):
        raise ValueError(
            "it holds the parts that torch.distributed.checkpoint wrote; consolidate them first, with "
            "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`"
        )
    indexes = named("*.safetensors.index.json") or named("*.index.json")
    if not indexes and (shards := named("*-[0-9]*-of-[0-9]*.safetensors")):
        for name, count in Counter(_SHARD_NUMBER.sub(r"-0-of-\1", name) for name in shards).items():
            if count < _shard_count(name):
                raise ValueError(f"the folder has only {count} of {_shard_count(name)} shards; add the others")
        return _shards(folder, shards, {})
    found = indexes or named("*.safetensors", "*.npz", "*.pt", "*.pth", "pytorch_model.bin") or named("*.ckpt", "*.tar")
    if len(found) != 1:
        raise ValueError(f"it is a folder with {listing(found)}; name one" if found else "the folder has no checkpoint")
    with blaming(found[0]):
        return _file(folder / found[0])


def _file(path: Path) -> StateDict:
    if path.suffix.lower() == ".json":
        return _indexed(path)
    entries, metadata = _one_file(path)
    if _DCP_KEY in metadata:
        # A single process writes this key too, and then an index that vouches for the file.
        index = path.with_name("model.safetensors.index.json")
        if not index.exists() or str(path) not in _indexed(index).files:
            raise ValueError(_PART_OF_A_TABLE)
    return StateDict(_with_ties(entries, metadata), [str(path)], partial=_shard_count(path.name) > 1)


def open_checkpoint(path: StrPath) -> StateDict:
    """A file, an index of shards, or a folder with either. Files are told apart by their contents."""
    return _folder(Path(path)) if os.path.isdir(path) else _file(Path(path))
