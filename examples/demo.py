"""The life of a model: train it, judge it, serve it from a file, and send it new users as a delta.

Usage: python examples/demo.py [ratings.csv]

Titles and genres come from the movies.csv beside the ratings. Without a file, both are made up. docs/tutorial.md
explains each step. It needs pandas, pyarrow and tqdm.
"""

import argparse
import copy
import sys
import tempfile
import time
from pathlib import Path

import hybrid
import numpy as np
import pandas as pd
from ratings import read_movies, read_ratings, synthetic_movies, synthetic_ratings
from tqdm import trange

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.training import RowwiseAdagrad, Trainer, ranking_metrics, softmax_loss

EPOCHS, SHOWN = 8, 4
NEWCOMERS = 10  # one user in this many arrives only after the model is served


def frames_of(ratings, movies):
    """The distinct (user, title) pairs, best rated first, and a catalogue. A film with no title goes by its number."""
    ratings = ratings[np.argsort(-ratings["rating"], kind="stable")]
    listed = {item: (str(item), None) for item in np.unique(ratings["item"]).tolist()} | movies
    films = pd.DataFrame(listed.values(), index=listed.keys(), columns=["title", "genres"], dtype="string")
    log = pd.DataFrame({"user": ratings["user"], "item": films["title"].loc[ratings["item"]].array})
    catalogue = pd.DataFrame({"item": films["title"], "tags": hybrid.tags_of(films)})
    return log.drop_duplicates(), catalogue.drop_duplicates("item")


def by_user(log):
    return log.groupby("user")["item"].apply(list)


def recommend(engine, seen):
    """The best titles for each user in the index of `seen`, apart from those that it lists."""
    return engine.top_k("item", engine.select("user").lookup({"user": seen.index}), hybrid.TOP, exclude=seen)[0]


def report(name, engine, log, held_out):
    """Print how well the engine finds the held-out films, beside the films that are most rated in `log`."""
    relevant, counts = by_user(held_out), log["item"].value_counts()
    seen = by_user(log).reindex(relevant.index)
    table, titles = ek.Table("counts", counts.to_numpy(float)[:, None]), ek.processors.Remap(counts.index)
    popularity = ek.Engine([ek.Feature("item", table, processors=[titles])])
    popular = popularity.top_k("item", np.ones((len(seen), 1)), hybrid.TOP, exclude=seen)
    ours, theirs = (ranking_metrics(found, relevant)["ndcg"] for found in (recommend(engine, seen), popular))
    print(f"   NDCG@{hybrid.TOP} {name}: {ours:.3f}, against {theirs:.3f} for the most popular films")


def show_one_user(engine, log):
    seen = by_user(log).head(1)
    print(f"   User {seen.index[0]} liked:", *seen.iloc[0][:SHOWN], sep="\n     ")
    print("   and is recommended:", *recommend(engine, seen).compressed()[:SHOWN], sep="\n     ")


def for_serving(model):
    """An engine in which a film's tags are summed into its row, so that one table can be searched."""
    films = ek.Table("items", model.item_vectors(model.catalogue))
    user = copy.deepcopy(model.users.features[0])  # a Vocabulary can grow in only one engine
    return ek.Engine([user, ek.Feature("item", films, processors=[model.films])], threads=1)


def learn_users(trainer, model, log):
    """Give rows to the users of `log`, and train them against the fixed films."""
    users, films = trainer.engine.select("user"), trainer.engine.tables["items"]
    clicks, clicked = trainer.prepare(log, features="user"), trainer.engine.select("item").prepare(log).ids
    log_q = np.log(np.bincount(model.clicked, minlength=films.rows) + 1)
    for _ in trange(EPOCHS, desc="   Training", unit="epoch", ncols=80, file=sys.stdout):
        for chosen in np.array_split(model.rng.permutation(len(log)), -(-len(log) // hybrid.BATCH)):
            # A few users' own films are poor negatives, so others are drawn from the earlier ratings.
            who, rows = clicks.take(chosen), np.append(clicked[chosen], model.rng.choice(model.clicked, hybrid.BATCH))
            gradient = softmax_loss(users.lookup(who), ek.embedding(films, rows), ids=rows, log_q=log_q[rows])[1]
            trainer.step(who, gradient)


def live(everything, catalogue, folder):
    log, held_out = hybrid.split(everything)
    users = log["user"].drop_duplicates()
    newcomers = users[NEWCOMERS - 1 :: NEWCOMERS]
    (late, early), (late_held_out, early_held_out) = (
        (part[part["user"].isin(newcomers)], part[~part["user"].isin(newcomers)]) for part in (log, held_out)
    )
    if late_held_out.empty or early_held_out.empty:
        raise ValueError(f"{len(everything):,} ratings are too few to hold out one user in ten and a fifth of the rest")

    print(f"\n1. Train on {len(early):,} ratings by {len(users) - len(newcomers):,} users, of {len(catalogue):,} films")
    model = hybrid.Model(early, catalogue, hybrid.Settings(), users=Vocabulary(len(users)))
    for _ in trange(EPOCHS, desc="   Training", unit="epoch", ncols=80, file=sys.stdout):
        model.train(1)
    engine = for_serving(model)
    report("on held-out ratings", engine, early, early_held_out)

    print("\n2. Recommend by title")
    show_one_user(engine, early)

    print("\n3. Serve it from a file")
    trainer = Trainer(engine, {"user": RowwiseAdagrad(0.1)}, track_changes=True)
    ek.save(engine.astype("int8_compact"), base := folder / "model.safetensors")
    served = ek.load(base, threads=1)
    print(f"   In 8 bits it takes {base.stat().st_size / 1e3:,.0f} kB")
    report("as served", served, early, early_held_out)

    print(f"\n4. Take in {len(newcomers):,} new users, and send them as a delta")
    learn_users(trainer, model, late)
    trainer.save_delta(delta := folder / "0001.delta", served.version, format="int8_compact")
    start = time.perf_counter()
    served.apply(delta)
    print(f"   The server applied {delta.stat().st_size / 1e3:,.0f} kB in {1e3 * (time.perf_counter() - start):.1f} ms")
    report("for the new users", served, log, late_held_out)
    show_one_user(served, late)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="a CSV file with userId, movieId, rating and timestamp")
    path = parser.parse_args().ratings
    sys.stdout.reconfigure(errors="backslashreplace")  # titles are in many languages, and a terminal may not be
    try:
        if path is None:
            print("These ratings and films are made up. For MovieLens, run: make demo RATINGS=path/to/ratings.csv")
            data = synthetic_ratings(), synthetic_movies()
        else:
            data = read_ratings(path), read_movies(path.with_name("movies.csv"))
        with tempfile.TemporaryDirectory() as folder:
            live(*frames_of(*data), Path(folder))
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")


if __name__ == "__main__":
    main()
