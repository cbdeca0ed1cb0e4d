"""How the work around a lookup grows from 1,000 features to 10,000, each with its own table and processors."""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import torchrec
from safetensors.numpy import save_file

import embedkit as ek

from .timing import duration

COUNTS = (1000, 10_000)
ROUNDS = 3
ROWS = np.ones((10, 16), np.float32)


def _build(names):
    def chain():
        return [ek.processors.Truncate(4), ek.processors.PositionWeighted(np.ones(4))]

    return ek.Engine([ek.Feature(name, ek.Table(name, ROWS), processors=chain()) for name in names])


def _word_error(engine, batch, kind):
    try:
        engine.lookup(batch)
    except kind as error:
        return str(error)
    raise AssertionError("the lookup should have failed")


def _tasks(count, folder):
    names = [f"feature_{i}" for i in range(count)]
    engine, bags = _build(names), {name: [[1, 2]] for name in names}
    batch, frame = ek.Batch.from_lists(bags), pa.table(bags)
    model, checkpoint = folder / "model", folder / "checkpoint"
    ek.save(engine, model)
    save_file({f"sparse.embedding_bags.{name}.weight": ROWS for name in names}, checkpoint)
    config = {"features": {name: {"table": name, "pooling": "sum"} for name in names}}
    tables = [torchrec.EmbeddingBagConfig(*ROWS.shape, name=name, feature_names=[name]) for name in names]
    module = torchrec.EmbeddingBagCollection(tables, device=torch.device("cpu"))
    bad_id = ek.Batch.from_lists(bags | {names[-1]: [[len(ROWS)]]})
    missing_key = ek.Batch.from_lists({name: bags[name] for name in names[:-1]})
    return {
        "Build an engine": partial(_build, names),
        "`Batch.from_arrow`": partial(ek.Batch.from_arrow, frame),
        "`batch[key]` for every key": lambda: [batch[name] for name in names],
        "`from_checkpoint`": partial(ek.interop.from_checkpoint, checkpoint, config),
        "`from_torch`": partial(ek.interop.from_torch, module),
        "`save`": partial(ek.save, engine, folder / "saved"),
        "`load`": partial(ek.load, model),
        "The error for a bad id": partial(_word_error, engine, bad_id, IndexError),
        "The error for a missing key": partial(_word_error, engine, missing_key, ValueError),
    }


def _seconds(task):
    """Not `race`, which turns the garbage collector off: its work is part of building many objects."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        task()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def features():
    with tempfile.TemporaryDirectory() as folder:
        few, many = ({name: _seconds(task) for name, task in _tasks(count, Path(folder)).items()} for count in COUNTS)
    for name in few:
        yield {
            "Task": name,
            f"{COUNTS[0]:,} features": duration(few[name]),
            f"{COUNTS[1]:,} features": duration(many[name]),
            "Growth": f"{many[name] / few[name]:.1f}×",
        }
