"""The method: contenders take turns in one process, and each figure is a median with its spread."""

import gc
import statistics
import time
from dataclasses import dataclass

ROUNDS = 11
ROUND_SECONDS = 0.03


def race(contenders, rounds=ROUNDS, seconds=ROUND_SECONDS):
    """Seconds per call in each round, for `{name: [one call for each batch]}`."""
    repeats = {}
    for name, calls in contenders.items():
        _time(calls, 1)
        repeats[name] = max(1, round(seconds / (_time(calls, 1) * len(calls))))
    times = {name: [] for name in contenders}
    gc.disable()
    try:
        for turn in range(rounds):
            # Alternate the order, so that nobody always inherits the same rival's cache.
            for name in list(contenders)[:: -1 if turn % 2 else 1]:
                times[name].append(_time(contenders[name], repeats[name]))
    finally:
        gc.enable()
    return times


def _time(calls, repeats):
    start = time.perf_counter()
    for _ in range(repeats):
        for call in calls:
            call()
    return (time.perf_counter() - start) / (repeats * len(calls))


def duration(seconds):
    unit, scale = next(
        (u, s) for u, s in [("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)] if seconds >= s or u == "ns"
    )
    return f"{seconds / scale:.3g} {unit}"


@dataclass
class Ratio:
    """The median and the range of the per-round ratios."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators, denominators):
        ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self):
        return f"{self.median:.2f}× ({self.low:.2f}-{self.high:.2f})"


def verdict(value, target, at_most=False):
    if target is None:
        return ""
    met = value <= target if at_most else value >= target
    return f"{'≤ ' if at_most else ''}{target:g}×{'' if met else ' **missed**'}"


def fastest(times, names):
    return min(names, key=lambda name: statistics.median(times[name]))


def versus(workload, times, peers, target=None, per=1, ours="embedkit"):
    """A table row that sets embedkit against the fastest of `peers`."""
    peer = fastest(times, peers)
    ratio = Ratio.of(times[peer], times[ours])
    row = {
        "Workload": workload,
        "Peer": peer,
        "Peer time": duration(statistics.median(times[peer]) / per),
        "embedkit": duration(statistics.median(times[ours]) / per),
        "Ratio (range)": ratio,
        "Target": verdict(ratio.median, target),
    }
    if "allocating" in times:
        row["Without `out`"] = f"{Ratio.of(times[peer], times['allocating']).median:.2f}×"
    return row


def markdown(rows):
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header, ["---"] * len(header), *([str(row.get(name, "")) for name in header] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
