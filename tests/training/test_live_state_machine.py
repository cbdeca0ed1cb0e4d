"""Random sequences of all that can happen to a live model, beside a plain Python model of it."""

import pickle
from collections import Counter
from weakref import WeakKeyDictionary

import numpy as np
import pytest
import reference
from example_plugins import Counting
from random_models import chance, pick

import embedkit as ek
from embedkit.processors import PositionWeighted, Vocabulary
from embedkit.search.probe import probing
from embedkit.training import Adagrad, Trainer

DIM, RATE, CAPACITY = 16, 0.5, 12
pytestmark = pytest.mark.usefixtures("example_plugins")


def new_trainer(capacity, min_count):
    ids = Vocabulary(capacity, min_count=min_count)
    feature = ek.Feature("k", ek.Table.random("t", ids.table_rows, DIM), processors=[ids])
    other = ek.Feature("n", ek.Table.random("u", 3, DIM), processors=[Counting(), PositionWeighted([1])])
    return Trainer(
        ek.Engine([feature, other]), Adagrad(RATE, eps=0.1), processors=Adagrad(RATE), init=1, track_changes=True
    )


class PlainModel:
    """Dicts by id. The vocabulary chooses which old id to evict; this checks that choice, and then follows it."""

    def __init__(self, universe, capacity, min_count):
        self.capacity, self.observed = capacity or len(universe), [0, 0, 0]
        self.min_count, self.vectors, self.squares, self.seen, self.counts = min_count, {}, {}, {}, Counter()
        roomy = new_trainer(len(universe), 1)
        fresh = roomy.engine.select("k").lookup(roomy.prepare({"k": universe}, features=["k"]))
        self.fresh = dict(zip(universe, fresh.astype(float), strict=True))

    def free(self, ids):
        for id in ids:
            del self.vectors[id], self.squares[id], self.seen[id]
        return len(ids)

    def prepare(self, ids, now, known_after, min_count):
        self.counts.update(id for id in ids if id not in self.vectors)
        wanted = {id for id in ids if id not in self.vectors and self.counts[id] >= min_count}
        evicted, ages = self.vectors.keys() - known_after, sorted(t for id, t in self.seen.items() if id not in ids)
        assert len(evicted) == max(0, len(self.vectors) + len(wanted) - self.capacity) and not evicted & set(ids)
        assert all(self.seen[id] <= ages[max(CAPACITY // 4, len(evicted)) - 1] for id in evicted)
        self.free(evicted)
        for id in wanted:
            self.vectors[id], self.squares[id] = self.fresh[id].copy(), np.zeros(DIM)
            del self.counts[id]
        self.seen |= {id: now for id in ids if id in self.vectors}
        self.latest = now

    def assign(self, ids, vectors, known_after):
        self.prepare(ids, self.latest, known_after, 1)
        self.vectors |= zip(ids, vectors.astype(float), strict=True)
        self.squares |= {id: np.zeros(DIM) for id in ids}

    def step(self, ids, grad):
        for id in self.vectors.keys() & set(ids):
            total = grad[[other == id for other in ids], :DIM].sum(axis=0, dtype=float)
            self.squares[id] += total**2
            self.vectors[id] -= RATE * total / (np.sqrt(self.squares[id]) + 0.1)


def known(engine):
    vocabulary = engine.features[0].processors[0]
    return set(vocabulary.ids_of(np.flatnonzero(vocabulary.row_mask())).tolist())


def check_searches(rng, engine, universe, in_stock):
    """The index and a filter that was made long ago, against a scan of the rows that the ids have now."""
    ids = sorted(known(engine), key=lambda id: engine.select("k").prepare({"k": [id]}).ids[0])
    vectors, metric = engine.select("k").lookup({"k": ids}), pick(rng, ["dot", "cosine", "l2"])
    queries = {"k": [pick(rng, ids)] if ids else []}
    allow, allowed = pick(rng, [(None, universe), (in_stock, universe[::2])])
    with probing("codes"):
        found = engine.recommend(queries, 4, query="k", items="k", metric=metric, allow=allow)
    mask = np.array([id in allowed for id in ids], bool)
    rows, scores = ek.top_k(vectors, engine.select("k").lookup(queries), 4, metric=metric, allow=mask)
    assert found.ids.tolist() == [ids[row] for row in rows[rows >= 0]]
    assert found.scores.tobytes() == scores[rows >= 0].tobytes()


def run(seed, folder, length):
    rng = np.random.default_rng(seed)
    universe = (
        [f"{'é' * i}." for i in range(30)] if seed % 2 else [2**64 - 1, *range(29)] if seed % 4 else list(range(-9, 21))
    )
    min_count, format = pick(rng, [1, 2]), reference.FORMATS[seed % len(reference.FORMATS)]
    # `unbroken` never stops, and `trainer` is resumed now and then.
    capacity = None if seed % 3 == 1 else CAPACITY
    model = PlainModel(universe, capacity, min_count)
    trainer, unbroken = new_trainer(capacity, min_count), new_trainer(capacity, min_count)
    ek.save(trainer.engine.astype(format), folder / "base")
    served, versions = ek.load(folder / "base", mmap=chance(rng, 0.5)), [trainer.engine.version]
    filters = WeakKeyDictionary()
    for now in range(length):
        for engine in (trainer.engine, served):
            if engine not in filters:
                engine.index("k")
                filters[engine] = engine.filter("k", universe[::2])
            check_searches(rng, engine, universe, filters[engine])
        action = pick(
            rng, ["step"] * 5 + ["prepare", "assign", "expire", "forget", "resume", "delta", "delta"] * (now > 0)
        )
        ids = [universe[i] for i in rng.integers(len(universe), size=rng.integers(1, 5))]
        if action in ("step", "prepare"):
            grad = rng.standard_normal((len(ids), 2 * DIM), np.float32)
            for its in (trainer, unbroken):
                prepared = its.prepare({"k": ids, "n": [now % 3] * len(ids)}, now=now)
                if action == "step":
                    its.step(prepared, grad)
            model.prepare(ids, now, known(trainer.engine), min_count)
            model.observed[now % 3] += len(ids)
            if action == "step":
                model.step(ids, grad)
        elif action == "assign":
            vectors = rng.standard_normal((len(ids := list(dict.fromkeys(ids))), DIM), np.float32)
            for its in (trainer, unbroken):
                its.assign("k", ids, vectors)
            model.assign(ids, vectors, known(trainer.engine))
        elif action == "expire":
            freed = model.free([id for id, seen in model.seen.items() if seen < now - 12])
            assert trainer.expire(now - 12) == unbroken.expire(now - 12) == freed
        elif action == "forget":
            model.counts -= Counter(dict.fromkeys(ids, 9))
            assert trainer.forget("k", ids) == unbroken.forget("k", ids) == model.free(model.vectors.keys() & set(ids))
        elif action == "resume":
            trainer.save(folder / "checkpoint")
            trainer = Trainer.load(folder / "checkpoint") if chance(rng, 0.7) else pickle.loads(pickle.dumps(trainer))
        else:
            since = pick(rng, versions) if chance(rng, 0.3) else served.version
            versions.append(trainer.save_delta(folder / "delta", since, format=pick(rng, [None, format])))
            assert served.apply(folder / "delta") == (versions[-1] != versions[-2]) and served.version == versions[-1]
            ek.save(served, folder / "served")
            ek.save(trainer.engine.astype(format), folder / "fresh")
            assert (folder / "served").read_bytes() == (folder / "fresh").read_bytes()
            if chance(rng, 0.1):
                served = ek.load(folder / "served")
        everyone = {"k": universe, "n": [i % 3 for i in range(len(universe))]}
        result = trainer.engine.lookup(everyone)
        assert (
            known(trainer.engine) == model.vectors.keys()
            and result.tobytes() == unbroken.engine.lookup(everyone).tobytes()
        )
        assert trainer.engine.features[1].processors[0].counts[:3].tolist() == model.observed
        np.testing.assert_allclose(
            result[:, :DIM], [model.vectors.get(id, np.zeros(DIM)) for id in universe], atol=1e-4
        )


@pytest.mark.parametrize("seed", range(7))
def test_a_live_model_agrees_with_a_plain_one(seed, tmp_path):
    run(seed, tmp_path, 80)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(7, 14))
def test_hundreds_of_deltas_in_each_format(seed, tmp_path):
    run(seed, tmp_path, 1200)
