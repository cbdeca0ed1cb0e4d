"""The processes that hold one model between them. That is this process alone, unless the backend says otherwise."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ._checks.coerce import Array
from .batch import Batch

T = TypeVar("T")
_NO_CONTEXT = nullcontext()


class Peers:
    """What the layers below `distributed` ask of a model's processes, with the answers for a single process.

    A backend that spans processes has a subclass in its attribute `peers`. Methods that take a `place` are then
    collective: every process calls them inside `operation`, with the same `place`.
    """

    rank, size = 0, 1
    whole_tables = True  # whether each process has every row

    def operation(self, method: str) -> AbstractContextManager[None]:
        """Wraps a public method, so that an error in one process is raised in all. Enter it before any lock."""
        return _NO_CONTEXT

    def as_operation(self, method: str, function: Callable[..., T]) -> Callable[..., T]:
        """`function` inside `operation`, for calls that are too quick to pay for an empty `with`."""
        return function

    def agree(self, place: str) -> None:
        """Return only if every process has come here without an error."""

    def require_same(self, place: str, facts: Mapping[str, str | Array]) -> None:
        """Raise unless every process gives the same text or array for each subject."""

    def gather(self, place: str, arrays: Sequence[Array | None]) -> list[Sequence[Any]]:
        """Every process's vectors or matrices, in the order of the processes."""
        return [arrays]

    def gather_json(self, place: str, value: object) -> list[Any]:
        return [value]

    def gather_batches(self, place: str, batches: Sequence[Batch]) -> list[list[Batch]]:
        """For each of these batches, those of every process."""
        return [[batch] for batch in batches]

    def share_of(self, items: Sequence[T]) -> Sequence[T]:
        """This process's items, when they are dealt to the processes in turn."""
        return items

    def new_branch(self) -> str | None:
        """A name for a new line of versions that every process would give, or None if any name will do."""
        return None


ALONE = Peers()


def peers_of(backend: object) -> Peers:
    peers = getattr(backend, "peers", None)
    return peers if isinstance(peers, Peers) else ALONE
