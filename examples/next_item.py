"""A next-item model, trained with embedkit and NumPy alone.

A user's vector is the mean of their latest items' vectors, weighted by how recent each is. An item's score is its dot
product with that. The loss is a softmax over the batch's next items and some that are drawn at random.
"""

from typing import NamedTuple

import numpy as np

import embedkit as ek
from embedkit.processors import PositionWeighted, Remap, Truncate
from embedkit.training import Adagrad, Trainer, softmax_loss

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


def loss_and_gradient(pooled, rows, log_chances):
    """`pooled` has the user's vector, the next item's and a random item's, side by side."""
    users, wanted, drawn = np.hsplit(pooled, 3)
    loss, to_users, to_items = softmax_loss(users, np.vstack([wanted, drawn]), ids=rows, log_q=log_chances, threads=1)
    return loss / len(users), np.hstack([to_users, *np.vsplit(to_items, 2)])


def train(histories, settings, on_epoch, seed=0):
    """An engine with the features "history" and "item". Each history is latest first."""
    rng = np.random.default_rng(seed)
    item_ids = np.unique(np.concatenate(histories))
    items, to_rows = ek.Table.random("items", len(item_ids), WIDTH, seed=seed), Remap(item_ids)
    chain = [Truncate(RECENT), to_rows, PositionWeighted(np.ones(RECENT))]
    history = ek.Feature("history", items, pooling="mean", padding_id=NOTHING, processors=chain)
    engine = ek.Engine(
        [history, *(ek.Feature(name, items, processors=[to_rows]) for name in ("item", "drawn"))], threads=1
    )
    trainer = Trainer(engine, Adagrad(settings.rate), processors=Adagrad(settings.position_rate))
    befores, nexts = examples_of(histories)
    if not len(nexts):
        return engine.select("history", "item")
    # An item is a negative when it is another sample's next item, or when it is drawn.
    chance = np.bincount(np.searchsorted(item_ids, nexts), minlength=len(item_ids)) / len(nexts) + 1 / len(item_ids)
    for epoch in range(settings.epochs):
        seen = (rng.random(befores.shape, np.float32) >= settings.dropout) / np.float32(1 - settings.dropout)
        drawn = rng.choice(item_ids, len(nexts))
        samples = ek.Batch.from_lists({"history": befores, "item": nexts, "drawn": drawn}, weights={"history": seen})
        losses = []
        for some in np.array_split(rng.permutation(len(nexts)), -(-len(nexts) // BATCH)):
            prepared = engine.prepare(samples.take(some))
            rows = np.concatenate([prepared["item"].ids, prepared["drawn"].ids])
            loss, gradient = loss_and_gradient(engine.lookup(prepared), rows, np.log(chance[rows]))
            trainer.step(prepared, gradient)
            losses.append(loss)
        on_epoch(epoch + 1, np.mean(losses))
    return engine.select("history", "item")
