"""The hybrid recommender of examples/hybrid.py against LightFM and implicit, and the picking of its samples."""

import os
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import embedkit as ek
from embedkit.processors import Remap
from examples import hybrid

from .timing import SHARES, Ratio, duration, race, verdict, versus

MOST_EPOCHS = 30
# The best of eight or nine settings for each peer, on the example's validation split of ml-latest-small.
LIGHTFM = {"learning_rate": 0.05, "item_alpha": 0.001, "user_alpha": 0.001}
ALS = {"regularization": 15.0, "alpha": 2.0}


def _matrix(batch, columns, values=None):
    from scipy.sparse import csr_matrix

    values = np.ones(len(batch.ids)) if values is None else values
    return csr_matrix((values.astype(np.float32), batch.ids.copy(), batch.offsets.copy()), (batch.size, columns))


def _rows(vocabulary, column):
    return vocabulary(ek.Batch.from_lists({"key": column}))


class _Peer:
    """A peer behind the interface of the example's `Model`. It has embedkit's vocabularies, so those cost the same."""

    def __init__(self, log, catalogue):
        from scipy.sparse import coo_matrix

        self.users, self.films = Remap.fit(log["user"]), Remap(catalogue["item"].array)
        places = _rows(self.users, log["user"]).ids, _rows(self.films, log["item"]).ids
        self.clicks = coo_matrix((np.ones(len(log), np.float32), places), (self.users.table_rows, len(catalogue)))

    def vectors(self, users):
        user_vectors, item_vectors = self.factors()
        return _matrix(_rows(self.users, users), len(user_vectors)) @ user_vectors, item_vectors


class LightFM(_Peer):
    """WARP on the same model: a film's own vector plus the mean of its tags'."""

    def __init__(self, log, catalogue, settings=LIGHTFM):
        import lightfm
        from scipy.sparse import hstack, identity

        super().__init__(log, catalogue)
        vocabulary = Remap.fit(catalogue["tags"])
        tags = _rows(vocabulary, catalogue["tags"])
        means = _matrix(tags, vocabulary.table_rows, 1 / np.repeat(tags.lengths, tags.lengths))
        self.features = hstack([identity(len(catalogue)), means], format="csr", dtype=np.float32)
        self.model = lightfm.LightFM(hybrid.WIDTH, loss="warp", random_state=0, **settings)

    def train(self, epochs):
        self.model.fit_partial(self.clicks, item_features=self.features, epochs=epochs, num_threads=1)
        return self

    def factors(self):
        """A film's bias becomes one more column. A user's own bias does not change the order of films."""
        users = self.model.user_embeddings
        biases, items = self.model.get_item_representations(self.features)
        return np.column_stack([users, np.ones(len(users), np.float32)]), np.column_stack([items, biases])


class Implicit(_Peer):
    """Alternating least squares, which takes no tags."""

    def __init__(self, log, catalogue, settings=ALS):
        from implicit.cpu.als import AlternatingLeastSquares

        super().__init__(log, catalogue)
        self.clicks = self.clicks.tocsr()
        self.model = AlternatingLeastSquares(hybrid.WIDTH, num_threads=1, random_state=0, **settings)

    def train(self, epochs):
        self.model.iterations = epochs
        self.model.fit(self.clicks, show_progress=False)  # goes on from the factors that it has
        return self

    def factors(self):
        return self.model.user_factors, self.model.item_factors


MODELS = {
    "LightFM WARP": LightFM,
    "implicit ALS, no tags": Implicit,
    "embedkit": partial(hybrid.Model, settings=hybrid.Settings()),
}


def _movielens():
    ratings = Path(os.environ["RATINGS"])
    everything, catalogue = hybrid.read(ratings, ratings.with_name("movies.csv"))
    return *hybrid.split(everything), catalogue


def _curve(model, log, held_out):
    """NDCG@10 after each epoch."""
    return np.array([hybrid.evaluate(model.train(1), log, held_out)["ndcg"] for _ in range(MOST_EPOCHS)])


def _times(epochs, log, held_out, catalogue, rounds=5):
    """Each model's times for its training alone, and for the whole job from the data frames to the metrics."""

    def training(name):
        fresh = [MODELS[name](log, catalogue) for _ in range(rounds + 1)]  # a race begins with a call to warm up
        return [lambda: fresh.pop().train(epochs[name])]

    def job(name):
        return [lambda: hybrid.evaluate(MODELS[name](log, catalogue).train(epochs[name]), log, held_out)]

    return [race({name: calls(name) for name in epochs}, rounds) for calls in (training, job)]


def hybrid_model():
    """The time to LightFM's best NDCG@10, and then to implicit's, in whole epochs on one thread.

    A peer's best is that of its best epoch on the held-out ratings, among the first `MOST_EPOCHS`.
    """
    log, held_out, catalogue = _movielens()
    with threadpool_limits(1):
        curves = {name: _curve(model(log, catalogue), log, held_out) for name, model in MODELS.items()}
        for peer, target in ("LightFM WARP", 15), ("implicit ALS, no tags", None):
            goal = curves[peer].max()
            epochs = {name: int(np.argmax(curve >= goal)) + 1 for name, curve in curves.items() if curve.max() >= goal}
            training, job = _times(epochs, log, held_out, catalogue)
            for name, curve in curves.items():
                row = {"Workload": f"To the {goal:.3f} of {peer}", "Library": name, "Its best": f"{curve.max():.3f}"}
                if name not in epochs:
                    yield row | {"Epochs": f"not in {MOST_EPOCHS}"}
                    continue
                gain = Ratio.of(training[peer], training[name])
                yield row | {
                    "Epochs": epochs[name],
                    "Training": duration(np.median(training[name])),
                    "Peer / this, training": "" if name == peer else gain,
                    "Whole job": duration(np.median(job[name])),
                    "Peer / this, whole job": "" if name == peer else Ratio.of(job[peer], job[name]),
                    "Target": verdict(gain.median, target if name == "embedkit" else None),
                }


def take():
    """256 samples of an id and ten tags each: picked from a prepared catalogue, against prepared again from lists."""
    rng, count, words = np.random.default_rng(0), 100_000, [f"tag {i}" for i in range(10_000)]
    ids = rng.choice(2**40, count, replace=False).tolist()
    tags = [[words[word] for word in bag] for bag in rng.integers(len(words), size=(count, 10)).tolist()]
    engine = ek.Engine([hybrid.feature("item", Remap(ids)), hybrid.feature("tags", Remap(words), "mean")], threads=1)
    catalogue, picks = engine.prepare({"item": ids, "tags": tags}), rng.integers(count, size=(SHARES * 100, 256))
    lists = [{"item": [ids[i] for i in chosen], "tags": [tags[i] for i in chosen]} for chosen in picks]
    np.testing.assert_array_equal(catalogue.take(picks[0]).ids, engine.prepare(lists[0]).ids)
    contenders = {
        "embedkit": [partial(catalogue.take, chosen) for chosen in picks],
        "`prepare` on lists": [partial(engine.prepare, columns) for columns in lists],
    }
    yield versus("`take` of 256 prepared samples with ten tags each", race(contenders), ["`prepare` on lists"], 10)
