"""The parts of a training loop: the softmax loss against NumPy, and a step on one large table with two threads."""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import embedkit as ek
from embedkit.training.losses import softmax_loss

from .timing import ROUND_SECONDS, SHARES, Ratio, duration, race, verdict, versus
from .workloads import M, batches, engine_of, random_table

LOSS_SHAPES = {(256, 256, 64): 1.7, (1024, 1024, 64): 1.7, (500, 500, 20): None, (128, 8192, 128): None}


def _numpy_loss(queries, items, ids, log_q):
    """The same in float32, working in place wherever NumPy can."""
    own = np.arange(len(queries))
    logits = queries @ items.T
    logits -= log_q
    positives = logits[own, own]
    np.copyto(logits, -np.inf, where=ids[: len(queries), None] == ids)
    logits[own, own] = positives
    largest = logits.max(axis=1, keepdims=True)
    logits -= largest
    slopes = np.exp(logits, out=logits)
    totals = slopes.sum(axis=1, keepdims=True)
    slopes *= 1 / totals
    slopes[own, own] -= 1
    return float((np.log(totals) + largest).sum() - positives.sum()), slopes @ items, slopes.T @ queries


def loss():
    """One thread, with ids and log_q. The vectors are in cache, as they are right after a lookup."""
    rng = np.random.default_rng(0)
    for (query_count, item_count, dim), target in LOSS_SHAPES.items():
        queries, items = (rng.standard_normal((count, dim), np.float32) / 3 for count in (query_count, item_count))
        ids, log_q = rng.integers(0, 4 * item_count, item_count), rng.normal(-8, 1, item_count).astype(np.float32)
        ours = partial(softmax_loss, queries, items, ids=ids, log_q=log_q, threads=1)
        theirs = partial(_numpy_loss, queries, items, ids, log_q)
        for result, expected in zip(ours(), theirs(), strict=True):
            np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
        with threadpool_limits(1):
            times = race({"embedkit": [ours], "NumPy": [theirs]}, replay=ROUND_SECONDS)
        yield versus(f"{query_count} × {item_count}, width {dim}", times, ["NumPy"], target)


def one_table_step():
    """Rowwise Adagrad on a million rows of width 64: the backward pass and the update, without the lookup."""
    table = random_table("t", M, 64, "float32")
    for size, length, target in [(2048, 20, 1.5), (2048, 100, 1.5), (16_384, 1, 1.5), (2048, 1, None)]:
        some_batches = batches([table], [length], size, SHARES * 8)
        grad = np.random.default_rng(0).standard_normal((size, table.dim), np.float32)
        contenders = {}
        for threads in (1, 2):
            trainer = ek.training.Trainer(engine_of([table], threads=threads), ek.training.RowwiseAdagrad(0.01))
            contenders[threads] = [partial(trainer.step, batch, grad) for batch in some_batches]
        times = race(contenders)
        gain = Ratio.of(times[1], times[2])
        yield {
            "Workload": f"Batch {size}, bags of {length}",
            "One thread": duration(np.median(times[1])),
            "Two threads": duration(np.median(times[2])),
            "Two threads over one": gain,
            "Target": verdict(gain.median, target),
        }


def take():
    """256 samples of an id and ten tags each: picked from a prepared catalogue, against prepared again from lists."""
    rng, count, words = np.random.default_rng(0), 100_000, [f"tag {i}" for i in range(10_000)]
    ids = rng.choice(2**40, count, replace=False).tolist()
    tags = [[words[word] for word in bag] for bag in rng.integers(len(words), size=(count, 10)).tolist()]
    features = [
        ek.Feature(name, ek.Table.random(name, len(known), 64), processors=[ek.processors.Remap(known)])
        for name, known in {"item": ids, "tags": words}.items()
    ]
    engine = ek.Engine(features, threads=1)
    catalogue, picks = engine.prepare({"item": ids, "tags": tags}), rng.integers(count, size=(SHARES * 100, 256))
    lists = [{"item": [ids[i] for i in chosen], "tags": [tags[i] for i in chosen]} for chosen in picks]
    np.testing.assert_array_equal(catalogue.take(picks[0]).ids, engine.prepare(lists[0]).ids)
    contenders = {
        "embedkit": [partial(catalogue.take, chosen) for chosen in picks],
        "`prepare` on lists": [partial(engine.prepare, columns) for columns in lists],
    }
    yield versus("`take` of 256 prepared samples with ten tags each", race(contenders), ["`prepare` on lists"], 10)
