"""The storage behind each table of an engine on a `DistributedBackend`."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from operator import setitem

import numpy as np

from .._checks.coerce import Array
from ..tables import formats
from ..tables.held import Action, HeldRows, Portion
from .layout import Home, TableLayout, within
from .lookup import Requests, Server
from .placement import Placement


class SpreadTable(HeldRows):
    """`HeldRows` describes the methods. A rank owns the rows that it is home to."""

    def __init__(self, placement: Placement, name: str) -> None:
        self.placement, self._name, self._ranks = placement, name, placement.ranks
        self._format = formats.LAYOUTS[self._layout.spec.format]

    @property
    def _layout(self) -> TableLayout:
        return self.placement.layouts[self._name]

    @property
    def owned(self) -> Sequence[range]:
        return [home.rows for home in self._layout.homes_on(self._ranks.rank)]

    @property
    def changeable(self) -> bool:  # type: ignore[override]
        return not self._layout.packed_by_columns

    def _with_first_places(self) -> list[tuple[range, int]]:
        return list(zip(self.owned, accumulate(map(len, self.owned), initial=0), strict=False))

    def _written_here(self) -> list[tuple[Home, int]]:
        """The homes on this rank that are their block's first replica, each with its first place."""
        firsts = dict(self._with_first_places())
        return [(home, firsts[home.rows]) for home, *_ in self._layout.homes if home.rank == self._ranks.rank]

    def portion(self) -> Portion:
        runs = [(home.rows.start, slice(first, first + len(home.rows))) for home, first in self._written_here()]
        return Portion(self._layout.spec.rows, runs)

    def places_of(self, rows: Array) -> Array:
        parts = [rows[within(rows, block)] - block.start + first for block, first in self._with_first_places()]
        return np.concatenate([rows[:0], *parts])

    def rows_at(self, places: Array) -> Array:
        rows = places.copy()
        for block, first in self._with_first_places():
            rows[within(places, range(first, first + len(block)))] += block.start - first
        return rows

    def _fetched(self, rows: Array) -> Array:
        """Collective. Whole rows of a float table, from its column shards."""
        requests = Requests(Server(self.placement, None))
        values = requests.add_rows(self._layout, rows)
        requests.run()
        return values.astype(self._format.dtype, copy=False)

    def pieces(self) -> Iterator[tuple[int, Array]]:
        layout, shards = self._layout, self.placement.shards()
        chunks_of = partial(formats.row_ranges, row_bytes=formats.FLOAT32.row_bytes(layout.spec.dim))
        if layout.by_columns and not layout.packed_by_columns:
            (own,) = self.owned or [range(0)]
            for part in chunks_of(max(len(home.rows) for (home,) in layout.homes)):  # every rank joins every round
                rows = own[part]
                values = self._fetched(np.arange(rows.start, rows.stop))
                if rows:
                    yield rows.start, values
            return
        for home, _ in self._written_here():
            table = self.placement.home_rows[self._name] if home.shard is None else shards[home.shard]
            for part in chunks_of(len(home.rows)):
                yield home.rows.start + part.start, table.data[part]

    def picked(self, places: Array) -> tuple[Array, Array, Portion]:
        spec, rows, shards = self._layout.spec, self.rows_at(places), self.placement.shards()
        homes = [home for home, _ in self._written_here()]
        parts = [rows[within(rows, home.rows)] for home in homes]
        rows = np.concatenate([rows[:0], *parts])
        values = np.empty((0, self._format.row_items(spec.dim)), self._format.dtype)
        if not self._layout.by_columns:
            taken = (shards[h.shard or 0].data[part - h.rows.start] for h, part in zip(homes, parts, strict=True))
            values = np.concatenate([values, *taken])
        elif self.changeable:
            values = self._fetched(rows)
        own = [(home.rows.start, len(part)) for home, part in zip(homes, parts, strict=True)]
        counts = dict(
            sorted(block for its in self._ranks.gather_json(f"counting rows of {spec.name}", own) for block in its)
        )
        before = dict(zip(counts, accumulate(counts.values(), initial=0), strict=False))
        firsts = accumulate(map(len, parts), initial=0)
        runs = [
            (before[start], slice(first, first + count)) for (start, count), first in zip(own, firsts, strict=False)
        ]
        return rows, values, Portion(sum(counts.values()), runs)

    def stage(self, rows: Array, stored: Array) -> list[Action]:
        actions: list[Action] = []
        for held in self._layout.shards:
            if held.rank == self._ranks.rank:
                inside, data = within(rows, held.rows), self.placement.shards()[held.number].data
                columns = formats.slice_columns(stored[inside], self._format, self._layout.spec.dim, held.columns)
                actions.append(partial(setitem, data, rows[inside] - held.rows.start, columns))
        return actions
