"""What the commands share."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

from .._checks.brevity import shown


class Report(NamedTuple):
    data: Any  # for --json
    text: str


@contextmanager
def progress(total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """A function that advances a bar, which is drawn on a terminal when tqdm is installed."""
    if not (sys.stderr and sys.stderr.isatty() and find_spec("tqdm")):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=unit, unit_scale=True, leave=False) as bar:
        yield bar.update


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
