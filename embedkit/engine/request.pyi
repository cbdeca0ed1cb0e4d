from collections.abc import Callable, Iterable, Sequence
from threading import RLock
from typing import Any, TypeVar, final

from .._checks.coerce import Array
from .._checks.loans import Loan
from .._system.files import OpenFile
from ..batch import Batch
from ..batch.jagged import Selection
from ..plugins.protocols import Processor
from .feature import Feature

_T = TypeVar("_T")

class Stage:
    def __init__(
        self,
        processor: Processor,
        blame: Callable[[Batch, Exception | None, object], None],
        *,
        compiled: bool = False,
        peers: Sequence[Processor] | None = None,
        combined_key: str | None = None,
        kind_masks: bytes | None = None,
        learns_at: int | None = None,
        count_unknown: Callable[[Batch], Any] | None = None,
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
        swaps_before: int,
    ) -> None: ...

class Request:
    @property
    def batch(self) -> Batch: ...
    @property
    def sources(self) -> tuple[Batch, ...]: ...

class Counts:
    def __init__(self, features: int) -> None: ...
    def add_skipped(self, count: int) -> None: ...
    def add_unknown(self, place: int, count: int) -> None: ...
    @property
    def skipped(self) -> int: ...
    @property
    def ids(self) -> Array: ...
    @property
    def unknown(self) -> Array: ...

@final
class Epoch:
    @property
    def value(self) -> int: ...
    def advance(self) -> None: ...

table_moves: Epoch
processor_swaps: Epoch
outdatings: Epoch

@final
class Gate:
    def __init__(self) -> None: ...
    @property
    def lock(self) -> RLock: ...
    @property
    def writes(self) -> int: ...
    def write(self, stage: Callable[[], tuple[list[Callable[[], object]], bool, _T]]) -> _T: ...
    def read(self, function: Callable[[], _T]) -> _T: ...

class Preparer:
    def __init__(
        self,
        features: tuple[Feature, ...],
        places: Sequence[int],
        counts: Counts,
        match_keys: Callable[[tuple[str, ...], tuple[str, ...] | None], Match],
        read: Callable[[Any, Any], tuple[Batch, Batch | None, int]],
        prepared_type: type[Batch],
        unwrap: Callable[[Any], Batch],
        files: Iterable[OpenFile],
    ) -> None: ...
    def receive(self, batch: object, shared: object) -> Request: ...
    def process(self, request: Request, trace: list[Any] | None = None) -> int: ...
    def count(self, request: Request) -> int: ...

@final
class Binding:
    def __init__(
        self,
        lookup: Callable[[Batch, Any], int],
        out_types: tuple[type, ...],
        together: Callable[[Sequence[tuple[Batch, Any]]], int] | None,
        tables: tuple[Array, ...],
        loans: tuple[Loan, ...],
        sources: tuple[object, ...],
    ) -> None: ...
    @property
    def sources(self) -> tuple[object, ...]: ...

class Runner:
    def __init__(
        self,
        preparer: Preparer,
        gate: Gate,
        bind: Callable[[Binding | None], Binding],
        columns: tuple[slice, ...],
        alone: bool,
    ) -> None: ...
    def run(self, batch: object, shared: object, out: object) -> Array: ...
    def look_up(self, request: Request, out: object) -> Array: ...

def has_bad_ids(batch: Batch, features: Sequence[Feature]) -> bool: ...
def hides_unsigned_ids(batch: Batch) -> bool: ...
def split_shared(batch: Batch) -> tuple[Batch, Batch | None]: ...

STAMP_BLOCK: int

@final
class Stamping:
    def __new__(
        cls,
        changed: dict[str, Array],
        stamp: int,
        known: dict[str, tuple[Array, Array]],
        arrays_for: Callable[[str, int], tuple[Array, Array]],
    ) -> Stamping: ...
    def __call__(self) -> None: ...
