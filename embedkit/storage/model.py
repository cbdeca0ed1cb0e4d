"""Saving and loading an engine."""

import os
from collections.abc import Mapping
from typing import Any

from .._checks.errors import blaming
from .._peers import peers_of
from .._system.files import StrPath
from ..containers.container import Container
from ..engine import Engine
from ..engine.engine import model_of
from ..engine.feature import tables_of
from ..engine.versions import VersionCell
from .reader import ModelFile
from .writer import write_model

SMALL_FILE_BYTES = 256 << 20  # reading and verifying this much takes a fraction of a second


def save(engine: Engine, path: StrPath, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write an engine's tables, features and processors as one safetensors file.

    Args:
        engine: On any backend. On a `DistributedBackend` the call is collective.
        path: An old file there stays whole until the new one is, and engines loaded from it keep working.
        metadata: Strings that come back as `engine.metadata`; by default, the engine's own.

    Raises:
        ValueError: A value is not finite, or training has diverged; `path` holds something other than a model, such as
            a checkpoint; the engine's own file is damaged; or a processor has no `state()`, or is not registered.

    Example:
        >>> ek.save(ek.Engine([ek.Feature("seen", ek.Table("items", np.eye(3)))]), "model.safetensors")
        >>> ek.load("model.safetensors").width
        3
    """
    if not isinstance(engine, Engine):
        raise TypeError(f"save takes an Engine and then a path, not {type(engine).__name__}")
    write_engine(engine, path, metadata)


def write_engine(
    engine: Engine,
    path: StrPath,
    metadata: Mapping[str, str] | None = None,
    force: bool = False,
    formats: Mapping[str, str] = {},
) -> None:
    model, features = model_of(engine), engine.features
    with model.peers.operation("save"), model.lock:  # so that the file never has half of another thread's step
        write_model(
            path,
            features,
            formats,
            metadata=model.metadata_for(features, metadata),
            records=model.records_for(features),
            version=model.version_for_export(features),
            peers=model.peers,
            force=force,
        )


def load(path: StrPath, *, mmap: bool | None = None, verify: bool | None = None, **engine_options: Any) -> Engine:
    """An engine from a model file.

    Args:
        path: Replace a mapped file only by `save` or by renaming, never by copying over it.
        mmap: Map tables and vocabularies, so that processes share them. False reads them into private memory, where
            they can be trained, and checks their checksums. By default a file is mapped only if it has over 256 MiB,
            or the backend has a sharding plan.
        verify: Check the checksums of a mapped file too, which reads all of it. By default, up to 256 MiB.
        engine_options: As for `Engine`.

    Raises:
        ValueError: The file is damaged, is no model, or is of a newer format version.
    """
    peers = peers_of(backend := engine_options.get("backend"))
    with peers.operation("load"):
        with blaming(os.fspath(path), ValueError):
            model = ModelFile(Container(path))
            small = model.container.file.size <= SMALL_FILE_BYTES
            if mmap is None:  # under a sharding plan, each worker reads its own shards from the mapped file
                mmap = not small or hasattr(backend, "plan")
            features = model.features(peers, mmap=mmap, verify=small if verify is None else verify)
            tables_of(features)
            records = model.records(mmap=mmap and peers.whole_tables)
        with blaming(os.fspath(path)):
            engine = Engine(features, **engine_options)
    model_of(engine).metadata, model_of(engine).version = model.metadata, VersionCell(model.version)
    model_of(engine).records = records
    return engine
