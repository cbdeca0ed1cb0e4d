"""Start-up, the pipeline, and the memory of the streaming commands."""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from threadpoolctl import threadpool_limits

import embedkit as ek
from embedkit.pipeline import Call, Pipeline, record

from .processes import megabytes, run, write_large_checkpoint
from .timing import Ratio, duration, race, verdict
from .workloads import MULTI_HOT, batches, dlrm_tables, engine_of

REPORT = """
status = dict(line.split(":") for line in open("/proc/self/status"))
print(float(result[0, 0]), status["VmHWM"].split()[0], flush=True)
"""
OURS = """
import sys, embedkit as ek
engine = ek.load(sys.argv[1], mmap=True, verify=False)
result = engine.lookup(ek.Batch.from_lists({name: [[1]] for name in engine.columns}))
"""
THEIRS = """
import sys, torch, torchrec
module = torch.load(sys.argv[1], mmap=True, weights_only=False)
keys = [f"f{i}" for i in range(26)]
result = module(torchrec.KeyedJaggedTensor(keys, torch.ones(26).int(), lengths=torch.ones(26).int())).values()
"""


def _first_result(code, path):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", code + REPORT, path], stdout=subprocess.PIPE,
                          stderr=subprocess.DEVNULL) as process:  # fmt: skip
        value, kilobytes = process.stdout.readline().split()
        return time.perf_counter() - start, int(kilobytes) * 1024, float(value)


def start_up():
    import torch
    import torchrec

    compileall.compile_dir(Path(ek.__file__).parent, quiet=1)  # as pip does, and did for the peer
    tables = dlrm_tables("float32")
    configs = [
        torchrec.EmbeddingBagConfig(name=t.name, num_embeddings=t.rows, embedding_dim=64, feature_names=[f"f{i}"])
        for i, t in enumerate(tables)
    ]
    module = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    weights = {f"embedding_bags.{t.name}.weight": torch.from_numpy(t.data) for t in tables}
    module.load_state_dict(weights, assign=True)
    module.requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        ek.save(engine_of(tables), f"{folder}/ours")
        torch.save(module, f"{folder}/theirs")
        rounds = [(_first_result(OURS, f"{folder}/ours"), _first_result(THEIRS, f"{folder}/theirs")) for _ in range(7)]
    ours, theirs = (np.array(side).T for side in zip(*rounds, strict=True))
    np.testing.assert_allclose(ours[2], theirs[2])
    ratio = Ratio.of(theirs[0], ours[0])
    yield {
        "Workload": "26 float32 tables",
        "TorchRec": f"{duration(statistics.median(theirs[0]))}, {megabytes(theirs[1].max())}",
        "embedkit": f"{duration(statistics.median(ours[0]))}, {megabytes(ours[1].max())}",
        "Ratio (range)": ratio,
        "Target": verdict(ratio.median, 15),
    }


def start_up_in_bfloat16():
    with tempfile.TemporaryDirectory() as folder:
        for format in ("float32", "bfloat16"):
            ek.save(engine_of(dlrm_tables(format)), f"{folder}/{format}")
        rounds = [[_first_result(OURS, f"{folder}/{its}")[0] for its in ("float32", "bfloat16")] for _ in range(11)]
    wide, narrow = zip(*rounds, strict=True)
    ratio = Ratio.of(narrow, wide)
    yield {
        "Workload": "26 bfloat16 tables",
        "embedkit": duration(statistics.median(narrow)),
        "In float32": duration(statistics.median(wide)),
        "Times as long (range)": ratio,
        "Target": verdict(ratio.median, 1.1, at_most=True),
    }


def _frame(batch):
    return pa.table({key: pa.LargeListArray.from_arrays(batch[key].offsets, batch[key].ids) for key in batch.keys})


def pipeline():
    engine = engine_of(tables := dlrm_tables("int8"))
    frames = [_frame(batch) for batch in batches(tables, MULTI_HOT, 2048, 16)]
    steps = Call(engine.lookup, Call(ek.Batch.from_arrow, record))

    def plain(layer):
        return [(engine.lookup(ek.Batch.from_arrow(frame)) @ layer).sum() for frame in frames]

    def piped(layer):
        return [(pooled @ layer).sum() for _, pooled in Pipeline(frames, steps)]

    for outputs in (1, 128, 512):
        layer = np.ones((engine.width, outputs), np.float32)
        with threadpool_limits(1):
            assert plain(layer) == piped(layer)
            times = race({"plain": [partial(plain, layer)], "piped": [partial(piped, layer)]}, rounds=7)
        yield {
            "The caller's work": f"a dense layer of width {outputs}",
            "Plain loop, for each batch": duration(statistics.median(times["plain"]) / len(frames)),
            "Gain (range)": Ratio.of(times["plain"], times["piped"]),
        }


def _command(label, *arguments):
    seconds, peak, _ = run("-m", "embedkit", *arguments)
    return {"Command": label, "Time": duration(seconds), "Private memory": megabytes(peak)}


def streaming():
    with tempfile.TemporaryDirectory() as name:
        folder, rng, rows = Path(name), np.random.default_rng(0), 16_000_000
        write_large_checkpoint(folder / "checkpoint", rows)
        (folder / "c.toml").write_text('features.f0 = { table = "t", pooling = "sum" }')
        options = "--config", folder / "c.toml", "--format", "int8"
        yield _command("`convert` a 4.1 GB table to int8", "convert", folder / "checkpoint", folder / "model", *options)
        for count in (500_000, 5_000_000):
            ids = pa.LargeListArray.from_arrays(np.arange(count + 1) * 10, rng.integers(0, rows, 10 * count))
            pq.write_table(pa.table({"f0": ids}), folder / "in.parquet", row_group_size=count)
            for output in ("out.npy", "out.parquet"):
                label = f"`lookup` {count:,} rows in one row group, to {output[3:]}"
                yield _command(label, "lookup", folder / "model", folder / "in.parquet", folder / output)
