"""Models that live: admitting ids, tracking changes, and deltas."""

import statistics
import tempfile
import threading
import time
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

import embedkit as ek
from embedkit.processors import Remap, Vocabulary
from embedkit.training import RowwiseAdagrad, Trainer

from .timing import SHARES, duration, race, time_calls, versus
from .training import gradient_for, steps_of, training_requests, training_tables
from .workloads import MULTI_HOT, M, engine_of, lookups

IDS_PER_CALL, CALLS_PER_EVICTION = 65_536, 50


def _scattered(numbers):
    """Distinct numbers as distinct ids that are spread over 62 bits."""
    return (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) % np.uint64(2**62)).astype(np.int64)


def _full_trainer(capacity, dim, raw=_scattered):
    ids = Vocabulary(capacity)
    feature = ek.Feature("k", ek.Table.random("t", capacity, dim), processors=[ids])
    trainer = Trainer(ek.Engine([feature], threads=1), RowwiseAdagrad(0.1))
    trainer.prepare({"k": raw(np.arange(capacity))}, now=-1)
    return trainer


def _admitting(label, capacity, size, new_share, target=None):
    """Each call has ids that were never seen, and others drawn evenly from the most recent half of the capacity."""
    rng, new, trainer, clock = np.random.default_rng(0), int(size * new_share), _full_trainer(capacity, 16), count()
    torch.set_num_threads(1)
    peer = MCHManagedCollisionModule(
        capacity, torch.device("cpu"), LRU_EvictionPolicy(), CALLS_PER_EVICTION, input_hash_size=2**62
    )
    lengths, times = torch.ones(size, dtype=torch.int64), {"embedkit": [], "TorchRec": []}

    def ours(ids):
        trainer.prepare({"k": ids}, now=next(clock))

    def theirs(ids):
        peer({"k": JaggedTensor(torch.from_numpy(ids), lengths=lengths)})
        peer.evict()

    for part in np.array_split(np.resize(np.arange(capacity), (size * CALLS_PER_EVICTION,)), CALLS_PER_EVICTION):
        theirs(_scattered(part))
    seen = capacity
    for round_number in range(5):  # a turn is one whole cycle of the peer's, with its one eviction
        calls = []
        for _ in range(CALLS_PER_EVICTION):
            numbers = np.concatenate([seen + np.arange(new), seen - 1 - rng.integers(capacity // 2, size=size - new)])
            calls.append(_scattered(rng.permutation(numbers)))
            seen += new
        for name, run in [("embedkit", ours), ("TorchRec", theirs)][:: -1 if round_number % 2 else 1]:
            times[name].append(time_calls([partial(run, ids) for ids in calls]))
    return versus(label, times, ["TorchRec"], target, per=size)


def _against_remap(label, raw, size, target):
    rng, trainer = np.random.default_rng(0), _full_trainer(M, 16, raw)
    (feature,) = trainer.engine.features
    frozen = ek.Engine(
        [ek.Feature("k", feature.table, processors=[Remap(feature.processors[0].ids_of(np.arange(M)))])], threads=1
    )
    some = [
        ek.Batch.from_lists({"k": raw(rng.integers(M, size=size))})
        for _ in range(SHARES * (2**18 // size if size > 1 else 2**14))
    ]
    assert (frozen.lookup(some[0]) == trainer.engine.lookup(some[0])).all()
    times = race({"embedkit": lookups(trainer.engine, some), "`Remap`": lookups(frozen, some)})
    return versus(label, times, ["`Remap`"], target, per=size)


def _tracking(size):
    tables = training_tables()
    arrays, grad = training_requests(tables, MULTI_HOT, size), gradient_for(tables, size)
    trainers = {"embedkit": True, "untracked": False}
    contenders = {
        name: steps_of(Trainer(engine_of(training_tables()), RowwiseAdagrad(0.01), track_changes=tracked), arrays, grad)
        for name, tracked in trainers.items()
    }
    return versus(
        f"A step with `track_changes`, 26 tables, batch {size}", race(contenders, rounds=15), ["untracked"], 0.95
    )


def live():
    yield _admitting("`Trainer.prepare`, for each id: 65,536 a call, a quarter new", M, IDS_PER_CALL, 0.25, 2.5)
    yield _admitting("The same with 1,024 a call, a fiftieth new, in 20,000 rows", 20_000, 1024, 0.02)
    yield _against_remap("A lookup through a `Vocabulary` of 1M integers, for each id", _scattered, 4096, 0.9)
    yield _against_remap("The same at batch 1", _scattered, 1, 0.9)
    yield _against_remap("The same with text", lambda numbers: [f"id {n}" for n in numbers.tolist()], 4096, 0.9)
    for size in (128, 2048):
        yield _tracking(size)


def _longest_wait(served, apply):
    """The longest that a lookup of one id takes on another thread while `apply` runs."""
    batch, done, waits = ek.Batch(["k"], [0], [0, 1]), threading.Event(), [0]

    def look_up():
        while not done.is_set():
            start = time.perf_counter()
            served.lookup(batch)
            waits.append(time.perf_counter() - start)
            time.sleep(5e-5)  # a thread that never sleeps would make `apply` wait for the GIL

    (thread := threading.Thread(target=look_up)).start()
    time.sleep(0.005)
    apply()
    done.set()
    thread.join()
    return max(waits)


def _refresh(folder, label, share, mmap, target):
    rng, rows = np.random.default_rng(0), 2 * M
    trainer = Trainer(
        ek.Engine([ek.Feature("k", ek.Table.random("t", rows, 64))], threads=1), RowwiseAdagrad(0.1), track_changes=True
    )
    ek.save(trainer.engine.astype("int8"), folder / "base")
    served, times, waits = ek.load(folder / "base", mmap=mmap, threads=1), {"embedkit": [], "export": []}, []

    def train():
        changed = rng.choice(rows, int(rows * share), replace=False)
        trainer.step({"k": changed}, rng.standard_normal((len(changed), 64), np.float32))

    def save_delta():
        trainer.save_delta(folder / "delta", served.version, format="int8")

    def export():
        ek.save(trainer.engine.astype("int8"), folder / "whole")
        ek.load(folder / "whole", mmap=False)

    for _ in range(7):
        if mmap:  # the worst case, in which each changed page has yet to be copied
            ek.save(served, folder / "base")
            served = ek.load(folder / "base", mmap=True, threads=1)
        train()
        times["embedkit"].append(time_calls([lambda: (save_delta(), served.apply(folder / "delta"))]))  # noqa: B023
        times["export"].append(time_calls([export]))
        train()
        save_delta()
        waits.append(_longest_wait(served, partial(served.apply, folder / "delta")))
    return versus(label, times, ["export"], target) | {"Longest wait of a lookup": duration(statistics.median(waits))}


def deltas():
    with tempfile.TemporaryDirectory() as name:
        yield _refresh(Path(name), "1% of the rows, in private memory", 0.01, False, 20)
        yield _refresh(Path(name), "1% of the rows, the first delta on a mapped file", 0.01, True, None)
        yield _refresh(Path(name), "10% of the rows, in private memory", 0.1, False, None)
