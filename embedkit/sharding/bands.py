"""Who answers for each value of a table under a plan."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._checks.coerce import Array
from .cover import column_bands
from .placement import Plan

ALL_COLUMNS = slice(None)


class Held(NamedTuple):
    """A shard, with its worker as a number."""

    number: int  # its index in the plan
    rank: int
    rows: range
    columns: range
    within: slice = ALL_COLUMNS  # in a band, where that band's columns lie within the shard


class Band(NamedTuple):
    """Columns that no shard's edge divides. Each block of their rows begins at one of `starts`, and has replicas."""

    columns: range
    starts: Array  # the same object as the band before has, if they are equal, so that ids are routed only once
    blocks: list[list[Held]]

    def shard_pooling(self, pooling: str) -> str:
        """A mean over several blocks is their sum, divided when they are merged."""
        return "sum" if pooling == "mean" and len(self.blocks) > 1 else pooling


def shards_by_table(plan: Plan) -> dict[str, list[Held]]:
    ranks, shards = {worker.name: rank for rank, worker in enumerate(plan.workers)}, defaultdict(list)
    for number, shard in enumerate(plan.shards):
        shards[shard.table].append(Held(number, ranks[shard.worker], shard.rows, shard.columns))
    return shards


def bands_of(shards: Sequence[Held], dim: int) -> list[Band]:
    bands: list[Band] = []
    for columns, over in column_bands([shard.columns for shard in shards], dim):
        blocks = defaultdict(list)
        for held in map(shards.__getitem__, over):
            within = slice(columns.start - held.columns.start, columns.stop - held.columns.start)
            blocks[held.rows.start].append(held if held.columns == columns else held._replace(within=within))
        starts = np.array(sorted(blocks), np.int64)
        if bands and np.array_equal(starts, bands[-1].starts):
            starts = bands[-1].starts
        bands.append(Band(columns, starts, [blocks[start] for start in sorted(blocks)]))
    return bands
