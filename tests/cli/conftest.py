import json

import pytest

from embedkit.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a line in an empty folder. It gives (status, error) on failure, and else what was printed."""
    monkeypatch.chdir(tmp_path)

    def call(line, *more):
        try:
            status = main([*line.split(), *more])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return (status, err) if status else json.loads(out) if "--json" in line else out + err

    return call


@pytest.fixture
def refused(command, tmp_path):
    """Runs a line that must fail in one line and change no file, and gives that line."""

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def call(line, *more):
        before = files()
        status, error = command(line, *more)
        assert status and error.count("\n") == 1 and files() == before
        return error

    return call
