"""`load`."""

import os

from .._checks.brevity import shown
from .._checks.errors import blaming
from .._system.files import StrPath
from ..containers.container import Container
from ..engine import Engine
from ..engine.engine import model_of
from ..engine.model import READY_MODEL
from ..plugins.protocols import Backend
from ..storage import model as storage
from ..storage.reader import ModelFile
from ..training import Trainer
from .als import ALS
from .base import description_of
from .factorization_machine import FactorizationMachine

NO_READY_MODEL = "it holds an engine, but no ready model; open it with ek.load, or make one with embedkit train"


def load(
    path: StrPath, *, mmap: bool | None = None, threads: int | None = None, backend: str | Backend = "cpu"
) -> ALS | FactorizationMachine:
    """The ready model in a file.

    Args:
        path: Of a file that a ready model's `save` or `embedkit train` wrote.
        mmap: As for `ek.load`. A factorization machine that is mapped only answers and takes deltas.
        threads: The most to use.
        backend: For a factorization machine.

    Raises:
        ValueError: The file is damaged, or holds an engine but no ready model.
    """
    with blaming(os.fspath(path), ValueError):
        file = ModelFile(Container(path))
        if READY_MODEL not in file.metadata:
            raise ValueError(NO_READY_MODEL)
    trainer = Trainer.load(path, threads=threads, backend=backend) if "training" in file.manifest and not mmap else None
    engine = trainer.engine if trainer else storage.load(path, mmap=mmap, threads=threads, backend=backend)
    return of_engine(engine, trainer, os.fspath(path))


def of_engine(engine: Engine, trainer: Trainer | None, place: str) -> ALS | FactorizationMachine:
    options = model_of(engine).options
    with blaming(place, ValueError):
        if READY_MODEL not in engine.metadata:
            raise ValueError(NO_READY_MODEL)
        try:
            kind, settings = (description := description_of(engine))["kind"], description["settings"]
            if kind == "als":
                return ALS.__of_engine__(engine, settings, options.threads)
            if kind == "fm":
                return FactorizationMachine.__of_engine__(
                    engine, settings, trainer, threads=options.threads, backend=options.backend
                )
        except KeyError as error:
            raise ValueError(f"the model's description lacks {error}") from None
        raise ValueError(
            f"it holds a model of the kind {shown(kind)}, which this embedkit does not know; upgrade embedkit"
        )
