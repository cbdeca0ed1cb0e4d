"""How much more a Dask worker can hold, counted as Dask counts it: every resident page, mapped ones too."""

from typing import Any

import dask.config
from dask.utils import format_bytes

PLANNED_SHARE = 7 / 8  # of the ceiling, which makes 70% of the limit with Dask's defaults


def _ceiling(worker: Any) -> int:
    """The memory at which the worker pauses or is killed. Dask cannot spill our tables, so it would never recover."""
    manager = worker.memory_manager
    shares = manager.memory_pause_fraction, dask.config.get("distributed.worker.memory.terminate")
    return int(manager.memory_limit * min(share or 1 for share in shares))  # a share that is turned off is False


def plannable_bytes(dask_worker: Any) -> int:
    """What a worker with a memory limit offers to the planner."""
    return max(0, int(PLANNED_SHARE * _ceiling(dask_worker) - dask_worker.monitor.get_process_memory()))


def shortage(worker: Any, needed: int) -> str | None:
    """Why the worker cannot take on `needed` bytes, or None if it can."""
    limit = worker.memory_manager.memory_limit
    if not limit:
        return None
    spillable = worker.data.fast.total_weight if hasattr(worker.data, "fast") else 0
    ceiling, used = _ceiling(worker), max(0, int(worker.monitor.get_process_memory() - spillable))
    if used + needed <= ceiling:
        return None
    return (
        f"Dask worker {str(worker.name)!r:.120} has room for {format_bytes(max(0, ceiling - used))}, not "
        f"{format_bytes(needed)}: it uses {format_bytes(used)}, and Dask stops it at {ceiling / limit:.0%} of its "
        f"{format_bytes(limit)} limit"
    )
