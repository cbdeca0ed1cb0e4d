"""One table, in cache and in DRAM, against the fastest peer and against the memory floor."""

import ctypes
import statistics
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np

import embedkit as ek

from . import peers
from .timing import Ratio, duration, fastest, race, versus
from .workloads import BATCHES, offsets_of, random_table

FORMATS = ["float32", "float16", "bfloat16", "int8", "int4"]
BAGS, LENGTH = 2048, 32


def uniform_requests(rows, lengths, count=BATCHES, dtype=np.int32):
    rng, offsets = np.random.default_rng(0), offsets_of(lengths).astype(dtype)
    return [(rng.integers(0, rows, offsets[-1], dtype), offsets) for _ in range(count)]


def our_calls(table, requests, pooling="sum"):
    out = ek.embedding_bag(table, *requests[0][:2])

    def call(ids, offsets, weights=None):
        return ek.embedding_bag(table, ids, offsets, weights=weights, pooling=pooling, out=out, threads=1)

    return [partial(call, *request) for request in requests]


def contenders_for(table, requests, pooling="sum"):
    """embedkit and every peer that has this format and pooling, checked against each other."""
    contenders = {"embedkit": our_calls(table, requests, pooling)}
    if operator := peers.torch_bag(table, pooling):
        contenders["PyTorch"] = peers.calls(operator, requests)
    if table.format in peers.TBE_TYPES and pooling != "max":
        contenders["TBE"] = peers.calls(peers.tbe([table], pooling), requests)
    return peers.agree(contenders)


@cache
def _load_rows():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("floor.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", f"{folder}/floor.so"], check=True)
        function = ctypes.CDLL(f"{folder}/floor.so").load_rows
    function.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return function


def _measure(rows, format, target, floor):
    table = random_table("t", rows, 64, format)
    requests = uniform_requests(rows, [LENGTH] * BAGS, 64 if floor else BATCHES)
    contenders = contenders_for(table, requests)
    rivals = [name for name in contenders if name != "embedkit"]
    contenders["allocating"] = [partial(ek.embedding_bag, table, *request, threads=1) for request in requests]
    distances = (16, 32, 64) if floor else ()
    for ahead in distances:
        load = partial(_load_rows(), table.data.ctypes.data, table.spec.row_bytes)
        contenders[ahead] = [partial(load, ids.ctypes.data, len(ids), ahead) for ids, _ in requests]
    times = race(contenders)
    row = versus(format, times, rivals, target, per=BAGS * LENGTH)
    if floor:
        best = times[fastest(times, distances)]
        fraction = Ratio.of(best, times["embedkit"]).median
        row["Floor"] = duration(statistics.median(best) / (BAGS * LENGTH))
        row["Floor / embedkit"] = f"{fraction:.2f}{' **missed**' if fraction < 1 / 1.1 and format != 'int4' else ''}"
    return row


def in_cache():
    for format in FORMATS:
        yield _measure(4000, format, 2 if format == "int4" else 1.2, floor=False)


def in_dram():
    for format in FORMATS:
        yield _measure(4_000_000, format, 1.6 if format == "int4" else 1.05, floor=True)
