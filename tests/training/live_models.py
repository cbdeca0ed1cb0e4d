"""Small live models, and a way to see all of one, for the tests of commits."""

import numpy as np
from example_plugins import Counting

import embedkit as ek
from embedkit.processors import PositionWeighted, Remap, Vocabulary
from embedkit.training import Adagrad, Trainer
from embedkit.training.run_arrays import all_arrays
from embedkit.training.trainer import run_of

EVERYONE = {"user": ["ann", "bob", "cy", "dee", "eve"], "item": [1, 2, 3, 4, 5], "tag": ["x", "y", "z", "w", "v"]}


def live_trainer(**options):
    """A growing vocabulary in front of two tables, a full one, a Remap, an observer and a learner."""
    users, items = Vocabulary(), Vocabulary(2)
    features = [
        ek.Feature("user", ek.Table.random("users", 0, 4), processors=[users]),
        ek.Feature("bias", ek.Table.random("biases", 0, 1), key="user", processors=[users]),
        ek.Feature("item", ek.Table.random("items", 2, 4), processors=[Counting(), items, PositionWeighted([1])]),
        ek.Feature("tag", ek.Table.random("tags", 2, 4), processors=[Remap(["x", "y"])]),
    ]
    trainer = Trainer(ek.Engine(features), Adagrad(0.5), processors=Adagrad(0.5), **{"track_changes": True} | options)
    learn(trainer, {"user": ["ann", "bob"], "item": [1, 2], "tag": ["x", "y"]})
    return trainer


def learn(trainer, request, **options):
    prepared = trainer.prepare(request, **options)
    trainer.step(prepared, np.ones((prepared.size, trainer.engine.width)))
    return prepared


def answers(engine):
    return engine.lookup(EVERYONE).tobytes()


def contents(trainer):
    """All that a commit can change, apart from the random name of the version's branch."""
    arrays = {name: (array.shape, array.tobytes()) for name, array in all_arrays(run_of(trainer)).items()}
    tracker = run_of(trainer).model.tracker
    stamps = {name: np.trim_zeros(its, "b").tolist() for name, its in (tracker.stamps if tracker else {}).items()}
    stamps = {name: its for name, its in stamps.items() if its and not name.startswith("processors.")}
    return arrays, stamps, answers(trainer.engine), trainer.engine.version.partition("-")[2]
