"""A plan for ranks that were given none."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from .. import sharding
from .._native.runtime.quota import usable_memory
from ..plugins.protocols import Worker
from ..sharding import Plan, Shard, sizes
from ..tables.table import TableSpec

USABLE_SHARE = 0.75  # the rest is for Python, the batches and the dense half of the model


def memory_for_a_rank(ranks_on_machine: int) -> int:
    return int(USABLE_SHARE * usable_memory(ranks_on_machine))


def plan_with_state(specs: Sequence[TableSpec], workers: Sequence[Worker], state_bytes: Mapping[str, int]) -> Plan:
    """The planner is shown each table with enough extra rows to weigh as much as it does with its optimizer's state."""
    heavier = {s.name: replace(s, rows=s.rows + -(-state_bytes.get(s.name, 0) // s.row_bytes)) for s in specs}
    drawn, by_name, shards = sharding.plan(heavier.values(), workers), {spec.name: spec for spec in specs}, []
    for shard in drawn.shards:
        spec, shown = by_name[shard.table], max(1, heavier[shard.table].rows)
        rows = range(shard.rows.start * spec.rows // shown, shard.rows.stop * spec.rows // shown)
        if rows or not spec.rows:
            nbytes = sizes.shard_bytes(spec, rows, shard.columns)
            shards.append(Shard(spec.name, rows, shard.columns, shard.worker, nbytes))
    return Plan(tuple(specs), drawn.workers, tuple(shards), drawn.batch_size)
