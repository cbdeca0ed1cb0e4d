"""What runs on a Dask worker. Shards live outside Dask's own store, which would spill or copy them."""

import pickle
import threading
from typing import Any

_servers: dict[tuple[str, str], Any] = {}
_loading = threading.Lock()


def serve(engine: str, role: str, request: bytes, loader: bytes | None) -> list[Any] | None:
    """The replies to a request, or None if this process needs to be sent the loader first."""
    if (engine, role) not in _servers:
        if loader is None:
            return None
        with _loading:
            if (engine, role) not in _servers:
                _servers[engine, role] = pickle.loads(loader)()
    return list(_servers[engine, role](pickle.loads(request)))


def release(engine: str, role: str) -> None:
    _servers.pop((engine, role), None)


def resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)
