"""What online training is made of: calls with little work in them, a busy machine, and costs that follow the change."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.training import SGD, RowwiseAdagrad, Trainer, softmax_loss

from .timing import compared, race, time_calls
from .workloads import KEYS, skewed_ids

_row = partial(compared, at_most=True)


def _behind_vocabularies(keys, capacity, dim, **options):
    """A trainer whose vocabularies are full, with the ids from 0 up."""
    features = [
        ek.Feature(key, ek.Table(key, np.zeros((capacity, dim), np.float32)), processors=[Vocabulary(capacity)])
        for key in keys
    ]
    trainer = Trainer(ek.Engine(features, threads=1), SGD(0.01), **options)
    for ids in np.array_split(np.arange(capacity), 100):
        trainer.prepare(dict.fromkeys(keys, ids))
    return trainer


def small_calls():
    rng = np.random.default_rng(0)
    engine = ek.Engine([ek.Feature("item", ek.Table.random("items", 100_000, 64))], threads=1)
    trainer, grad = Trainer(engine, SGD(0.01)), np.ones((1, 64), np.float32)
    batches = [engine.prepare({"item": [id]}) for id in rng.integers(0, 100_000, 8192).tolist()]
    contenders = {
        "measured": [partial(trainer.step, batch, grad) for batch in batches],
        "its lookup": [partial(engine.lookup, batch) for batch in batches],
    }
    yield _row("A step on one prepared sample of one feature", race(contenders), "its lookup", 6)

    trainer, against = _behind_vocabularies(KEYS, 10_000, 64), "the prepared batch's lookup"
    columns = [{key: rng.integers(0, 10_000, 32) for key in KEYS} for _ in range(512)]
    for name, prepare, target in [("Engine", trainer.engine.prepare, 3), ("Trainer", trainer.prepare, 10)]:
        contenders = {
            "measured": [partial(prepare, its) for its in columns],
            against: [partial(trainer.engine.lookup, prepare(its)) for its in columns],
        }
        yield _row(f"`{name}.prepare` of 32 known ids in each of 26 vocabularies", race(contenders), against, target)


def _epoch(threads):
    """A training loop, on made-up clicks."""
    rng = np.random.default_rng(0)
    sizes = {"user": 600, "item": 10_000, "tags": 10_000}
    features = [ek.Feature(name, ek.Table.random(name, rows, 64)) for name, rows in sizes.items()]
    engine = ek.Engine(features, threads=threads)
    trainer, users, items = Trainer(engine, RowwiseAdagrad(0.1)), engine.select("user"), engine.select("item", "tags")
    clicks = users.prepare({"user": rng.integers(0, 600, 25_600)})
    films = items.prepare({"item": skewed_ids(rng, 10_000, 25_600), "tags": skewed_ids(rng, 10_000, (25_600, 6))})

    def epoch():
        for start in range(0, clicks.size, 256):
            who, what = clicks.take(slice(start, start + 256)), films.take(slice(start, start + 256))
            _, to_users, to_items = softmax_loss(
                users.lookup(who), sum(np.hsplit(items.lookup(what), 2)), threads=threads
            )
            trainer.accumulate(who, to_users)
            trainer.step(what, np.hstack([to_items, to_items]))

    return epoch


def busy_machine():
    contenders = {"measured": [_epoch(None)], "`threads=1`": [_epoch(1)]}
    yield _row("A training loop with default threads, on an idle machine", race(contenders), "`threads=1`", None)
    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            times = race(contenders)
        finally:
            rival.kill()
    yield _row("The same, while another process keeps one of two cores busy", times, "`threads=1`", 1.2)


def _costs_at(capacity, folder):
    trainer = _behind_vocabularies(["id"], capacity, 8, track_changes=True)
    fresh, grad = itertools.count(capacity, 256), np.ones((256, 8), np.float32)

    def admit():
        return trainer.prepare({"id": next(fresh) + np.arange(256)})

    # A search for the oldest rows lasts a quarter of the table, so each round covers at least one start of it.
    calls = max(2000, capacity // 4 // 256 + 100)
    longest = [max(_cpu_seconds(admit) for _ in range(calls)) for _ in range(3)]
    saves = []
    for _ in range(21):
        since = trainer.engine.version
        trainer.step(admit(), grad)
        saves.append(time_calls([partial(trainer.save_delta, folder / "delta", since)]))
    return longest, saves, [time_calls([partial(trainer.expire, -1)]) for _ in range(21)]


def _cpu_seconds(call):
    """The longest of many calls would otherwise be the one during which the system ran another process."""
    start = time.thread_time()
    call()
    return time.thread_time() - start


def costs_of_a_change():
    names = "The longest `Trainer.prepare` of 256 new ids", "`save_delta` of 256 rows", "An `expire` that frees nothing"
    with tempfile.TemporaryDirectory() as folder:
        small, large = (_costs_at(capacity, Path(folder)) for capacity in (100_000, 10_000_000))
    for name, of_small, of_large in zip(names, small, large, strict=True):
        times = {"measured": of_large, "100,000 rows": of_small}
        yield _row(f"{name}, in a full vocabulary of 10M", times, "100,000 rows", 3)
