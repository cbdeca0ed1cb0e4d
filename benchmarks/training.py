"""A whole step, forward, backward and update, against FBGEMM and PyTorch."""

from functools import partial

import numpy as np

import embedkit as ek

from . import peers
from .timing import SHARES, Ratio, duration, race, verdict, versus
from .workloads import BAG_LENGTHS, DLRM_ROWS, KEYS, MULTI_HOT, engine_of, random_table, requests

RATE = 0.01
TARGETS = {"SGD": (3, 2), "RowwiseAdagrad": (2, 1.5), "Adagrad": (5, 3), "Adam": (8, 8)}  # at each of SIZES
SIZES = 128, 2048


def _tables(format="float32", dim=64):
    return [random_table(f"t{i}", min(rows, 250_000), dim, format, i) for i, rows in enumerate(DLRM_ROWS)]


def _steps(tables, optimizer, arrays, threads=1, trainer=None):
    """A call for each batch, and the gradient that they use."""
    trainer = trainer or _trainer(tables, optimizer, threads)
    batches = [ek.Batch(KEYS, *request) for request in arrays]
    out = trainer.engine.lookup(batches[0])
    grad = out.copy()
    grad[:] = np.random.default_rng(0).standard_normal(out.shape, np.float32)

    def step(batch):
        trainer.engine.lookup(batch, out=out)
        trainer.step(batch, grad)

    return [partial(step, batch) for batch in batches], grad


def _trainer(tables, optimizer, threads=1):
    return ek.training.Trainer(engine_of(tables, threads=threads), getattr(ek.training, optimizer)(RATE))


def _requests(tables, lengths, size):
    """The peers take seconds for a turn of 16,384 samples, so a turn here has 4,096, which far outgrow the cache."""
    return requests(tables, lengths, size, SHARES * 4096 // size, np.int64)


def training():
    for optimizer, targets in TARGETS.items():
        tables = _tables()
        peer, peer_step, peer_tables = peers.training_peer(tables, optimizer, RATE)
        trainer = _trainer(tables, optimizer)
        for size, target in zip(SIZES, targets, strict=True):
            arrays = _requests(tables, MULTI_HOT, size)
            ours, grad = _steps(tables, optimizer, arrays, trainer=trainer)
            contenders = {"embedkit": ours, peer: peers.calls(peer_step, arrays, peers.tensor(grad))}
            if not trainer.steps:
                for calls in contenders.values():
                    calls[0]()
                # Where a gradient nearly cancels, Adam and Adagrad magnify its rounding, so a few values may differ.
                assert np.isclose(tables[1].data, peer_tables[1].detach(), atol=1e-5).mean() > 0.9999
            yield versus(f"{optimizer}, batch {size}", race(contenders, rounds=5), [peer], target)


def training_shapes():
    """Other formats, widths and bags, and a second thread, with rowwise Adagrad at batch 2048."""
    cases = [("float32", 64, "multi-hot"), ("float32", 64, "one-hot"), ("float32", 20, "multi-hot")]
    for format, dim, shape in [*cases, ("bfloat16", 64, "multi-hot"), ("float16", 64, "multi-hot")]:
        tables = _tables(format, dim)
        arrays = _requests(tables, BAG_LENGTHS[shape], 2048)
        contenders = {threads: _steps(tables, "RowwiseAdagrad", arrays, threads)[0] for threads in (1, 2)}
        if format == "float32":
            grad = peers.tensor(_steps(tables, "SGD", arrays)[1])
            contenders["FBGEMM"] = peers.calls(peers.training_tbe(tables, "RowwiseAdagrad", RATE)[0], arrays, grad)
        times = race(contenders, rounds=7)
        gain = Ratio.of(times[1], times[2])
        yield {
            "Tables": f"{format}, width {dim}, {shape}",
            "One thread": duration(np.median(times[1])),
            "FBGEMM / embedkit": Ratio.of(times["FBGEMM"], times[1]) if "FBGEMM" in times else "",
            "Two threads over one": gain,
            "Target": verdict(gain.median, 1.6 if (format, dim, shape) == cases[0] else None),
        }
