"""Gowalla and MovieLens, from the files that the variables GOWALLA and RATINGS name."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse


def matrix_of(users, items, shape):
    return sparse.csr_matrix((np.ones(len(users), np.float32), (users, items)), shape)


def gowalla():
    """The published split, as two matrices. In its files, a line is a user and then their items."""
    archive = zipfile.ZipFile(os.environ["GOWALLA"])

    def read(ending):
        name = next(its for its in archive.namelist() if its.endswith(ending))
        lines = [list(map(int, line.split())) for line in archive.read(name).splitlines()]
        return matrix_of(*np.transpose([(user, item) for user, *items in lines for item in items]), (29_858, 40_981))

    return read("train.txt"), read("test.txt")


def movielens():
    """The ratings and the films, with `user` and `item` numbered from 0. A film's tags are genres and title words."""
    path = Path(os.environ["RATINGS"])
    ratings, films = pd.read_csv(path), pd.read_csv(path.with_name("movies.csv"))
    films["item"] = np.arange(len(films))
    films["tags"] = films["genres"].str.split("|") + films["title"].str.lower().str.findall(r"\w+")
    ratings["user"] = pd.factorize(ratings["userId"])[0]
    return ratings.merge(films[["movieId", "item"]]), films


def movielens_matrix():
    ratings, films = movielens()
    return matrix_of(ratings["user"], ratings["item"], (ratings["user"].max() + 1, len(films)))
