"""The built-in ways to split a table."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from ..plugins.hooks import hookimpl
from ..plugins.protocols import Block, Strategy, Worker
from ..tables.table import TableSpec

Splits = Iterator[list[Block]]
WIDE_COLUMNS = 128  # narrower column shards repeat every id, scale and bias for little data
COLUMN_STEP = 4  # fills whole bytes in every format
MOST_COLUMN_BLOCKS = 16_384  # for one table; each block is sent every id


def table_wise(spec: TableSpec, workers: Sequence[Worker]) -> Splits:
    """The whole table on one worker."""
    yield [Block(range(spec.rows), range(spec.dim))]


def replicated(spec: TableSpec, workers: Sequence[Worker]) -> Splits:
    """The whole table on every worker."""
    yield [Block(range(spec.rows), range(spec.dim), worker.name) for worker in workers]


def _row_blocks(spec: TableSpec, bounds: Sequence[int], workers: Sequence[Worker]) -> list[Block]:
    blocks = [
        Block(range(start, stop), range(spec.dim), worker.name)
        for (start, stop), worker in zip(pairwise(bounds), workers, strict=True)
    ]
    return [block for block in blocks if block.rows] or blocks[:1]


def row_wise(spec: TableSpec, workers: Sequence[Worker]) -> Splits:
    """Equal blocks of rows on all workers, as in TorchRec; else unequal ones on the fewest that hold them."""
    step = -(-spec.rows // len(workers))
    yield _row_blocks(spec, [min(i * step, spec.rows) for i in range(len(workers) + 1)], workers)
    roomiest = sorted(workers, key=lambda worker: -worker.memory)
    room = [0, *accumulate(worker.memory // spec.row_bytes for worker in roomiest)]
    for count, total in enumerate(room):
        if total >= max(spec.rows, 1):
            yield _row_blocks(spec, [spec.rows * part // total for part in room[: count + 1]], roomiest[:count])
            return


def table_row_wise(spec: TableSpec, workers: Sequence[Worker]) -> Splits:
    """Blocks of rows over the workers of one host, the roomiest first."""
    hosts: dict[str, list[Worker]] = {}
    for worker in workers:
        hosts.setdefault(worker.host, []).append(worker)
    for members in sorted(hosts.values(), key=lambda members: -sum(worker.memory for worker in members)):
        yield from row_wise(spec, members)


def column_widths(dim: int) -> list[int]:
    """The widths of block that `column_wise` offers, the preferred one first."""
    counts = range(2, min(dim // WIDE_COLUMNS, MOST_COLUMN_BLOCKS) + 1)
    first = min((dim // count for count in counts if dim % (count * COLUMN_STEP) == 0), default=dim)
    steps = -(-dim // COLUMN_STEP)
    narrower = {-(-steps // count) * COLUMN_STEP for count in range(2, min(steps, MOST_COLUMN_BLOCKS) + 1)}
    return [first, *sorted(narrower - {first}, reverse=True)]


def column_blocks(spec: TableSpec, width: int) -> list[Block]:
    return [Block(range(spec.rows), range(start, min(start + width, spec.dim))) for start in range(0, spec.dim, width)]


def column_wise(spec: TableSpec, workers: Sequence[Worker]) -> Splits:
    """TorchRec's equal blocks of at least 128 columns; else ever narrower ones."""
    for width in column_widths(spec.dim):
        yield column_blocks(spec, width)


BUILT_IN = (table_wise, row_wise, column_wise, table_row_wise, replicated)


@hookimpl
def embedkit_sharding_strategies() -> dict[str, Callable[[], Strategy]]:
    def factory(strategy: Strategy) -> Callable[[], Strategy]:
        return lambda: strategy

    return {s.__name__: factory(s) for s in BUILT_IN}
