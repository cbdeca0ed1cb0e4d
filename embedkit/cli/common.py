"""What the commands share."""

import os
from typing import Any, NamedTuple

from .._checks.brevity import shown


class Report(NamedTuple):
    data: Any  # for --json
    text: str


def assignments(pairs: list[str], flag: str) -> dict[str, str]:
    result: dict[str, str] = {}
    for pair in pairs:
        name, _, value = pair.rpartition("=")
        if not name or not value or result.setdefault(name, value) != value:
            raise ValueError(f"{flag} takes NAME=VALUE, once for each name, not {shown(pair)}")
    return result


def refuse_overwriting(output: str, *inputs: str | None) -> None:
    for path in inputs:
        if path and os.path.exists(output) and os.path.samefile(output, path):
            raise ValueError(f"{output} is also an input; write to another file")
