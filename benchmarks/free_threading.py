"""Single requests from two Python threads, with and without the GIL.

FREE_THREADED names a free-threaded Python in which embedkit is installed. It runs both cases, so only the GIL differs.
"""

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import embedkit as ek

from .timing import Ratio, race
from .workloads import KEYS, MULTI_HOT, SAMPLES, batches, dlrm_tables, engine_of, lookups, random_table

PAIRS, ROUNDS = 3, 5


def _text_requests(processor, names):
    table = random_table("t", len(names), 64, "float32")
    engine = ek.Engine([ek.Feature("seen", table, processors=[processor])], threads=1)
    ek.training.Trainer(engine, ek.training.SGD(0.1)).prepare({"seen": names.tolist()})
    drawn = np.random.default_rng(0).choice(names, (2 * SAMPLES, 50)).tolist()
    return [partial(engine.lookup, {"seen": [seen]}) for seen in drawn]


def _workloads():
    """Each workload's name, and the calls that each of two threads makes. All of them go to one engine."""
    engine = engine_of(dlrm_tables("int8"))
    some = batches(dlrm_tables("int8"), MULTI_HOT, 1, 2 * SAMPLES)
    yield "26 tables, a ready `Batch`", [lookups(engine, some[start::2]) for start in (0, 1)]
    calls = [partial(engine.lookup, {key: [batch[key].ids.tolist()] for key in KEYS}) for batch in some]
    yield "26 tables, Python lists", [calls[::2], calls[1::2]]
    names = np.array([f"item {number}" for number in range(100_000)], object)
    for processor in (ek.processors.Remap(names.tolist()), ek.processors.Vocabulary(len(names))):
        calls = _text_requests(processor, names)
        yield f"50 strings through a `{type(processor).__name__}`", [calls[::2], calls[1::2]]


def _call_each(calls):
    for call in calls:
        call()


def _serve(pool, halves):
    list(pool.map(_call_each, halves))


def print_rates():
    """Prints whether the GIL is on, and each round's requests a second by workload and number of threads."""
    rates = {}
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(2) as two:
        for name, halves in _workloads():
            times = race({"one": [partial(_serve, one, halves)], "two": [partial(_serve, two, halves)]}, ROUNDS)
            rates[name] = {threads: [2 * SAMPLES / seconds for seconds in its] for threads, its in times.items()}
    print(json.dumps([sys._is_gil_enabled(), rates]))


def _rates(gil):
    # The checkout goes last on the path, so that embedkit is the one that was built for that Python.
    code = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); import {__name__} as m; m.print_rates()"
    command = [os.environ["FREE_THREADED"], "-I", "-X", f"gil={gil:d}", "-c", code]
    had_gil, rates = json.loads(subprocess.check_output(command))
    assert had_gil == gil
    return rates


def single_requests():
    runs = {True: [], False: []}
    for gil in [True, False] * PAIRS:
        runs[gil].append(_rates(gil))
    for name in runs[True][0]:
        rates = {
            f"{label}, {threads} thread{'s' * (threads == 'two')}": [
                rate for run in runs[gil] for rate in run[name][threads]
            ]
            for label, gil in [("GIL", True), ("No GIL", False)]
            for threads in ("one", "two")
        }
        yield {
            "Request": name,
            **{case: f"{round(statistics.median(its), -3):,.0f}" for case, its in rates.items()},
            "No GIL / GIL, two threads": Ratio.of(rates["No GIL, two threads"], rates["GIL, two threads"]),
        }
