"""Parses the command line, and turns results into output and errors into one line."""

import argparse
import io
import json
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

from .. import __version__
from .._checks.brevity import shortened
from .._system.text import printable
from . import apply, convert, describe, lookup, plan, predict, recommend, serve, terminal, train, update
from .common import Report


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(f"{self.prog}: {message} (see --help)")
        self.exit(2)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="embedkit", description="Embedding lookups for recommenders on CPUs.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], Report], among: Any = commands) -> argparse.ArgumentParser:
        sub: argparse.ArgumentParser = among.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="report as JSON")
        sub.set_defaults(run=run)
        return sub

    about = "Fit a ready model on a Parquet or CSV file, or on a folder of them."
    models = commands.add_parser("train", help=about, description=about).add_subparsers(required=True, metavar="KIND")
    train.als_arguments(command(train.als, models))
    train.fm_arguments(command(train.fm, models))
    serve.arguments(command(serve.serve))
    update.arguments(command(update.update))
    command(describe.info)
    describe.inspect_arguments(command(describe.inspect))
    convert.arguments(command(convert.convert))
    lookup.arguments(command(lookup.lookup))
    recommend.arguments(command(recommend.recommend))
    predict.arguments(command(predict.predict))
    apply.arguments(command(apply.apply))
    plan.arguments(command(plan.plan))
    return parser


def _one_line(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = "; ".join([str(error) or type(error).__name__, *getattr(error, "__notes__", [])])
    return " ".join(text.split())


@contextmanager
def _kills_as_interrupts() -> Iterator[None]:
    """Turn a kill or a closed terminal into an exception, so that the partial output is still removed."""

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


def _complain(message: str) -> None:
    with suppress(OSError):  # standard error itself has failed, so there is nowhere to report that
        terminal.write(sys.stderr, shortened(printable(message)))


def _show(text: str) -> int:
    try:
        terminal.write(sys.stdout, text)
    except OSError as error:
        _complain(f"embedkit: cannot write to standard output: {error.strerror or error}")
        return 1
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parse the arguments. We print --help and --version ourselves, because argparse ignores a failed write."""
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            return build_parser().parse_args(argv)
    except SystemExit as stop:
        raise SystemExit(stop.code or _show(printed.getvalue().rstrip("\n"))) from None


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    try:
        with _kills_as_interrupts():
            report = arguments.run(arguments)
            return _show(json.dumps(report.data, indent=2) if arguments.json else report.text)
    except KeyboardInterrupt:
        _complain("embedkit: interrupted")
        return 130
    except Exception as error:
        _complain(f"embedkit: {_one_line(error)}")
        return 1
