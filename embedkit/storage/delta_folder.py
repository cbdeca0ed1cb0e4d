"""A folder of deltas, which one writer adds to and any number of servers follow."""

import os
import re

from .._checks.errors import blaming
from .._system.files import StrPath
from ..containers.container import Container
from ..containers.delta_file import version_in
from ..engine.versions import Version

_UNFINISHED = re.compile(r"[._].*|.*\.(partial|part|tmp|crdownload)", re.DOTALL)  # as copying programs name their files
_NUMBERED = re.compile(r"([0-9]{9})\.safetensors")


def finished_files_in(folder: StrPath) -> list[str]:
    """Their paths, in the order of their names."""
    with os.scandir(os.fspath(folder)) as entries:
        return sorted(entry.path for entry in entries if not _UNFINISHED.fullmatch(entry.name) and entry.is_file())


def next_delta_in(folder: StrPath) -> str:
    numbers = [int(match[1]) for name in os.listdir(folder) if (match := _NUMBERED.fullmatch(name))]
    return os.path.join(folder, f"{max(numbers, default=0) + 1:09}.safetensors")


def version_after(path: StrPath) -> Version:
    """The version that a delta leads to, from its header alone."""
    with blaming(os.fspath(path), ValueError):
        return Version.checked(version_in(Container(path)))
