"""Exact top-k search, against faiss."""

from functools import partial

import faiss
import numpy as np

import embedkit as ek
from embedkit.tables.formats import FORMATS

from .timing import race, versus
from .workloads import M

DIM, K = 64, 100
QUANTIZERS = {"float16": "fp16", "bfloat16": "bf16", "int8": "8bit", "int8_compact": "8bit", "int4": "4bit"}
TARGETS = {"float32": 1, "int8": 1.1, "int4": 2.5}


def _index(values, format):
    """faiss's index with as many bits for each value, if it has one."""
    if format == "float32":
        index = faiss.IndexFlatIP(DIM)
    elif format in QUANTIZERS:
        quantizer = getattr(faiss.ScalarQuantizer, f"QT_{QUANTIZERS[format]}")
        index = faiss.IndexScalarQuantizer(DIM, quantizer, faiss.METRIC_INNER_PRODUCT)
        index.train(values)
    else:
        return None
    index.add(values)
    return index


def _recall(found, best):
    return float(np.mean([np.isin(rows, wanted) for rows, wanted in zip(found, best, strict=True)]))


def _compare(workload, table, index, batches, best, target):
    """`best` is a float64 search of the float32 rows, for all the batches' queries."""
    ours = [partial(ek.top_k, table, batch, K, threads=1) for batch in batches]
    recalls = {"Recall": _recall(np.vstack([call()[0] for call in ours]), best)}
    if table.format == "float32":
        assert recalls["Recall"] > 0.999
    if index is None:
        row = {"Workload": workload}
    else:
        theirs = [partial(index.search, batch, K) for batch in batches]
        recalls["faiss's recall"] = _recall(np.vstack([call()[1] for call in theirs]), best)
        row = versus(workload, race({"embedkit": ours, "faiss": theirs}), ["faiss"], target)
    return row | {name: f"{recall:.3f}" for name, recall in recalls.items()}


def _best(values, queries):
    wide = values.astype(np.float64)
    return [np.argpartition(wide @ query, -K)[-K:].copy() for query in queries.astype(np.float64)]


def top_k():
    faiss.omp_set_num_threads(1)
    rng = np.random.default_rng(0)
    values, queries = rng.standard_normal((M, DIM), np.float32), rng.standard_normal((512, DIM), np.float32)
    singles, best = queries[:16, None], _best(values, queries[:16])
    for format in FORMATS:
        table, workload = ek.Table("t", values).astype(format), f"One query, 1M rows, {format}"
        yield _compare(workload, table, _index(values, format), singles, best, TARGETS.get(format))

    faiss.cvar.distance_compute_blas_threshold = 20  # by default it would not use BLAS here, and be much slower
    values = values[:50_000]
    table, workload = ek.Table("t", values).astype("int8"), "512 queries, 50,000 rows, int8 (faiss in float32)"
    yield _compare(workload, table, _index(values, "float32"), [queries], _best(values, queries), 1)
