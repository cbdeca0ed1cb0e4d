"""Ways to fill, save and compare a Vocabulary without a trainer."""

import sys

import numpy as np
import pytest

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.processors.known_ids import raw_ids

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def batch_of(ids, key="k"):
    return ek.Batch([key], ids, [0, len(ids)]) if isinstance(ids, np.ndarray) else ek.Batch.from_lists({key: [ids]})


def see(vocabulary, ids, now=0):
    admissions, batch, texts = vocabulary.__entries__.admissions, batch_of(ids), None
    plan = admissions.plan([batch], now)
    if batch.kinds["k"] == "text" and len(plan.new_ids):
        by_hash = dict(zip(batch.ids.tolist(), ids, strict=True))
        texts = raw_ids([by_hash[bits] for bits in plan.new_ids.tolist()], "ids")
    admissions.stage(plan, texts)()
    return plan


def holding(ids, capacity=8, **options):
    vocabulary = Vocabulary(capacity, **options)
    see(vocabulary, ids)
    return vocabulary


def arrays_of(vocabulary):
    return vocabulary.state().arrays | vocabulary.index_arrays()


def saved_bytes(vocabulary):
    return {name: array.tobytes() for name, array in arrays_of(vocabulary).items()}


def engine_of(vocabulary):
    table = ek.Table("t", np.arange(1, vocabulary.table_rows + 1, dtype=np.float32)[:, None])
    return ek.Engine([ek.Feature("k", table, processors=[vocabulary])])


def reloaded(vocabulary, path):
    ek.save(engine_of(vocabulary), path)
    return next(iter(ek.load(path).features)).processors[0]
