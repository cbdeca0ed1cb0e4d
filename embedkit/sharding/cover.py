"""The check that blocks hold each value of a table exactly once, not counting replicas."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

from .._checks.brevity import shown
from ..plugins.protocols import Block
from ..tables import formats
from ..tables.table import TableSpec


def column_bands(spans: Sequence[range], dim: int) -> Iterator[tuple[range, list[int]]]:
    """Each run of columns that no span's edge divides, from left to right, with the indexes of the spans over it."""
    starting = defaultdict(list)
    for index, span in enumerate(spans):
        starting[span.start].append(index)
    over: list[int] = []
    for left, right in pairwise(sorted({0, dim, *starting, *(span.stop for span in spans)})):
        over = [index for index in over if spans[index].stop > left] + starting[left]
        yield range(left, right), over


def _check_block(spec: TableSpec, block: Block, workers: Collection[str]) -> None:
    if not isinstance(block, Block):
        raise ValueError(f"a split must be a list of Block, not of {type(block).__name__}")
    for what, span, size in [("rows", block.rows, spec.rows), ("columns", block.columns, spec.dim)]:
        if not (isinstance(span, range) and span.step == 1 and 0 <= span.start <= span.stop <= size):
            raise ValueError(f"{what} must be a range within range(0, {size}), not {shown(span)}")
        if size and not span:
            raise ValueError(f"{what} {shown(span)} is empty; leave that block out")
    multiple = formats.LAYOUTS[spec.format].column_multiple
    if block.columns.start % multiple or block.columns.stop % multiple:
        raise ValueError(f"columns {shown(block.columns)} split a byte; {spec.format} needs multiples of {multiple}")
    if block.worker is not None and block.worker not in workers:
        raise ValueError(f"there is no worker {shown(block.worker)}")


def check_cover(spec: TableSpec, blocks: Sequence[Block], workers: Collection[str]) -> None:
    """Equal rectangles are replicas, and must name different workers."""
    if not isinstance(blocks, list | tuple) or isinstance(blocks, Block) or not blocks:
        raise ValueError(f"a strategy must yield lists of Block, not {shown(blocks)}")
    holders: dict[tuple[range, range], list[str | None]] = {}
    for block in blocks:
        _check_block(spec, block, workers)
        holders.setdefault((block.rows, block.columns), []).append(block.worker)
    for (rows, columns), names in holders.items():
        if len(names) > 1 and (None in names or len(set(names)) < len(names)):
            raise ValueError(
                f"rows {shown(rows)}, columns {shown(columns)} appear twice; replicas must name different workers"
            )
    rectangles = list(holders)
    for band, over in column_bands([columns for _, columns in rectangles], spec.dim):
        spans = sorted((rectangles[index][0].start, rectangles[index][0].stop) for index in over)
        reached = 0
        for start, stop in [*spans, (spec.rows, spec.rows)]:
            if start != reached or not spans:
                fault = "more than one block" if start < reached else "no block"
                raise ValueError(f"row {min(start, reached)}, columns {band[0]} to {band[-1]} are in {fault}")
            reached = stop
