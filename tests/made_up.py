"""Logs with a structure that a model should find."""

import numpy as np
import pandas as pd

TASTES = 6


def listens(users=120, items=90, each=12, seed=0):
    """User `1000 + u` mostly has the items `"i{n}"` with `n % TASTES == u % TASTES`."""
    rng, rows = np.random.default_rng(seed), []
    for user in range(users):
        odds = np.where(np.arange(items) % TASTES == user % TASTES, 40, 1) * (1 + np.arange(items) % 4)
        rows += [(1000 + user, f"i{item}") for item in rng.choice(items, each, replace=False, p=odds / odds.sum())]
    return pd.DataFrame(rows, columns=["user", "item"])


def catalogue(numbers):
    return {"item": [f"i{n}" for n in numbers], "tags": [[f"taste {n % TASTES}", f"kind {n % 5}"] for n in numbers]}


def taste_of(item):
    return int(item[1:]) % TASTES


def clicks(count=3000, seed=0):
    """Neither the city nor the ad tells anything alone, but the two together do. A low price helps."""
    rng = np.random.default_rng(seed)
    city, ad, price = rng.integers(6, size=count), rng.integers(8, size=count), rng.random(count)
    logits = np.where((city + ad) % 2, 2, -2) + 2 * (0.5 - price)
    label = rng.random(count) < 1 / (1 + np.exp(-logits))
    return pd.DataFrame({"city": [f"c{its}" for its in city], "ad": ad, "price": price, "label": label.astype(int)})


def bits(model):
    return {name: table.data.tobytes() for name, table in model.engine.tables.items()}


def vectors(model, side, ids):
    feature = model.engine.select(side)
    return feature.lookup({feature.features[0].key: ids}).astype(np.float64)
