"""Finds tables that share memory, in time that grows about as their number does."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from .table import Table

_Span = tuple[int, int, Table]  # its first byte, and the byte after its last


def _clusters(spans: Iterable[_Span]) -> Iterator[list[_Span]]:
    """Groups of spans, such that no span meets one of another group."""
    cluster, end = list[_Span](), 0
    for span in sorted(spans, key=lambda span: span[0]):
        if cluster and span[0] >= end:
            yield cluster
            cluster = []
        cluster.append(span)
        end = max(end, span[1])
    if cluster:
        yield cluster


def _meeting(spans: Iterable[_Span]) -> Iterator[tuple[Table, Table]]:
    unfinished = list[_Span]()
    for span in sorted(spans, key=lambda span: span[0]):
        unfinished = [earlier for earlier in unfinished if earlier[1] > span[0]]
        yield from ((earlier[2], span[2]) for earlier in unfinished if earlier[2] is not span[2])
        unfinished.append(span)


def _within_period(cluster: Sequence[_Span]) -> Iterator[_Span]:
    """Column views of one array span the same addresses. Modulo their stride, each has a short span of its own."""
    period = math.gcd(*(table.data.strides[0] for _, _, table in cluster if table.rows > 1))
    for start, stop, table in cluster:
        if period:
            start = (start - cluster[0][0]) % period
            stop = start + table.spec.row_bytes
            yield start - period, stop - period, table  # for a row that runs over the period's end
        yield start, stop, table


def overlapping_pairs(tables: Iterable[Table]) -> Iterator[tuple[Table, Table]]:
    spans = [
        (
            start := table.data.ctypes.data,
            start + (table.rows - 1) * table.data.strides[0] + table.spec.row_bytes,
            table,
        )
        for table in tables
        if table.rows
    ]
    for cluster in _clusters(spans):
        for one, other in _meeting(_within_period(cluster)):
            if np.shares_memory(one.data, other.data):
                yield one, other
