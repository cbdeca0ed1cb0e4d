"""Errors that say where they arose."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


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
        return ": ".join([*self.places, self.cause])


def context_of(error: BaseException) -> Context:
    """Users catch plain built-in errors, so the context is an attribute and not a subclass."""
    context: Context = vars(error).get("embedkit_context") or Context((), str(error))
    return context


def warn(message: str) -> None:
    """Warn at the user's own line, however many of embedkit's functions lie between."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("embedkit."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


@contextmanager
def blaming(place: str, kind: type[Exception] | None = None) -> Iterator[None]:
    """Put `place` in front of the message of an error about input, and in a note on any other."""
    try:
        yield
    except Exception as error:
        found = ValueError if isinstance(error, RowError) else type(error)
        if found not in (ValueError, TypeError, IndexError):
            error.add_note(f"in {place}")
            raise
        places, cause = context_of(error)
        context = Context((place, *places), cause)
        blamed = (kind or found)(str(context))
        vars(blamed)["embedkit_context"] = context
        raise blamed.with_traceback(error.__traceback__) from error.__cause__
