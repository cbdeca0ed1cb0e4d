"""Engines are values: training one never changes another that `astype` or `updated` made from it, or the reverse."""

import copy
import pickle
import threading

import numpy as np
import pytest
from reference import T

import embedkit as ek
from embedkit.processors import Modulo, Remap
from embedkit.training import SGD, Adagrad, Trainer

REQUEST = {"t": [0], "u": [1]}
RELATIONS = pytest.mark.parametrize(
    "relate", [lambda e: e.astype({"t": "float16"}), lambda e: e.updated("t", [4], T[4:])], ids=["astype", "updated"]
)


def engine_over(array=None, **options):
    tables = [ek.Table("t", T.copy()), ek.Table("u", T.copy() if array is None else array)]
    return ek.Engine([ek.Feature(table.name, table) for table in tables], **options)


def values(engine):
    return engine.lookup(REQUEST)[0, ::4].tolist()


def step(trainer):
    trainer.step(REQUEST, np.ones((1, 8)))


@RELATIONS
@pytest.mark.parametrize("trainer_first", [False, True])
def test_training_the_original_changes_the_users_array_and_no_relative(relate, trainer_first):
    original = engine_over(array := T.copy())
    trainer = Trainer(original, SGD(1)) if trainer_first else None
    child = relate(original)
    grandchild, selection = relate(child), child.select("u")
    trainer = trainer or Trainer(original, SGD(1))
    step(trainer)
    assert (values(original), array[1, 0]) == ([0, 1], 1) and values(child) == values(grandchild) == [1, 2]
    assert selection.lookup(REQUEST)[0, 0] == 2
    step(Trainer(child, SGD(2)))
    assert (values(original), values(child), values(grandchild)) == ([0, 1], [-1, 0], [1, 2])


@RELATIONS
def test_training_the_child_leaves_the_original_and_the_users_array(relate):
    original = engine_over(array := T.copy())
    child = relate(original)
    trainer = Trainer(child, Adagrad(1))
    step(trainer)
    step(trainer)
    assert values(child)[1] == pytest.approx(1 - 0.5**0.5) and values(original) == [1, 2] and (array == T).all()


@RELATIONS
def test_a_copy_shares_no_memory_that_can_be_written(relate, tmp_path):
    original = engine_over()
    taken = (child := relate(original)).tables["u"]
    original.tables["u"].data[:] = 9
    assert values(child) == [1, 2] and (taken.data == T).all()
    ek.save(original, tmp_path / "m")
    mapped = ek.load(tmp_path / "m", mmap=True)
    assert np.shares_memory((child := relate(mapped)).tables["u"].data, mapped.tables["u"].data)
    Trainer(mapped, None).assign("u", [1], np.zeros((1, 4)))
    assert (values(mapped), values(child)) == ([1, 0], [1, 9])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_relatives_that_are_copied_together_stay_apart(duplicate):
    first, second = duplicate([original := engine_over(), original.astype({"t": "float16"})])
    step(Trainer(first, SGD(1)))
    assert (values(first), values(second), values(original)) == ([0, 1], [1, 2], [1, 2])


def test_a_lookup_that_is_under_way_does_not_see_its_relatives_step():
    entered, stepped = threading.Event(), threading.Event()

    def wait(batch):
        entered.set()
        assert stepped.wait(60)
        return batch

    original = ek.Engine([ek.Feature("u", ek.Table("u", T.copy()), processors=[Modulo(5)])])
    original = ek.Engine([*original.features, ek.Feature("t", ek.Table("t", T.copy()), processors=[wait])])
    child, results = original.astype({"t": "float16"}), []
    (reader := threading.Thread(target=lambda: results.append(values(child)))).start()
    assert entered.wait(60)
    Trainer(original, SGD(1)).step(original.select("u").prepare(REQUEST), np.ones((1, 4)))
    stepped.set()
    reader.join()
    assert results == [[2, 1]] and child.stats()["u"]["ids"] == 1


def vectors_and_biases(bias_rows=2, others=lambda biases: []):
    ids, biases = Remap(["a", "b"]), ek.Table("biases", T[:bias_rows, :1])
    tables = [ek.Table("vectors", T[:2, :1]), biases]
    return ek.Engine([*(ek.Feature(t.name, t, key="k", processors=[ids]) for t in tables), *others(biases)])


@pytest.mark.parametrize("journey", ["none", "file", "pickle", "astype"])
def test_an_id_has_one_row_in_every_table_behind_its_vocabulary(tmp_path, journey):
    engine = vectors_and_biases().updated("vectors", ["p", "q"], [[10], [20]])
    if journey == "file":
        ek.save(engine, tmp_path / "m")
        engine = ek.load(tmp_path / "m")
    elif journey != "none":
        engine = pickle.loads(pickle.dumps(engine)) if journey == "pickle" else engine.astype("float16")
    engine = engine.updated("biases", ["r", "q"], [[-3], [-2]])
    assert engine.lookup({"k": ["p", "q", "r"]}).tolist() == [[10, 0], [20, -2], [0, -3]]
    engine = engine.updated("biases", ["p"], [[-1]]).updated("vectors", ["s", "r"], [[40], [30]])
    rows = engine.prepare({"k": ["p", "q", "r"]})
    assert rows["vectors"].ids.tolist() == rows["biases"].ids.tolist() == [2, 3, 4]
    assert engine.lookup({"k": list("pqrs")}).tolist() == [[10, -1], [20, -2], [30, -3], [40, 0]]


def test_a_row_that_another_feature_uses_is_not_taken():
    engine = vectors_and_biases(4, lambda biases: [ek.Feature("direct", biases)]).updated("vectors", ["p"], [[10]])
    assert engine.lookup({"k": ["p", "a"], "direct": [2, 3]}).tolist() == [[10, 0, 3], [1, 1, 4]]
