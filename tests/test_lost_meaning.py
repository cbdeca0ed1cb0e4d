"""Input that a conversion would quietly turn into something else."""

from collections import deque

import numpy as np
import pandas as pd
import pytest
from reference import T, as_lists

import embedkit as ek
from embedkit.processors import Modulo, Truncate

MASKED = [np.ma.array([1, 2]), np.ma.array([3, 4], mask=[False, True])]
MASKED_FLOATS = [row.astype(np.float32) for row in MASKED]
TABLE = ek.Table("t", T)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ek.embedding_bag(T, MASKED, None),
        lambda: ek.embedding_bag(T, deque(MASKED), None),
        lambda: ek.embedding_bag(T, [[1, 2], [3, 4]], None, weights=MASKED_FLOATS),
        lambda: ek.embedding(T, [MASKED, tuple(MASKED)]),
        lambda: ek.embedding(T, [np.ma.stack(MASKED)]),
        lambda: ek.Batch(["a"], MASKED, None),
        lambda: ek.Batch.from_lists({"a": MASKED}),
        lambda: ek.Batch.from_arrow({"a": MASKED}),
        lambda: ek.Batch.from_arrow(pd.DataFrame({"a": pd.Series(MASKED, dtype=object)})),
        lambda: ek.Table("t", MASKED_FLOATS),
        lambda: ek.prepack(MASKED_FLOATS),
    ],
)
def test_masks_inside_lists_are_not_dropped(call):
    with pytest.raises(ValueError, match="masked entries"):
        call()


def test_masked_arrays_that_hide_nothing_or_are_not_read_are_fine():
    assert ek.embedding_bag(T, [MASKED[0]] * 2, None)[:, 0].tolist() == [5, 5]
    assert as_lists(ek.Batch.from_arrow({"a": [1, 2], "unread": MASKED}, ["a"])) == [[1], [2]]


@pytest.mark.parametrize("kind", [set, frozenset])
@pytest.mark.parametrize(
    "call",
    [
        lambda kind: ek.Feature("f", TABLE, processors=kind([Truncate(1), Modulo(2)])),
        lambda kind: ek.Engine(kind(ek.Feature(name, TABLE) for name in "ab")),
        lambda kind: ek.Batch.from_lists({"a": kind([(1,), (2,)])}),
        lambda kind: ek.Batch.from_lists({"a": [[1], [2]]}, {"a": kind([(1.0,), (2.0,)])}),
        lambda kind: ek.Batch.from_arrow({"a": kind([1, 2])}),
    ],
)
def test_a_set_is_refused_where_order_matters(call, kind):
    with pytest.raises(TypeError, match="must be a list, not a set"):
        call(kind)


def test_a_set_of_one_has_an_order():
    engine = ek.Engine({ek.Feature("a", TABLE, processors={Truncate(1)})})
    assert engine.lookup(ek.Batch.from_lists({"a": {(1, 2)}}))[0, 0] == 2
