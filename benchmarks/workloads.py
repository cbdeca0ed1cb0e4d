"""Seeded tables and ids."""

import functools

import numpy as np

import embedkit as ek

from .timing import SHARES

SAMPLES = 16_384
BATCHES = 32
M = 1_000_000
# The MLPerf DLRM-v2 shape, with rows capped at a million.
DLRM_ROWS = [M, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, M, M, 405282, 10, 2209, 11938, 155, 4, 976, 14, M, M, M,
             590152, 12973, 108, 36]  # fmt: skip
MULTI_HOT = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
BAG_LENGTHS = {"one-hot": [1] * 26, "multi-hot": MULTI_HOT}
KEYS = [f"f{i}" for i in range(26)]


def random_table(name, rows, dim, format, seed=0):
    """An aligned table. Values repeat every 65,537 rows, which saves set-up time and no memory traffic."""
    values = np.random.default_rng(seed).standard_normal((min(rows, 65537), dim), np.float32)
    block = ek.Table(name, values).astype(format).data
    return ek.Table(name, np.resize(block, (rows, block.shape[1])), format).astype(format)


def skewed_ids(rng, rows, count):
    """Rank floor(rows ** uniform), scattered over the table by a large prime."""
    return (rows ** rng.random(count)).astype(np.int64) * 2654435761 % rows


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)])


@functools.lru_cache(maxsize=1)
def dlrm_tables(format):
    return [random_table(f"t{i}", rows, 64, format, i) for i, rows in enumerate(DLRM_ROWS)]


def engine_of(tables, **options):
    return ek.Engine([ek.Feature(f"f{i}", table) for i, table in enumerate(tables)], **{"threads": 1, **options})


def requests(tables, lengths, size, count=None, dtype=np.int32):
    """(ids, offsets) pairs, by default enough for `SAMPLES` different samples in each share of a race."""
    rng, count = np.random.default_rng(size), count or SHARES * -(-SAMPLES // size)
    offsets = offsets_of(np.repeat(lengths, size)).astype(dtype)
    columns = [skewed_ids(rng, t.rows, (count, n * size)).astype(dtype) for t, n in zip(tables, lengths, strict=True)]
    return [(ids, offsets) for ids in np.hstack(columns)]


def batches(tables, lengths, size, count=None):
    keys = [f"f{i}" for i in range(len(tables))]
    return [ek.Batch(keys, *request) for request in requests(tables, lengths, size, count)]


def lookups(engine, some_batches):
    """One call for each batch, all into the same `out`."""
    out = engine.lookup(some_batches[0])
    return [functools.partial(engine.lookup, batch, out=out) for batch in some_batches]
