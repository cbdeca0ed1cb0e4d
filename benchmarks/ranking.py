"""One user against many candidates, from Python lists of raw values."""

from functools import partial

import numpy as np
import torch
import xxhash

import embedkit as ek
from embedkit.processors import Bucketize, Hash, Remap

from . import peers
from .timing import SHARES, race, versus
from .workloads import SAMPLES, M, random_table, skewed_ids

HISTORY, CANDIDATES, CATEGORIES, DIM = 200, 500, 10_000, 64
PRICE_EDGES = np.geomspace(1, 1000, 99)


def _title(number):
    return f"item-{number:07}"


def _request(rng):
    """Its strings are objects of their own, as those of a parsed request are."""
    user = {"history": [list(map(_title, skewed_ids(rng, M, HISTORY).tolist()))]}
    candidates = {
        "item": list(map(_title, skewed_ids(rng, M, CANDIDATES).tolist())),
        "category": [f"category-{number}" for number in skewed_ids(rng, CATEGORIES, CANDIDATES).tolist()],
        "price": rng.lognormal(3, 1, CANDIDATES).tolist(),
    }
    return user, candidates


def _by_hand(tables, titles):
    """What a careful user would write: every id is known, and the output and the offsets are made once."""
    row_of, digest = {title: row for row, title in enumerate(titles)}.__getitem__, xxhash.xxh64_intdigest
    items, categories, prices = map(peers.torch_bag, tables)
    out = torch.empty((CANDIDATES, 4 * DIM))
    blocks, one_bag, single_ids = out.split(DIM, dim=1), torch.tensor([0, HISTORY]), torch.arange(CANDIDATES + 1)

    def rows(some_titles):
        return torch.from_numpy(np.fromiter(map(row_of, some_titles), np.int64, len(some_titles)))

    def lookup(user, candidates):
        hashes = np.array([digest(text.encode(), 42) for text in candidates["category"]], np.uint64).view(np.int64)
        buckets = np.searchsorted(PRICE_EDGES, candidates["price"], side="right")
        blocks[0].copy_(items(rows(user["history"][0]), one_bag))
        blocks[1].copy_(items(rows(candidates["item"]), single_ids))
        blocks[2].copy_(categories(torch.from_numpy(hashes % CATEGORIES), single_ids))
        blocks[3].copy_(prices(torch.from_numpy(buckets), single_ids))
        return out

    return lookup


def ranking():
    shapes = {"items": M, "categories": CATEGORIES, "prices": len(PRICE_EDGES) + 1}
    items, categories, prices = tables = [random_table(name, rows, DIM, "int8") for name, rows in shapes.items()]
    titles = list(map(_title, range(M)))
    known = Remap(titles)
    features = [
        ek.Feature("history", items, processors=[known]),
        ek.Feature("item", items, processors=[known]),
        ek.Feature("category", categories, processors=[Hash(CATEGORIES)]),
        ek.Feature("price", prices, processors=[Bucketize(PRICE_EDGES)]),
    ]
    engine, by_hand, rng = ek.Engine(features, threads=1), _by_hand(tables, titles), np.random.default_rng(0)
    lookup = partial(engine.lookup, out=np.empty((CANDIDATES, engine.width), np.float32))
    requests = [_request(rng) for _ in range(SHARES * -(-SAMPLES // CANDIDATES))]
    contenders = {
        "embedkit": [partial(lookup, candidates, shared=user) for user, candidates in requests],
        "dicts, xxhash, NumPy and PyTorch": [partial(by_hand, *request) for request in requests],
        "embedkit without `shared`": [
            partial(lookup, candidates | {"history": user["history"] * CANDIDATES}) for user, candidates in requests
        ],
    }
    times = race(peers.agree(contenders))
    yield versus("against Python glue, user pooled once", times, ["dicts, xxhash, NumPy and PyTorch"], 4)
    yield versus("against the user repeated", times, ["embedkit without `shared`"], 10)
