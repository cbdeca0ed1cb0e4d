"""Sharded lookups in one process, the planner, a cached table, and a Dask cluster."""

import json
import os
import signal
import statistics
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np

import embedkit as ek
from embedkit.sharding import ShardedBackend, Worker, plan

from .processes import forget_pages, megabytes, memory, run, write_large_model
from .timing import Ratio, duration, race
from .workloads import BAG_LENGTHS, batches, dlrm_tables, engine_of, lookups, skewed_ids

LARGE_ROWS = 16_000_000  # 4.1 GB


def in_process():
    tables = dlrm_tables("int8")
    specs, total = [table.spec for table in tables], sum(table.nbytes for table in tables)
    plans = {
        "4 workers with room": plan(specs, [Worker(f"w{i}", total // 2) for i in range(4)]),
        "16 workers, each smaller than a large table": plan(specs, [Worker(f"w{i}", total // 14) for i in range(16)]),
        "every table by rows over 4 workers": plan(
            specs, [Worker(f"w{i}", total) for i in range(4)], strategies=["row_wise"]
        ),
    }
    for name, chosen in plans.items():
        row = {"Plan": name, "Shards": len(chosen.shards)}
        for shape, lengths in BAG_LENGTHS.items():
            some = batches(tables, lengths, 2048)
            plain, sharded = (lookups(engine_of(tables, backend=b), some) for b in ("cpu", ShardedBackend(chosen)))
            np.testing.assert_allclose(sharded[0](), plain[0](), atol=1e-3)
            times = race({"plain": plain, "sharded": sharded})
            cost = Ratio.of(times["sharded"], times["plain"])
            row[f"Cost, {shape}"] = cost
        yield row


def planner():
    rng = np.random.default_rng(0)
    specs = [ek.TableSpec(f"t{i}", int(10 ** rng.uniform(2, 8)), 64, "int8", rng.uniform(1, 50)) for i in range(1000)]
    for plenty, disk in [(2, 0), (1.02, 0), (0.7, "1TB")]:
        size = int(sum(spec.nbytes for spec in specs) * plenty / 64)
        start = time.perf_counter()
        shards = plan(specs, [Worker(f"w{i}", size, disk=disk) for i in range(64)]).shards
        yield {
            "1,000 tables on 64 workers": f"{plenty:g} times the memory that they need",
            "Time": duration(time.perf_counter() - start),
            "Shards": len(shards),
            "Cached": sum(shard.cached for shard in shards),
        }


def _large_batch(rng, rows):
    return ek.Batch(["f0"], skewed_ids(rng, rows, 2048 * 8).reshape(2048, 8), None)


def _serve(path, budget):
    """In a process of its own, so that its memory can be read."""
    rng, engine, before = np.random.default_rng(0), ek.load(path, mmap=True, verify=False, threads=1), memory()
    if budget:
        backend = ShardedBackend(
            plan(
                [replace(engine.tables["t"].spec, ids_per_sample=8)], [Worker("w", budget, disk="1TB")], batch_size=2048
            )
        )
        engine = ek.load(path, backend=backend, threads=1)
    seconds, total = [], 0.0
    for _ in range(400):
        batch, start = _large_batch(rng, LARGE_ROWS), time.perf_counter()
        total += float(engine.lookup(batch).sum())
        seconds.append(time.perf_counter() - start)
    grown = memory()["VmHWM"] - before["VmRSS"]
    print(json.dumps([seconds, total, grown, backend.hit_rates["t"] if budget else None]))


def cached_table():
    budget, totals = LARGE_ROWS * 256 // 10, set()
    with tempfile.TemporaryDirectory() as folder:
        write_large_model(path := f"{folder}/model", LARGE_ROWS)
        for name, size in [(f"a cache within a budget of {megabytes(budget)}", budget), ("plain mmap", 0)]:
            forget_pages(path)
            seconds, total, grown, hit_rate = json.loads(run("-m", __name__, path, size)[2])
            totals.add(total)
            yield {
                "Served by": name,
                "First batch": duration(seconds[0]),
                "First 10": duration(sum(seconds[:10])),
                "Each of the last 100": duration(statistics.median(seconds[-100:])),
                "Growth of resident memory": megabytes(grown),
                "Hit rate": f"{hit_rate:.2f}" if size else "",
            }
    assert len(totals) == 1


def dask_cluster():
    from distributed import Client
    from embedkit_dask import DaskBackend

    rng, rows = np.random.default_rng(0), 6_000_000
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Client(n_workers=4, threads_per_worker=1, memory_limit="1GB", **loopback) as client,
    ):
        write_large_model(path := f"{folder}/model", rows)
        plain, backend = ek.load(path), DaskBackend(client)
        engine = ek.load(path, backend=backend)

        def checked(batch):
            start = time.perf_counter()
            result = engine.lookup(batch)
            seconds = time.perf_counter() - start
            np.testing.assert_allclose(result, plain.lookup(batch), atol=1e-5)
            return seconds

        large = [_large_batch(rng, rows) for _ in range(16)]
        row = {"Model": f"{megabytes(plain.tables['t'].nbytes)} in {len(backend.plan.shards)} shards"}
        row["Worker limit"] = "1000 MB"
        row["One id"] = duration(statistics.median(checked(ek.Batch(["f0"], [[n]], None)) for n in range(50)))
        row["2048 bags of 8"] = duration(statistics.median(map(checked, large)))
        pids = client.run(lambda dask_worker: (str(dask_worker.name), os.getpid()))
        os.kill(dict(pids.values())[backend.plan.shards[0].worker], signal.SIGKILL)
        yield row | {"The batch after a worker is killed": duration(checked(large[0]))}


if __name__ == "__main__":
    _serve(sys.argv[1], int(sys.argv[2]))
