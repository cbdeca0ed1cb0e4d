"""The method: contenders take turns in one process, and each figure is a median with its spread."""

import gc
import itertools
import statistics
import time
from dataclasses import dataclass

ROUNDS = 11
ROUND_SECONDS = 0.03
SHARES = 4  # that a list of calls is divided into


def race(contenders, rounds=ROUNDS, replay=0):
    """Seconds per call in each round, for `{name: [one call for each batch]}`.

    Real traffic does not repeat, so a turn makes one share of the calls, each once, and the next turn makes another.
    With `replay`, which is for work that is meant to be in cache, a turn repeats them all for that many seconds.
    """
    repeats = {}
    for name, calls in contenders.items():
        time_calls(calls, 1)
        repeats[name] = max(1, round(replay / (time_calls(calls, 1) * len(calls)))) if replay else 1
    times, turns = {name: [] for name in contenders}, itertools.count()
    gc.disable()
    try:
        for round_number in range(rounds):
            # Alternate the order, so that nobody always inherits the same rival's cache.
            for name in list(contenders)[:: -1 if round_number % 2 else 1]:
                calls = contenders[name]
                share = calls if replay or len(calls) < SHARES else calls[next(turns) % SHARES :: SHARES]
                times[name].append(time_calls(share, repeats[name]))
    finally:
        gc.enable()
    return times


def long_race(contenders, rounds=3):
    """For `{name: a call that takes seconds}`, which needs no warming up: the times, and each one's last result."""
    times, results = {name: [] for name in contenders}, {}
    for round_number in range(rounds):
        for name in list(contenders)[:: -1 if round_number % 2 else 1]:
            start = time.perf_counter()
            results[name] = contenders[name]()
            times[name].append(time.perf_counter() - start)
    return times, results


def time_calls(calls, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats):
        for call in calls:
            call()
    return (time.perf_counter() - start) / (repeats * len(calls))


def duration(seconds):
    seconds = float(f"{seconds:.3g}")  # so that 999.9 µs becomes 1 ms
    unit, scale = next(
        (u, s) for u, s in [("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)] if seconds >= s or u == "ns"
    )
    return f"{seconds / scale:.3g} {unit}"


@dataclass
class Ratio:
    """The ratio of the median times, and the range of the rounds' own ratios."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, numerators, denominators):
        ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
        return cls(statistics.median(numerators) / statistics.median(denominators), min(ratios), max(ratios))

    def __str__(self):
        return f"{self.median:.2f}× ({self.low:.2f}-{self.high:.2f})"


def verdict(value, target, at_most=False):
    if target is None:
        return ""
    met = value <= target if at_most else value >= target
    return f"{'at most ' if at_most else ''}{target:g}×: {'met' if met else '**missed**'}"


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


def compared(workload, times, against, target, at_most=False):
    """A table row for `times["measured"]`: how many times as fast as `against`, or with `at_most` as long, it is."""
    own, other = times["measured"], times[against]
    ratio = Ratio.of(own, other) if at_most else Ratio.of(other, own)
    return {
        "Workload": workload,
        "Time": duration(statistics.median(own)),
        "Against": against,
        "Its time": duration(statistics.median(other)),
        "Times as long (range)" if at_most else "Ratio (range)": ratio,
        "Target": verdict(ratio.median, target, at_most),
    }


def markdown(rows):
    header = list(dict.fromkeys(name for row in rows for name in row))
    lines = [header, ["---"] * len(header), *([str(row.get(name, "")) for name in header] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
