"""A next-item model, trained with embedkit and NumPy alone.

A user's vector is the mean of their latest items' vectors, weighted by how recent each is. An item's score is its dot
product with that. The loss is a softmax over the item that came next and some that are drawn at random.
"""

from typing import NamedTuple

import numpy as np

import embedkit as ek
from embedkit.processors import PositionWeighted, Remap, Truncate
from embedkit.training import Adagrad, Trainer

WIDTH = 32
RECENT = 30
BATCH = 256  # each sample draws one item at random, and every sample is scored against them all
NOTHING = np.iinfo(np.int64).min  # pads a short history


class Settings(NamedTuple):
    """Chosen on MovieLens by the four liked items before each user's held-out one; see `recommend.py --validate`."""

    epochs: int = 25
    rate: float = 0.2
    position_rate: float = 0.05
    dropout: float = 0.5  # the share of a history's items that a step does not see


def examples_of(histories):
    """For each item but a user's first: the items before it, the latest first, and the item."""
    befores = []
    for history in histories:
        padded = np.concatenate([history[1:], np.full(RECENT, NOTHING)])
        befores.append(np.lib.stride_tricks.sliding_window_view(padded, RECENT)[: len(history) - 1])
    return np.concatenate(befores), np.concatenate([history[:-1] for history in histories])


def loss_and_gradient(pooled):
    """`pooled` has the user's vector, the next item's and a random item's, side by side."""
    users, wanted, drawn = np.hsplit(pooled, 3)
    scores = np.hstack([np.einsum("ij,ij->i", users, wanted)[:, None], users @ drawn.T])
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    odds /= odds.sum(axis=1, keepdims=True)
    loss = -np.log(odds[:, 0] + 1e-30).mean()
    miss, others = odds[:, :1] - 1, odds[:, 1:]
    return loss, np.hstack([miss * wanted + others @ drawn, miss * users, others.T @ users])


def train(histories, settings, on_epoch, seed=0):
    """An engine with one feature, "history", and the `Remap` of its table's rows. Each history is latest first."""
    rng, item_ids = np.random.default_rng(seed), np.unique(np.concatenate(histories))
    items, to_rows = ek.Table("items", rng.normal(0, 0.01, (len(item_ids), WIDTH))), Remap(item_ids)
    chain = [Truncate(RECENT), to_rows, PositionWeighted(np.ones(RECENT))]
    history = ek.Feature("history", items, pooling="mean", padding_id=NOTHING, processors=chain)
    engine = ek.Engine(
        [history, *(ek.Feature(name, items, processors=[to_rows]) for name in ("next", "drawn"))], threads=1
    )
    trainer = Trainer(engine, Adagrad(settings.rate), processors=Adagrad(settings.position_rate))
    befores, nexts = examples_of(histories)
    for epoch in range(settings.epochs if len(nexts) else 0):
        losses = []
        for some in np.array_split(rng.permutation(len(nexts)), -(-len(nexts) // BATCH)):
            seen = (rng.random((len(some), RECENT), np.float32) >= settings.dropout) / (1 - settings.dropout)
            columns = {"history": befores[some], "next": nexts[some], "drawn": rng.choice(item_ids, len(some))}
            prepared = engine.prepare(ek.Batch.from_lists(columns, weights={"history": seen}))
            loss, gradient = loss_and_gradient(engine.lookup(prepared))
            trainer.step(prepared, gradient)
            losses.append(loss)
        on_epoch(epoch + 1, np.mean(losses))
    return ek.Engine([history], threads=1), to_rows
