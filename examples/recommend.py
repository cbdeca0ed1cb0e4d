"""Train a recommender on ratings, then serve it from every format.

Usage: python examples/recommend.py [ratings.csv]
"""

import argparse
import itertools
import sys
import time
from pathlib import Path

import numpy as np
from next_item import RECENT, WIDTH, Settings, train
from ratings import read_ratings, read_titles, synthetic_ratings

import embedkit as ek

LIKED = 4  # the least rating that counts as liking an item
TOP = 10
SHOWN = 5
FORMATS = ("float32", "float16", "bfloat16", "int8", "int8_compact", "int4", "int2")


def split(ratings, ignored=0):
    """Each user's liked items, the latest first, and the one after them. Their last `ignored` are not used at all."""
    liked = np.sort(ratings[ratings["rating"] >= LIKED], order=["user", "time", "item"])
    histories = [
        history[::-1][ignored:] for history in np.split(liked["item"], np.flatnonzero(np.diff(liked["user"])) + 1)
    ]
    histories = [history for history in histories if len(history) > 1]
    if not histories:
        raise ValueError(f"no user gave {ignored + 2} ratings of {LIKED} or more")
    return [history[1:] for history in histories], np.array([history[0] for history in histories])


def recommend(engine, histories):
    """Each user's best items, apart from those in their history."""
    batch = ek.Batch.from_lists({"history": histories})
    return engine.top_k("item", engine.select("history").lookup(batch), TOP, exclude=batch)[0]


def hit_rate(items, held_out):
    return ek.training.ranking_metrics(items, held_out[:, None])["hit_rate"]


def most_popular(histories):
    """A model of width 1, in which an item's vector is the number of times that it was liked."""
    items, counts = np.unique(np.concatenate(histories), return_counts=True)
    table = ek.Table("counts", counts[:, None].astype(np.float32))
    engine = ek.Engine([ek.Feature("item", table, processors=[ek.processors.Remap(items)])])
    return engine.top_k("item", np.ones((len(histories), 1)), TOP, exclude=histories)[0]


def requests_a_second(engine, histories):
    start = time.perf_counter()
    for count, history in enumerate(itertools.cycle(histories), 1):
        recommend(engine, [history])
        if (seconds := time.perf_counter() - start) > 0.2:
            return count / seconds


def show_titles(model, histories, titles):
    recommended = recommend(model, histories[:1]).compressed()
    for heading, items in [("The first user last liked", histories[0]), ("and is recommended", recommended)]:
        print(f"\n{heading}:", *(f"  {titles.get(item, item)}" for item in items[:SHOWN]), sep="\n")


def report(ratings, titles, settings, validate):
    histories, held_out = split(ratings, ignored=validate)
    print(f"{len(ratings):,} ratings and {len(histories):,} users. Each user's last liked item is held out.")
    print(f"Training on the {RECENT} items before each one, at width {WIDTH}. Loss:", end="")
    start = time.perf_counter()
    model = train(histories, settings, lambda epoch, loss: print(f" {loss:.2f}", end="", flush=True))
    weights = model.features[0].processors[-1].parameters()["weights"]
    print(f"\nThat took {time.perf_counter() - start:.1f} s, and taught it that the latest item counts", end=" ")
    print(f"{weights[0]:.2f} and the {RECENT}th {weights[-1]:.2f}.\n")

    histories = [history.tolist() for history in histories]
    print(f"A request maps and pools one user's history, and finds the {TOP} best items, on one thread.")
    print(f"{'format':<13}{'table bytes':>12}{f'hit rate at {TOP}':>16}{'requests a second':>19}")
    print(f"{'popularity':<13}{'':>12}{hit_rate(most_popular(histories), held_out):>16.3f}")
    for format in FORMATS:
        engine = model.astype(format, optimize=True)
        rate = hit_rate(recommend(engine, histories), held_out)
        speed = requests_a_second(engine, histories)
        print(f"{format:<13}{engine.tables['items'].nbytes:>12,}{rate:>16.3f}{speed:>19,.0f}")
    if titles:
        show_titles(model, histories, titles)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", help="a CSV file with the columns userId, movieId, rating, timestamp")
    parser.add_argument(
        "--validate", type=int, default=0, metavar="N", help="first drop each user's last N liked items"
    )
    for name, default in Settings._field_defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    arguments = parser.parse_args()
    settings, path = Settings(*(getattr(arguments, name) for name in Settings._fields)), arguments.ratings
    sys.stdout.reconfigure(errors="backslashreplace")  # titles are in many languages, and a terminal may not be
    if path is None:
        print("No ratings file was given, so these ratings are synthetic (seed 0).")
        return report(synthetic_ratings(), {}, settings, arguments.validate)
    try:
        return report(read_ratings(path), read_titles(Path(path).with_name("movies.csv")), settings, arguments.validate)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")


if __name__ == "__main__":
    main()
