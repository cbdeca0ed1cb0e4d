"""Chooses a plan from a few greedy attempts."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from .._checks import require
from .._checks.brevity import shown
from .._system.text import show_bytes
from ..plugins.protocols import Strategy, Worker, label
from ..plugins.registry import registry
from ..tables.table import TableSpec
from . import sizes
from .allocation import Allocation
from .demand import Demand
from .placement import Plan

DEFAULT_STRATEGIES = ("table_wise", "table_row_wise", "row_wise", "column_wise")
Strategies = Sequence[str | Strategy]


def _resolve(strategies: Strategies) -> dict[str, Strategy]:
    if isinstance(strategies, str) or not isinstance(strategies, Sequence) or not strategies:
        raise TypeError(f"strategies must be a list of names or functions, not {shown(strategies)}")
    resolved: dict[str, Strategy] = {}
    for index, strategy in enumerate(strategies):
        if isinstance(strategy, str):
            resolved[strategy] = registry.factory("sharding strategy", strategy)()
        else:
            resolved[f"{label(strategy)} (number {index})"] = strategy
    return resolved


class _Planner:
    def __init__(
        self, specs: Sequence[TableSpec], workers: Sequence[Worker], batch_size: int, named: Mapping[str, Strategies]
    ) -> None:
        self.workers, self.batch_size = workers, batch_size
        self.named = {name: _resolve(strategies) for name, strategies in named.items()}
        self.defaults = _resolve(DEFAULT_STRATEGIES)
        self.by_size = sorted(specs, key=lambda spec: (-spec.nbytes, spec.name))
        self.by_traffic = sorted(self.by_size, key=lambda spec: -spec.ids_per_sample * spec.row_bytes)
        self.demands = {spec.name: Demand(spec, batch_size) for spec in specs}
        self.shortfall = ""

    def attempt(self, order: Sequence[TableSpec], tight: bool, cached: Collection[str]) -> Allocation | None:
        allocation = Allocation(self.workers, self.batch_size, tight)
        # Caches come first: they can only be where the disks are.
        order = sorted(order, key=lambda spec: spec.name not in cached)
        for index, spec in enumerate(order):
            strategies, exhaustive = self.named.get(spec.name, self.defaults), spec.name not in self.named
            modes = (True, False) if spec.name in cached else (False,)
            if not any(allocation.place(self.demands[spec.name], strategies, mode, exhaustive) for mode in modes):
                self.shortfall = _shortfall(spec, allocation, strategies, order[index + 1 :], spec.name in cached)
                return None
        return allocation

    def allocations(self, cached: Collection[str]) -> Iterator[Allocation]:
        orders = [(self.by_traffic, False), (self.by_size, False), (self.by_size, True)]
        if self.by_traffic == self.by_size:
            del orders[0]
        return (allocation for order, tight in orders if (allocation := self.attempt(order, tight, cached)))

    def may_fit(self, cached: Collection[str]) -> bool:
        """False if no attempt can succeed, which is far quicker to tell than by making one."""
        least = sum(demand.least_memory[name in cached] for name, demand in self.demands.items())
        return least <= sum(worker.memory for worker in self.workers)

    def best(self, cached: Collection[str]) -> Allocation | None:
        """The attempt with the fewest shards, and among those the one whose busiest worker is least busy."""
        allocations = list(self.allocations(cached))
        fewest = min((len(allocation.pieces) for allocation in allocations), default=0)
        finalists = [allocation for allocation in allocations if len(allocation.pieces) == fewest]
        for allocation in finalists:
            allocation.rebalance()
        return min(finalists, key=lambda allocation: max(allocation.traffic.values()), default=None)

    def best_with_caches(self) -> Allocation | None:
        """Cache as few tables as will do: those that fit no memory, then those read least for their size."""
        memory = sum(worker.memory for worker in self.workers)
        coldest = sorted(
            self.by_size, key=lambda spec: (spec.nbytes <= memory, spec.ids_per_sample / max(spec.rows, 1))
        )

        def enough(count: int) -> bool:
            cached = {spec.name for spec in coldest[:count]}
            # With every table cached the attempt is made even if it is hopeless, since it words the shortfall.
            return (count >= len(coldest) or self.may_fit(cached)) and any(self.allocations(cached))

        # More caches can fail where fewer fit, once the disks are full; so grow the count before bisecting.
        low, high = 0, 1
        while not enough(high):
            if high >= len(coldest):
                return None
            low, high = high, min(2 * high, len(coldest))
        fewest = low + 1 + bisect_left(range(low + 1, high), True, key=enough)
        return self.best({spec.name for spec in coldest[:fewest]})


def _shortfall(
    spec: TableSpec, allocation: Allocation, strategies: Iterable[str], waiting: Sequence[TableSpec], cached: bool
) -> str:
    free = [
        max(w.memory for w in pair) for pair in zip(allocation.room(spec), allocation.room(spec, cached), strict=True)
    ]
    if sum(free) < spec.nbytes:
        room, cause = sum(free), "all the workers together are"
    else:
        room, which = (max(free), "roomiest") if max(free) < spec.nbytes else (min(free), "fullest")
        cause = f"no split by {', '.join(strategies)} fits, and the {which} worker is"
    buffers = sizes.buffer_bytes(spec, range(spec.rows), range(spec.dim), allocation.batch_size)
    short = max(0, spec.nbytes - room) + max(0, buffers - max(allocation.memory.values()))
    rest = f"; {len(waiting)} more need {show_bytes(sum(other.nbytes for other in waiting))}" if waiting else ""
    return (
        f"table {shown(spec.name)} needs {show_bytes(spec.nbytes)}, "
        f"and {show_bytes(buffers)} of buffers for each shard, "
        f"but {cause} {show_bytes(short)} short{rest}. Add memory, workers or disk, or use a smaller format"
    )


def plan(
    specs: Iterable[TableSpec],
    workers: Iterable[Worker],
    *,
    batch_size: int = 512,
    strategies: Strategies | Mapping[str, Strategies] | None = None,
) -> Plan:
    """Place tables on workers: within their memory, in as few shards as it can, with traffic balanced.

    Args:
        specs: The tables' shapes.
        workers: Tables are cached only when memory is short and a worker has disk.
        batch_size: Each shard leaves room for a batch of this many samples.
        strategies: The allowed ways to split, by name or as functions: a list for all tables, or
            `{table name: list}`.

    Returns:
        A `Plan`, for `ShardedBackend`.

    Raises:
        ValueError: Nothing fits. The message names the table and the shortfall.

    Example:
        >>> workers = [ek.sharding.Worker(name, "10GiB") for name in "ab"]
        >>> len(ek.sharding.plan([ek.TableSpec("items", 50_000_000, 64, "float32")], workers).shards)
        2
    """
    tables, named_workers = require.by_name(specs, TableSpec, "specs"), require.by_name(workers, Worker, "workers")
    if not named_workers:
        raise ValueError("a plan needs at least one worker")
    batch_size = require.whole_number(batch_size, "batch_size", 1)
    if not isinstance(strategies, Mapping):
        strategies = {} if strategies is None else dict.fromkeys(tables, strategies)
    for name in strategies:
        require.choice(name, tables, "a table in strategies")
    planner = _Planner(list(tables.values()), list(named_workers.values()), batch_size, strategies)
    can_cache = any(worker.disk for worker in planner.workers)
    allocation = planner.best(()) if not can_cache or planner.may_fit(()) else None
    if allocation is None and can_cache:
        allocation = planner.best_with_caches()
    if allocation is None:
        raise ValueError(planner.shortfall)
    places = {name: index for index, name in enumerate(tables)}
    shards = sorted(allocation.shards(), key=lambda shard: (places[shard.table], shard.columns.start, shard.rows.start))
    return Plan(tuple(tables.values()), tuple(planner.workers), tuple(shards), batch_size)
