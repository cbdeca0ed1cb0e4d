"""Recommend items from each user's history, with the item table in every format.

Usage: python examples/recommend.py [ratings.csv]
"""

import argparse
import sys
import time

import numpy as np
from ratings import read_ratings, synthetic_ratings

import embedkit as ek

LIKED = 4  # the least rating that counts as liking an item
WIDTH = 32
RECENT = 30
TOP = 10


def split(ratings):
    """Each user's liked items, oldest first, as a batch; and the last one, held out."""
    liked = np.sort(ratings[ratings["rating"] >= LIKED], order=["user", "time", "item"])
    histories = np.split(liked["item"], np.flatnonzero(np.diff(liked["user"])) + 1)
    histories = [history for history in histories if len(history) > 1]
    if not histories:
        raise ValueError(f"no user gave two ratings of {LIKED} or more")
    return ek.Batch.from_lists({"history": [h[:-1] for h in histories]}), np.array([h[-1] for h in histories])


def item_vectors(seen, items):
    """A truncated SVD of the user-item matrix by subspace iteration. A pooled lookup is a sparse product."""
    users = np.repeat(np.arange(seen.size), seen.lengths)
    by_item = ek.Batch.from_lengths(["users"], users[np.argsort(seen.ids)], np.bincount(seen.ids, minlength=items))
    basis = np.random.default_rng(0).standard_normal((items, 2 * WIDTH), np.float32)
    for _ in range(8):
        per_user = ek.embedding_bag(basis, seen.ids, seen.offsets)
        basis = np.linalg.qr(ek.embedding_bag(per_user, by_item.ids, by_item.offsets))[0]
    rotation = np.linalg.svd(ek.embedding_bag(basis, seen.ids, seen.offsets), full_matrices=False)[2]
    vectors = basis @ rotation[:WIDTH].T
    return np.pad(vectors, [(0, 0), (0, WIDTH - vectors.shape[1])])


def hit_rate(scores_of, seen, item_ids, held_out):
    """How often the held-out item is among a user's ten best unseen items."""
    hits, offsets, rows = 0, seen.offsets, seen.ids
    top = min(TOP, len(item_ids))
    for user, wanted in enumerate(held_out):
        scores = scores_of(user).astype(np.float32)
        scores[rows[offsets[user] : offsets[user + 1]]] = -np.inf
        hits += wanted in item_ids[np.argpartition(-scores, top - 1)[:top]]
    return hits / len(held_out)


def lookups_a_second(engine, batch, out):
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < 0.2:
        engine.lookup(batch, out=out)
        calls += 1
    return calls * batch.size / (time.perf_counter() - start)


def report(ratings):
    histories, held_out = split(ratings)
    item_ids = np.unique(histories.ids)
    to_rows = ek.processors.Remap(item_ids)
    seen = to_rows(histories)
    table = ek.Table("items", item_vectors(seen, len(item_ids)))
    chain = [ek.processors.Truncate(RECENT, keep="last"), to_rows]
    model = ek.Engine([ek.Feature("history", table, pooling="mean", processors=chain)], threads=1)

    print(f"{len(ratings):,} ratings, {seen.size:,} users, {table.rows:,} liked items, width {WIDTH}")
    print(f"One lookup maps and pools a user's last {RECENT} liked items, on one thread.\n")
    print(f"{'format':<13}{'table bytes':>12}{f'hit rate at {TOP}':>16}{'lookups a second':>18}")
    counts = np.bincount(seen.ids)
    print(f"{'popularity':<13}{'':>12}{hit_rate(lambda user: counts, seen, item_ids, held_out):>16.3f}")
    for format in ("float32", "float16", "bfloat16", "int8", "int8_compact", "int4", "int2"):
        engine = model.astype(format, optimize=True)
        stored = engine.tables["items"]
        users, items = engine.lookup(histories), ek.embedding(stored, np.arange(stored.rows))
        rate = hit_rate(lambda user, users=users, items=items: items @ users[user], seen, item_ids, held_out)
        print(f"{format:<13}{stored.nbytes:>12,}{rate:>16.3f}{lookups_a_second(engine, histories, users):>18,.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", help="a CSV file with the columns userId, movieId, rating, timestamp")
    path = parser.parse_args().ratings
    if path is None:
        print("No ratings file was given, so these ratings are synthetic (seed 0).")
        return report(synthetic_ratings())
    try:
        return report(read_ratings(path))
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")


if __name__ == "__main__":
    main()
