"""A small recommendation service on this machine's loopback address.

Usage: python examples/serve.py [model.safetensors] [--port 8000]

The model needs the features "history" and "item", which share one table and one `Remap` of strings. Without a file it
makes one up. New items last until the service stops. It needs `pip install fastapi uvicorn`.
"""

import argparse
import threading
from collections import Counter

import numpy as np
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import embedkit as ek


class Wish(BaseModel):
    history: list[str]
    count: int = Field(10, ge=1, le=1000)


class Candidates(BaseModel):
    history: list[str]
    items: list[str]


class Vectors(BaseModel):
    items: list[str]
    vectors: list[list[float]]


def made_up_model():
    names = ek.processors.Remap([f"item {number}" for number in range(10_000)])
    table = ek.Table("items", np.random.default_rng(0).normal(size=(10_000, 64))).astype("int8_compact")
    history = ek.Feature("history", table, pooling="mean", processors=[names])
    return ek.Engine([history, ek.Feature("item", table, processors=[names])], threads=1)


def item_feature(engine):
    """Its table, and the `Remap` of that table's rows."""
    feature = next(feature for feature in engine.features if feature.name == "item")
    return feature.table, next(step for step in feature.processors if isinstance(step, ek.processors.Remap))


def make_app(first_engine):
    app = FastAPI(title="embedkit example")
    # A request reads this reference once, so its whole reply comes from one model, and readers need no lock.
    app.state.engine = first_engine
    updating, earlier_stats = threading.Lock(), {name: Counter() for name in first_engine.columns}

    @app.exception_handler(ValueError)
    @app.exception_handler(IndexError)
    def refuse(request, error):
        return JSONResponse({"detail": str(error)}, status_code=422)

    @app.post("/recommend")
    def recommend(wish: Wish):
        engine = app.state.engine
        table, names = item_feature(engine)
        prepared = engine.prepare({"history": [wish.history], "item": [None]})
        user = engine.lookup(prepared)[:, engine.columns["history"]]
        (rows,), (scores,) = ek.top_k(table, user, wish.count, exclude=prepared["history"], threads=1)
        return {"items": names.ids_of(rows[rows >= 0]).tolist(), "scores": scores[rows >= 0].tolist()}

    @app.post("/rank")
    def rank(candidates: Candidates):
        engine = app.state.engine
        prepared = engine.prepare({"item": candidates.items}, shared={"history": [candidates.history]})
        pooled, known = engine.lookup(prepared), prepared["item"].lengths > 0
        scores = (pooled[:, engine.columns["history"]] * pooled[:, engine.columns["item"]]).sum(axis=1, dtype=float)
        order = [place for place in np.argsort(-scores, kind="stable") if known[place]]
        unknown = [item for item, found in zip(candidates.items, known, strict=True) if not found]
        return {"items": [candidates.items[i] for i in order], "scores": scores[order].tolist(), "unknown": unknown}

    @app.put("/items")
    def put_items(new: Vectors):
        with updating:  # two updates at once would each start from the same engine, and one would be lost
            old = app.state.engine
            app.state.engine = engine = old.updated("item", new.items, new.vectors)
            for name, counts in old.stats().items():
                earlier_stats[name].update(counts)
        return {"rows": item_feature(engine)[0].rows}

    @app.get("/stats")
    def stats():
        with updating:
            latest = app.state.engine.stats()
            return {name: {what: n + earlier_stats[name][what] for what, n in latest[name].items()} for name in latest}

    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    engine = ek.load(arguments.model, threads=1) if arguments.model else made_up_model()
    uvicorn.run(make_app(engine), host="127.0.0.1", port=arguments.port)


if __name__ == "__main__":
    main()
