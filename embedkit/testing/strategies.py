"""The conformance check for sharding strategies."""

from itertools import product

from ..plugins.protocols import Strategy, Worker
from ..plugins.registry import registry
from ..sharding.cover import check_cover
from ..tables.formats import FORMATS
from ..tables.table import TableSpec
from .cases import case


def check_strategy(strategy: str | Strategy) -> None:
    """Check that a sharding strategy is repeatable and that each of its splits covers the table exactly."""
    split = registry.factory("sharding strategy", strategy)() if isinstance(strategy, str) else strategy
    offered = 0
    for format, rows, dim, count in product(FORMATS, (1, 3, 10, 1001), (4, 12, 256), (1, 2, 3, 8)):
        spec = TableSpec("table", rows, max(dim, 16) if format == "int8_compact" else dim, format)
        workers = [Worker(f"w{i}", spec.nbytes * (i + 1) // count, host=f"h{i // 2}") for i in range(count)]
        with case(f"{spec} on {count} workers"):
            splits = list(split(spec, workers))
            for blocks in splits:
                check_cover(spec, blocks, [worker.name for worker in workers])
            if splits != list(split(spec, workers)):
                raise ValueError("it must give the same splits twice")
        offered += len(splits)
    if not offered:
        raise AssertionError("the strategy offered no split for any table")
