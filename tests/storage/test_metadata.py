import json
import os
import pickle

import pytest
from models import small_model

import embedkit as ek
from embedkit.cli.main import main

NOTES = {"commit": "9f2c", "embedkit_version": "mine", "": "two\nlines é \x1b[2J \ud800"}


@pytest.fixture
def path(tmp_path):
    ek.save(small_model(), tmp_path / "m", metadata=NOTES)
    return tmp_path / "m"


def test_it_stays_with_the_engine(path):
    engine = ek.load(path)
    engine.metadata.clear()
    updated = engine.updated("f0", [0], [[1, 2, 3, 4]])
    for successor in (engine, engine.astype("int8"), updated, pickle.loads(pickle.dumps(engine))):
        ek.save(successor, path)
        assert successor.metadata == ek.load(path).metadata == NOTES
    ek.save(engine, path, metadata={})
    assert ek.load(path).metadata == small_model().metadata == {} and engine.metadata == NOTES


def test_convert_keeps_it_and_inspect_shows_it(path, capsys):
    assert not main(["convert", str(path), f"{path}2", "--format", "int8"])
    assert not main(["inspect", f"{path}2"])
    shown = capsys.readouterr().out
    assert "9f2c" in shown and "\x1b" not in shown
    assert not main(["inspect", f"{path}2", "--json"])
    assert json.loads(capsys.readouterr().out)["metadata"] == NOTES


@pytest.mark.parametrize("metadata", [{"epochs": 3}, {1: "a"}, "note", [], {"long": "x" * 2**24}])
def test_bad_metadata_leaves_the_old_file(path, metadata):
    with pytest.raises((TypeError, ValueError), match=r"strings to strings|past the limit"):
        ek.save(small_model(), path, metadata=metadata)
    assert ek.load(path).metadata == NOTES and os.listdir(path.parent) == ["m"]
