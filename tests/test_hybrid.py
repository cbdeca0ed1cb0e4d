"""examples/hybrid.py, on generated files."""

import csv
import re
import runpy
import sys

import numpy as np
import pytest
from reference import ROOT

hybrid = runpy.run_path(str(ROOT / "examples/hybrid.py"))
GENRES = ["Action", "Comedy", "Drama", "Horror", "Sci-Fi", "Western"]


def write(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])


def ndcg_of(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["hybrid.py", *map(str, arguments)])
    hybrid["main"]()
    return float(re.search(r"NDCG@10 ([\d.]+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize("spell", [lambda number: number * 2**40 - 5, lambda number: f"tt{number}" if number else "NA"])
def test_it_learns_each_users_genre(tmp_path, rng, monkeypatch, capsys, spell):
    """Each user rates 20 of a genre's 30 films, so guessing gives an NDCG of 0.04, and knowing the genre 0.5."""
    movies = [(spell(film), f'Café, "No. {film}"', GENRES[film % 6]) for film in range(1, 180)]  # film 0 is not listed
    movies += [(spell(500), "", ""), (spell(501), "1984", "(no genres listed)"), movies[0]]
    pairs = [(user, film) for user in range(120) for film in rng.permutation(np.arange(user % 6, 180, 6))[:20].tolist()]
    pairs += [pairs[0], *((user, 0) for user in range(200, 215))]  # users with one rating, some of them held out
    write(tmp_path / "movies.csv", "movieId,title,genres", movies)
    write(tmp_path / "ratings.csv", "userId,movieId,rating,timestamp", [(spell(u), spell(f), 4, 0) for u, f in pairs])
    assert 0.35 < ndcg_of(monkeypatch, capsys, tmp_path / "ratings.csv", tmp_path / "movies.csv") < 0.65

    everything, _ = hybrid["read"](tmp_path / "ratings.csv", tmp_path / "movies.csv")
    log, held_out = (set(part.itertuples(index=False)) for part in hybrid["split"](everything))
    assert not log & held_out and len(log | held_out) == len(set(pairs)) == 5 * len(held_out)


def test_a_few_ratings_of_films_without_tags(tmp_path, monkeypatch, capsys):
    write(tmp_path / "movies.csv", "movieId,title,genres", [(1, "", ""), (2, "", "")])
    write(tmp_path / "ratings.csv", "userId,movieId", [(user, 1) for user in range(5)])
    assert ndcg_of(monkeypatch, capsys, tmp_path) == 0  # the user who is held out is unknown, and gets no films
    write(tmp_path / "ratings.csv", "userId,movieId", [(1, 1)])
    with pytest.raises(SystemExit):
        ndcg_of(monkeypatch, capsys, tmp_path)
    assert "too few" in capsys.readouterr().err
