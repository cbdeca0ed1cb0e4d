"""Exact top-k search, against faiss. `trained` needs the RATINGS variable to name MovieLens' ratings.csv."""

import os
import statistics
from functools import partial

import faiss
import numpy as np

import embedkit as ek
from embedkit._native.isa import selected as isa
from embedkit.search.probe import probing
from embedkit.tables.formats import FORMATS

from .timing import duration, race, verdict, versus
from .workloads import M

DIM = 64
FEWER_ROWS = 50_000
SINGLES, MANY = 32, 512  # queries that come one at a time, and together
PLACES = (10, 100)
QUANTIZERS = {"float16": "fp16", "bfloat16": "bf16", "int8": "8bit", "int8_compact": "8bit", "int4": "4bit"}
VNNI = isa.byte_dot == "vnni"
TARGETS = {  # for each of PLACES
    "index": (6, 4) if VNNI else (4, 3),
    "index against 8 bits": (2, 1.5) if VNNI else (None, None),
    "log-normal": (40, 15) if VNNI else (25, 10),
    "many, fewer rows": (3, 2) if VNNI else (1.5, 1.2),
    "many": (4, 3) if VNNI else (2, 1.5),
}

faiss.omp_set_num_threads(1)
# faiss uses BLAS from this many values in a call's queries. That is quicker for many queries, and slower for one.
faiss.cvar.distance_compute_blas_threshold = 20 * DIM


def _gaussian(rows, seed=0):
    """Aligned, like the rows of a model file."""
    return ek.Table("t", np.random.default_rng(seed).standard_normal((rows, DIM), np.float32)).astype("float32").data


def _one_at_a_time(queries):
    return list(queries[:SINGLES, None])


def _faiss_index(values, format="float32", metric="dot"):
    """faiss's index with as many bits for each value, if it has one. For cosines it holds rows of length 1."""
    faiss_metric = faiss.METRIC_L2 if metric == "l2" else faiss.METRIC_INNER_PRODUCT
    if metric == "cosine":
        values = values / np.linalg.norm(values, axis=1, keepdims=True)
    if format == "float32":
        index = faiss.IndexFlat(DIM, faiss_metric)
    elif format in QUANTIZERS:
        index = faiss.IndexScalarQuantizer(
            DIM, getattr(faiss.ScalarQuantizer, f"QT_{QUANTIZERS[format]}"), faiss_metric
        )
        index.train(values)
    else:
        return None
    index.add(values)
    return index


def _calls(search, batches, k, **options):
    return [partial(search, batch, k, **options) for batch in batches]


def _recall(found, best):
    return f"{np.mean([np.isin(rows, wanted) for rows, wanted in zip(found, best, strict=True)]):.3f}"


def _compare(workload, search, peer, values, batches, k, target=None, metric="dot"):
    """A row that sets `search` against a faiss index. Recall is against a full scan of `values`, the float32 rows."""
    ours = _calls(search, batches, k, metric=metric, threads=1)
    with probing("scan"):
        best = ek.top_k(values, np.vstack(batches), k, metric=metric)[0]
    with probing() as probe:
        found = np.vstack([call()[0] for call in ours])
    extra = {"Rows scored in full": f"{probe.scored // len(found):,}", "Recall": _recall(found, best)}
    workload = f"{workload}, k = {k}"
    if peer is None:
        return {"Workload": workload, "embedkit": duration(statistics.median(race({"ours": ours})["ours"]))} | extra
    theirs = _calls(peer.search, batches, k)
    extra["faiss's recall"] = _recall(np.vstack([call()[1] for call in theirs]), best)
    return versus(workload, race({"embedkit": ours, "faiss": theirs}), ["faiss"], target) | extra


def _for_each_k(workload, search, peer, values, batches, targets=(None, None)):
    for k, target in zip(PLACES, targets, strict=True):
        row = _compare(workload, search, peer, values, batches, k, target)
        assert row["Recall"] == "1.000"
        yield row


def top_k():
    values, queries = _gaussian(M), _gaussian(MANY, seed=1)
    singles, index, exact = _one_at_a_time(queries), ek.Index(values), _faiss_index(values)
    yield from _for_each_k("`Index`, one query, 1M rows", index.top_k, exact, values, singles, TARGETS["index"])
    workload, targets = "`Index`, one query, 1M rows, faiss inexact in 8 bits", TARGETS["index against 8 bits"]
    yield from _for_each_k(workload, index.top_k, _faiss_index(values, "int8"), values, singles, targets)

    uneven = values * np.random.default_rng(2).lognormal(0, 0.5, (len(values), 1)).astype(np.float32)
    workload, targets = "`Index`, one query, 1M rows of log-normal lengths", TARGETS["log-normal"]
    yield from _for_each_k(workload, ek.Index(uneven).top_k, _faiss_index(uneven), uneven, singles, targets)

    fewer = values[:FEWER_ROWS]
    workload, targets = f"{MANY} queries, {FEWER_ROWS:,} rows", TARGETS["many, fewer rows"]
    yield from _for_each_k(workload, partial(ek.top_k, fewer), _faiss_index(fewer), fewer, [queries], targets)
    workload = f"{MANY} queries, 1M rows"
    yield from _for_each_k(workload, partial(ek.top_k, values), exact, values, [queries], TARGETS["many"])


def _scan(values, *arguments, **options):
    with probing("scan"):
        return ek.top_k(values, *arguments, **options)


def equal_rows():
    """Rows that no bound can tell apart, against embedkit's own scan."""
    values, queries = _gaussian(M), _gaussian(MANY, seed=1)
    values[:] = values[0]
    fewer = values[:FEWER_ROWS]
    for workload, search, rows, batches in [
        ("`Index`, one query, 1M equal rows", ek.Index(values).top_k, values, _one_at_a_time(queries)),
        (f"{MANY} queries, {FEWER_ROWS:,} equal rows", partial(ek.top_k, fewer), fewer, [queries]),
    ]:
        for k in PLACES:
            searches = {"embedkit": search, "scan": partial(_scan, rows)}
            times = race({name: _calls(call, batches, k, threads=1) for name, call in searches.items()})
            yield versus(f"{workload}, k = {k}", times, ["scan"], 0.7)


def formats_and_metrics():
    values, queries, k = _gaussian(M), _gaussian(MANY, seed=1), PLACES[-1]
    singles, fewer = _one_at_a_time(queries), values[:FEWER_ROWS]
    for format, metric in [*((format, "dot") for format in FORMATS), ("float32", "cosine"), ("float32", "l2")]:
        table, small = (ek.Table("t", rows).astype(format) for rows in (values, fewer))
        name, peer = f"{format}, {metric}", _faiss_index(values, format, metric)
        compare = partial(_compare, k=k, metric=metric)
        yield compare(f"One query, 1M rows, {name}", partial(ek.top_k, table), peer, values, singles)
        yield compare(f"`Index`, one query, 1M rows, {name}", ek.Index(table).top_k, peer, values, singles)
        # Only in float32 does faiss use BLAS, which makes that its quickest form for many queries.
        workload, peer = f"{MANY} queries, {FEWER_ROWS:,} rows, {name}", _faiss_index(fewer, "float32", metric)
        yield compare(workload, partial(ek.top_k, small), peer, fewer, [queries])


def index_cost():
    values = _gaussian(M)
    for format in ("float32", "int8"):
        table = ek.Table("t", values).astype(format)
        seconds = statistics.median(race({"build": [partial(ek.Index, table, threads=1)]}, rounds=5)["build"])
        extra = (ek.Index(table).nbytes - table.nbytes) / table.rows
        for what, shown, value, unit, most in [
            ("Time to build", duration(seconds), seconds, " s", 1),
            ("Bytes a row beyond the rows", f"{extra:.1f}", extra, " bytes", 48),
        ]:
            target = verdict(value, most, at_most=True).replace("×", unit)
            yield {"Workload": f"{what}, 1M {format} rows", "embedkit": shown, "Target": target}


def _train(path, epochs=8, batch=256):
    """Users' and films' rows, from a softmax over the films in each batch of ratings."""
    pairs = np.loadtxt(path, np.int64, delimiter=",", skiprows=1, usecols=(0, 1))
    rng, columns, features = np.random.default_rng(0), [], []
    for name, ids in zip(("user", "film"), pairs.T, strict=True):
        distinct, rows = np.unique(ids, return_inverse=True)
        columns.append(rows)
        features.append(ek.Feature(name, ek.Table(name, rng.normal(0, 0.01, (len(distinct), DIM)))))
    engine, (users, films) = ek.Engine(features), columns
    trainer = ek.training.Trainer(engine, ek.training.RowwiseAdagrad(0.1))
    log_q = np.log(np.bincount(films) / len(films))
    for _ in range(epochs):
        for chosen in np.array_split(rng.permutation(len(pairs)), len(pairs) // batch + 1):
            clicks = ek.Batch.from_lists({"user": users[chosen], "film": films[chosen]})
            towers = np.hsplit(engine.lookup(clicks), 2)
            _, *grads = ek.training.softmax_loss(*towers, ids=films[chosen], log_q=log_q[films[chosen]])
            trainer.step(clicks, np.hstack(grads))
    return engine.tables["user"].data, engine.tables["film"].data


def trained():
    users, films = _train(os.environ["RATINGS"])
    queries, peer, rows = users[:MANY], _faiss_index(films), f"{len(films):,} films"
    yield from _for_each_k(f"`Index`, one user, {rows}", ek.Index(films).top_k, peer, films, list(queries[:, None]))
    yield from _for_each_k(f"{len(queries)} users, {rows}", partial(ek.top_k, films), peer, films, [queries])
