"""One greedy attempt to place tables, and the workers' books while it runs."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from .._checks.errors import blaming
from ..plugins.protocols import Block, Strategy, Worker
from ..tables.table import TableSpec
from . import sizes
from .cover import check_cover
from .demand import LEAST_CACHE_SHARE, Demand, Piece
from .placement import Shard
from .strategies import BUILT_IN, column_blocks, column_widths, column_wise, table_wise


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

    def _worker_for(self, piece: Piece) -> str | None:
        if piece.block.worker is not None:
            return piece.block.worker if self._fits(piece, piece.block.worker) else None
        # The planner spends most of its time here, hence no call for each worker.
        memory, disk, traffic = self.memory, self.disk, self.traffic
        roomy = [name for name, free in memory.items() if piece.memory <= free and piece.disk <= disk[name]]
        if not roomy:
            return None
        if self.tight:
            return min(roomy, key=memory.__getitem__)
        least = min(map(traffic.__getitem__, roomy))
        return max([name for name in roomy if traffic[name] == least], key=memory.__getitem__)

    def _try(self, demand: Demand, blocks: Sequence[Block], cached: bool) -> list[Piece] | None:
        """The blocks with workers for them, if all fit. The books are left as they were."""
        copies = Counter(block[:2] for block in blocks)
        pieces = [demand.piece(block, cached, copies[block[:2]]) for block in blocks]
        saved_traffic: dict[str, float] = {}  # adding and then subtracting a float may not give it back
        placed = []
        for piece in sorted(pieces, key=lambda piece: (piece.block.worker is None, -piece.memory)):
            if (worker := self._worker_for(piece)) is None:
                break
            piece.worker = worker
            saved_traffic.setdefault(worker, self.traffic[worker])
            self._book(piece, 1)
            placed.append(piece)
        for piece in placed:
            self._book(piece, -1)
        self.traffic.update(saved_traffic)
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

    def _may_hold_columns(self, demand: Demand, width: int, cached: bool) -> bool:
        """False if blocks of this width cannot all fit. It is quick for any number, since it does not make them."""
        count, rest = divmod(demand.spec.dim, width)
        full, last = (demand.piece(Block(demand.whole.rows, range(n)), cached) for n in (width, rest or width))
        places = sum(
            min(memory // full.memory, self.disk[name] // full.disk if full.disk else count)
            for name, memory in self.memory.items()
        )
        return places >= count and count * full.memory + (last.memory if rest else 0) <= sum(self.memory.values())

    def _splits(self, spec: TableSpec, name: str, strategy: Strategy, room: list[Worker]) -> Iterator[Sequence[Block]]:
        with blaming(f"strategy {name} on table {spec.name!r}"):
            for blocks in strategy(spec, room):
                if strategy not in BUILT_IN:  # ours are checked once, in the finished plan
                    check_cover(spec, blocks, self.memory)
                yield blocks

    def _best_split(
        self, demand: Demand, strategies: Mapping[str, Strategy], cached: bool, exhaustive: bool
    ) -> list[Piece] | None:
        """The fewest shards among each strategy's first split that fits, or with `exhaustive` among all that do."""
        best: list[Piece] | None = None

        def too_many(count: int) -> bool:
            return exhaustive and best is not None and count >= len(best)

        spec, room = demand.spec, None
        splits: Iterator[Sequence[Block]]
        for name, strategy in strategies.items():
            if strategy is table_wise:  # most tables end here, so it takes the short way
                piece = demand.piece(demand.whole, cached)
                if (worker := self._worker_for(piece)) is None:
                    continue
                piece.worker = worker
                return [piece]
            if strategy is column_wise:
                # A very wide table has thousands of splits of thousands of blocks. Only those worth trying are made.
                splits = (
                    column_blocks(spec, width)
                    for width in column_widths(spec.dim)
                    if not too_many(-(-spec.dim // width)) and self._may_hold_columns(demand, width, cached)
                )
            else:
                room = room or self.room(spec, cached)
                splits = self._splits(spec, name, strategy, room)
            for blocks in splits:
                if not too_many(len(blocks)) and (pieces := self._try(demand, blocks, cached)):
                    if best is None or len(pieces) < len(best):
                        best = pieces
                    if not exhaustive:
                        break
            if best and len(best) == 1:
                break
        return best

    def place(self, demand: Demand, strategies: Mapping[str, Strategy], cached: bool, exhaustive: bool) -> bool:
        """Book the table's best split, if any fits."""
        pieces = self._best_split(demand, strategies, cached, exhaustive)
        for piece in pieces or []:
            self._book(piece, 1)
            self.pieces.append(piece)
        return pieces is not None

    def _relief(self, pieces: Sequence[Piece], ranks: Sequence[int], order: Sequence[str]) -> tuple[int, str] | None:
        """The busiest of the ranked pieces that can leave the last worker in `order`, and where it can go."""
        peak = self.traffic[order[-1]] * (1 - 1e-9)
        idlest = self.traffic[order[0]]
        first = bisect_left(ranks, True, key=lambda rank: idlest + pieces[rank].traffic < peak)
        most_room = max((self.memory[name] for name in order[:-1]), default=0)
        for rank in ranks[first:]:
            piece = pieces[rank]
            if piece.memory > most_room:
                continue
            for name in order:
                if self.traffic[name] + piece.traffic >= peak:
                    break
                if self._fits(piece, name):
                    return rank, name
        return None

    def rebalance(self) -> None:
        """Move pieces that a strategy left free off the busiest worker, while that relieves it."""
        movable = sorted((p for p in self.pieces if p.block.worker is None), key=lambda piece: -piece.traffic)
        ranks: dict[str, list[int]] = {name: [] for name in self.traffic}  # each worker's places in `movable`
        for rank, piece in enumerate(movable):
            if piece.traffic:
                ranks[piece.worker].append(rank)
        for _ in range(4 * len(movable)):
            order = sorted(self.traffic, key=self.traffic.__getitem__)
            if (move := self._relief(movable, ranks[order[-1]], order)) is None:
                return
            rank, worker = move
            piece = movable[rank]
            ranks[piece.worker].remove(rank)
            self._book(piece, -1)
            piece.worker = worker
            self._book(piece, 1)
            insort(ranks[worker], rank)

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
