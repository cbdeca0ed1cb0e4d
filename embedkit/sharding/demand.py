"""What a table, whole or in blocks, asks of the workers that hold it."""

from dataclasses import dataclass

from ..plugins.protocols import Block
from ..tables.table import TableSpec
from . import sizes

LEAST_CACHE_SHARE = 1000  # a cache holds at least one row in this many


@dataclass(slots=True)
class Piece:
    spec: TableSpec
    block: Block
    memory: int  # with buffers
    disk: int
    traffic: float  # bytes read for each sample
    worker: str = ""


class Demand:
    """One table's needs. A plan takes many attempts, so each shape of block is measured only once."""

    def __init__(self, spec: TableSpec, batch_size: int) -> None:
        self.spec, self._batch_size = spec, batch_size
        self.whole = Block(range(spec.rows), range(spec.dim))
        self._measured: dict[tuple[int, int, bool], tuple[int, int, float]] = {}
        # By whether the table is cached, the memory below which no split fits. Each shard is resident, or has a
        # cache and room to fetch rows. Shares are rounded down here and up in a shard, so shards sum to no less.
        cache = sizes.cache_bytes(spec, self.whole.columns, spec.rows) // LEAST_CACHE_SHARE
        fetching = int(spec.ids_per_sample * batch_size) * sizes.fetch_bytes(spec)
        resident = self.piece(self.whole, cached=False).memory
        self.least_memory = {False: resident, True: resident - max(0, spec.nbytes - cache - fetching)}

    def piece(self, block: Block, cached: bool, replicas: int = 1) -> Piece:
        """The block with its costs, and as yet no worker."""
        shape = len(block.rows), len(block.columns), cached
        if shape not in self._measured:
            self._measured[shape] = self._measure(block.rows, block.columns, cached)
        memory, disk, traffic = self._measured[shape]
        return Piece(self.spec, block, memory, disk, traffic / replicas)

    def _measure(self, rows: range, columns: range, cached: bool) -> tuple[int, int, float]:
        spec = self.spec
        size = sizes.shard_bytes(spec, rows, columns)
        resident = min(size, sizes.cache_bytes(spec, columns, -(-len(rows) // LEAST_CACHE_SHARE))) if cached else size
        on_disk = resident < size
        memory = resident + sizes.buffer_bytes(spec, rows, columns, self._batch_size, on_disk)
        return memory, size if on_disk else 0, spec.ids_per_sample * size / max(spec.rows, 1)
