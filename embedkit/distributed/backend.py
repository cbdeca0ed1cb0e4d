"""The backend whose tables are spread over ranks."""

import platform
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from .._checks.coerce import Array
from .._native.isa import selected
from .._system.text import parse_bytes
from ..engine.cpu import check_arguments
from ..engine.cpu_training import require_floats
from ..engine.feature import Feature, tables_of
from ..plugins.protocols import Optimizer, Worker
from ..sharding import Plan, sizes
from ..tables import formats
from ..tables.table import Spread, Table, as_spread, checked_rows, source_of
from .facts import checksum, model_facts, training_facts
from .lookup import DistributedLookup
from .placement import Placement
from .planning import memory_for_a_rank
from .ranks import Ranks
from .spread_table import SpreadTable
from .training import DistributedTraining
from .transports import transport_for


class DistributedBackend:
    """Spreads one model's tables over the ranks of a job. Every rank runs the same program on its own samples.

    Args:
        group: A torch.distributed group, by default the world; or an mpi4py communicator.
        plan: From `sharding.plan`, with a worker for each rank, in order. By default, one is made from the ranks'
            memory, counting the optimizers' state.
        memory: What this rank may use for shards and their state when there is no plan, in bytes or as text such as
            "10GiB". By default, three quarters of its share of the machine.

    Raises:
        ValueError: There is no group, or the plan has another number of workers than the group has ranks.
    """

    formats = formats.FORMATS
    grows_tables = False

    def __init__(self, group: Any = None, plan: Plan | None = None, *, memory: int | str | None = None) -> None:
        self.peers = Ranks(transport_for(group))
        if plan is not None and not isinstance(plan, Plan):
            raise TypeError(f"expected a Plan from sharding.plan, not {type(plan).__name__}")
        if plan is not None and len(plan.workers) != self.peers.size:
            raise ValueError(f"the plan has {len(plan.workers)} workers, but the group has {self.peers.size} ranks")
        self._given_plan, self._memory = plan, None if memory is None else parse_bytes(memory, "memory")
        self._placement: Placement | None = None
        self._originals: dict[str, Table] = {}  # the ordinary tables that were placed last

    @property
    def plan(self) -> Plan | None:
        """The plan in use. One that the backend made may change when the first `Trainer` is built."""
        return self._given_plan if self._placement is None else self._placement.plan

    @property
    def traffic(self) -> dict[str, int]:
        """This rank's collective "calls" so far, and the "bytes" that it has sent to other ranks."""
        return {"calls": self.peers.calls, "bytes": self.peers.sent_bytes}

    def _workers(self) -> list[Worker]:
        hosts = self.peers.gather_json("naming machines", platform.node() or "unnamed")
        own = memory_for_a_rank(hosts.count(hosts[self.peers.rank])) if self._memory is None else self._memory
        memories = self.peers.gather_json("measuring memory", own)
        return [Worker(f"rank {rank}", memory, host=hosts[rank]) for rank, memory in enumerate(memories)]

    def _place(self, features: Sequence[Feature], bad_ids: str) -> Placement:
        with self.peers.operation("Engine"):
            plan = self._given_plan
            described = "none" if plan is None else f"one with the checksum {checksum(plan.to_json())}"
            facts = model_facts(features) | {"the plan": described, "bad_ids": bad_ids}
            self.peers.require_same("comparing models", facts)
            self._placement = Placement(self.peers, tables_of(features), plan or self._workers())
        self._originals = {}
        return self._placement

    def __spread__(self, features: Sequence[Feature], bad_ids: str) -> dict[str, Table]:
        """The tables that a model uses in place of these features' own, which would go stale as it trains."""
        placement = self._place(features, bad_ids)
        self.peers.draw_branches()
        return {name: as_spread(table, SpreadTable(placement, name)) for name, table in tables_of(features).items()}

    def _placed(self, features: Sequence[Feature], bad_ids: str) -> Placement:
        """A model's tables know their placement. Ordinary ones are placed, collectively, when they are first seen."""
        tables = tables_of(features)
        if isinstance(source := source_of(features[0].table), Spread) and isinstance(source.rows, SpreadTable):
            return source.rows.placement
        if self._placement is None or any(self._originals.get(name) is not table for name, table in tables.items()):
            self._placement, self._originals = self._place(features, bad_ids), tables
        return self._placement

    def compile(self, features: Sequence[Feature], *, bad_ids: str, threads: int | None) -> DistributedLookup:
        """As `CpuBackend.compile`. The function is collective, and each rank gets the vectors of its own batch."""
        check_arguments(features, bad_ids, threads)
        return DistributedLookup(self._placed(features, bad_ids), features, bad_ids, threads)

    def compile_training(
        self,
        features: Sequence[Feature],
        optimizers: Mapping[str, Optimizer],
        *,
        bad_ids: str,
        threads: int | None,
        fixed_rows: Mapping[str, ArrayLike] = {},
        state: Mapping[str, Mapping[str, Array]] = {},
    ) -> DistributedTraining:
        """As `CpuBackend.compile_training`, but collective. `state` has only the rows that this rank updates."""
        with self.peers.operation("Trainer"):
            check_arguments(features, bad_ids, threads)
            placement, tables = self._placed(features, bad_ids), tables_of(features)
            for table in map(tables.__getitem__, optimizers):
                require_floats(table)
            rows = {name: checked_rows(tables[name], its, "fixed_rows") for name, its in fixed_rows.items()}
            facts = training_facts(optimizers, rows) | {"the trained features": checksum([f.name for f in features])}
            # Replicas and learned parameters keep the same bits only if the same kernels update them.
            facts["the instruction set, which EMBEDKIT_ISA can choose"] = selected.active
            self.peers.require_same("comparing optimizers", facts)
            placement.settle({name: sizes.optimizer_bytes(tables[name].spec, o) for name, o in optimizers.items()})
            training = DistributedTraining(
                placement, features, optimizers, bad_ids=bad_ids, threads=threads, fixed_rows=rows, state=state
            )
            self.peers.agree("making the state")
        return training

    def __repr__(self) -> str:
        return f"DistributedBackend(<rank {self.peers.rank} of {self.peers.size}>)"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a model on a DistributedBackend cannot be pickled, since no rank has all of it; save it")
