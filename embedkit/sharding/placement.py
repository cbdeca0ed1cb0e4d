"""Plans: which worker holds which part of each table."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from .._checks import require
from .._checks.brevity import shortened, shown
from .._checks.errors import blaming
from .._checks.names import listing
from .._system.text import show_bytes, show_table
from ..plugins.protocols import Block, Worker
from ..tables.table import Table, TableSpec
from . import sizes
from .cover import check_cover

JSON_VERSION = 1


@dataclass(frozen=True)
class Shard:
    """A block of a table on a worker. `nbytes` stay in memory: the block, or its cache if it is `cached`."""

    table: str
    rows: range
    columns: range
    worker: str
    nbytes: int
    cached: bool = False


@dataclass(frozen=True, repr=False)
class Plan:
    """The result of `plan`. Its shards cover each table exactly and fit their workers. It prints as a table."""

    specs: tuple[TableSpec, ...]
    workers: tuple[Worker, ...]
    shards: tuple[Shard, ...]
    batch_size: int

    def __post_init__(self) -> None:
        specs, workers = (
            require.by_name(self.specs, TableSpec, "specs"),
            require.by_name(self.workers, Worker, "workers"),
        )
        require.whole_number(self.batch_size, "batch_size", 1)
        blocks: dict[str, list[Block]] = {name: [] for name in specs}
        for shard in self.shards:
            table = require.choice(shard.table, specs, "a shard's table")
            blocks[table].append(Block(shard.rows, shard.columns, require.name(shard.worker, "a shard's worker")))
        for name, spec in specs.items():
            with blaming(f"table {name!r}"):
                check_cover(spec, blocks[name], workers)
        disk = {name: worker.disk for name, worker in workers.items()}
        for shard in self.shards:
            place = specs[shard.table], shard.rows, shard.columns, require.whole_number(shard.nbytes, "nbytes")
            if (shard.nbytes, shard.cached) != (sizes.resident_bytes(*place), sizes.is_cached(*place)):
                raise ValueError(f"{shard} is neither the size of its rows nor that of a cache of whole rows")
            if shard.cached:
                disk[shard.worker] -= sizes.shard_bytes(*place[:3])
                if disk[shard.worker] < 0:
                    raise ValueError(f"worker {shown(shard.worker)} has too little disk for table {shown(shard.table)}")
        for name, used in self.memory_used.items():
            if used > workers[name].memory:
                raise ValueError(f"worker {shown(name)} would need {used} bytes, and has {workers[name].memory}")

    @property
    def memory_used(self) -> dict[str, int]:
        """The bytes that each worker needs for its shards and their buffers."""
        specs, used = {spec.name: spec for spec in self.specs}, {worker.name: 0 for worker in self.workers}
        for shard in self.shards:
            buffers = sizes.buffer_bytes(specs[shard.table], shard.rows, shard.columns, self.batch_size, shard.cached)
            used[shard.worker] += shard.nbytes + buffers
        return used

    def to_json(self) -> str:
        """The plan as text that `from_json` reads."""
        return json.dumps({"version": JSON_VERSION, **asdict(self)}, default=lambda span: [span.start, span.stop])

    @classmethod
    def from_json(cls, text: str) -> "Plan":
        """A plan from `to_json`, checked again."""
        try:
            data = json.loads(text)
            if data["version"] != JSON_VERSION:
                raise ValueError(f"it has version {shown(data['version'])}, and this embedkit reads {JSON_VERSION}")
            return cls(
                tuple(TableSpec(**spec) for spec in data["specs"]),
                tuple(Worker(**worker) for worker in data["workers"]),
                tuple(
                    Shard(**s | {"rows": range(*s["rows"]), "columns": range(*s["columns"])}) for s in data["shards"]
                ),
                data["batch_size"],
            )
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(shortened(f"not a valid plan: {cause}")) from None

    def __repr__(self) -> str:
        shards = [
            [s.table, f"{s.rows.start}:{s.rows.stop}", f"{s.columns.start}:{s.columns.stop}", s.worker,
             show_bytes(s.nbytes), "cached" if s.cached else ""]
            for s in self.shards
        ]  # fmt: skip
        used = self.memory_used
        workers = [[w.name, w.host, show_bytes(used[w.name]), show_bytes(w.memory)] for w in self.workers]
        return (
            show_table(["table", "rows", "columns", "worker", "in memory", ""], shards)
            + "\n\n"
            + show_table(["worker", "host", "used, with buffers", "memory"], workers)
        )


def require_planned(plan: Plan, tables: Iterable[Table]) -> None:
    """Refuse a table that the plan lacks, or has in another size or format."""
    specs = {spec.name: spec for spec in plan.specs}
    for table in tables:
        if (planned := specs.get(table.name)) is None:
            raise ValueError(f"the plan has no table {shown(table.name)}; it has {listing(specs, near=table.name)}")
        if (planned.rows, planned.dim, planned.format) != (table.rows, table.dim, table.format):
            raise ValueError(f"the plan is for {planned}, not for {table}")


def with_more_rows(plan: Plan, table: str, rows: int) -> Plan:
    """The plan for a table that has grown to `rows`. The shards that have its last row take the new ones."""
    before = next(spec for spec in plan.specs if spec.name == table)
    after = replace(before, rows=rows)

    def extended(shard: Shard) -> Shard:
        if shard.table != table or shard.rows.stop != before.rows:
            return shard
        span = range(shard.rows.start, rows)
        nbytes = shard.nbytes if shard.cached else sizes.shard_bytes(after, span, shard.columns)
        return replace(shard, rows=span, nbytes=nbytes)

    specs = tuple(after if spec is before else spec for spec in plan.specs)
    try:
        return replace(plan, specs=specs, shards=tuple(map(extended, plan.shards)))
    except ValueError as error:
        raise ValueError(
            f"the plan has no room for table {shown(table)} to grow to {rows} rows: {error}; "
            "update an engine on the CPU backend, and plan again for its tables"
        ) from None
