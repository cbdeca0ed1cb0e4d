"""Trains a random model for a few steps, beside a float64 reference that uses no code of embedkit's."""

import pickle

import numpy as np
import reference
from example_plugins import Momentum
from random_models import Step, chance, draw_model, pick, process, slots_of
from random_requests import draw_bags, draw_shared_keys, hand_over

import embedkit as ek
from embedkit.processors import PositionWeighted
from embedkit.training import SGD, Adagrad, Adam, RowwiseAdagrad, Trainer

# A large eps, or the rounding of a gradient near zero would decide a whole step.
OPTIMIZERS = [
    lambda decay: SGD(0.01, weight_decay=decay),
    lambda decay: Adagrad(0.1, eps=0.1, weight_decay=decay),
    lambda decay: RowwiseAdagrad(0.1, eps=0.1, weight_decay=decay),
    lambda decay: Adam(0.1, eps=0.1, weight_decay=decay),
    lambda decay: Momentum(0.01),
]


def draw_optimizer(rng):
    return pick(rng, OPTIMIZERS)(pick(rng, [0, 0.5]))


class Trained:
    """A table or a parameter in float64, with its optimizer's state and the gradient so far."""

    def __init__(self, array, optimizer):
        self.array, self.optimizer = array, optimizer
        self.state = [
            np.zeros(array.shape),
            np.ones(len(array)) if type(optimizer) is Momentum else np.zeros(array.shape),
        ]
        self.start_step()

    def start_step(self):
        """Each step starts from the engine's own values, so that a maximum is won by the same id on both sides."""
        self.values, self.grad, self.touched = (
            self.array.astype(float),
            np.zeros(self.array.shape),
            np.zeros(len(self.array), bool),
        )

    def check_step(self, step):
        if type(self.optimizer) is Momentum:
            rows, (velocity, visits) = self.touched, self.state
            visits[rows] += 1
            velocity[rows] = self.optimizer.decay * velocity[rows] + self.grad[rows]
            self.values[rows] -= self.optimizer.lr / step * velocity[rows] / visits[rows, None]
        elif self.optimizer is not None:
            reference.optimize(self.optimizer, self.values, self.state, self.grad, self.touched, step)
        np.testing.assert_allclose(
            self.array, self.values, atol=2e-5 * (1 + np.abs(self.values).max()) + 2e-7 * np.abs(self.grad).max()
        )
        self.start_step()


def with_learners(rng, model):
    """End some chains with a processor that learns. Returns those processors by feature."""
    learners = {}
    for index, feature in enumerate(model.features):
        steps = [step for step in model.chains[feature.name] if not isinstance(step.processor, PositionWeighted)]
        if chance(rng, 0.4):
            learners[feature.name] = PositionWeighted(rng.random(150) + 0.5)
        options = {name: getattr(feature, name) for name in ("pooling", "key", "padding_id", "length", "pad")}
        chain = [step.processor for step in steps] + ([learners[feature.name]] if feature.name in learners else [])
        model.features[index] = ek.Feature(feature.name, feature.table, processors=chain, **options)
        model.chains[feature.name] = steps
    return learners


def add_gradient(feature, steps, table, learner, bags, weights, grad):
    """To the reference's table, and to its learner if the feature has one."""
    # A weight carries its id's position from the end of the chain on, past the bad ids that are then left out.
    numbered = Step(None, lambda bag: [(id, (weight, place)) for place, (id, weight) in enumerate(bag)])
    pooled = [process(feature, [*steps, numbered], bags, weights, sample)[0] for sample in range(len(grad))]
    pooled = [slot for bag in pooled for slot in slots_of(feature, bag)] if feature.length else pooled
    ids = np.array([id for bag in pooled for id, _ in bag], int)
    given, places = np.array([weight for bag in pooled for _, weight in bag]).reshape(-1, 2).T
    scales = given if learner is None else given * learner.values[places.astype(int), 0]
    offsets, grad = reference.offsets_of(list(map(len, pooled))), grad.reshape(len(pooled), feature.table.dim)
    dense, touched, weight_grads = reference.backward(
        feature.table, ids, offsets, grad, feature.pooling or "sum", scales
    )
    table.grad += dense
    table.touched |= touched
    if learner is not None:
        np.add.at(learner.grad[:, 0], places.astype(int), weight_grads * given)
        learner.touched[:] = True


def check_training(seed):
    rng = np.random.default_rng(seed)
    model = draw_model(rng)
    learns = bool(with_learners(rng, model))
    engine = ek.Engine(model.features, bad_ids=model.bad_ids, threads=pick(rng, [None, 1, 3])).astype("float32")
    optimizers = {name: draw_optimizer(rng) for name in engine.tables if chance(rng, 0.9)}
    fixed = {name: rng.integers(table.rows, size=2) for name, table in engine.tables.items() if chance(rng, 0.2)}
    trainer = Trainer(engine, optimizers, processors=draw_optimizer(rng) if learns else None, fixed_rows=fixed)
    tables = {name: Trained(table.data, optimizers.get(name)) for name, table in engine.tables.items()}
    learners = {
        feature.name: Trained(feature.processors[-1].parameters()["weights"][:, None], trainer.processors)
        for feature in engine.features
        if len(feature.processors) > len(model.chains[feature.name])
    }
    for step in (1, 2):
        for last in [False] * pick(rng, [0, 0, 1]) + [True]:
            bags, weights = draw_bags(rng, model)
            common = draw_shared_keys(rng, model, bags)
            parts = [{key: its[:1] if key in common else its for key, its in part.items()} for part in (bags, weights)]
            batch, shared = hand_over(rng, *parts, set(bags) - common), hand_over(rng, *parts, common)
            bags, weights = (
                {key: its[:1] * len(its) if key in common else its for key, its in part.items()}
                for part in (bags, weights)
            )
            view = engine
            if not model.savable or chance(rng, 0.5):  # a model that cannot be saved has a processor that is not pure
                view = engine.select(*rng.permutation(list(engine.columns))[: 2 if not common else None].tolist())
                batch, shared = view.prepare(batch, shared=shared), None
                batch = pickle.loads(pickle.dumps(batch)) if chance(rng, 0.3) else batch
            grad = rng.standard_normal((len(next(iter(bags.values()))), view.width), np.float32)
            for feature in view.features:
                table, own = tables[feature.table.name], grad[:, view.columns[feature.name]]
                add_gradient(feature, model.chains[feature.name], table, learners.get(feature.name), bags, weights, own)
            (trainer.step if last else trainer.accumulate)(batch, grad, shared=shared)
        for name, rows in fixed.items():
            tables[name].touched[rows] = False
        for trained in [*tables.values(), *learners.values()]:
            trained.check_step(step)
