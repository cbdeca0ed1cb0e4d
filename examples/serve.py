"""A small recommendation service on this machine's loopback address.

Usage: python examples/serve.py [model.safetensors] [--port 8000] [--deltas FOLDER]

The model needs the features "history" and "item", which share one table and one `Remap` or `Vocabulary` of strings.
If it also has a feature "user", of strings, a request that names a known user is answered from that user's vector.
Without a file it makes a model up. New items last until the service stops. With --deltas, the model instead follows
the files that `Trainer.save_delta` writes to a folder. It needs `pip install --upgrade fastapi starlette uvicorn`.

A body may take 2 MiB, or the reply is 413. A list may have 10,000 values and an id 1,000 characters, or it is 422.
"""

import argparse
import logging
import threading
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import FastAPI, HTTPException
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

import embedkit as ek

MOST_BYTES = 2 << 20
BOUNDED = Field(max_length=10_000, fail_fast=True)  # without fail_fast, each bad value would get its own error
Id = Annotated[str, Field(max_length=1000)]
Ids = Annotated[list[Id], BOUNDED]


class Wish(BaseModel):
    history: Ids
    user: Id | None = None
    count: int = Field(10, ge=1, le=1000)


class Candidates(BaseModel):
    history: Ids
    items: Ids


class Vectors(BaseModel):
    items: Ids
    vectors: Annotated[list[Annotated[list[float], BOUNDED]], BOUNDED]


def made_up_model():
    names = ek.processors.Remap([f"item {number}" for number in range(10_000)])
    table = ek.Table("items", np.random.default_rng(0).normal(size=(10_000, 64))).astype("int8_compact")
    history = ek.Feature("history", table, pooling="mean", processors=[names])
    return ek.Engine([history, ek.Feature("item", table, processors=[names])], threads=1)


def printable(text):
    """JSON cannot carry a lone surrogate, which a file name that is not UTF-8 has."""
    return str(text).encode(errors="backslashreplace").decode()


class DeltaFollower:
    """Applies a folder's deltas to an engine in name order, as they appear."""

    def __init__(self, engine, folder, seconds=1.0):
        self.engine, self.folder, self.seconds = engine, Path(folder), seconds
        self.stop = threading.Event()
        self.applied, self.refused = 0, {}  # refused has the reason for each file
        self._settled = {}  # each file that is in the engine, with its size and time of change
        self._tried = {}  # the same for each refused file, and the engine's version at that time

    def _offer(self, path):
        """Why the file was refused, or None. It is tried again once it or the engine changes, as a gap may close."""
        status = path.stat()
        stamp = status.st_size, status.st_ctime_ns
        if self._settled.get(path) == stamp:
            return None
        if self._tried.get(path) == (stamp, self.engine.version) and path.name in self.refused:
            return self.refused[path.name]
        try:
            self.applied += self.engine.apply(path)
        except ValueError as error:
            self._tried[path] = stamp, self.engine.version
            return str(error)
        self._settled[path] = stamp
        return None

    def catch_up(self):
        paths, refused = sorted(self.folder.glob("[!._]*")), {}
        for path in paths:
            try:
                if path.suffix not in (".partial", ".part", ".tmp") and path.is_file() and (why := self._offer(path)):
                    refused[path.name] = why
            except OSError as error:
                refused[path.name] = str(error)
        for name in sorted(refused.keys() - self.refused.keys()):
            logging.getLogger("serve").warning("A delta was refused: %s", refused[name])
        self.refused = refused
        for record in (self._settled, self._tried):
            for deleted in record.keys() - paths:
                del record[deleted]

    @asynccontextmanager
    async def following(self, app):
        def follow():
            while not self.stop.wait(self.seconds):
                self.catch_up()

        self.catch_up()  # the first request must not get an outdated model
        (thread := threading.Thread(target=follow, daemon=True)).start()
        yield
        self.stop.set()
        thread.join()

    def stats(self):
        refused = {printable(name): printable(why) for name, why in self.refused.items()}
        return {"version": self.engine.version, "applied": self.applied, "refused": refused}


def at_one_version(engine, answer, request):
    """Each call of the engine sees all of a delta or none, but an answer takes two calls. Repeat it if one came."""
    while True:
        version = engine.version
        try:
            reply = answer(engine, request)
            if engine.version == version:
                return reply
        except ValueError:  # a prepared batch is refused once a delta has given one of its rows to another id
            if engine.version == version:
                raise


def recommended(engine, wish):
    (query,), reply = engine.select("history").lookup({"history": [wish.history]}), {}
    if wish.user is not None:
        (own,) = engine.select("user").lookup({"user": [wish.user]})
        query, reply = own if own.any() else query, {"known_user": bool(own.any())}
    if not query.any():  # nothing in the request is known, so every item would score 0
        return reply | {"items": [], "scores": []}
    items, scores = engine.top_k("item", query, wish.count, exclude=wish.history)
    return reply | {"items": items.compressed().tolist(), "scores": scores[: items.count()].tolist()}


def ranked(engine, candidates):
    engine = engine.select("history", "item")
    prepared = engine.prepare({"item": candidates.items}, shared={"history": [candidates.history]})
    users, items = np.hsplit(engine.lookup(prepared), 2)
    scores, known = (users * items).sum(axis=1, dtype=float), prepared["item"].lengths > 0
    order = [place for place in np.argsort(-scores, kind="stable") if known[place]]
    unknown = [item for item, found in zip(candidates.items, known, strict=True) if not found]
    return {"items": [candidates.items[i] for i in order], "scores": scores[order].tolist(), "unknown": unknown}


def make_app(first_engine, deltas=None):
    """`deltas` is a `DeltaFollower` of this engine, or None."""
    app = FastAPI(title="embedkit example", lifespan=deltas and deltas.following)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MOST_BYTES)
    # New items make a new engine. A request reads this reference once, so readers need no lock.
    app.state.engine = first_engine
    updating, earlier_stats = threading.Lock(), {name: Counter() for name in first_engine.columns}

    @app.exception_handler(ValueError)
    @app.exception_handler(IndexError)
    def refuse(request, error):
        return JSONResponse({"detail": printable(error)}, status_code=422)

    @app.exception_handler(RequestValidationError)
    def refuse_briefly(request, error):
        """FastAPI's own reply repeats the input, which may be huge, or hold text that cannot be encoded."""
        first = error.errors()[0]
        return refuse(request, f"{'.'.join(map(str, first['loc']))}: {first['msg']}")

    @app.post("/recommend")
    def recommend(wish: Wish):
        return at_one_version(app.state.engine, recommended, wish)

    @app.post("/rank")
    def rank(candidates: Candidates):
        return at_one_version(app.state.engine, ranked, candidates)

    @app.put("/items")
    def put_items(new: Vectors):
        if deltas:
            raise HTTPException(409, "the model follows a folder of deltas, which would not fit it after a change")
        with updating:  # two updates at once would each start from the same engine, and one would be lost
            old = app.state.engine
            app.state.engine = engine = old.updated("item", new.items, new.vectors)
            for name, counts in old.stats().items():
                earlier_stats[name].update(counts)
        return {"rows": engine.select("item").features[0].table.rows}

    @app.get("/stats")
    def stats():
        with updating:
            latest = app.state.engine.stats()
            sums = {name: {what: n + earlier_stats[name][what] for what, n in latest[name].items()} for name in latest}
        return sums | {"deltas": deltas.stats()} if deltas else sums

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--deltas", type=Path, metavar="FOLDER", help="apply its files in name order, as they appear")
    arguments = parser.parse_args()
    if arguments.deltas and not arguments.model:
        parser.error("--deltas needs the model file that its deltas start from")
    if arguments.deltas and not arguments.deltas.is_dir():
        parser.error(f"there is no folder {arguments.deltas}")
    try:
        engine = ek.load(arguments.model, mmap=True, threads=1) if arguments.model else made_up_model()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    deltas = arguments.deltas and DeltaFollower(engine, arguments.deltas)
    uvicorn.run(make_app(engine, deltas), host="127.0.0.1", port=arguments.port)


if __name__ == "__main__":
    main()
