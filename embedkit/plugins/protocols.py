"""What plugins provide: processors, sharding strategies and backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._checks import require
from .._checks.errors import blaming
from .._system.text import parse_bytes
from ..batch import Batch
from ..tables.table import TableSpec

if TYPE_CHECKING:
    from ..engine.feature import Feature

Processor = Callable[[Batch], Batch]


def label(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class KernelPart(NamedTuple):
    """A processor as a kernel and its options. `kernel([options, ...])` applies the k-th options to key k."""

    kernel: Callable[[list[Any]], Processor]
    options: object


class Mergeable(ABC):
    """A processor that can share one native pass with others that have the same kernel. This is not public."""

    @abstractmethod
    def __kernel_part__(self) -> KernelPart | None:
        """Its part in such a pass, or None if it has to be called by itself."""


class Indexed(ABC):
    """A processor with arrays that follow from its state, but take long to work out. This is not public."""

    @abstractmethod
    def __index_arrays__(self) -> Mapping[str, Any]:
        """A model file stores these beside the state's arrays, and its factory is given both."""


class ProcessorState(NamedTuple):
    """What a processor's `state()` method returns, so that a model file can hold it.

    Loading calls `make_processor(name, **options, **arrays)`. Options must be JSON values.
    """

    name: str
    options: Mapping[str, Any] = {}
    arrays: Mapping[str, Any] = {}


@dataclass(frozen=True, init=False)
class Worker:
    """A process that can hold shards. Sizes are bytes, or text such as "10GiB" or "1.5 GB".

    Workers with the same `host` share a machine; by default each has its own. Tables that do not fit
    in `memory` may stay in the model file, up to `disk` bytes of them.
    """

    name: str
    memory: int
    host: str
    disk: int

    def __init__(self, name: str, memory: int | str, *, host: str | None = None, disk: int | str = 0) -> None:
        name = require.name(name, "a worker's name")
        with blaming(f"worker {name!r}"):
            host = name if host is None else require.name(host, "host")
            vars(self).update(
                name=name, memory=parse_bytes(memory, "memory"), host=host, disk=parse_bytes(disk, "disk")
            )


class Block(NamedTuple):
    """A rectangle of a table, on the named worker or, for None, wherever the planner likes."""

    rows: range
    columns: range
    worker: str | None = None


# Yields ways to split a table, the preferred one first. Each worker's `memory` is what is still free.
Strategy = Callable[[TableSpec, Sequence[Worker]], Iterable[Sequence[Block]]]


class Backend(Protocol):
    """Runs an engine's lookups.

    An optional attribute `formats` lists the formats of table that it takes; by default, all but
    int8_compact. A backend that does not list that one is given an exact int8 copy of such a table.
    One that is tied to tables' sizes has `grown(spec)`, which gives `Engine.updated` a backend for a longer table.
    """

    def compile(
        self, features: Sequence["Feature"], *, bad_ids: str, threads: int | None
    ) -> Callable[[Batch, Any], int]:
        """Return `lookup(batch, out)`, which fills `out` and returns how many bad ids it skipped.

        Key `k` of the batch is feature `k`'s, already processed. `out` is a checked NumPy array, or
        an unchecked instance of one of the function's optional `out_types`. With `bad_ids="raise"`,
        call `embedkit.backends.check_batch` to raise. It may be called from many threads at once.
        """
