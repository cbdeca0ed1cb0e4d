"""What passes between routing, the workers and the merge."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._checks.coerce import Array


class RoutedBags(NamedTuple):
    """The bags that have an id in one block of rows, with ids counted from the block's first row."""

    ids: Array
    offsets: Array
    weights: Array | None
    samples: Array | None  # whose bags they are; None if there is only one block, which gets every bag


class Routing(NamedTuple):
    blocks: list[RoutedBags]
    counts: Array | None  # each sample's ids in all blocks together; None if there is only one block
    bad_ids: int


@dataclass(slots=True)
class Task:
    """Bags to pool from one shard, with ids counted from its first row."""

    shard: int
    pooling: str
    ids: Array
    offsets: Array
    weights: Array | None
    out: Array | None  # a worker in this process may pool straight into the result

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.shard, self.pooling, self.ids, self.offsets, self.weights, None)


class Reply(NamedTuple):
    pooled: Array
    hits: int  # distinct rows that a cache had
    misses: int
