"""Races on each piece of state that threads share. They bite hardest without the GIL: `tox -e py314t`."""

import itertools
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embedkit as ek
from embedkit.processors import Remap, Truncate, Vocabulary
from embedkit.training import SGD, Trainer

THREADS = 4


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def together(*functions):
    """Each function's result, from threads that start at the same moment."""
    start = threading.Barrier(len(functions))

    def run(function):
        start.wait(60)
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))


def beside(write, *reads):
    """Call each of `reads` again and again while `write` runs."""
    finished = threading.Event()

    def writer():
        try:
            write()
        finally:
            finished.set()

    def reader(read):
        read()
        while not finished.is_set():
            read()

    together(writer, *(lambda read=read: reader(read) for read in reads))


def numbered(name="t", rows=100):
    """A table in which a row's one value is its number."""
    return ek.Table(name, np.arange(rows, dtype=np.float32)[:, None])


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_no_module_turns_the_gil_back_on(python, monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    code = """
        import importlib, pathlib, sys
        import embedkit as ek
        from embedkit._native.isa import selected
        root = pathlib.Path(ek.__file__).parent
        modules = [path.with_name(path.name.split(".")[0]).relative_to(root) for path in root.rglob("*.so")]
        for module in modules:
            if module.parent.name != "isa" or module.name in (selected.active, "portable"):
                importlib.import_module(".".join(["embedkit", *module.parts]))
        print(len(modules) > 10, sys._is_gil_enabled())
    """
    assert python(code) == "True False"


def test_requests_whose_keys_differ_and_the_counts_of_them():
    table, known = numbered(), Remap(np.arange(10))
    engine = ek.Engine([ek.Feature("a", table, processors=[known]), ek.Feature("b", table)], bad_ids="skip")
    bags, rounds = {"a": [[1, 2, 77]], "b": [[40, 500]], "c": [[9]]}, 500

    def ask():
        for keys in list(itertools.permutations(bags)) * rounds:
            assert engine.lookup(ek.Batch.from_lists({key: bags[key] for key in keys})).tolist() == [[3, 40]]

    together(*[ask] * THREADS)
    calls = 6 * rounds * THREADS
    assert engine.stats() == {"a": {"ids": 3 * calls, "unknown": calls}, "b": {"ids": 2 * calls, "unknown": 0}}
    assert engine.skipped_ids == calls


def test_what_a_batch_works_out_at_its_first_use():
    table = numbered()
    engine = ek.Engine([ek.Feature("a", table, processors=[Truncate(1)]), ek.Feature("b", table)])
    batches = [engine.prepare({"a": [[n % 100, 5], [7]]}, shared={"b": [[1, 2]]}) for n in range(1500)]
    views = [ek.Batch.from_lists({"a": [[n]], "b": [[3, 4]]})["b"] for n in range(1500)]

    def use():
        for n, (batch, view) in enumerate(zip(batches, views, strict=True)):
            assert batch["b"].ids.tolist() == [1, 2, 1, 2] and batch.ids.tolist() == [n % 100, 7, 1, 2, 1, 2]
            assert engine.lookup(batch).tolist() == [[n % 100, 3], [7, 3]] and view.ids.tolist() == [3, 4]

    together(*[use] * THREADS)


def test_lists_that_change_while_they_are_read():
    column = [[1000 + bag] * 5 for bag in range(20)]

    def change():
        for turn in range(30_000):
            column[turn % 20][:] = [int(str(1000 + turn % 20)) for _ in range(turn % 37)]  # new objects each time
            column[turn % 20] = list(column[turn % 20])

    def read():
        batch = ek.Batch.from_lists({"k": column})
        assert (batch.ids == np.repeat(np.arange(1000, 1020), batch.lengths)).all()

    beside(change, read, read)


def test_a_vocabulary_that_is_read_while_ids_come_and_go():
    words = Vocabulary(64)
    engine = ek.Engine([ek.Feature("word", ek.Table.random("t", 64, 4), processors=[words])])
    trainer, names = Trainer(engine, SGD(0.1)), [f"{number} " + "x" * (number % 50) for number in range(4000)]
    trainer.prepare({"word": ["kept", *names[:63]]})
    kept, vector = words(ek.Batch.from_lists({"word": ["kept"]})).ids[0], engine.lookup({"word": ["kept"]})
    asked, allowed = ek.Batch.from_lists({"word": [["kept", "never seen"]] * 50}), {"kept", *names}

    def admit():
        for start in range(63, len(names), 8):
            trainer.prepare({"word": ["kept", *names[start : start + 8]]})

    def map_ids():
        assert words(asked).ids.tolist() == [kept] * 50

    def name_rows():
        found = words.ids_of(np.arange(64)).tolist()
        assert found[kept] == "kept" and len(set(found)) == 64 and allowed.issuperset(found)

    def look_up():
        assert (engine.lookup(asked) == vector).all()

    beside(admit, map_ids, name_rows, look_up)


def test_copies_that_share_a_table_are_made_at_once():
    engine = ek.Engine([ek.Feature("shared", numbered()), ek.Feature("own", numbered("u"))])
    parents = [engine.astype({"u": "float16"}) for _ in range(THREADS)]
    copies = together(*(lambda its=its: [its.astype({"u": "float32"}) for _ in range(50)] for its in parents))
    Trainer(engine, {"t": SGD(1)}).step({"shared": [5], "own": [5]}, [[1.0, 1.0]])
    assert engine.lookup({"shared": [5], "own": [5]}).tolist() == [[4, 5]]
    assert all(copy.lookup({"shared": [5], "own": [5]}).tolist() == [[5, 5]] for its in copies for copy in its)


def test_steps_from_many_threads_lose_nothing():
    engine = ek.Engine([ek.Feature("f", numbered())])
    trainer = Trainer(engine, SGD(1))
    together(*[lambda: [trainer.step({"f": [0]}, [[-1.0]]) for _ in range(300)]] * THREADS)
    assert trainer.steps == engine.lookup({"f": [0]}).item() == 300 * THREADS
