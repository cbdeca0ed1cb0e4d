"""A whole step, forward, backward and update, against FBGEMM and PyTorch."""

from functools import partial

import numpy as np

import embedkit as ek
from embedkit._native.isa import selected as isa

from . import peers
from .timing import SHARES, Ratio, duration, race, verdict, versus
from .workloads import BAG_LENGTHS, DLRM_ROWS, KEYS, MULTI_HOT, engine_of, random_table, requests

RATE = 0.01
TARGETS = {"SGD": (3, 2), "RowwiseAdagrad": (2, 1.6), "Adagrad": (5, 3), "Adam": (8, 8)}  # at each of SIZES
if isa.active != "avx512":
    TARGETS["Adagrad"] = 4, 2.5
SIZES = 128, 2048


def training_tables(format="float32", dim=64):
    return [random_table(f"t{i}", min(rows, 250_000), dim, format, i) for i, rows in enumerate(DLRM_ROWS)]


def gradient_for(tables, size):
    return np.random.default_rng(0).standard_normal((size, sum(table.dim for table in tables)), np.float32)


def steps_of(trainer, arrays, grad):
    """A call for each batch."""
    batches = [ek.Batch(KEYS, *request) for request in arrays]
    out = trainer.engine.lookup(batches[0])

    def step(batch):
        trainer.engine.lookup(batch, out=out)
        trainer.step(batch, grad)

    return [partial(step, batch) for batch in batches]


def _trainer(tables, optimizer, threads=1):
    return ek.training.Trainer(engine_of(tables, threads=threads), getattr(ek.training, optimizer)(RATE))


def training_requests(tables, lengths, size):
    """The peers take seconds for a turn of 16,384 samples, so a turn here has 4,096, which far outgrow the cache."""
    return requests(tables, lengths, size, SHARES * 4096 // size, np.int64)


def training():
    for optimizer, targets in TARGETS.items():
        tables = training_tables()
        peer, peer_step, peer_tables = peers.training_peer(tables, optimizer, RATE)
        trainer = _trainer(tables, optimizer)
        for size, target in zip(SIZES, targets, strict=True):
            arrays, grad = training_requests(tables, MULTI_HOT, size), gradient_for(tables, size)
            ours = steps_of(trainer, arrays, grad)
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
        tables = training_tables(format, dim)
        arrays, grad = training_requests(tables, BAG_LENGTHS[shape], 2048), gradient_for(tables, 2048)
        contenders = {
            threads: steps_of(_trainer(tables, "RowwiseAdagrad", threads), arrays, grad) for threads in (1, 2)
        }
        if format == "float32":
            peer_step = peers.training_tbe(tables, "RowwiseAdagrad", RATE)[0]
            contenders["FBGEMM"] = peers.calls(peer_step, arrays, peers.tensor(grad))
        times = race(contenders, rounds=7)
        gain, lead = Ratio.of(times[1], times[2]), Ratio.of(times["FBGEMM"], times[1]) if "FBGEMM" in times else ""
        targets = {
            cases[0]: f"two threads {verdict(gain.median, 1.6)}",
            cases[1]: lead and f"FBGEMM {verdict(lead.median, 1.3)}",
        }
        yield {
            "Tables": f"{format}, width {dim}, {shape}",
            "One thread": duration(np.median(times[1])),
            "FBGEMM / embedkit": lead,
            "Two threads over one": gain,
            "Target": targets.get((format, dim, shape), ""),
        }
