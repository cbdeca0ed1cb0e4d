"""`embedkit serve`."""

import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from .._checks import require
from ..serving.options import KEY_VARIABLE, Options, require_extra
from . import inputs, terminal
from .common import Report


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="it is loaded again whenever the file is replaced")
    parser.add_argument("--host", default="127.0.0.1", help=f"one that others can reach needs {KEY_VARIABLE}")
    parser.add_argument("--port", type=int, default=8000, help="default: 8000; with 0, any free one")
    parser.add_argument("--workers", type=int, default=1, help="processes, each on one core; default: 1")
    parser.add_argument("--deltas", metavar="FOLDER", help="apply the deltas that appear here")
    parser.add_argument("--filters", metavar="FOLDER", help="files of items' ids, each named for its filter")
    parser.add_argument("--no-auth", action="store_true", help="answer anyone, without a key")
    parser.add_argument("--mmap", action="store_true", help="workers share the file, which must never be copied over")
    inputs.add_search_arguments(parser)


def serve(arguments: Namespace) -> Report:
    """Answer HTTP requests from a model file, and keep up with its deltas."""
    require_extra("granian")
    from ..serving.workers import run

    if not 0 <= arguments.port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535, not {arguments.port}")
    if arguments.deltas is not None:
        Path(arguments.deltas).mkdir(exist_ok=True)  # a server may well start before the first update
    options = Options(arguments.model, *(getattr(arguments, name) for name in Options._fields[1:]))
    workers = require.whole_number(arguments.workers, "--workers", 1)
    run(options, arguments.host, arguments.port, workers, arguments.no_auth, partial(terminal.write, sys.stderr))
    return Report({"stopped": True}, "Stopped")
