import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import embedkit as ek
from embedkit.cli.main import main

NAME, SHOWN = "é映\x1b[2J\n\x9b\u202e", r"é映\x1b[2J\n\x9b\u202e"
NAMING = ["inspect m", "inspect c", "convert m n", "lookup m in.csv o.npy", "plan m --workers 1 --memory 1GB"]
LINES = [*NAMING, "info", "info --json", "--version", "lookup --help"]


@pytest.fixture(autouse=True)
def files(command, tmp_path):
    table = ek.Table(NAME, np.ones((2, 4), np.float32))
    ek.save(ek.Engine([ek.Feature(NAME, table, key="a", processors=[ek.processors.Remap([5])])]), "m")
    save_file({NAME: np.ones((2, 4), np.float32)}, "c")
    (tmp_path / "in.csv").write_text("a\n5\n")


@pytest.mark.parametrize("line", NAMING)
def test_control_characters_in_names_are_shown_escaped(command, line):
    text = command(line)
    assert SHOWN in text and text.replace("\n", "").isprintable()
    assert json.dumps(NAME) in json.dumps(command(f"{line} --json"))


def test_errors_are_escaped_too(refused):
    assert r"\x1b[2J: No such file" in refused("inspect", "\x1b[2J")
    assert r"\x1b[2J" in refused("info", "\x1b[2J\n")


@pytest.mark.parametrize("line", NAMING)
def test_a_latin_1_terminal(monkeypatch, line):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(screen := io.BytesIO(), "latin-1"))
    assert main(line.split()) == 0 and b"\xe9\\u6620" in screen.getvalue()


@pytest.mark.parametrize("line", LINES)
def test_a_closed_standard_output(command, monkeypatch, line):
    monkeypatch.setattr(sys, "stdout", None)
    assert command(line) == (1, "embedkit: cannot write to standard output: it is closed\n")


def test_a_closed_standard_error(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stderr", None)
    assert "Wrote n" in command("convert m n")
    assert main(["inspect", "absent"]) == 1 and capsys.readouterr().out == ""


@pytest.mark.parametrize("line", ["inspect m", "--help"])
@pytest.mark.parametrize("cause", ["No space left on device", "Broken pipe"])
def test_a_failed_write_is_one_line_even_at_exit(line, cause):
    reader, pipe = os.pipe()
    os.close(reader)
    with open("/dev/full", "w") as full, open(pipe, "w") as broken:
        stdout = broken if cause == "Broken pipe" else full
        result = subprocess.run(
            [sys.executable, "-m", "embedkit", *line.split()], stdout=stdout, stderr=subprocess.PIPE
        )
    assert (result.returncode, result.stderr.decode()) == (1, f"embedkit: cannot write to standard output: {cause}\n")
