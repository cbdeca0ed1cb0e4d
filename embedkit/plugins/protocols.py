"""What plugins provide: processors, sharding strategies and backends."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from .._checks import require
from .._checks.coerce import Array
from .._checks.errors import blaming
from .._system.text import parse_bytes
from ..batch import Batch
from ..tables.table import TableSpec

if TYPE_CHECKING:
    from ..engine.feature import Feature

Processor = Callable[[Batch], Batch]


def label(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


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


class Optimizer(Protocol):
    """Turns rows' gradients into new rows. The trainer owns the state, so one instance can serve many tables."""

    def initial_state(self, count: int, dim: int) -> Mapping[str, Array]:
        """`{name: float32 array with count rows}`, for rows of width `dim` that have not been trained yet."""

    def update(self, values: Array, grads: Array, state: dict[str, Array], step: int) -> None:
        """Change `values` and `state` in place. They are float32 copies of the touched rows. `step` counts from 1."""

    def settings(self) -> tuple[str, Mapping[str, Any]]:
        """(name, JSON options), from which `make_optimizer` builds it again when a checkpoint is loaded."""


class Example(NamedTuple):
    """A processed batch and its gradient, for a backend to train on.

    The batch's keys name some of the features, and `grad` has float32 columns for those features, in that order.
    `weighted` has the keys whose weights need gradients too.
    """

    batch: Batch
    grad: Array
    weighted: Collection[str] = ()


class Training(Protocol):
    """What a backend's `compile_training` returns. One thread at a time calls it."""

    state: Mapping[str, Mapping[str, Array]]  # the optimizers' state, by table

    def collect(self, examples: Sequence[Example]) -> list[dict[str, Array]]:
        """Check the examples and hold their summed gradient. Returns, for each, its weights' gradients by key."""

    def norm(self) -> float:
        """The L2 norm of the gradient that is held."""

    def touched(self) -> Mapping[str, Array]:
        """By trained table, the int64 numbers of the rows that have a gradient."""

    def stage(self, step: int, seed: int) -> Callable[[], object]:
        """Do all of the update that can fail, changing nothing. Returns the function that makes the change."""


class Backend(Protocol):
    """Runs an engine's lookups.

    An optional attribute `formats` lists the formats of table that it takes; without it, it gets them all.
    One that lists int8 and not int8_compact is given an exact int8 copy of an int8_compact table.
    One that is tied to tables' sizes has `grown(spec)`, which gives `Engine.updated` a backend for a longer table.
    One that can train has `compile_training`, as `CpuBackend` does. It must read tables where they
    lie, and is compiled again when one has grown, unless it sets `grows_tables = False`.
    """

    def compile(
        self, features: Sequence["Feature"], *, bad_ids: str, threads: int | None
    ) -> Callable[[Batch, Any], int]:
        """Return `lookup(batch, out)`, which fills `out` and returns how many bad ids it skipped.

        Key `k` of the batch is feature `k`'s, already processed. `out` is a checked NumPy array, or
        an unchecked instance of one of the function's optional `out_types`. With `bad_ids="raise"`,
        call `embedkit.backends.check_batch` to raise. It may be called from many threads at once.
        """
