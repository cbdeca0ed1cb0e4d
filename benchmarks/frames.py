"""Lookups that start from a data frame: against a ready `Batch` of the same ids, and against TorchRec."""

import statistics
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import embedkit as ek

from .timing import SHARES, Ratio, duration, race, verdict, versus
from .workloads import BAG_LENGTHS, DLRM_ROWS, KEYS, engine_of, random_table, requests

SIZES = {1: 2048, 64: 64, 2048: 4}  # for each batch size, the frames in a turn


def arrow_table(columns):
    lists = {
        key: pa.ListArray.from_arrays(np.arange(0, ids.size + 1, ids.shape[1], np.int32), ids.reshape(-1))
        for key, ids in columns.items()
        if ids.ndim == 2
    }
    return pa.table(lists or columns)


def record_batch(columns):
    return arrow_table(columns).to_batches()[0]


# The input, its bags, how it is made of a dict of arrays, and the targets at each batch size.
INPUTS = [
    ("Arrow table", "multi-hot", arrow_table, (15, 1.6, 1.15)),
    ("Arrow record batch", "multi-hot", record_batch, (15, 1.6, 1.15)),
    ("Polars", "multi-hot", lambda columns: pl.from_arrow(arrow_table(columns)), (40, 2.5, 1.2)),
    ("Arrow table", "one-hot", arrow_table, (12, 2.5, 1.2)),
    ("A dict of NumPy arrays", "one-hot", dict, (4, 1.5, 1.15)),
    ("pandas", "one-hot", pd.DataFrame, (200, 20, 1.5)),
]


def _tables():
    return [random_table(f"t{i}", min(rows, 250_000), 64, "int8", i) for i, rows in enumerate(DLRM_ROWS)]


def _requests(tables, shape, size):
    """Ready batches, and the same ids as a dict with an array for each key."""
    batches = [
        ek.Batch(KEYS, *its) for its in requests(tables, BAG_LENGTHS[shape], size, SHARES * SIZES[size], np.int64)
    ]
    rows = (size,) if shape == "one-hot" else (size, -1)
    return batches, [{key: batch[key].ids.reshape(rows).copy() for key in KEYS} for batch in batches]


def from_frames():
    engine = engine_of(tables := _tables())
    for name, shape, build, targets in INPUTS:
        for size, target in zip(SIZES, targets, strict=True):
            batches, columns = _requests(tables, shape, size)
            lookup = partial(engine.lookup, out=engine.lookup(batches[0]))
            contenders = {
                "frame": [partial(lookup, build(its)) for its in columns],
                "batch": [partial(lookup, batch) for batch in batches],
            }
            np.testing.assert_array_equal(contenders["frame"][0]().copy(), contenders["batch"][0]())
            times = race(contenders)
            ratio = Ratio.of(times["frame"], times["batch"])
            yield {
                "Input": f"{name}, {shape}, batch {size}",
                "From the frame": duration(statistics.median(times["frame"])),
                "From a `Batch`": duration(statistics.median(times["batch"])),
                "Frame / `Batch` (range)": ratio,
                "Target": verdict(ratio.median, target, at_most=True),
            }


def _arrays_in(table):
    """The ids and offsets of a `KeyedJaggedTensor`, by the quickest way through pyarrow that we know."""
    columns = [column.chunk(0) for column in table.columns]
    if not isinstance(columns[0], pa.ListArray):
        ids = pa.concat_arrays(columns).to_numpy()
        return ids, np.arange(len(ids) + 1)
    joined = pa.concat_arrays(columns)
    return joined.values.to_numpy(), joined.offsets.to_numpy().astype(np.int64)


def frames_beside_torchrec():
    import torch

    from . import peers

    engine, collection = engine_of(tables := _tables()), peers.torchrec_collection(tables)
    for size in SIZES:
        for shape in BAG_LENGTHS:
            frames = [arrow_table(its) for its in _requests(tables, shape, size)[1]]
            out = engine.lookup(frames[0])
            contenders = {
                "embedkit": [partial(engine.lookup, frame, out=out) for frame in frames],
                "TorchRec": [
                    lambda frame=frame: collection(KEYS, *map(torch.from_numpy, _arrays_in(frame))) for frame in frames
                ],
            }
            yield versus(f"Arrow table, {shape}, batch {size}", race(peers.agree(contenders), rounds=7), ["TorchRec"])
