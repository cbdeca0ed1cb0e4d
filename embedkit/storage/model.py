"""Saving and loading an engine."""

import os
from collections.abc import Mapping
from typing import Any

from .._checks.errors import blaming
from ..engine import Engine
from ..feature import tables_of
from ..files import StrPath
from .container import Container
from .reader import ModelFile
from .writer import write_model


def save(engine: Engine, path: StrPath, *, metadata: Mapping[str, str] | None = None) -> None:
    """Write the engine's tables, features and processors as one safetensors file.

    The old file stays whole until the new one is, and engines loaded from it keep working.
    `metadata` comes back as `engine.metadata`; by default, the engine's own is kept.
    """
    if not isinstance(engine, Engine):
        raise TypeError(f"save takes an Engine and then a path, not {type(engine).__name__}")
    write_model(path, engine.features, {}, metadata=engine.metadata if metadata is None else metadata)


def load(path: StrPath, *, mmap: bool = True, verify: bool = False, **engine_options: Any) -> Engine:
    """An engine from a model file, built with `engine_options`.

    Tables and vocabularies are memory-mapped, so processes share them; `mmap=False` reads them into private memory.
    Replace a mapped file only by `save` or by renaming, never by copying over it.
    `verify` reads all of them to check their checksums.
    """
    with blaming(os.fspath(path), ValueError):
        model = ModelFile(Container(path))
        if verify:
            model.verify()
        features = tuple(model.features(mmap))
        tables_of(features)
    engine = Engine(features, **engine_options)
    engine._metadata = model.metadata
    return engine
