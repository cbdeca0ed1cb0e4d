"""Train a hybrid recommender on MovieLens' two CSV files, and print its NDCG@10 on a held-out fifth of the ratings.

Usage: python examples/hybrid.py ratings.csv [movies.csv] [--epochs N] [--tune]

A user is a vector. A film is its own vector plus the mean of its tags', which are its genres and the words of its
title. Every rating counts as interest in the film, whatever its stars. It needs pandas and pyarrow.

Settings are chosen on a validation fifth of the training ratings, never on the held-out ones. Each run chooses its
number of epochs in that way, unless `--epochs` gives it. `--tune` also tries every rate and l2 penalty of `GRID`;
the defaults in `Settings` are the best that it finds on ml-latest-small.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import embedkit as ek
from embedkit.processors import Remap
from embedkit.training import RowwiseAdagrad, Trainer, ranking_metrics, softmax_loss

WIDTH, BATCH, TOP = 64, 256, 10
EPOCHS = 1, 2, 4, 8  # the numbers of epochs to choose from


class Settings(NamedTuple):
    rate: float = 0.1
    l2: float = 0.2


GRID = [Settings(rate, l2) for rate in (0.05, 0.1, 0.2) for l2 in (0.1, 0.2, 0.4)]


def tags_of(movies):
    genres = movies["genres"].fillna("(no genres listed)").str.split("|")
    return genres + movies["title"].fillna("").str.lower().str.findall(r"\w+")


def read(ratings_path, movies_path):
    """The distinct (user, item) pairs, and a catalogue with the tags of every film that is listed or rated."""
    options = {"keep_default_na": False, "na_values": [""], "dtype_backend": "pyarrow", "low_memory": False}
    log = pd.read_csv(ratings_path, usecols=["userId", "movieId"], **options).dropna().drop_duplicates()
    movies = pd.read_csv(movies_path, dtype={"title": "string", "genres": "string"}, **options)
    movies = movies.merge(log[["movieId"]].drop_duplicates(), how="outer").drop_duplicates("movieId")
    catalogue = pd.DataFrame({"item": movies["movieId"], "tags": tags_of(movies)}).dropna()
    return log.rename(columns={"userId": "user", "movieId": "item"}), catalogue


def split(log):
    """The ratings to train on, and a random fifth to test on."""
    held_out = log.sample(frac=0.2, random_state=0)
    return log.drop(held_out.index), held_out


def feature(name, vocabulary, pooling="sum"):
    table = ek.Table.random(name, vocabulary.table_rows, WIDTH)
    return ek.Feature(name, table, pooling=pooling, processors=[vocabulary])


class Model:
    def __init__(self, log, catalogue, settings, users=None):
        """`users` maps users to rows. By default it is a `Remap` of those in `log`."""
        self.films = Remap(catalogue["item"].array)  # so a film's row is also its place in the catalogue
        user = feature("user", Remap.fit(log["user"]) if users is None else users)
        tags = feature("tags", Remap.fit(catalogue["tags"]), "mean")
        engine = ek.Engine([user, feature("item", self.films), tags], threads=1)
        self.trainer = Trainer(engine, RowwiseAdagrad(settings.rate, l2=settings.l2))
        self.users, self.items = engine.select("user"), engine.select("item", "tags")
        self.clicks, self.catalogue = self.trainer.prepare(log, features="user"), self.items.prepare(catalogue)
        self.clicked = engine.select("item").prepare(log).ids
        self.log_q = np.log(np.bincount(self.clicked)[self.clicked])  # popular films are negatives more often
        self.rng = np.random.default_rng(0)

    def train(self, epochs):
        for _ in range(epochs):
            for chosen in np.split(self.rng.permutation(self.clicks.size), range(BATCH, self.clicks.size, BATCH)):
                films, log_q = self.clicked[chosen], self.log_q[chosen]
                who, what = self.clicks.take(chosen), self.catalogue.take(films)
                queries, items = self.users.lookup(who), self.item_vectors(what)
                _, to_users, to_items = softmax_loss(
                    queries, items, ids=films, query_ids=who.ids, log_q=log_q, threads=1
                )
                self.trainer.accumulate(who, to_users)
                self.trainer.step(what, np.hstack([to_items, to_items]))
        return self

    def item_vectors(self, prepared):
        own, tags = np.hsplit(self.items.lookup(prepared), 2)
        return own + tags

    def vectors(self, users):
        """These users' vectors, which are zero for unknown users, and those of the whole catalogue."""
        return self.users.lookup({"user": users}), self.item_vectors(self.catalogue)


def evaluate(model, log, held_out):
    """The metrics of each user's ten best films, apart from those that the user rated in `log`."""
    relevant = held_out.groupby("user")["item"].apply(list)
    seen = log.groupby("user")["item"].apply(list).reindex(relevant.index)
    queries, items = model.vectors(relevant.index)
    shop = ek.Engine([ek.Feature("item", ek.Table("items", items), processors=[model.films])], threads=1)
    return ranking_metrics(shop.top_k("item", queries, TOP, exclude=seen), relevant)


def tune(log, catalogue, grid):
    """The best settings of `grid` and the best number of epochs, judged on a validation fifth of `log`."""
    rest, validation = split(log)
    scores = {}
    for settings in grid:
        model = Model(rest, catalogue, settings)
        for epochs, more in zip(EPOCHS, np.diff(EPOCHS, prepend=0), strict=True):
            scores[settings, epochs] = evaluate(model.train(more), rest, validation)["ndcg"]
            print(f"{settings}, epochs {epochs}: {scores[settings, epochs]:.4f} on the validation split", flush=True)
    return max(scores, key=scores.get)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path, help="ratings.csv, or the folder that has both files")
    parser.add_argument("movies", type=Path, nargs="?", help="by default, the movies.csv beside the ratings")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--epochs", type=int, help="train for this many, and choose nothing")
    choice.add_argument("--tune", action="store_true", help="also choose the rate and the l2 penalty")
    arguments = parser.parse_args()
    ratings = arguments.ratings / "ratings.csv" if arguments.ratings.is_dir() else arguments.ratings
    try:
        everything, catalogue = read(ratings, arguments.movies or ratings.with_name("movies.csv"))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"ratings need the columns userId and movieId, and movies need movieId, title and genres: {error}")
    if len(everything) < 5:
        parser.error(f"there are {len(everything)} ratings, too few to hold out a fifth")
    log, held_out = split(everything)
    settings, epochs = Settings(), arguments.epochs
    if epochs is None:
        settings, epochs = tune(log, catalogue, GRID if arguments.tune else [settings])
    metrics = evaluate(Model(log, catalogue, settings).train(epochs), log, held_out)
    print(f"Trained on {len(log):,} ratings, with {len(held_out):,} held out: {settings}, epochs {epochs}")
    print(f"NDCG@{TOP} {metrics['ndcg']:.4f}, recall {metrics['recall']:.4f}, hit rate {metrics['hit_rate']:.4f}")


if __name__ == "__main__":
    main()
