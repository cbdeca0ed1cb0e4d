"""Ways to fill, change, save and compare a Vocabulary."""

import sys

import numpy as np
import pytest

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.processors.id_mapping import entries_of
from embedkit.processors.listings import Listing
from embedkit.training import SGD, Trainer

LINUX = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def batch_of(ids, key="k"):
    return ek.Batch([key], ids, [0, len(ids)]) if isinstance(ids, np.ndarray) else ek.Batch.from_lists({key: [ids]})


def see(vocabulary, ids, now=0):
    """The rows that one call gives these ids. The counts and times stay with the vocabulary."""
    request = batch_of(ids) if isinstance(ids, np.ndarray) else {"k": [ids]}
    return Trainer(engine_of(vocabulary), SGD(1)).prepare(request, now=now).ids.tolist()


def put(vocabulary, listing):
    for action in entries_of(vocabulary).stage(listing).actions:
        action()


def free(vocabulary, rows):
    put(vocabulary, Listing.freeing(np.array(rows), np.array(rows)))


def moved(listing, rows):
    return listing._replace(places=np.array(rows), rows=np.array(rows))


def seen_before(vocabulary, time):
    return entries_of(vocabulary).stage_expiry(time).edit.freed_rows.tolist()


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
