"""Whole models, mapped once in each process that looks up partitions."""

import hashlib
import os
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from distributed import get_client, get_worker

import embedkit as ek

from . import memory

KEPT_MODELS = 2
MAX_HEADER_BYTES = 1 << 24  # as in `ek.load`, which refuses a longer one
ASKING_SECONDS = 10


class Model(NamedTuple):
    """A model file, known by its contents. The header has a checksum of every tensor, so it stands for the rest."""

    path: str
    size: int
    header_digest: str
    bad_ids: str

    @classmethod
    def at(cls, path: str, bad_ids: str) -> "Model":
        with open(path, "rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), MAX_HEADER_BYTES))
            return cls(path, os.fstat(file.fileno()).st_size, hashlib.sha256(header).hexdigest(), bad_ids)


_engines: dict[Model, ek.Engine] = {}  # oldest first
_loading: dict[int, "threading.Lock"] = {}  # by process, since a fork would copy a lock that is held


def _make_room(model: Model, dask_worker: Any) -> None:
    if model in _engines or not memory.shortage(dask_worker, model.size):
        return
    _engines.clear()  # the pages of earlier models count too
    if shortage := memory.shortage(dask_worker, model.size):
        raise MemoryError(
            f"{model.path} is too large for each worker to map whole, since Dask counts mapped pages. {shortage}; "
            "use larger workers, a quantized model, or DaskBackend"
        )


def check_cluster(model: Model) -> None:
    """Refuse a model that some worker of the current client cannot map whole."""
    try:
        client = get_client()
    except ValueError:  # Dask's local schedulers have no memory limit
        return
    # A worker that is too slow to answer, or that joins later, makes the same check when it gets a partition.
    with suppress(TimeoutError):
        for answer in client.run(_make_room, model, on_error="return", callback_timeout=ASKING_SECONDS).values():
            if isinstance(answer, MemoryError):
                raise answer


def engine_of(model: Model) -> ek.Engine:
    with _loading.setdefault(os.getpid(), threading.Lock()):
        if (engine := _engines.get(model)) is None:
            with suppress(ValueError):  # not on a worker
                _make_room(model, get_worker())
            engine = ek.load(model.path, mmap=True, bad_ids=model.bad_ids, threads=1)  # Dask has a task for each core
            if Model.at(model.path, model.bad_ids) != model:
                raise ValueError(
                    f"{model.path} is not the model that was there when the frame was made; partitions would mix two"
                )
            _engines[model] = engine
            for old in list(_engines)[:-KEPT_MODELS]:
                _engines.pop(old, None)
        return engine
