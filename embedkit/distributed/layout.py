"""What a plan means for one table: who answers for each of its values, and who updates each of its rows."""

from collections import Counter
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from .._checks.coerce import Array
from ..sharding import Plan
from ..sharding.bands import Held, bands_of, shards_by_table
from ..tables.formats import LAYOUTS
from ..tables.table import TableSpec


def within(numbers: Array, span: range) -> Array:
    return (numbers >= span.start) & (numbers < span.stop)


class Home(NamedTuple):
    """A rank that sums the gradients of some whole rows, and keeps their optimizer's state."""

    rank: int
    rows: range
    shard: int | None  # the number of its shard with those rows; None in a table that is split by columns


class TableLayout:
    """Optimizers work on whole rows, so the rows of a table that is split by columns get homes apart from its shards.

    Each rank is then home to as large a share of the rows as it holds of the values, which spreads the state evenly.
    """

    def __init__(self, spec: TableSpec, shards: list[Held]) -> None:
        self.spec, self.shards, self.bands = spec, shards, bands_of(shards, spec.dim)
        self.by_columns = len(self.bands) > 1
        # Each such shard has its own copy of the scales, so the stored rows cannot be joined again.
        self.packed_by_columns = self.by_columns and LAYOUTS[spec.format].quantized
        self.whole = not self.by_columns and len(self.bands[0].blocks) == 1
        # For each block of rows, its replicas' homes.
        self.homes = (
            self._homes_by_share()
            if self.by_columns
            else [[Home(held.rank, held.rows, held.number) for held in block] for block in self.bands[0].blocks]
        )
        self.home_starts = np.array([block[0].rows.start for block in self.homes], np.int64)

    def _homes_by_share(self) -> list[list[Home]]:
        values = Counter[int]()
        for shard in self.shards:
            values[shard.rank] += len(shard.rows) * len(shard.columns)
        bounds = [self.spec.rows * part // max(1, values.total()) for part in (0, *accumulate(values.values()))]
        homes = [Home(rank, range(*span), None) for rank, span in zip(values, pairwise(bounds), strict=True)]
        return [[home] for home in homes if home.rows] or [homes[:1]]

    def homes_on(self, rank: int) -> list[Home]:
        return [home for block in self.homes for home in block if home.rank == rank]


def layouts_of(plan: Plan) -> dict[str, TableLayout]:
    shards = shards_by_table(plan)
    return {spec.name: TableLayout(spec, shards[spec.name]) for spec in plan.specs}
