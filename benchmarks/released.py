"""This checkout against an earlier release, which RELEASE names: a folder from `pip install --target`.

Two versions cannot share a process, so each runs in its own, and they take turns. Where a process's memory happens
to lie moves its times by a few percent, so the turns are repeated in several pairs of processes.
"""

import hashlib
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np

import embedkit as ek

from .timing import SHARES, Ratio, duration, time_calls, verdict
from .workloads import BAG_LENGTHS, DLRM_ROWS, KEYS, batches, dlrm_tables, engine_of, lookups, random_table, requests

PAIRS, ROUNDS = 3, 12
ROOT = Path(__file__).parents[1]


def _lookup(size, shape, format="int8"):
    tables = dlrm_tables(format)
    return lookups(engine_of(tables), batches(tables, BAG_LENGTHS[shape], size))


def _processed(size):
    tables, weights = dlrm_tables("int8"), np.linspace(1, 2, 50)
    chains = ([ek.processors.Truncate(50), ek.processors.PositionWeighted(weights)] for _ in tables)
    features = [
        ek.Feature(key, table, processors=chain) for key, table, chain in zip(KEYS, tables, chains, strict=True)
    ]
    return lookups(ek.Engine(features, threads=1), batches(tables, BAG_LENGTHS["multi-hot"], size))


def _raw_request():
    rng, names = np.random.default_rng(0), np.array([f"item {number}" for number in range(100_000)], object)
    table, remap = random_table("t", len(names), 64, "int8"), ek.processors.Remap(names.tolist())
    engine = ek.Engine([ek.Feature(key, table, processors=[remap]) for key in ("seen", "item")], threads=1)
    drawn = ((rng.choice(names, 100).tolist(), rng.choice(names, 50).tolist()) for _ in range(2000))
    return [partial(engine.lookup, {"item": items}, shared={"seen": [seen]}) for items, seen in drawn]


def _one_table():
    table = random_table("t", 2000, 64, "float32")
    return [partial(ek.embedding_bag, table, *request, threads=1) for request in requests([table], [20], 2048, 64)]


def _prepack(dim, format):
    values = random_table("t", 2**24 // dim, dim, "float32").data
    return [partial(ek.prepack, values, format, out=ek.prepack(values, format), threads=1)]


def _top_k():
    table, queries = random_table("t", 500_000, 64, "int8"), np.random.default_rng(0).standard_normal((8, 64))
    return [lambda query=query: ek.top_k(table, query, 100, threads=1)[1] for query in queries]


def _step(optimizer, size):
    tables = [random_table(f"t{i}", min(rows, 250_000), 64, "float32", i) for i, rows in enumerate(DLRM_ROWS)]
    trainer = ek.training.Trainer(engine_of(tables), getattr(ek.training, optimizer)(0.01))
    grad = np.random.default_rng(0).standard_normal((size, trainer.engine.width), np.float32)
    out = np.empty_like(grad)

    def step(batch):
        trainer.step(batch, grad)
        return trainer.engine.lookup(batch, out=out)

    return [partial(step, batch) for batch in batches(tables, BAG_LENGTHS["multi-hot"], size, SHARES * 4096 // size)]


WORKLOADS = {
    **{
        f"26 tables, batch {size}, {shape}": partial(_lookup, size, shape)
        for size in (1, 64, 2048)
        for shape in BAG_LENGTHS
    },
    **{f"26 tables with processors, batch {size}": partial(_processed, size) for size in (1, 2048)},
    "100 candidates and a shared history, as text": _raw_request,
    "One float32 table in cache": _one_table,
    "prepack to int8, width 64": partial(_prepack, 64, "int8"),
    "`top_k`, one query, int8": _top_k,
    **{
        f"A step of {name}, batch {size}": partial(_step, name, size)
        for name in ("SGD", "RowwiseAdagrad")
        for size in (128, 2048)
    },
}


def serve():
    """A worker. Given a workload's name, it prints a digest of the results; given an empty line, a turn's time."""
    for line in sys.stdin:
        if name := line.strip():
            calls, turn = WORKLOADS[name](), 0
            print(hashlib.sha256(b"".join(call().tobytes() for call in calls[:8])).hexdigest(), flush=True)
        else:
            share, turn = calls[turn % SHARES :: SHARES] or calls, turn + 1
            print(time_calls(share), flush=True)


def _worker(package):
    code = f"import sys, embedkit; sys.path.insert(0, {str(ROOT)!r}); from benchmarks.released import serve; serve()"
    command = [sys.executable, "-P", "-c", code]
    environment = os.environ | {"PYTHONPATH": str(package), "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    )


def _ask(worker, line=""):
    print(line, file=worker.stdin)
    return worker.stdout.readline()


def released(names=WORKLOADS):
    times = {name: ([], []) for name in names}
    for _ in range(PAIRS):
        with _worker(os.environ["RELEASE"]) as old, _worker(ROOT) as new:
            for name in names:
                assert _ask(old, name) == _ask(new, name) != "", f"{name}: the results differ"
                for round_number in range(ROUNDS):
                    for side in (0, 1)[:: -1 if round_number % 2 else 1]:
                        times[name][side].append(float(_ask((old, new)[side])))
    for name, (before, now) in times.items():
        ratio = Ratio.of(before, now)
        row = {
            "Workload": name,
            "Release": duration(statistics.median(before)),
            "Now": duration(statistics.median(now)),
        }
        yield row | {"Ratio (range)": ratio, "Target": verdict(ratio.median, 0.97)}
