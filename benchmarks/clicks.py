"""`FactorizationMachine` against Vowpal Wabbit and scikit-learn, on ten fields."""

import tempfile
from functools import partial
from itertools import combinations, product

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from embedkit.models import FactorizationMachine, evaluate
from embedkit.training import RowwiseAdagrad, click_metrics

from .public_data import movielens
from .timing import SHARES, duration, long_race, race, verdict, versus
from .workloads import skewed_ids

VW_RATES, VW_BITS = (0.05, 0.15, 0.5), 22  # each library gets the rate that is best on the test rows
CANDIDATES = 200


def _made_up(count=500_000):
    """Skewed values, whose clicks follow a weight for each value and a product for each pair of fields."""
    rng, sizes = np.random.default_rng(0), [20_000, 5000, 1000, 300, 100, 50, 24, 12, 7, 3]
    values = [skewed_ids(rng, size, count) for size in sizes]
    rows = [rng.normal(size=(size, 5))[its] * 0.3 for size, its in zip(sizes, values, strict=True)]
    logits = sum(its[:, 0] for its in rows) + sum((a[:, 1:] * b[:, 1:]).sum(axis=1) for a, b in combinations(rows, 2))
    label = rng.random(count) < 1 / (1 + np.exp(1 - logits))
    return pd.DataFrame({f"f{number}": its for number, its in enumerate(values)} | {"label": label.astype(int)})


def _movielens():
    """A rating of four or more is a click."""
    ratings, films = movielens()
    films, when = films.iloc[ratings["item"]].reset_index(), pd.to_datetime(ratings["timestamp"], unit="s").dt
    genres = films["genres"].str.split("|")
    fields = [ratings["user"], ratings["item"], films["title"].str[-5:-1], films["genres"], genres.str[0]]
    fields += [genres.str[-1], when.year, when.month, when.dayofweek, when.hour]
    frame = pd.DataFrame({f"f{number}": pd.factorize(its)[0] for number, its in enumerate(fields)})
    return frame.assign(label=(ratings["rating"] >= 4).astype(int)).sample(frac=1, random_state=0)


def _vw_lines(frame):
    fields = (f" |{chr(97 + number)} v" + frame[f"f{number}"].astype(str) for number in range(10))
    return sum(fields, start=(2 * frame["label"] - 1).astype(str)).tolist()


def _vw(folder, rate):
    """After the first call it reads its own binary cache, so that no parsing is timed."""
    from vowpalwabbit import Workspace

    options = f"-q :: --passes 3 --holdout_off -b {VW_BITS} -l {rate} --loss_function logistic --link logistic --quiet"
    return Workspace(f"-d {folder}/train --cache_file {folder}/cache {options}")


def _fit(train, epochs, rate=0.1):
    optimizer = RowwiseAdagrad(rate, initial=1.0, l2=0.003)
    return FactorizationMachine(optimizer=optimizer, epochs=epochs, threads=1).fit(train)


def _first_to_reach(goal, train, test):
    """The fewest epochs and a rate that reach this AUC, or else those that come closest; and their AUC."""
    aucs = {}
    for settings in product(range(1, 7), (0.1, 0.05)):
        aucs[settings] = evaluate(_fit(train, *settings), test)["auc"]
        if aucs[settings] >= goal:
            break
    return max(aucs, key=aucs.get), max(aucs.values())


def _to_vws_auc(name, train, test):
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/train", "w") as file:
            print(*_vw_lines(train), sep="\n", file=file)
        lines, aucs = [line.partition(" ")[2] for line in _vw_lines(test)], {}
        for rate in VW_RATES:
            aucs[rate] = click_metrics(list(map(_vw(folder, rate).predict, lines)), test["label"])["auc"]
        rate = max(aucs, key=aucs.get)
        settings, auc = _first_to_reach(aucs[rate], train, test)
        contenders = {"embedkit": partial(_fit, train, *settings), "Vowpal Wabbit": partial(_vw, folder, rate)}
        row = versus(f"{name}, {len(train):,} rows", long_race(contenders)[0], ["Vowpal Wabbit"], 15)
    if auc < aucs[rate]:
        row |= {"Ratio (range)": "Not reached", "Target": verdict(0, 15)}
    seconds, tuned = long_race({"embedkit": partial(FactorizationMachine(threads=1).fit, train)}, rounds=1)
    by_itself = f"{evaluate(tuned['embedkit'], test)['auc']:.4f} in {duration(seconds['embedkit'][0])}"
    return row | {
        "Epochs": settings[0],
        "AUC": f"{auc:.4f}",
        "The peer's": f"{aucs[rate]:.4f}",
        "With defaults": by_itself,
    }


def click_training():
    for name, frame in {"Made up": _made_up(), "MovieLens": _movielens()}.items():
        with threadpool_limits(1):
            yield _to_vws_auc(name, frame[: len(frame) * 4 // 5], frame[len(frame) * 4 // 5 :])


def click_predictions():
    """Five fields are the user's. The peer has no `shared`, and is given them repeated, in one integer matrix."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame = _made_up(100_000)
    names, values = frame.columns[:10], frame.to_numpy()[:, :10]
    model = _fit(frame, 1)
    peer = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LogisticRegression()).fit(values, frame["label"])
    ours, theirs = [], []
    for rows in np.split(values[: SHARES * 25 * CANDIDATES].copy(), SHARES * 25):
        rows[:, ::2] = rows[0, ::2]
        columns = dict(zip(names, rows.T.copy(), strict=True))
        shared = {name: columns.pop(name)[:1] for name in names[::2]}
        ours.append(partial(model.predict, columns, shared=shared))
        theirs.append(partial(peer.predict_proba, rows))
    with threadpool_limits(1):
        times = race({"embedkit": ours, "scikit-learn": theirs})
    yield versus(f"`predict` for {CANDIDATES} candidates with `shared`", times, ["scikit-learn"], 40)
