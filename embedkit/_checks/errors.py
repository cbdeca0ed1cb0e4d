"""Errors that say where they arose."""

from collections.abc import Iterator
from contextlib import contextmanager


class RowError(ValueError):
    """A row that a format cannot hold."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(row, cause)
        self.row, self.cause = row, cause

    def __str__(self) -> str:
        return f"row {self.row} {self.cause}"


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
        kind = kind or found
        raise kind(f"{place}: {error}").with_traceback(error.__traceback__) from error.__cause__
