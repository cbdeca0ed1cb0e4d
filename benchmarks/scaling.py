"""More threads, larger batches, more tables, and tables mapped from a file."""

import os
import statistics
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

import embedkit as ek

from . import peers
from .timing import Ratio, duration, fastest, race, verdict
from .workloads import BAG_LENGTHS, MULTI_HOT, SAMPLES, batches, dlrm_tables, engine_of, lookups, random_table


def _pytorch_loop(tables, batch):
    operators = [peers.torch_bag(table) for table in tables]
    arguments = [
        (peers.tensor(batch[key].ids), peers.tensor(batch[key].offsets.astype(np.int32))) for key in batch.keys
    ]

    def call():
        torch.set_num_threads(2)
        result = torch.cat([operator(*its) for operator, its in zip(operators, arguments, strict=True)], dim=1)
        torch.set_num_threads(1)
        return result

    return call


def threads():
    tables = dlrm_tables("int8")
    one, two, tbe = engine_of(tables), engine_of(tables, threads=2), peers.tbe(tables)
    for size in (16, 64, 2048):
        for shape, lengths in BAG_LENGTHS.items():
            some = batches(tables, lengths, size)
            contenders = {
                "one": lookups(one, some),
                "embedkit": lookups(two, some),
                "TBE": peers.calls(tbe, [(batch.ids, batch.offsets) for batch in some]),
                "PyTorch loop": [_pytorch_loop(tables, batch) for batch in some],
            }
            times = race(peers.agree(contenders), rounds=7)
            gain, peer = Ratio.of(times["one"], times["embedkit"]), fastest(times, ["TBE", "PyTorch loop"])
            yield {
                "Workload": f"batch {size}, {shape}",
                "Two threads over one": gain,
                "Target": verdict(gain.median, 1.7) if size == 2048 else "",
                "Fastest peer on two threads": peer,
                "Peer / embedkit": Ratio.of(times[peer], times["embedkit"]),
            }


def _call_each(calls):
    for call in calls:
        call()


def python_threads():
    tables = dlrm_tables("int8")
    engine = engine_of(tables)
    with ThreadPoolExecutor(2) as pool:
        for size in (1, 16, 64, 2048):
            some = batches(tables, MULTI_HOT, size, 2 * SAMPLES // size)
            halves = [lookups(engine, some[start::2]) for start in (0, 1)]
            contenders = {
                "one": [lambda halves=halves: list(map(_call_each, halves))],
                "two": [lambda halves=halves: list(pool.map(_call_each, halves))],
            }
            times = race(contenders)
            yield {
                "Workload": f"batch {size}, multi-hot",
                "Two Python threads over one": Ratio.of(times["one"], times["two"]),
            }


def growth():
    base = dlrm_tables("int8")
    many = [ek.Table(f"{table.name}.{copy}", table.data, "int8").astype("int8") for copy in range(10) for table in base]
    cases = {
        "26 tables, batch 2048": (base, 2048),
        "26 tables, batch 20,480": (base, 20480),
        "260 tables, batch 2048": (many, 2048),
    }
    contenders, ids = {}, {}
    for name, (tables, size) in cases.items():
        # As many ids in rotation for each, or the smallest would have the cache to itself.
        some = batches(tables, MULTI_HOT * (len(tables) // 26), size, 160 * 26 * 2048 // (len(tables) * size))
        contenders[name], ids[name] = lookups(engine_of(tables), some), len(some[0].ids)
    for name, seconds in race(contenders, rounds=7).items():
        tracemalloc.start()
        contenders[name][0]()
        allocated = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        each = [second / ids[name] for second in seconds]
        spread = f"{duration(statistics.median(each))} ({min(each) * 1e9:.3g}-{max(each) * 1e9:.3g})"
        yield {"Workload": name, "Time for each id": spread, "Allocated during a call": f"{allocated:,} bytes"}


def mapping():
    rng, large = np.random.default_rng(0), [random_table("t", 4_000_000, 64, "float32")]
    uniform = [ek.Batch(["f0"], rng.integers(0, 4_000_000, (2048, 32)), None) for _ in range(64)]
    cases = {"4M × 64 float32, uniform ids": (large, uniform)}
    for size in (1, 2048):
        cases[f"26 tables, int8, batch {size}, multi-hot"] = (
            dlrm_tables("int8"),
            batches(dlrm_tables("int8"), MULTI_HOT, size),
        )
    for name, (tables, some) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            ek.save(engine_of(tables), path := os.path.join(folder, "model"))
            times = race({mmap: lookups(ek.load(path, mmap=mmap, threads=1), some) for mmap in (True, False)})
        yield {"Workload": name, "Mapped time / resident time": Ratio.of(times[True], times[False])}
