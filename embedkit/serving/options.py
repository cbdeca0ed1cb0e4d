"""What a server is started with, and its limits. docs/serving.md states each limit."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

from .._system.files import StrPath

KEY_VARIABLE = "EMBEDKIT_API_KEY"

MOST_BODY_BYTES = 2 << 20
MOST_IN_A_LIST, MOST_PLACES = 10_000, 1000
MOST_REPLY_VALUES = 1 << 20
STALL_SECONDS = 5  # for a request's headers, for its body, and for taking a reply
SHUTDOWN_SECONDS = 10

# These are for each worker.
MOST_CONNECTIONS = 960  # under the usual limit of 1,024 open files
MOST_WAITING, LONGEST_WAIT_SECONDS = 256, 1.0
SMALL_BYTES, MOST_HELD_BYTES = 16 << 10, 64 << 20  # the larger bodies and replies share the latter


class Options(NamedTuple):
    path: str
    deltas: StrPath | None
    filters: StrPath | None
    query: Sequence[str]
    items: str | None
    metric: str
    mmap: bool


def require_extra(*more: str) -> None:
    for name in ("msgspec", "prometheus_client", "pyarrow", *more):
        if find_spec(name) is None:
            raise ModuleNotFoundError(
                f"serving needs {name}; install embedkit's extra, as with pip install '.[serve]' in its folder"
            )
