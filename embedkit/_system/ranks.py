"""What a model asks of the other ranks, when its backend spreads it over several. `distributed` provides it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from .._checks.coerce import Array
from .files import StrPath

_ALONE = nullcontext()


class Ranks(Protocol):
    """Every method but `operation` is collective, and is called inside that. `place` must be equal on all ranks."""

    rank: int
    size: int

    def operation(self, method: str) -> AbstractContextManager[None]:
        """An error inside it is raised on every rank, if a collective call follows on the ranks that had none."""

    def agree(self, place: str, flags: int = 0) -> int:
        """Return only if every rank has come here without an error. Gives the bits that any rank set."""

    def gather(self, place: str, arrays: Sequence[Array | None]) -> list[Sequence[Any]]:
        """Every rank's vectors or matrices, in rank order."""

    def gather_json(self, place: str, value: object) -> list[Any]:
        """Every rank's value, in rank order."""

    def require_same(self, place: str, facts: Mapping[str, str]) -> None:
        """Raise unless every rank gives the same text for each subject."""

    def write_file(
        self,
        path: StrPath,
        header: Callable[[Mapping[str, int]], bytes],
        tensors: Mapping[str, tuple[int, Iterable[tuple[int, Array]]]],
    ) -> None:
        """As `distributed.files.write_together`."""


def ranks_of(backend: Any) -> Ranks | None:
    return getattr(backend, "__ranks__", None)


def operation(ranks: Ranks | None, method: str) -> AbstractContextManager[None]:
    """`ranks.operation`, or a no-op without ranks. Enter it before taking the model's lock."""
    return _ALONE if ranks is None else ranks.operation(method)
