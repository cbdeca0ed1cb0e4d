"""For tests and benchmarks: forcing a search's path, and counting the rows that it scores in full. Private."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

PATHS = ("scan", "screen", "codes")  # in the order of the driver's paths


@dataclass
class Probe:
    """How searches run, and what they did."""

    path: str | None = None  # "screen" codes rows on the way; "codes" reads those of an `Index`. None chooses
    byte_dot: bool = True  # whether to use VNNI or sdot, where it is active
    bound_factor: float = 1  # below 1, the bounds are too tight and results can be wrong
    scored: int = 0  # pairs of a row and a query that were scored in full

    def settings(self) -> tuple[int | None, bool, float]:
        """The last arguments of the driver's `BestRows`."""
        return None if self.path is None else PATHS.index(self.path), self.byte_dot, self.bound_factor


active_probe: ContextVar[Probe | None] = ContextVar("active_probe", default=None)


@contextmanager
def probing(path: str | None = None, *, byte_dot: bool = True, bound_factor: float = 1) -> Iterator[Probe]:
    """Apply a probe to the searches that this thread makes inside the block. A path that cannot run gives the scan."""
    probe = Probe(path, byte_dot, bound_factor)
    token = active_probe.set(probe)
    try:
        yield probe
    finally:
        active_probe.reset(token)
