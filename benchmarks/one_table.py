"""One table, in cache and in DRAM, against the fastest peer."""

from functools import partial

import numpy as np

import embedkit as ek

from . import peers
from .timing import ROUND_SECONDS, race, verdict, versus
from .workloads import BATCHES, offsets_of, random_table

FORMATS = ["float32", "float16", "bfloat16", "int8", "int8_compact", "int4"]
BAGS, LENGTH = 2048, 32
IN_DRAM_TARGET = 1  # both sides wait for memory, so level is all that can be asked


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
    contenders, table = {"embedkit": our_calls(table, requests, pooling)}, peers.nearest_format(table)
    if operator := peers.torch_bag(table, pooling):
        contenders["PyTorch"] = peers.calls(operator, requests)
    if table.format in peers.TBE_TYPES and pooling != "max":
        contenders["TBE"] = peers.calls(peers.tbe([table], pooling), requests)
    return peers.agree(contenders)


def _measure(rows, format, target, replay):
    table = random_table("t", rows, 64, format)
    requests = uniform_requests(rows, [LENGTH] * BAGS, BATCHES if replay else 4 * BATCHES)
    contenders = contenders_for(table, requests)
    rivals = [name for name in contenders if name != "embedkit"]
    contenders["allocating"] = [partial(ek.embedding_bag, table, *request, threads=1) for request in requests]
    return versus(format, race(contenders, replay=replay), rivals, target, per=BAGS * LENGTH)


def in_cache():
    for format in FORMATS:
        yield _measure(4000, format, None, ROUND_SECONDS)


def in_dram():
    for format in FORMATS:
        yield _measure(4_000_000, format, IN_DRAM_TARGET, 0)


def errors():
    """Each format's relative L2 error, to read beside its speed."""
    rng = np.random.default_rng(0)
    samples = {f"Gaussian, width {dim}": rng.standard_normal((20_000, dim), np.float32) for dim in (16, 32, 64, 128)}
    samples["Uniform from 0 to 1, width 64"] = rng.random((20_000, 64), np.float32)
    for name, values in samples.items():
        misses = {f: ek.Table("t", values).astype(f).astype("float32").data - values for f in [*FORMATS[1:], "int2"]}
        relative = {format: np.linalg.norm(miss) / np.linalg.norm(values) for format, miss in misses.items()}
        over_int8 = relative["int8_compact"] / relative["int8"]
        yield {
            "Rows": name,
            **{format: f"{error:.2g}" for format, error in relative.items()},
            "int8_compact / int8": f"{over_int8:.2f}×",
            "Target": verdict(over_int8, 1.5 if name == "Gaussian, width 64" else None, at_most=True),
        }
