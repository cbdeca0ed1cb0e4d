"""One greedy attempt to place tables, and the workers' books while it runs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from .._checks.errors import blaming
from ..protocols import Block, Strategy, Worker
from ..table import TableSpec
from . import sizes
from .cover import check_cover
from .placement import Shard

LEAST_CACHE_SHARE = 1000  # a cache holds at least one row in this many


@dataclass
class Piece:
    spec: TableSpec
    block: Block
    memory: int  # with buffers
    disk: int
    traffic: float  # bytes read for each sample
    worker: str = ""


class Allocation:
    """Tables go to the least busy worker with room, or with `tight` to the fullest one."""

    def __init__(self, workers: Sequence[Worker], batch_size: int, tight: bool) -> None:
        self.workers, self.batch_size, self.tight = workers, batch_size, tight
        self.memory = {worker.name: worker.memory for worker in workers}
        self.disk = {worker.name: worker.disk for worker in workers}
        self.traffic = {worker.name: 0.0 for worker in workers}
        self.pieces: list[Piece] = []

    def _book(self, piece: Piece, sign: int) -> None:
        self.memory[piece.worker] -= sign * piece.memory
        self.disk[piece.worker] -= sign * piece.disk
        self.traffic[piece.worker] += sign * piece.traffic

    def _fits(self, piece: Piece, worker: str) -> bool:
        return piece.memory <= self.memory[worker] and piece.disk <= self.disk[worker]

    def _piece(self, spec: TableSpec, block: Block, cached: bool, replicas: int) -> Piece:
        rows, columns, _ = block
        size = sizes.shard_bytes(spec, rows, columns)
        resident = min(size, sizes.cache_bytes(spec, columns, -(-len(rows) // LEAST_CACHE_SHARE))) if cached else size
        return Piece(
            spec,
            block,
            memory=resident + sizes.buffer_bytes(spec, rows, columns, self.batch_size, resident < size),
            disk=size if resident < size else 0,
            traffic=spec.ids_per_sample * size / max(spec.rows, 1) / replicas,
        )

    def _try(self, spec: TableSpec, blocks: Sequence[Block], cached: bool) -> list[Piece] | None:
        """The blocks with workers for them, if all fit. The books are left as they were."""
        copies = Counter(block[:2] for block in blocks)
        pieces = [self._piece(spec, block, cached, copies[block[:2]]) for block in blocks]
        saved_traffic, placed = dict(self.traffic), []
        for piece in sorted(pieces, key=lambda piece: (piece.block.worker is None, -piece.memory)):
            names = self.memory if piece.block.worker is None else [piece.block.worker]
            if not (roomy := [name for name in names if self._fits(piece, name)]):
                break
            if self.tight:
                piece.worker = min(roomy, key=self.memory.__getitem__)
            else:
                piece.worker = min(roomy, key=lambda name: (self.traffic[name], -self.memory[name]))
            self._book(piece, 1)
            placed.append(piece)
        for piece in placed:
            self._book(piece, -1)
        self.traffic = saved_traffic
        return pieces if len(placed) == len(pieces) else None

    def room(self, spec: TableSpec, cached: bool = False) -> list[Worker]:
        """The workers as a strategy sees them: `memory` is what they can still take of this table."""
        buffers = sizes.buffer_bytes(spec, range(spec.rows), range(spec.dim), self.batch_size, cached)
        free = {name: max(0, memory - buffers) for name, memory in self.memory.items()}
        if cached:
            slot = sizes.cache_bytes(spec, range(spec.dim), 1)
            free = {
                name: min(self.disk[name], n // slot * LEAST_CACHE_SHARE * spec.row_bytes) for name, n in free.items()
            }
        return [Worker(worker.name, free[worker.name], host=worker.host) for worker in self.workers]

    def _splits(
        self, spec: TableSpec, name: str, strategy: Strategy, room: Sequence[Worker]
    ) -> Iterator[Sequence[Block]]:
        with blaming(f"strategy {name} on table {spec.name!r}"):
            for blocks in strategy(spec, room):
                check_cover(spec, blocks, self.memory)
                yield blocks

    def place(self, spec: TableSpec, strategies: Mapping[str, Strategy], cached: bool, exhaustive: bool) -> bool:
        """Take the fewest shards among each strategy's first split that fits, or among all that do."""
        best: list[Piece] | None = None
        room = self.room(spec, cached)
        for name, strategy in strategies.items():
            for blocks in self._splits(spec, name, strategy, room):
                fewer = best is None or len(blocks) < len(best)
                if (fewer or not exhaustive) and (pieces := self._try(spec, blocks, cached)):
                    best = pieces if fewer else best
                    if not exhaustive:
                        break
            if best and len(best) == 1:
                break
        for piece in best or []:
            self._book(piece, 1)
            self.pieces.append(piece)
        return best is not None

    def rebalance(self) -> None:
        """Move pieces that a strategy left free off the busiest worker, while that relieves it."""
        movable = sorted((p for p in self.pieces if p.block.worker is None), key=lambda piece: -piece.traffic)
        for _ in range(4 * len(movable)):
            order = sorted(self.traffic, key=self.traffic.__getitem__)
            peak = self.traffic[order[-1]] * (1 - 1e-9)
            moves = (
                (piece, name)
                for piece in movable
                if piece.worker == order[-1] and piece.traffic
                for name in order
                if self.traffic[name] + piece.traffic < peak and self._fits(piece, name)
            )
            if (move := next(moves, None)) is None:
                return
            self._book(move[0], -1)
            move[0].worker = move[1]
            self._book(move[0], 1)

    def shards(self) -> list[Shard]:
        """The pieces as shards. Cached ones share the memory that their worker has left."""
        shards = []
        ordered = sorted(self.pieces, key=lambda piece: (piece.worker, piece.disk))
        for worker, group in groupby(ordered, key=lambda piece: piece.worker):
            pieces, spare = list(group), self.memory[worker]
            for index, piece in enumerate(pieces):
                place = piece.spec, piece.block.rows, piece.block.columns
                least = piece.memory - sizes.buffer_bytes(*place, self.batch_size, piece.disk > 0)
                budget = least + spare // (len(pieces) - index)
                nbytes = sizes.resident_bytes(*place, budget)
                spare -= nbytes - least
                shards.append(Shard(piece.spec.name, *place[1:], worker, nbytes, sizes.is_cached(*place, budget)))
        return shards
