"""Files that are damaged on disk, or written over while they are in use."""

import os
import pickle
import shutil
import time

import numpy as np
import pytest

import embedkit as ek
from embedkit._system import files
from embedkit.processors import Remap
from embedkit.storage import model, reader
from embedkit.training import SGD, Trainer

ROWS = 5000
LAST = {"a": [ROWS - 1], "b": [ROWS - 1]}


def engine_of(value, rows=ROWS):
    tables = {name: ek.Table(name, np.full((rows, 16), value, np.float32)) for name in "ab"}
    ids = Remap(np.arange(rows))
    return ek.Engine([ek.Feature("a", tables["a"], processors=[ids]), ek.Feature("b", tables["b"])])


def zero_bytes(path, start=-64):
    with open(path, "r+b") as file:
        file.seek(start, os.SEEK_END if start < 0 else os.SEEK_SET)
        file.write(bytes(64))


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHECK_SECONDS", -1)
    ek.save(engine_of(1), tmp_path / "m")
    return tmp_path / "m"


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"mmap": False}, {"mmap": False, "verify": False}])
def test_a_small_file_is_verified(path, options):
    zero_bytes(path)
    with pytest.raises(ValueError, match=r"m: damaged: tensor 'tables\.b'"):
        ek.load(path, **options)


def test_a_large_file_is_mapped_and_verified_only_if_it_is_read(path, monkeypatch):
    zero_bytes(path)
    monkeypatch.setattr(model, "SMALL_FILE_BYTES", path.stat().st_size - 1)
    assert not ek.load(path).tables["a"].data.flags.writeable
    for options in ({"mmap": False}, {"verify": True}):
        with pytest.raises(ValueError, match="damaged"):
            ek.load(path, **options)


def assigned(engine, id):
    Trainer(engine, None).assign("a", [id], np.ones((1, 16)))
    return engine


COPIES = {
    "save": lambda e, to: ek.save(e, to),
    "save in place": lambda e, to: ek.save(e, to.with_name("m")),
    "save a selection": lambda e, to: ek.save(e.select("b"), to),
    "save a slice": lambda e, to: ek.save(ek.Engine([ek.Feature("f", ek.Table("t", e.tables["b"].data[1:]))]), to),
    "save a copy": lambda e, to: ek.save(e.astype({}), to),
    "save after assign": lambda e, to: ek.save(assigned(e, 3), to),
    "checkpoint": lambda e, to: Trainer(e, None).save(to),
    "grow": lambda e, to: assigned(e, ROWS),
    "astype": lambda e, to: e.astype("int8"),
    "astype of a table": lambda e, to: e.tables["b"].astype("float32"),
    "pickle": lambda e, to: pickle.dumps(e),
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_no_copy_hides_the_damage_of_a_mapped_file(path, copy, when):
    if when == "before":
        zero_bytes(path)
    engine = ek.load(path, mmap=True, verify=when == "after")
    zero_bytes(path)
    with pytest.raises(ValueError, match=r"m: damaged: tensor 'tables\.b'"):
        copy(engine, path.with_name("copy"))
    assert os.listdir(path.parent) == ["m"]


def test_nor_does_a_model_that_has_only_its_id_map(path, monkeypatch):
    monkeypatch.setattr(reader, "ALWAYS_CHECKED_BYTES", 1000)
    zero_bytes(path, 10_000)
    (ids,) = ek.load(path, mmap=True, verify=False).features[0].processors
    with pytest.raises(ValueError, match=r"damaged: tensor 'processors\.0"):
        ek.save(ek.Engine([ek.Feature("a", ek.Table.random("t", ROWS, 1), processors=[ids])]), path.with_name("copy"))


@pytest.mark.parametrize("rows", [ROWS, 1])
def test_a_small_model_is_unaffected_by_a_copy_over_its_file(path, rows):
    engine = ek.load(path)
    ek.save(engine_of(2, rows), path.with_name("other"))
    shutil.copyfile(path.with_name("other"), path)
    assert (engine.lookup(LAST) == 1).all()


@pytest.mark.parametrize("rows", [ROWS, 1])
def test_a_mapped_model_refuses_after_a_copy_over_its_file(path, rows):
    trainer = Trainer(ek.load(path), SGD(1), track_changes=True)
    engine = ek.load(path, mmap=True)
    trainer.step(LAST, np.ones((1, 32)))
    trainer.save_delta(path.with_name("delta"), engine.version)
    assert (engine.lookup(LAST) == 1).all()
    ek.save(engine_of(2, rows), path.with_name("other"))
    shutil.copy2(path.with_name("other"), path)
    time.sleep(0.02)  # lookups check once in each tick of a coarse clock
    for use in [
        lambda: engine.lookup(LAST),
        lambda: engine.prepare(LAST),
        lambda: engine.top_k("b", np.ones(16), 1),
        lambda: ek.embedding(engine.tables["b"], [0]),
        lambda: engine.apply(path.with_name("delta")),
        lambda: engine.astype("int8"),
        lambda: ek.save(engine, path.with_name("copy")),
    ]:
        with pytest.raises(ValueError, match="m was written over while it was in use"):
            use()


def test_a_copy_of_equal_bytes_is_refused_only_where_it_discards_changed_rows(path):
    changed, unchanged = assigned(ek.load(path, mmap=True), 3), ek.load(path, mmap=True)
    path.write_bytes(path.read_bytes())
    os.utime(path, (1, 1))
    assert (unchanged.tables["a"].data == 1).all()
    with pytest.raises(ValueError, match="written over"):
        changed.top_k("b", np.ones(16), 1)


def test_renaming_and_changing_the_mode_do_a_mapped_model_no_harm(path):
    engine = assigned(ek.load(path, mmap=True), 3)
    path.chmod(0o400)
    ek.save(engine_of(2), path)
    assert (engine.lookup(LAST) == 1).all()
    ek.save(engine, path)
    assert (ek.load(path).lookup(LAST) == 1).all()
