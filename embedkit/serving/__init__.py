"""A model file as an HTTP service. It needs the extra `serve`."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from .._system.files import StrPath
from .options import KEY_VARIABLE, Options, require_extra

__all__ = ["make_app"]


def make_app(
    path: StrPath,
    *,
    deltas: StrPath | None = None,
    filters: StrPath | None = None,
    query: str | Sequence[str] = (),
    items: str | None = None,
    metric: str = "dot",
    mmap: bool = False,
    api_key: str | None = None,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """The ASGI application of `embedkit serve`, to mount in your own. A thread keeps it up to date with the files.

    Args:
        path: Of the model, which is loaded now, and again whenever the file is replaced.
        deltas: A folder of deltas to follow.
        filters: A folder of files of raw ids, each named for its filter.
        query: As for `Engine.recommend`. So are `items` and `metric`. An ALS model needs none of them.
        mmap: Map the file, so that processes share it. It must then be replaced only by renaming.
        api_key: The bearer token that all but `/health/*` need. By default it is `EMBEDKIT_API_KEY`, if that is set.

    Raises:
        ValueError: The model cannot be loaded, it lacks these features, or a folder does not exist.
    """
    require_extra()
    from .app import App
    from .following import Follower

    options = Options(
        os.fspath(path), deltas, filters, [query] if isinstance(query, str) else query, items, metric, mmap
    )
    return App(Follower(options), os.environ.get(KEY_VARIABLE) if api_key is None else api_key)
