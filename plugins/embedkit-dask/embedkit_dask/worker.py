"""What runs on a Dask worker. Shards live outside Dask's own store, which would spill or copy them.

A load is `begin`, any number of `receive`, then `finish`. Only `begin` adds an entry, and an empty one, so a step
that is still running when its engine is released leaves no shard behind.
"""

import pickle
import threading
from collections.abc import Sequence
from typing import Any

from distributed import get_worker

from . import memory
from .parcel import Delivery


class _Shards:
    """One role's shards: arriving, and then served."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.delivery = Delivery(sizes)
        self.serve: Any = None
        self.loading = threading.Lock()


_held: dict[tuple[str, str], _Shards] = {}


def begin(engine: str, role: str, sizes: Sequence[int], needed: int) -> str | None:
    """Get ready for arrays of these sizes, or say why `needed` bytes do not fit."""
    if (engine, role) not in _held:
        if shortage := memory.shortage(get_worker(), needed):
            return shortage
        _held.setdefault((engine, role), _Shards(sizes))
    return None


def receive(engine: str, role: str, pieces: bytes) -> bool:
    """Store some pieces, and say whether to send the rest."""
    if (shards := _held.get((engine, role))) is None:
        return False
    with shards.loading:
        if not shards.delivery.missing_bytes:
            return False
        for piece in pickle.loads(pieces):
            shards.delivery.add(piece)
    return True


def finish(engine: str, role: str, loader: bytes) -> None:
    """Run the loader, if all its arrays have come."""
    if (shards := _held.get((engine, role))) is not None:
        with shards.loading:
            if shards.serve is None and not shards.delivery.missing_bytes:
                shards.serve = shards.delivery.unpack(loader)()


def serve(engine: str, role: str, request: bytes) -> list[Any] | None:
    """The replies to a request, or None if the shards have to be loaded first."""
    shards = _held.get((engine, role))
    if shards is None or shards.serve is None:
        return None
    return list(shards.serve(pickle.loads(request)))


def release(engine: str) -> None:
    for key in list(_held):
        if key[0] == engine:
            _held.pop(key, None)
