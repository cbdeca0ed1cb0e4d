"""One model's tables, as one rank holds them."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from .._checks.brevity import shown
from .._checks.errors import blaming
from .._native.drivers.lookup import GroupedLookup
from ..plugins.protocols import Worker
from ..sharding.placement import Plan, require_planned
from ..sharding.stores import read_shard
from ..tables.table import Table, file_place, read_rows
from .layout import layouts_of
from .planning import plan_with_state
from .ranks import Ranks


def _check_plan(plan: Plan, tables: Mapping[str, Table]) -> None:
    require_planned(plan, tables.values())
    for shard in plan.shards:
        if shard.cached and shard.table in tables:
            raise ValueError(
                f"the plan keeps table {shown(shard.table)} on disk, but ranks hold their shards in memory"
            )


class Placement:
    """Shards are read when they are first needed. By then a trainer has usually said how much state they will have."""

    def __init__(self, ranks: Ranks, tables: Mapping[str, Table], plan: Plan | Sequence[Worker]) -> None:
        """If `plan` is a sequence of workers, the placement makes a plan for them."""
        self.ranks, self.sources = ranks, dict(tables)
        for file in dict.fromkeys(its.file for table in tables.values() if (its := file_place(table))):
            with blaming(file.path):
                file.verify(ranks.share_of(list(file.checksums)))  # the next exchange tells the others of any damage
        # The names go into every exchange, so that ranks which call different models or trainers find that out.
        self.name, self._trainers = f"model {ranks.gather_json('naming the model', os.urandom(4).hex())[0]}", 0
        self._may_plan = not isinstance(plan, Plan)
        self._follow(plan if isinstance(plan, Plan) else plan_with_state([t.spec for t in tables.values()], plan, {}))

    def name_a_trainer(self) -> str:
        self._trainers += 1
        return f"trainer {self._trainers} of {self.name}"

    def _follow(self, plan: Plan) -> None:
        _check_plan(plan, self.sources)
        self.plan, self.layouts = plan, layouts_of(plan)
        self._shards: dict[int, Table] | None = None
        self.home_rows: dict[str, Table] = {}  # for saving the tables whose shards cannot be joined again
        # The servers keep their compiled lookups here, so that a new plan frees the old shards at once.
        self.lookups: dict[tuple[bytes, int | None], GroupedLookup] = {}

    def settle(self, state_bytes: Mapping[str, int]) -> None:
        """Plan for the last time, for these tables' optimizer state, and let go of the sources."""
        if self._may_plan and (plan := plan_with_state(self.plan.specs, self.plan.workers, state_bytes)) != self.plan:
            self._follow(plan)
        self.shards()
        self.ranks.agree("reading shards")
        self._may_plan, self.sources = False, {}

    def shards(self) -> dict[int, Table]:
        """This rank's shards, by their number in the plan."""
        if self._shards is None:
            self.home_rows = {
                name: read_shard(table.spec, home.rows, range(table.dim), partial(read_rows, table))
                for name, table in self.sources.items()
                if self.layouts[name].packed_by_columns
                for home in self.layouts[name].homes_on(self.ranks.rank)
            }
            self._shards = {
                held.number: read_shard(table.spec, held.rows, held.columns, partial(read_rows, table))
                for name, table in self.sources.items()
                for held in self.layouts[name].shards
                if held.rank == self.ranks.rank
            }
        return self._shards
