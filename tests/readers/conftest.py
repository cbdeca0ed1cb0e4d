"""Fixtures that read a file through the command line and as a vocabulary."""

import json
from pathlib import Path

import numpy as np
import pytest
from saved_files import BITS, vocabulary

import embedkit as ek
from embedkit._checks.brevity import LONGEST_MESSAGE
from embedkit.cli.main import main
from embedkit.interop.value_files import read_values
from embedkit.processors import Remap


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lookup(capsys):
    """Gives the sum of 2**row for each sample, and the notes. An error is raised as a ValueError."""

    def call(path, processor, *flags, key="item_id", output="o.npy"):
        ek.save(ek.Engine([ek.Feature(key, BITS, processors=[processor])]), "m")
        status, (out, err) = main(["lookup", "m", path, output, "--json", *flags]), capsys.readouterr()
        if status:
            assert err.count("\n") == 1 and len(err) <= LONGEST_MESSAGE + 1
            raise ValueError(err)
        return np.load(output)[:, 0].tolist() if output == "o.npy" else None, json.loads(out)["notes"]

    return call


@pytest.fixture(params=["command", "vocabulary"])
def check(request, lookup):
    """Asserts that the column item_id holds `ids`. Options are spelled as in a config."""

    def call(path, ids, **options):
        expected = [2**row for row in range(len(ids))]
        if request.param == "vocabulary":
            integers = isinstance(ids[0], int)
            assert vocabulary(path, **{"column": "item_id", "integers": integers} | options)(ids) == expected
            assert len(read_values({"file": Path(path), "column": "item_id", "text": True} | options).items) == len(ids)
            return
        flags = []
        for name, value in options.items():
            value = ",".join(value) if name == "names" else f"item_id={value}" if name == "column" else value
            flags += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
        assert lookup(path, Remap(ids), *flags) == (expected, [])

    return call
