"""Errors that say where they arose."""

import errno
from types import TracebackType
from typing import NamedTuple

from .brevity import LONGEST_VALUE, shortened

_LONGEST_PLACE = 400


class RowError(ValueError):
    """A row that a format cannot hold."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause

    def __str__(self) -> str:
        return f"row {self.row} {self.cause}"


class Context(NamedTuple):
    """An error's message in parts: where it arose, from the outermost place inwards, and what was wrong."""

    places: tuple[str, ...]
    cause: str

    def __str__(self) -> str:
        return shortened(": ".join([*self.places, self.cause]))


def context_of(error: BaseException) -> Context:
    """Users catch plain built-in errors, so the context is an attribute and not a subclass."""
    context: Context = vars(error).get("embedkit_context") or Context((), str(error))
    return context


def shorten_impossible_path(error: BaseException) -> None:
    """Cut a path that is too long for the system, such as a file's text passed in its place. Others stay usable."""
    if isinstance(error, OSError) and error.errno == errno.ENAMETOOLONG and isinstance(error.filename, str):
        error.filename = shortened(error.filename, LONGEST_VALUE)


class blaming:
    """Put `place` in front of the message of an error about input, and in a note on any other.

    The new error is of type `kind`, if one is given. No message leaves the block longer than a screen.
    """

    __slots__ = ("_kind", "_place")

    def __init__(self, place: str, kind: type[Exception] | None = None) -> None:
        self._place, self._kind = place, kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(error, Exception):
            return
        place = shortened(self._place, _LONGEST_PLACE)
        found = ValueError if isinstance(error, RowError) else type(error)
        if found in (ValueError, TypeError, IndexError):
            places, cause = context_of(error)
            context = Context((place, *places), shortened(cause))
            # The new error must not be a local variable. Its traceback holds this frame, so the two would form a
            # cycle, which keeps every caller's arrays alive until the garbage collector runs.
            raise _error_in(context, self._kind or found).with_traceback(traceback) from error.__cause__
        error.args = tuple(shortened(part) if type(part) is str else part for part in error.args)
        shorten_impossible_path(error)
        error.add_note(f"in {place}")


def _error_in(context: Context, kind: type[Exception]) -> Exception:
    error = kind(str(context))
    vars(error)["embedkit_context"] = context
    return error
