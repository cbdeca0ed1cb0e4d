"""Looks for cliffs. Each cell is the fastest peer's time over embedkit's."""

import os
import runpy
from functools import partial
from pathlib import Path

import numpy as np
import torch

import embedkit as ek

from . import peers
from .one_table import FORMATS, contenders_for, uniform_requests
from .timing import Ratio, fastest, race, versus
from .workloads import BATCHES, DLRM_ROWS, MULTI_HOT, batches, engine_of, lookups, offsets_of, random_table, skewed_ids

WIDTHS = [8, 16, 20, 24, 32, 48, 64, 100, 128, 200, 256, 512]
IDS = 32768


def _ratio(table, requests, pooling="sum", replay=0):
    contenders = contenders_for(table, requests, pooling)
    if len(contenders) == 1:
        return None
    times = race(contenders, rounds=7, replay=replay)
    return Ratio.of(times[fastest(times, times.keys() - {"embedkit"})], times["embedkit"]).median


def _cell(ratio):
    return "no peer" if ratio is None else f"{ratio:.2f}" if ratio >= 1 else f"**{ratio:.2f}**"


def _widths(rows_of, count, replay):
    for dim in WIDTHS:
        ratios = {}
        for format in FORMATS if dim >= 16 else [format for format in FORMATS if format != "int8_compact"]:
            rows = rows_of(ek.TableSpec("t", 1, dim, format).row_bytes)
            requests = uniform_requests(rows, [32] * (IDS // 32), count)
            ratios[format] = _ratio(random_table("t", rows, dim, format), requests, replay=replay)
        yield {"Width": dim} | {format: _cell(ratios[format]) if format in ratios else "" for format in FORMATS}


def widths_in_cache():
    return _widths(lambda row_bytes: 4000, BATCHES // 2, 0.01)


def widths_in_dram():
    return _widths(lambda row_bytes: 2**29 // row_bytes, 2 * BATCHES, 0)


def _movielens_requests(rows):
    ratings = runpy.run_path(str(Path(__file__).parents[1] / "examples/ratings.py"))["read_ratings"](
        os.environ["RATINGS"]
    )
    ratings = np.sort(ratings, order=["user", "time"])
    items = np.unique(ratings["item"], return_inverse=True)[1]
    offsets = offsets_of(np.unique(ratings["user"], return_counts=True)[1]).astype(np.int32)
    places = [np.random.default_rng(seed).permutation(rows).astype(np.int32) for seed in range(BATCHES)]
    return [(place[items % rows], offsets) for place in places]


def bags():
    rng, rows = np.random.default_rng(0), 100_000
    usual = uniform_requests(rows, [32] * (IDS // 32))
    cases = {
        f"bags of {n}": (uniform_requests(rows, [n] * min(IDS // n, 8192)), "sum") for n in (1, 2, 5, 20, 100, 1000)
    }
    cases["ragged, 0 to about 100"] = uniform_requests(rows, rng.geometric(1 / 16, 2048) - 1), "sum"
    cases["skewed ids"] = [(skewed_ids(rng, rows, IDS).astype(np.int32), offsets) for _, offsets in usual], "sum"
    cases["int64 ids"] = uniform_requests(rows, [32] * (IDS // 32), dtype=np.int64), "sum"
    cases["weighted"] = [(*request, rng.random(IDS, np.float32)) for request in usual], "sum"
    cases |= {pooling: (usual, pooling) for pooling in ("mean", "max")}
    if os.environ.get("RATINGS"):
        cases["MovieLens histories"] = _movielens_requests(rows), "sum"
    tables = [random_table("t", rows, 64, format) for format in FORMATS]
    for name, case in cases.items():
        yield {"Bags": name} | {table.format: _cell(_ratio(table, *case)) for table in tables}


def other_shapes():
    widths = [8, 16, 24, 32, 48, 64, 104, 128, 200]
    formats = ["int8", "float16", "int4"]
    tables = [random_table(f"t{i}", rows, widths[i % 9], formats[i // 2 % 3]) for i, rows in enumerate(DLRM_ROWS)]
    some = batches(tables, MULTI_HOT, 512)
    contenders = {
        "embedkit": lookups(engine_of(tables), some),
        "TBE": peers.calls(peers.tbe(tables), [(batch.ids, batch.offsets) for batch in some]),
    }
    yield versus("26 tables of mixed widths and formats, batch 512", race(peers.agree(contenders)), ["TBE"])

    table_offsets = np.arange(27, dtype=np.int32) * 10_000
    for tasks, format, length in [(1, "float32", 1), (4, "float32", 8), (4, "float16", 8), (4, "bfloat16", 8)]:
        weights = random_table("t", tasks, 260_000, format).data[..., None]
        arrays = uniform_requests(10_000, [length] * 26 * 512)
        out = ek.unary_embedding_bag(weights, table_offsets, *arrays[0])
        shared = peers.tensor(weights), peers.tensor(table_offsets)
        contenders = {
            "embedkit": [
                partial(ek.unary_embedding_bag, weights, table_offsets, *r, out=out, threads=1) for r in arrays
            ],
            "FBGEMM": peers.calls(torch.ops.fbgemm.batched_unary_embeddings, [r[::-1] for r in arrays], *shared),
        }
        label = f"unary, 26 tables, {tasks} × {format}, 512 bags of {length}"
        yield versus(label, race(peers.agree(contenders)), ["FBGEMM"])
