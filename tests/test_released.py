"""Holds the code to what was released. The files in data/ were written by that release: never regenerate them."""

import json
import pickle

import numpy as np
import pytest
import surface
from models import BATCH, FIRST_COLUMNS, small_model
from reference import ROOT, T, as_lists

import embedkit as ek
from embedkit.sharding import Plan, ShardedBackend

RELEASE = ROOT / "tests/data/0.1.0"
SURFACE = json.loads((RELEASE / "surface.json").read_text())


def unpickled(name):
    return pickle.loads((RELEASE / f"{name}.pickle").read_bytes())


def test_no_name_parameter_or_flag_is_lost():
    assert list(surface.breaks(SURFACE, surface.describe())) == []


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        (lambda a, *, c=2: None, "lost b"),
        (lambda b, a=1, *, c=2: None, "by position"),
        (lambda a, new=0, b=1, *, c=2: None, "by position"),
        (lambda a, *, b=1, c=2: None, "changed b"),
        (lambda a, b=5, *, c=2: None, "changed b"),
        (lambda a, b=1, *, c=2, new: None, "now requires new"),
        (lambda a=0, b=1, new=0, *, c=2, other=0: None, None),
    ],
)
def test_what_counts_as_a_break(changed, complaint):
    released = {"f": surface.parameters(lambda a, b=1, *, c=2: None)}
    found = "; ".join(surface.breaks(released, {"f": surface.parameters(changed)}))
    assert complaint in found if complaint else not found
    assert list(surface.breaks(released, {})) == ["f is gone"]


def test_the_compiled_constructor_keeps_its_parameters():
    """Python cannot read this signature, so surface.json lacks it."""
    for batch in ek.Batch(["k"], [7], [0, 1], [2]), ek.Batch(keys=["k"], ids=[7], offsets=[0, 1], weights=[2]):
        assert (batch.keys, as_lists(batch), batch.weights.tolist()) == (("k",), [[7]], [2])


def test_a_pickled_table():
    table = unpickled("table")
    assert table.spec == ek.TableSpec("t", 5, 4, "int4")
    assert ek.embedding(table, range(5)).tolist() == T.tolist()


def test_a_pickled_batch():
    batch = unpickled("batch")
    assert type(batch) is ek.Batch and batch.keys == ("k",)
    assert (as_lists(batch), as_lists(batch, batch.weights)) == ([[0, 1, 2], []], [[1, 2, 4], []])


def test_a_pickled_engine_with_processors():
    engine = unpickled("engine")
    assert engine.lookup(BATCH).tolist() == [np.repeat(FIRST_COLUMNS, 4).tolist(), [0] * 24]
    assert repr(engine) == repr(ek.Engine(small_model().features, bad_ids="skip", threads=2))
    assert engine.features[1].processors[0] is engine.features[3].processors[0]


def test_a_pickled_sharded_engine():
    engine = unpickled("sharded_engine")
    assert "ShardedBackend(<12 shards on 2 workers>)" in repr(engine)
    assert engine.lookup(BATCH).tolist() == [np.repeat(FIRST_COLUMNS, 4).tolist(), [0] * 24]


def test_a_plan():
    text = (RELEASE / "plan.json").read_text()
    plan = Plan.from_json(text)
    assert json.loads(plan.to_json()) == json.loads(text)
    assert [(shard.table, shard.cached) for shard in plan.shards] == [("large", True), ("t", False), ("t", False)]
    engine = ek.Engine([ek.Feature("k", ek.Table("t", T))], backend=ShardedBackend(plan))
    assert engine.lookup(BATCH).tolist() == [[17] * 4, [0] * 4]


def test_subclasses_with_their_own_constructors():
    class Halves(ek.processors.PositionWeighted):
        def __init__(self, count):
            super().__init__([0.5] * count)

    class Seen(ek.Feature):
        def __init__(self, table):
            super().__init__("k", table, processors=[Halves(3)], padding_id=-1)

    engine = ek.Engine([Seen(ek.Table("t", T))])
    assert engine.astype("float16").lookup(BATCH).tolist() == engine.lookup(BATCH).tolist() == [[8.5] * 4, [0] * 4]
