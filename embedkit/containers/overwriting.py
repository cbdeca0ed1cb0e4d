"""Keeps a mistyped path from costing a file: what embedkit writes replaces only a file of its own kind."""

import os

from .._checks.brevity import shown
from .._system.files import StrPath
from .container import Container
from .file_kinds import start_of
from .manifest import DELTA_KEY, MODEL_KEY

MODEL, CHECKPOINT, DELTA = "a model", "a checkpoint", "a delta"


def kind_at(path: StrPath) -> str | None:
    """None if there is no file, or an empty one. A damaged file is known by its first bytes."""
    if not (os.path.isfile(path) and os.path.getsize(path)):
        return None
    try:
        container = Container(path)
        keys, trained = list(container.metadata), "training.counters" in container.tensors
    except ValueError:
        keys, trained = [key for key in (MODEL_KEY, DELTA_KEY) if f'{{"{key}":'.encode() in start_of(path)], False
    if MODEL_KEY in keys:
        return CHECKPOINT if trained else MODEL
    return DELTA if DELTA_KEY in keys else "not embedkit's"


def require_replaceable(path: StrPath, kind: str, advice: str = "choose another path, or delete that file") -> None:
    """A checkpoint may also replace a model, since it is one. Anything may replace an empty file."""
    if (found := kind_at(path)) not in (None, kind) and (found, kind) != (MODEL, CHECKPOINT):
        loss = ", whose training state would be lost" if found == CHECKPOINT else ""
        raise ValueError(f"cannot write {kind} to {shown(os.fspath(path))}: the file there is {found}{loss}; {advice}")
