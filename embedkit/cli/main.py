"""Parses the command line, and turns results into output and errors into one line."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from .. import __version__
from . import convert, describe, lookup, plan
from .common import Report


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="embedkit", description="Embedding lookups for recommenders on CPUs.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], Report]) -> argparse.ArgumentParser:
        sub = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="report as JSON")
        sub.set_defaults(run=run)
        return sub

    command(describe.info)
    describe.inspect_arguments(command(describe.inspect))
    convert.arguments(command(convert.convert))
    lookup.arguments(command(lookup.lookup))
    plan.arguments(command(plan.plan))
    return parser


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = "; ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", [])])
    return " ".join(text.split())


@contextmanager
def _kills_as_interrupts() -> Iterator[None]:
    """As an exception, a kill or a closed terminal still removes the partial output."""

    def interrupt(number: int, frame: object) -> NoReturn:
        # A closed terminal sends SIGHUP twice, and the second must not cut the cleaning up short.
        for kill in kills:
            signal.signal(kill, lambda number, frame: None)
        raise KeyboardInterrupt

    # A signal that is ignored stays so: that is how nohup lets a command outlive its terminal.
    kills = [kill for kill in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(kill) != signal.SIG_IGN]
    previous = {kill: signal.signal(kill, interrupt) for kill in kills}
    try:
        yield
    finally:
        for kill, handler in previous.items():
            signal.signal(kill, handler)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        with _kills_as_interrupts():
            report = arguments.run(arguments)
    except KeyboardInterrupt:
        print("embedkit: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        print(f"embedkit: {_one_line(error)}", file=sys.stderr)
        return 1
    print(json.dumps(report.data, indent=2) if arguments.json else report.text)
    return 0
