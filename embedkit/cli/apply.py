"""`embedkit apply`."""

import os
from argparse import ArgumentParser, Namespace

from .._system.progress import progress
from .._system.text import printable
from ..containers.overwriting import MODEL, require_replaceable
from ..storage.model import load, write_engine
from .common import Report, refuse_overwriting


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model")
    parser.add_argument("deltas", nargs="+", metavar="delta", help="in the order in which they were written")
    parser.add_argument("--output", metavar="FILE", help="write the result here, and leave the model as it is")
    parser.add_argument("--force", action="store_true", help="replace an output that is not a model")


def apply(arguments: Namespace) -> Report:
    """Bring a model file up to date from deltas. The file is replaced in one step."""
    output = arguments.output or arguments.model
    refuse_overwriting(output, *arguments.deltas)
    engine = load(arguments.model, mmap=True, verify=True)
    if not arguments.force:
        require_replaceable(output, MODEL, "choose another path with --output, or pass --force")
    since, applied = engine.version, []
    with progress(len(arguments.deltas), " deltas") as advance:
        for path in arguments.deltas:
            if engine.apply(path):
                applied.append(path)
            advance(1)
    if applied or not (os.path.exists(output) and os.path.samefile(output, arguments.model)):
        write_engine(engine, output, force=arguments.force)
    text = (
        f"Applied {len(applied)} of {len(arguments.deltas)} deltas; {printable(output)} is at version {engine.version}"
    )
    return Report({"output": output, "since": since, "version": engine.version, "applied": applied}, text)
