"""26 tables in one call, against FBGEMM's TBE and TorchRec."""

from functools import partial

import numpy as np

import embedkit as ek
from embedkit._native.isa import selected as isa

from . import peers
from .timing import race, versus
from .workloads import BAG_LENGTHS, KEYS, dlrm_tables, engine_of, lookups, requests

# For multi-hot samples, by format and batch size.
TARGETS = {
    "int8": {1: 10, 64: 2, 2048: 1.5} if isa.active == "avx512" else {1: None, 64: 2.2, 2048: None},
    "int8_compact": {64: 2.7 if isa.active == "avx512" else 3, 2048: 2.2},
    "int4": {2048: None},
}


def grouped():
    for format, sizes in TARGETS.items():
        tables = dlrm_tables(format)
        engine, tbe = engine_of(tables), peers.tbe([peers.nearest_format(table) for table in tables])
        for size, target in sizes.items():
            for shape, lengths in BAG_LENGTHS.items():
                arrays = requests(tables, lengths, size)
                batches = [ek.Batch(KEYS, *request) for request in arrays]
                contenders = {
                    "embedkit": lookups(engine, batches),
                    "allocating": [partial(engine.lookup, batch) for batch in batches],
                    "TBE": peers.calls(tbe, arrays),
                }
                times, label = race(peers.agree(contenders)), f"{format}, batch {size}, {shape}"
                yield versus(label, times, ["TBE"], target if shape == "multi-hot" else None)


def whole_request():
    tables = dlrm_tables("int8")
    engine, collection = engine_of(tables), peers.torchrec_collection(tables)
    out = np.empty((1, engine.width), np.float32)

    def from_arrays(ids, offsets):
        return engine.lookup(ek.Batch(KEYS, ids, offsets), out=out)

    def from_lists(bags):
        return engine.lookup(ek.Batch.from_lists(bags), out=out)

    for shape, lengths in BAG_LENGTHS.items():
        arrays = requests(tables, lengths, 1)
        lists = [
            {key: [bag.tolist()] for key, bag in zip(KEYS, np.split(ids, offsets[1:-1]), strict=True)}
            for ids, offsets in arrays
        ]
        contenders = {
            "embedkit": [partial(from_arrays, *request) for request in arrays],
            "lists": [partial(from_lists, bags) for bags in lists],
            "TorchRec": peers.calls(collection, arrays, KEYS),
        }
        times = race(peers.agree(contenders), rounds=5)
        yield versus(f"{shape}, from arrays", times, ["TorchRec"])
        yield versus(f"{shape}, from Python lists (the peer from tensors)", times, ["TorchRec"], ours="lists")
