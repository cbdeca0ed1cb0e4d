"""What processors cost on all 26 tables: Truncate and PositionWeighted, and a plugin."""

import runpy
import statistics
from pathlib import Path

import numpy as np

import embedkit as ek

from . import peers
from .timing import Ratio, duration, race, verdict
from .workloads import BAG_LENGTHS, KEYS, dlrm_tables, engine_of, lookups, requests


def _processed(tables, weights, keys):
    """An engine in which each of `keys` has processors of its own."""
    chains = {
        key: [ek.processors.Truncate(len(weights[key])), ek.processors.PositionWeighted(weights[key])] for key in keys
    }
    features = [ek.Feature(key, table, processors=chains.get(key, ())) for key, table in zip(KEYS, tables, strict=True)]
    return ek.Engine(features, threads=1)


def _row(name, tables, arrays, longest, target):
    """The plain engine and TorchRec get bags that are already cut, so that every lookup does the same work."""
    weights = {key: np.random.default_rng(i).random(longest, np.float32) for i, key in enumerate(KEYS)}
    batches = [ek.Batch(KEYS, *request) for request in arrays]
    cut = list(map(ek.processors.Truncate(longest), batches))
    cut_arrays = [(batch.ids, batch.offsets.astype(np.int32)) for batch in cut]
    contenders = peers.agree(
        {
            "embedkit": lookups(_processed(tables, weights, KEYS), batches),
            "TorchRec": peers.calls(peers.torchrec_collection(tables, weights), cut_arrays, KEYS),
        }
    )
    contenders |= {"plain": lookups(engine_of(tables), cut), "one": lookups(_processed(tables, weights, ["f5"]), cut)}
    times = race(contenders, rounds=5)
    cost = Ratio.of(times["embedkit"], times["plain"])
    return {
        "Workload": name,
        "Plain": duration(statistics.median(times["plain"])),
        "Cost on 26 features": cost,
        "Target": verdict(cost.median, target, at_most=True),
        "Cost on one": Ratio.of(times["one"], times["plain"]),
        "TorchRec / embedkit": Ratio.of(times["TorchRec"], times["embedkit"]),
    }


def processors():
    tables = dlrm_tables("int8")
    for size, target in [(1, 2), (2048, 1.25)]:
        for shape, longest in [("one-hot", 100), ("multi-hot", 100), ("multi-hot", 50)]:
            name = f"batch {size}, {shape}, {'nothing to cut' if longest == 100 else 'cut to 50'}"
            yield _row(name, tables, requests(tables, BAG_LENGTHS[shape], size), longest, target)


def merged_plugin():
    """The example plugin on 26 features: an instance for each, against one instance for all."""
    recency = runpy.run_path(str(Path(__file__).parents[1] / "plugins/embedkit-recency/embedkit_recency.py"))["Recency"]
    tables, one = dlrm_tables("int8"), recency(10)
    engines = {
        name: ek.Engine(
            [ek.Feature(key, table, processors=[make()]) for key, table in zip(KEYS, tables, strict=True)], threads=1
        )
        for name, make in {"one": lambda: one, "embedkit": lambda: recency(10)}.items()
    }
    for size, target in [(1, 0.5), (2048, None)]:
        some = [ek.Batch(KEYS, *request) for request in requests(tables, BAG_LENGTHS["multi-hot"], size)]
        times = race(peers.agree({name: lookups(engine, some) for name, engine in engines.items()}), rounds=7)
        ratio = Ratio.of(times["one"], times["embedkit"])
        yield {
            "Workload": f"batch {size}, multi-hot",
            "One instance": duration(statistics.median(times["one"])),
            "26 instances": duration(statistics.median(times["embedkit"])),
            "Ratio (range)": ratio,
            "Target": verdict(ratio.median, target),
        }
