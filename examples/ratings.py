"""Ratings and films for the examples: read from MovieLens-style files, or made up.

Usage: python examples/ratings.py FOLDER

That writes a made-up ratings.csv and movies.csv there, unless the folder has either already.
"""

import argparse
import csv
import json
import math
import re
from pathlib import Path

import numpy as np

DTYPE = [("user", np.int64), ("item", np.int64), ("rating", np.float64), ("time", np.int64)]
COLUMNS = [{"userid", "user"}, {"movieid", "itemid", "movie", "item"}, {"rating"}, {"timestamp", "time"}]

# A made-up film's title shows its genre, so that a reader can judge a list of them.
GENRES = {
    "Western": "Sheriff", "Sci-Fi": "Starship", "Horror": "Ghost", "Romance": "Wedding", "Crime": "Heist",
    "War": "Regiment", "Fantasy": "Dragon", "Musical": "Chorus", "Comedy": "Prank", "Mystery": "Clue",
    "Children": "Puppy", "Adventure": "Voyage",
}  # fmt: skip
ADJECTIVES = ["Last", "Quiet", "Golden", "Lost", "Second", "Wild", "Secret", "Little", "Great", "Distant"]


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


def read_movies(path):
    """`{item: (title, genres)}` from MovieLens' movies.csv, or nothing if there is no such file."""
    rows = csv.reader(_lines_of(path) if Path(path).exists() else [])
    return {
        int(item): (re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", title), "|".join(genres[:1]))
        for item, title, *genres in (row for row in rows if row[1:] and row[0].isdecimal())
    }


def read_titles(path):
    return {item: title for item, (title, _) in read_movies(path).items()}


def _synthetic_items(rng, items, tastes):
    """Each item's raw id, popularity and taste."""
    return rng.choice(2**40, items, replace=False), rng.pareto(1.5, items) + 0.2, rng.integers(tastes, size=items)


def synthetic_ratings(users=2000, items=3000, tastes=12, seed=0):
    """Users who like items of their own taste, and popular items more than others."""
    rng = np.random.default_rng(seed)
    raw_ids, popularity, taste = _synthetic_items(rng, items, tastes)
    rows = []
    for user in range(users):
        odds = popularity * np.where(taste == user % tastes, 30, 1)
        seen = rng.permutation(rng.choice(items, rng.integers(10, 80), replace=False, p=odds / odds.sum()))
        rows += [(user, raw_ids[i], 5 if taste[i] == user % tastes else 3, time) for time, i in enumerate(seen)]
    return np.array(rows, DTYPE)


def synthetic_movies():
    """`{item: (title, genres)}` for the items of `synthetic_ratings()`. A film's genre is its taste."""
    raw_ids, _, taste = _synthetic_items(np.random.default_rng(0), 3000, len(GENRES))
    movies = {}
    for number, (genre, noun) in enumerate(GENRES.items()):
        for place, item in enumerate(raw_ids[taste == number].tolist()):
            year, adjective = divmod(place, len(ADJECTIVES))
            movies[item] = f"The {ADJECTIVES[adjective]} {noun} ({1990 + year})", genre
    return movies


def write_csv(path, rows):
    with open(path, "x", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def main():
    parser = argparse.ArgumentParser(description="Write made-up files in the layout of MovieLens.")
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    files = {
        "ratings.csv": [("userId", "movieId", "rating", "timestamp"), *synthetic_ratings().tolist()],
        "movies.csv": [("movieId", "title", "genres"), *((item, *its) for item, its in synthetic_movies().items())],
    }
    if present := [name for name in files if (folder / name).exists()]:
        return print(f"{folder} already has {' and '.join(present)}, so nothing was written.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, rows in files.items():
            write_csv(folder / name, rows)
    except OSError as error:
        parser.error(str(error))
    return print(f"Wrote {' and '.join(files)} to {folder}.")


if __name__ == "__main__":
    main()
