"""`ALS` against implicit, irspack and LightFM. Every library's vectors are judged by the same code."""

import contextlib
import io
import statistics
import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse
from threadpoolctl import threadpool_limits

import embedkit as ek
from embedkit.models import ALS, evaluate, split
from embedkit.training import ranking_metrics

from .public_data import gowalla, movielens, movielens_matrix
from .timing import Ratio, duration, long_race, race, verdict, versus
from .workloads import skewed_ids

PLACES, EPOCHS = 20, 6
GIVEN = {"Gowalla": (20, 19), "MovieLens": (20, 3)}  # regularization and confidence
# The best of nine settings on a validation split of ml-latest-small.
LIGHTFM = {"learning_rate": 0.05, "item_alpha": 0.001, "user_alpha": 0.001}


def _data_sets():
    return {"Gowalla": gowalla(), "MovieLens": split(movielens_matrix())}


def _bags(matrix):
    return ek.Batch(["item"], matrix.indices, matrix.indptr)


def _ndcg(users, items, train, test, allow=None):
    found = ek.top_k(np.ascontiguousarray(items), users, PLACES, exclude=_bags(train), allow=allow)
    return ranking_metrics(found, _bags(test))["ndcg"]


def _vectors(model, shape):
    """A peer gives its two matrices itself."""
    if not isinstance(model, ALS):
        return model
    sides = zip(("user", "item"), shape, strict=True)
    return [model.engine.select(side).lookup({side: np.arange(count)}) for side, count in sides]


def _ours(train, dim, **settings):
    return ALS(dim, threads=1, **settings).fit(train)


def _implicit(train, **settings):
    from implicit.cpu.als import AlternatingLeastSquares

    (model := AlternatingLeastSquares(num_threads=1, random_state=0, **settings)).fit(train, show_progress=False)
    return model.user_factors, model.item_factors


def _irspack(train, dim, regularization, confidence):
    from irspack import IALSRecommender

    options = {"alpha0": 1, "reg": regularization, "nu": 0, "loss_type": "ORIGINAL", "train_epochs": EPOCHS}
    with contextlib.redirect_stdout(io.StringIO()):  # it has a progress bar
        model = IALSRecommender(train * confidence, n_components=dim, n_threads=1, **options).learn()
    return model.get_user_embedding(), model.get_item_embedding()


def _row(workload, contenders, train, test, target):
    with threadpool_limits(1):
        times, models = long_race(contenders)
    row = versus(workload, times, contenders.keys() - {"embedkit"}, target)
    ours, theirs = (_ndcg(*_vectors(models[name], train.shape), train, test) for name in ("embedkit", row["Peer"]))
    return row | {"NDCG": f"{ours:.4f}", "The peer's": f"{theirs:.4f}"}


def als_with_given_settings():
    for name, (train, test) in _data_sets().items():
        regularization, confidence = GIVEN[name]
        for dim in (64, 128, 256) if name == "Gowalla" else (64,):
            common = {"regularization": regularization}
            contenders = {
                "embedkit": partial(_ours, train, dim, **common, confidence=confidence, epochs=EPOCHS),
                "implicit": partial(_implicit, train, **common, factors=dim, alpha=1 + confidence, iterations=EPOCHS),
                "irspack": partial(_irspack, train, dim, regularization, confidence),
            }
            yield _row(f"{name}, width {dim}", contenders, train, test, 3)


def als_tuning_itself():
    """Both have implicit's default width."""
    for name, (train, test) in _data_sets().items():
        contenders = {"embedkit": partial(_ours, train, 100), "implicit": partial(_implicit, train)}
        yield _row(f"{name}, width 100", contenders, train, test, 1.5)


def als_quality():
    train, test = gowalla()
    for dim in (64, 256):
        times, models = long_race({"embedkit": partial(ALS(dim, threads=1).fit, train)}, rounds=1)
        figures = evaluate(models["embedkit"], test, k=PLACES)
        is_met = round(figures["recall"], 3) >= 0.175 and round(figures["ndcg"], 3) >= 0.147
        yield {
            "Model": f"`ALS({dim})`",
            "Recall": f"{figures['recall']:.4f}",
            "NDCG": f"{figures['ndcg']:.4f}",
            "Time": duration(times["embedkit"][0]),
            "Target": f".175 and .147: {'met' if is_met else '**missed**'}" if dim == 256 else "",
        }


def _lightfm(train, films):
    """WARP, in which a film is its own vector plus the mean of its tags'. One without ratings has only the latter."""
    from lightfm import LightFM

    tags = films["tags"].explode()
    means = sparse.csr_matrix((1 / films["tags"].map(len)[tags.index], (tags.index, pd.factorize(tags)[0])))
    own = sparse.diags((train.getnnz(axis=0) > 0).astype(np.float32))
    features = sparse.hstack([own, means], format="csr", dtype=np.float32)
    model = LightFM(64, loss="warp", random_state=0, **LIGHTFM).fit(train, item_features=features, epochs=30)
    biases, items = model.get_item_representations(features)
    return np.column_stack([model.user_embeddings, np.ones(train.shape[0])]), np.column_stack([items, biases])


def als_with_tags():
    """A fifth of the films have all their ratings held out, and so has a fifth of the others' ratings."""
    films, everything = movielens()[1], movielens_matrix()
    is_new = np.random.default_rng(0).random(len(films)) < 0.2
    known, new = (sparse.csr_matrix(everything.toarray() * wanted) for wanted in (~is_new, is_new))
    train, test = split(known)
    contenders = {
        "embedkit": partial(ALS(threads=1).fit, train, items=films[["item", "tags"]]),
        "LightFM": partial(_lightfm, train, films),
    }
    with threadpool_limits(1):
        times, models = long_race(contenders, rounds=2)
    cases = ("NDCG among films with ratings", test, ~is_new, 1.1), ("NDCG among films without any", new, is_new, 1.3)
    for workload, held_out, allow, target in cases:
        ours, theirs = (_ndcg(*_vectors(models[name], train.shape), train, held_out, allow) for name in contenders)
        figures = {"LightFM": f"{theirs:.4f}", "embedkit": f"{ours:.4f}", "Gain": f"{ours / theirs:.2f}×"}
        yield {"Workload": workload, **figures, "Target": verdict(ours / theirs, target)}
    gain = Ratio.of(times["LightFM"], times["embedkit"])
    figures = {name: duration(statistics.median(times[name])) for name in ("LightFM", "embedkit")}
    yield {"Workload": "Time to fit", **figures, "Gain": gain, "Target": verdict(gain.median, 20)}


def _peak(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def _compared(workload, times, target=None, at_most=False):
    first, second = times.values()
    medians, ratio = [duration(statistics.median(its)) for its in (first, second)], Ratio.of(first, second)
    row = {"Workload": workload, "First": medians[0], "Second": medians[1], "Ratio (range)": ratio}
    return row | {"Target": verdict(ratio.median, target, at_most)}


def als_costs():
    train, rng = gowalla()[0], np.random.default_rng(0)

    def fit(log, threads=1):
        return ALS(64, regularization=20, confidence=19, epochs=EPOCHS, threads=threads).fit(log)

    times = race({threads: [partial(fit, train, threads)] for threads in (1, 2)}, 5)
    yield _compared("Gowalla on one thread; on two", times, 1.7)
    pairs = train.tocoo()
    frame = pd.DataFrame({"user": pairs.row, "item": pairs.col}).astype(str).sample(frac=1, random_state=0)
    times = race({"frame": [partial(fit, frame)], "matrix": [partial(fit, train)]}, 3)
    yield _compared("From a shuffled pandas frame of text ids; from a matrix", times)

    rest, latest = split(train, fraction=0.004)
    model, latest = fit(rest), pd.DataFrame(np.transpose(latest.nonzero()), columns=["user", "item"]).sample(frac=1)
    parts = [latest[start::4] for start in range(4)]
    times = race({"fit": [partial(fit, train)], "partial_fit": [lambda: model.partial_fit(parts.pop())]}, 3)
    yield _compared("`fit`; `partial_fit` with 0.1% new pairs", times, 20)

    logs = [
        {"user": rng.integers(size // 25, size=size), "item": skewed_ids(rng, size // 25, size)}
        for size in (5_000_000, 500_000)
    ]
    times = long_race({len(log["user"]): partial(fit, log) for log in logs})[0]
    yield _compared("5 million made-up pairs; a tenth of the pairs, users and items", times, 12, at_most=True)
    large, small = (_peak(partial(fit, log)) for log in logs)
    row = {
        "First": f"{large / 1e6:.0f} MB",
        "Second": f"{small / 1e6:.0f} MB",
        "Ratio (range)": f"{large / small:.2f}×",
    }
    yield {"Workload": "The peak of memory in those", **row, "Target": verdict(large / small, 12, at_most=True)}
