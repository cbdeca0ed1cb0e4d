"""A loader on its way to a worker. Its arrays travel in pieces, so neither end holds a second copy of them."""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

PIECE_BYTES = 1 << 22
TRANSIT_PIECES = 4  # Dask copies a task's arguments a few times as it receives them
CACHE_LINE = 64


class Piece(NamedTuple):
    array: int
    start: int
    data: bytes


class Parcel:
    """The client's end: a small pickle, and views of the arrays that were left out of it."""

    def __init__(self, loader: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self.pickled = pickle.dumps(loader, protocol=5, buffer_callback=buffers.append)
        self.arrays = [buffer.raw() for buffer in buffers]
        self.sizes = [len(array) for array in self.arrays]
        self.transit_bytes = TRANSIT_PIECES * min(PIECE_BYTES, sum(self.sizes))

    def shipments(self) -> Iterator[list[Piece]]:
        """The arrays, `PIECE_BYTES` at a time. Small arrays share a shipment, since each costs a task."""
        shipment: list[Piece] = []
        room = PIECE_BYTES
        for index, array in enumerate(self.arrays):
            start = 0
            while start < len(array):
                data = bytes(array[start : start + room])
                shipment.append(Piece(index, start, data))
                start, room = start + len(data), room - len(data)
                if not room:
                    yield shipment
                    shipment, room = [], PIECE_BYTES
        if shipment:
            yield shipment


def _aligned_bytes(size: int) -> Any:
    memory = np.empty(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


class Delivery:
    """The worker's end. Each piece is written where the table will stay."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.arrays = [_aligned_bytes(size) for size in sizes]
        self.missing_bytes = sum(sizes)
        self.received: set[tuple[int, int]] = set()

    def add(self, piece: Piece) -> None:
        array, start, data = piece
        if (array, start) not in self.received:  # two of the client's threads may be sending the same parcel
            self.arrays[array][start : start + len(data)] = np.frombuffer(data, np.uint8)
            self.received.add((array, start))
            self.missing_bytes -= len(data)

    def unpack(self, pickled: bytes) -> Any:
        return pickle.loads(pickled, buffers=self.arrays)
