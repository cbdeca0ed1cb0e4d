"""How a conformance check reports a failure."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def case(description: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{description}: {error}") from error
