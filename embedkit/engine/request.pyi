from collections.abc import Callable, Iterable
from typing import Any

from .._checks.coerce import Array
from .._checks.loans import Loan
from ..batch import Batch
from ..batch.jagged import Selection
from ..plugins.protocols import Processor
from .feature import Feature

class Stage:
    def __init__(
        self,
        processor: Processor,
        blame: Callable[[Batch, Exception | None, object], None],
        *,
        combined_key: str | None = None,
        learns_at: int | None = None,
        native: bool = False,
    ) -> None: ...
    def run(self, batch: Batch) -> Batch: ...

class Chain:
    def __init__(self, members: Iterable[int], stages: Iterable[Stage]) -> None: ...
    @property
    def members(self) -> list[int]: ...

class Match:
    def __init__(
        self,
        keys: tuple[str, ...],
        shared_keys: tuple[str, ...] | None,
        chains: list[Chain],
        chain_inputs: list[Selection | None],
        chains_shared: list[bool],
        inputs: Selection,
        features: Selection | None,
    ) -> None: ...

class Request:
    @property
    def batch(self) -> Batch: ...

class Preparer:
    skipped: int
    def __init__(
        self,
        features: tuple[Feature, ...],
        match_keys: Callable[[tuple[str, ...], tuple[str, ...] | None], Match],
        read: Callable[[Any, Any], tuple[Batch, Batch | None, int]],
        unwrap: Callable[[Batch], Batch],
    ) -> None: ...
    @property
    def ids(self) -> Array: ...
    @property
    def unknown(self) -> Array: ...
    def prepare(self, batch: object, shared: object, trace: list[Any] | None = None) -> Request: ...
    def count(self, request: Request) -> int: ...

def split_shared(batch: Batch) -> tuple[Batch, Batch | None]: ...
def same_bags(batch: Batch) -> Batch: ...

class Runner:
    def __init__(
        self,
        lookup: Callable[[Batch, Any], int],
        out_types: tuple[type, ...],
        columns: tuple[slice, ...],
        tables: tuple[Array, ...],
        loans: tuple[Loan, ...],
    ) -> None: ...
    @property
    def skipped(self) -> int: ...
    def run(self, preparer: Preparer, request: object, shared_request: object, out: object) -> Array: ...
