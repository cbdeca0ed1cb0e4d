"""The life of a model, in three commands: train it, serve it, and send the running server new users.

Usage: python examples/demo.py [ratings.csv]

Titles and genres come from the movies.csv beside the ratings. Without a file, both are made up. docs/tutorial.md
explains each step. It needs embedkit's extra `serve`.
"""

import argparse
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from ratings import read_movies, read_ratings, synthetic_movies, synthetic_ratings, write_csv

import embedkit as ek

SHOWN = 4
NEWCOMERS = 10  # one user in this many arrives only after the model is served
KEY = secrets.token_hex()


def start(line, **options):
    print(f"$ embedkit {line}", flush=True)
    return subprocess.Popen([sys.executable, "-m", "embedkit", *shlex.split(line)], **options)


def run(line):
    if start(line).wait():
        sys.exit(1)


@contextmanager
def serving():
    """The port of a server that is ready."""
    line, environment = "serve model.safetensors --deltas deltas --port 0", os.environ | {"EMBEDKIT_API_KEY": KEY}
    with start(line, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            print(said := server.stderr.readline(), end="")
            yield int(re.search(r":(\d+)$", said)[1]) if said.startswith("Serving") else sys.exit(1)
        finally:
            server.terminate()


def recommend(port, user, version=None):
    """The server's reply, once it listens and has reached this version."""
    for _ in range(600):
        try:
            connection, body = HTTPConnection("127.0.0.1", port), json.dumps({"user": user, "k": SHOWN})
            connection.request("POST", "/recommend", body, {"Authorization": f"Bearer {KEY}"})
            if (reply := json.load(connection.getresponse()))["version"] == (version or reply["version"]):
                return reply
        except ConnectionError:
            pass
        time.sleep(0.05)
    sys.exit("the server did not answer")


def show(heading, items, movies):
    print(heading, *(movies.get(item, [item])[0] for item in items), sep="\n    ")


def live(ratings, movies):
    users = np.unique(ratings["user"]).tolist()
    if not (newcomers := users[NEWCOMERS - 1 :: NEWCOMERS]):
        raise ValueError(f"{len(users)} users are too few to hold back one in {NEWCOMERS}")
    is_late = np.isin(ratings["user"], newcomers)
    for name, part in {"ratings.csv": ratings[~is_late], "newcomers.csv": ratings[is_late]}.items():
        write_csv(name, [("user", "film"), *part[["user", "item"]].tolist()])
    write_csv("films.csv", [("film", "genres"), *((item, genres) for item, (_, genres) in movies.items())])
    Path("deltas").mkdir()

    def show_liked(user):
        best_first = np.sort(ratings[ratings["user"] == user], order=["rating", "time"])[::-1]
        show(f"User {user} liked:", best_first["item"][:SHOWN].tolist(), movies)

    def show_reply(user, reply):
        show(f'POST /recommend {{"user": {user}}} gives, from the source "{reply["source"]}":', reply["items"], movies)

    print(f"\n1. Train on {np.count_nonzero(~is_late):,} ratings\n")
    catalogue = " --items films.csv --list 'genres=|'" if movies else ""
    run(f"train als ratings.csv model.safetensors --user user --item film{catalogue}")

    print("\n2. Serve it\n")
    with serving() as port:
        show_liked(users[0])
        show_reply(users[0], recommend(port, users[0]))
        print(f"\nUser {newcomers[0]} is not in the model yet.")
        show_reply(newcomers[0], recommend(port, newcomers[0]))

        print(f"\n3. Send the running server {len(newcomers):,} new users\n")
        run("update model.safetensors newcomers.csv --deltas deltas")
        show_liked(newcomers[0])
        show_reply(newcomers[0], recommend(port, newcomers[0], ek.load("model.safetensors").version))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", nargs="?", type=Path, help="a CSV file with userId, movieId, rating and timestamp")
    path = parser.parse_args().ratings
    sys.stdout.reconfigure(errors="backslashreplace")  # titles are in many languages, and a terminal may not be
    try:
        if path is None:
            print("These ratings and films are made up. For MovieLens, run: make demo RATINGS=path/to/ratings.csv")
            data = synthetic_ratings(), synthetic_movies()
        else:
            data = read_ratings(path), read_movies(path.with_name("movies.csv"))
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            live(*data)
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {error}")


if __name__ == "__main__":
    main()
