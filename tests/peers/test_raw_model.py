"""A model on raw values equals plain PyTorch, after saving it and loading it where there is no PyTorch."""

import bisect
import csv
import json
import os
import re
from collections import defaultdict
from pathlib import Path

import hashing
import numpy as np
import torch

import embedkit as ek
from embedkit.processors import Bucketize, Cross, Hash, Remap, Truncate

DECADES, RECENT, GENRE_ROWS, CROSS_ROWS = list(range(1930, 2020, 10)), 30, 64, 1009


def movielens(ratings):
    """({movie: (title, genres)}, {user: their movies, oldest first})"""

    def read(path):
        with open(path, encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    movies = {m["movieId"]: (m["title"], m["genres"].split("|")) for m in read(Path(ratings).with_name("movies.csv"))}
    histories = defaultdict(list)
    for rating in sorted(read(ratings), key=lambda rating: int(rating["timestamp"])):
        histories[int(rating["userId"])].append(rating["movieId"])
    return movies, histories


def made_up(rng):
    genres = ["Drama", "Comédie", "Noir", "Western", "Anime"]
    movies = {
        i: (f"Film n° {i}" + f" ({rng.integers(1920, 2020)})" * (i % 9 > 0), rng.choice(genres, i % 4).tolist())
        for i in range(300)
    }
    return movies, {user: rng.integers(300, size=rng.integers(1, 80)).tolist() for user in range(100)}


def requests(movies, histories):
    """Each user's last movie is their candidate."""
    candidates = [movies[history[-1]] for history in histories.values()]
    years = [re.search(r"\((\d{4})\)\s*$", title) for title, _ in candidates]
    return {
        "user": list(histories),
        "history": [[movies[movie][0] for movie in history[:-1]] for history in histories.values()],
        "title": [title for title, _ in candidates],
        "genres": [genres for _, genres in candidates],
        "year": [year and float(year[1]) for year in years],
    }


def in_pytorch(tables, titles, columns):
    row_of, samples = {title: row for row, title in enumerate(titles)}, []

    def embedded(name, rows):
        return torch.nn.functional.embedding(torch.tensor(rows, dtype=torch.long), tables[name].double())

    def mean(name, rows):
        return embedded(name, rows).sum(0) / max(len(rows), 1)

    for user, history, title, genres, year in zip(*columns.values(), strict=True):
        seen = [row_of[one] for one in history if one in row_of]
        recent = embedded("movies", seen[-RECENT:])
        parts = [
            mean("movies", seen),
            torch.nn.functional.pad(recent, (0, 0, RECENT - len(recent), 0)).flatten(),
            mean("movies", [row_of.get(title, len(titles))]),
            mean("genres", [hashing.of_text(genre) % GENRE_ROWS for genre in genres]),
            mean("years", [] if year is None else [bisect.bisect_right(DECADES, year)]),
            embedded("tastes", [hashing.of_cross([user, genre]) % CROSS_ROWS for genre in genres]).sum(0),
        ]
        samples.append(torch.cat(parts))
    return torch.stack(samples).numpy()


def test_it_equals_pytorch(rng, tmp_path, python):
    movies, histories = movielens(os.environ["RATINGS"]) if os.environ.get("RATINGS") else made_up(rng)
    titles = [title for i, title in enumerate(dict.fromkeys(title for title, _ in movies.values())) if i % 10]
    rows = {"movies": len(titles) + 1, "genres": GENRE_ROWS, "years": len(DECADES) + 1, "tastes": CROSS_ROWS}
    tensors = {name: torch.from_numpy(rng.standard_normal((count, 16), np.float32)) for name, count in rows.items()}
    tables, known = {name: ek.Table(name, tensor) for name, tensor in tensors.items()}, Remap(titles)
    sequence = {"pooling": None, "length": RECENT, "pad": "start", "processors": [known, Truncate(RECENT, keep="last")]}
    features = [
        ek.Feature("history", tables["movies"], pooling="mean", processors=[known]),
        ek.Feature("recent", tables["movies"], key="history", **sequence),
        ek.Feature("title", tables["movies"], processors=[Remap(titles, unknown=len(titles))]),
        ek.Feature("genres", tables["genres"], pooling="mean", processors=[Hash(GENRE_ROWS)]),
        ek.Feature("year", tables["years"], processors=[Bucketize(DECADES)]),
        ek.Feature("taste", tables["tastes"], key=("user", "genres"), processors=[Cross(CROSS_ROWS)]),
    ]
    ek.save(ek.Engine(features), tmp_path / "model")
    columns = requests(movies, histories)
    (tmp_path / "requests.json").write_text(json.dumps(columns))
    code = """
        import json, sys
        sys.modules["torch"] = None
        import numpy as np, embedkit as ek
        engine = ek.load("model")
        np.save("result", engine.lookup(json.load(open("requests.json"))))
        print(engine.stats()["title"]["unknown"])
    """
    assert int(python(code)) == sum(title not in titles for title in columns["title"]) > 0
    np.testing.assert_allclose(np.load(tmp_path / "result.npy"), in_pytorch(tensors, titles, columns), atol=1e-5)
