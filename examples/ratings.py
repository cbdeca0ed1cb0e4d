"""Ratings for the demo: read from a MovieLens-style file, or made up."""

import csv
import json
import math
import re
from pathlib import Path

import numpy as np

DTYPE = [("user", np.int64), ("item", np.int64), ("rating", np.float64), ("time", np.int64)]
COLUMNS = [{"userid", "user"}, {"movieid", "itemid", "movie", "item"}, {"rating"}, {"timestamp", "time"}]


def _lines_of(path):
    raw = Path(path).read_bytes()
    return raw.decode(json.detect_encoding(raw), errors="replace").splitlines()


def _find_header(lines):
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in line.split(delimiter)]
            places = [[i for i, name in enumerate(names) if name in spellings] for spellings in COLUMNS]
            if all(len(found) == 1 for found in places):
                return number, delimiter, [found[0] for found in places], len(names)
    raise ValueError("found no header with the columns userId, movieId, rating and timestamp")


def _parse(cells, places, width):
    if any(cells[width:]):
        raise ValueError
    user, item, rating, time = (cells[place] for place in places)
    user, item, time = (np.int64(re.sub(r"\.0$", "", text)) for text in (user, item, time))
    rating = float(rating.replace(",", "."))
    if not math.isfinite(rating):
        raise ValueError
    return user, item, rating, time


def read_ratings(path):
    """A structured array from a CSV file with the columns userId, movieId, rating and timestamp."""
    lines = _lines_of(path)
    header, delimiter, places, width = _find_header(lines)
    rows = []
    for number, cells in enumerate(
        csv.reader(lines[header + 1 :], delimiter=delimiter, skipinitialspace=True), header + 2
    ):
        cells = [cell.strip() for cell in cells]
        try:
            if any(cells):
                rows.append(_parse(cells, places, width))
        except (ValueError, IndexError, OverflowError):
            raise ValueError(
                f"line {number} needs whole ids, a rating and a Unix time: {lines[number - 1]!r}"
            ) from None
    return np.array(rows, DTYPE)


def read_titles(path):
    """`{item: title}` from MovieLens' movies.csv, or nothing if there is no such file."""
    rows = csv.reader(_lines_of(path) if Path(path).exists() else [])
    return {int(row[0]): re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", row[1]) for row in rows if row[1:] and row[0].isdecimal()}


def synthetic_ratings(users=2000, items=3000, tastes=12, seed=0):
    """Users who like items of their own taste, and popular items more than others."""
    rng = np.random.default_rng(seed)
    raw_ids = rng.choice(2**40, items, replace=False)
    popularity, taste = rng.pareto(1.5, items) + 0.2, rng.integers(tastes, size=items)
    rows = []
    for user in range(users):
        odds = popularity * np.where(taste == user % tastes, 30, 1)
        seen = rng.permutation(rng.choice(items, rng.integers(10, 80), replace=False, p=odds / odds.sum()))
        rows += [(user, raw_ids[i], 5 if taste[i] == user % tastes else 3, time) for time, i in enumerate(seen)]
    return np.array(rows, DTYPE)
