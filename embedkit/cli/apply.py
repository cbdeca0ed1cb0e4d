"""`embedkit apply`."""

import os
from argparse import ArgumentParser, Namespace

from .._checks.errors import blaming
from .._system.text import printable
from ..containers.container import Container
from ..storage.model import load, save
from ..storage.reader import ModelFile
from .common import Report, progress, refuse_overwriting


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("deltas", nargs="+", metavar="delta", help="in the order in which they were written")
    parser.add_argument("--output", metavar="FILE", help="write the result here, and leave the model as it is")


def apply(arguments: Namespace) -> Report:
    """Bring a model file up to date from deltas. The file is replaced in one step."""
    output = arguments.output or arguments.model
    refuse_overwriting(output, *arguments.deltas)
    in_place = os.path.exists(output) and os.path.samefile(output, arguments.model)
    with blaming(arguments.model, ValueError):
        if in_place and "training" in ModelFile(Container(arguments.model)).manifest:
            raise ValueError("it is a checkpoint, and would lose its training state; pass --output")
    engine = load(arguments.model, mmap=True, verify=True)
    since, applied = engine.version, []
    with progress(len(arguments.deltas), " deltas") as advance:
        for path in arguments.deltas:
            if engine.apply(path):
                applied.append(path)
            advance(1)
    if applied or not in_place:
        save(engine, output)
    text = (
        f"Applied {len(applied)} of {len(arguments.deltas)} deltas; {printable(output)} is at version {engine.version}"
    )
    return Report({"output": output, "since": since, "version": engine.version, "applied": applied}, text)
