"""What Truncate and PositionWeighted cost on all 26 tables."""

import statistics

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


def processors():
    tables, rng = dlrm_tables("int8"), np.random.default_rng(0)
    weights = {key: rng.random(100, np.float32) for key in KEYS}  # no bag is cut, so the lookup's work is the same
    engines = {
        "plain": engine_of(tables),
        "embedkit": _processed(tables, weights, KEYS),
        "one": _processed(tables, weights, ["f5"]),
    }
    collection = peers.torchrec_collection(tables, weights)
    for size, target in [(1, 2), (2048, 1.25)]:
        for shape, lengths in BAG_LENGTHS.items():
            arrays = requests(tables, lengths, size)
            batches = [ek.Batch(KEYS, *request) for request in arrays]
            contenders = {name: lookups(engine, batches) for name, engine in engines.items()}
            contenders |= peers.agree(
                {"embedkit": contenders["embedkit"], "TorchRec": peers.calls(collection, arrays, KEYS)}
            )
            times = race(contenders)
            cost = Ratio.of(times["embedkit"], times["plain"])
            yield {
                "Workload": f"batch {size}, {shape}",
                "Plain": duration(statistics.median(times["plain"])),
                "Cost on 26 features": cost,
                "Target": verdict(cost.median, target, at_most=True),
                "Cost on one": Ratio.of(times["one"], times["plain"]),
                "TorchRec / embedkit": Ratio.of(times["TorchRec"], times["embedkit"]),
            }
