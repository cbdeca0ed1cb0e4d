"""MovieLens in time order: what a live model gains over a frozen one, and over hashing in the same memory.

Each model recommends ten films for every rating in a batch, and only then trains on that batch. The first half of
the ratings is not scored. This measures quality, so it involves no timing. RATINGS names a ratings.csv.
"""

import os
from collections import defaultdict

import numpy as np
import pyarrow.csv

import embedkit as ek
from embedkit.processors import Hash, Remap, Vocabulary
from embedkit.training import RowwiseAdagrad, Trainer, ranking_metrics, softmax_loss

DIM, BATCH = 32, 32
CAPACITIES = {"user": 128, "film": 4096}
BYTES_PER_ID = 64  # about what a served vocabulary takes beside each row, with its text


def _trainer(processors):
    features = [
        ek.Feature(key, ek.Table.random(key, its.table_rows, DIM), processors=[its]) for key, its in processors.items()
    ]
    # One vector is added to every user's, so that a model can offer what is popular to a user whom it does not know.
    features.append(ek.Feature("anyone", ek.Table.random("anyone", 1, DIM)))
    return Trainer(ek.Engine(features, threads=1), RowwiseAdagrad(0.1))


def _replay(trainer, log, keeps_training):
    """The hit rate and the NDCG at ten, among the films that have been rated so far and not by that user."""
    users, films = trainer.engine.select("user", "anyone"), trainer.engine.select("film")
    catalogue, seen, found, wanted = {}, defaultdict(list), [], []
    rng, half = np.random.default_rng(0), len(log["user"]) // 2
    for start in range(0, len(log["user"]), BATCH):
        batch = {key: column[start : start + BATCH] for key, column in log.items()}
        batch["anyone"] = [0] * len(batch["user"])
        if start >= half:
            offered, queries = films.lookup({"film": list(catalogue)}), sum(np.hsplit(users.lookup(batch), 2))
            found.append(ek.top_k(offered, queries, 10, exclude=[seen[user] for user in batch["user"]], threads=1)[0])
        places = [catalogue.setdefault(film, len(catalogue)) for film in batch["film"]]
        wanted += places if start >= half else []
        for user, place in zip(batch["user"], places, strict=True):
            seen[user].append(place)
        if start < half or keeps_training:
            # One user's ratings come in a burst, so the negatives are drawn from all films, and not from the batch.
            negatives = rng.choice(np.array(list(catalogue), object), 4 * BATCH).tolist()
            who = trainer.prepare(batch, features=["user", "anyone"])
            what = ek.Batch.concat([trainer.prepare(batch, features=["film"]), films.prepare({"film": negatives})])
            _, to_users, to_films = softmax_loss(
                sum(np.hsplit(users.lookup(who), 2)), films.lookup(what), ids=batch["film"] + negatives, threads=1
            )
            trainer.accumulate(who, np.tile(to_users, 2))
            trainer.step(what, to_films)
    return ranking_metrics(np.vstack(found), [[place] for place in wanted])


def replay():
    ratings = pyarrow.csv.read_csv(os.environ["RATINGS"]).sort_by("timestamp")
    log = {key: ratings[name].cast("string").to_pylist() for key, name in [("user", "userId"), ("film", "movieId")]}
    same_memory = {key: rows * (4 * DIM + BYTES_PER_ID) // (4 * DIM) for key, rows in CAPACITIES.items()}

    def fitted():
        return {key: Remap.fit(log[key][: len(ratings) // 2], max_size=rows) for key, rows in CAPACITIES.items()}

    models = [
        ("Frozen after the first half", fitted(), False),
        ("The first half's ids, with training going on", fitted(), True),
        ("`Hash`, with training going on", {key: Hash(rows) for key, rows in same_memory.items()}, True),
        ("`Vocabulary`", {key: Vocabulary(rows) for key, rows in CAPACITIES.items()}, True),
    ]
    for name, processors, keeps_training in models:
        metrics = _replay(_trainer(processors), log, keeps_training)
        rows = " and ".join(f"{its.table_rows:,}" for its in processors.values())
        yield {
            "Model": name,
            "Rows for users and films": rows,
            "Hit rate at 10": f"{metrics['hit_rate']:.4f}",
            "NDCG at 10": f"{metrics['ndcg']:.4f}",
        }
