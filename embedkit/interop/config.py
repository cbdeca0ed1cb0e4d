"""Reads a checkpoint's config, and the text files that it names."""

import os
from collections.abc import Mapping
from typing import Any

from .._checks import require
from .._checks.brevity import shortened
from .._checks.errors import blaming, shorten_impossible_path
from .._system.files import StrPath
from .._system.text import read_text
from ..containers.file_kinds import start_of
from ..readers.text_file import refuse_other_kinds

Config = Mapping[str, Any] | StrPath


def read_document(path: StrPath) -> str:
    """The text of a file. One that is empty, binary or a git-lfs pointer is refused."""
    if os.path.isfile(path):  # the start of a pipe cannot be read twice
        refuse_other_kinds(start_of(path))
    try:
        text = read_text(path)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8") from None
    if not text.strip():
        raise ValueError("it is empty")
    return text


def _sections(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    require.section(settings, {"tables": Mapping, "features": Mapping}, "the config")
    if not settings.get("features"):
        raise ValueError(
            'the config has no features; add one, as in features.seen = {table = "items", pooling = "sum"}'
        )
    return settings


def read_config(config: Config) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return _sections(config)
    if not isinstance(config, str | os.PathLike):
        raise TypeError(f"config must be a dict or the path of a TOML file, not {type(config).__name__}")
    import tomllib

    try:
        settings = tomllib.loads(read_document(config))
    except ValueError as error:
        fault = "is not valid TOML" if os.path.getsize(config) else "is not a config"
        raise ValueError(shortened(f"{os.fspath(config)} {fault}: {error}")) from None
    except OSError as error:
        shorten_impossible_path(error)
        raise
    with blaming(os.fspath(config)):
        return _sections(settings)
