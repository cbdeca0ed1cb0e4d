import json
import os
import pty
import signal
import subprocess
import sys
import termios

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from reference import T
from safetensors.numpy import save_file

import embedkit as ek

VALUES = np.random.default_rng(0).standard_normal((500, 8), np.float32)


@pytest.fixture
def run(tmp_path, command):
    ek.save(ek.Engine([ek.Feature("a", ek.Table("t", T)), ek.Feature("b", ek.Table("u", VALUES), key="a")]), "m")
    columns = {"a": [[0, 1], None, [4]], "w": [[1, 2], None, [3]], "name": ["x", "y", "z"]}
    pq.write_table(pa.table(columns), "in.parquet")
    pq.write_table(pa.table({"a": [0, 1, 2, 5]}), "bad.parquet")
    save_file({"t.weight": T, "big.weight": T.astype(float) * -1e5}, "c")
    for name in ("t", "big"):
        (tmp_path / f"{name}.toml").write_text(f'features.a = {{ table = "{name}", pooling = "sum" }}')
    return command


def test_info(run):
    report = run("info --json")
    assert report["instruction_set"] in report["instruction_sets"] and report["threads"] >= 1
    assert "cpu" in report["plugins"]["embedkit.backends"]["backend"] and "truncate" in run("info")


def test_inspect(run):
    report = run("inspect m --verify --json")
    assert report["tables"][1] == {"name": "u", "rows": 500, "dim": 8, "format": "float32", "bytes": 16000}
    assert report["features"][1]["columns"] == [4, 12] and "15.62 KiB" in run("inspect m")
    assert "F32[5, 4]" in run("inspect c")


def test_convert_reports_bytes_and_error(run):
    tables = run("convert m n --format float16 --format u=int4 --optimize --json")["tables"]
    packed = ek.load("n", verify=True).tables["u"].data
    np.testing.assert_array_equal(packed, ek.prepack(VALUES, "int4", optimize=True))
    misses = ek.unpack(packed, "int4") - VALUES
    assert [(t["format"], t["bytes"]) for t in tables] == [("float16", 40), ("int4", 4000)]
    assert tables[1]["relative_error"] == pytest.approx(np.linalg.norm(misses) / np.linalg.norm(VALUES))
    assert (tables[0]["max_error"], tables[1]["max_error"]) == (0, np.abs(misses).max())


def test_a_table_too_narrow_for_a_format_gets_the_way_out(run):
    engine = ek.Engine([ek.Feature("a", ek.Table("t", T)), ek.Feature("b", ek.Table("bias", T[:, :1]))])
    with pytest.raises(ValueError, match=r"table 'bias': int4 needs a width .* as in \{TABLE: 'int4', ...\}"):
        engine.astype("int4")
    ek.save(engine, "narrow")
    status, error = run("convert narrow n --format int4")
    assert status and "table 'bias': int4 needs a width" in error and "--format TABLE=FORMAT" in error
    tables = run("convert narrow n --format int4 --format bias=float32 --json")["tables"]
    assert [table["format"] for table in tables] == ["int4", "float32"]


def test_convert_within_a_budget(run):
    tables = run("convert m n --budget 8.1kB --json")["tables"]
    assert [(t["format"], t["bytes"]) for t in tables] == [("int2", 25), ("float16", 8000)]  # t's rows are constant
    assert 0 < tables[1]["relative_error"] < 0.001 and ek.load("n").tables["u"].format == "float16"
    assert [t["format"] for t in run("convert m n --budget 8060 --format t=float32 --json")["tables"]] == [
        "float32",
        "int4",
    ]


def test_convert_a_checkpoint(run):
    assert "float32 -> int8" in run("convert c n --config big.toml --format int8")
    assert ek.embedding(ek.load("n").tables["big"], 1).tolist() == [-2e5] * 4


def test_lookup_to_parquet_and_npy(run):
    assert run("lookup m in.parquet o.parquet --keep name --keep a --weights a=w --batch-size 2 --json")["rows"] == 3
    result = pq.read_table("o.parquet").to_pydict()
    assert list(result) == ["name", "a", "a_embedding", "b_embedding"]
    assert (result["name"], result["a_embedding"]) == (["x", "y", "z"], [[5] * 4, [0] * 4, [15] * 4])
    assert "leaving out 1 bad ids" in run("lookup m bad.parquet o.npy --bad-ids skip --batch-size 3")
    np.testing.assert_array_equal(np.load("o.npy")[:3], np.hstack([T[:3], VALUES[:3]]))


def test_lookup_of_no_rows(run):
    pq.write_table(pq.read_table("in.parquet")[:0], "in.parquet")
    run("lookup m in.parquet o.npy")
    assert np.load("o.npy").shape == (0, 12)


def test_plan(run, tmp_path):
    line = "plan m --workers 2 --memory 12kB --batch-size 8 --ids-per-sample u=3"
    (tmp_path / "p.json").write_text(json.dumps(report := run(f"{line} --json")))
    assert [shard["rows"] for shard in report["shards"] if shard["table"] == "u"] == [[0, 250], [250, 500]]
    assert run("plan p.json") == run(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lookup m bad.parquet o.parquet --batch-size 2", "where sample 0 is row 2: feature 'a', sample 1: id 5"),
        ("lookup m bad.parquet m.npy", "id 5"),
        ("lookup m in.parquet o.parquet --keep nome", "no column 'nome'"),
        ("lookup m in.parquet o.npy --keep name", "--keep needs a .parquet"),
        ("lookup m in.parquet o.csv", "must end in"),
        ("lookup m in.parquet in.parquet", "also an input"),
        ("lookup m t.toml o.npy", "t.toml"),
        ("lookup absent in.parquet o.npy", "absent: No such file"),
        ("lookup m in.parquet absent/o.npy", "absent/o.npy: No such file"),
        ("lookup m", "required: input, output"),
        ("convert c n", "--config"),
        ("convert c n --config m", "m is not valid TOML"),
        ("convert c n --config big.toml --format int4", "table 'big': row 0"),
        ("convert m n --format x=int4", "no table 'x'"),
        ("convert m n --format int3", "not 'int3'"),
        ("convert m n --format int8 --format int4", "both int4 and int8"),
        ("convert m n --budget 1kB", "need at least 2.95 KiB (3025 bytes)"),
        ("convert m n --budget 1MB --format int8", "--budget chooses"),
        ("inspect in.parquet", "in.parquet: not a safetensors file"),
        ("plan m --workers 1 --memory 10kB --batch-size 1", "table 'u' needs"),
        ("plan m --workers 1 --memory lots", "such as '10GiB'"),
        ("plan m", "needs --workers and --memory"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(run, line, message):
    before = sorted(os.listdir())
    status, error = run(line)
    assert status and message in error and error.count("\n") == 1
    assert sorted(os.listdir()) == before


@pytest.fixture
def hangup():
    """Sets what SIGHUP does, whatever the test run inherited."""
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


@pytest.mark.parametrize("kill", [signal.SIGTERM, signal.SIGHUP])
def test_a_kill_leaves_nothing_even_if_it_comes_twice(run, monkeypatch, hangup, kill):
    unlink = os.unlink
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(kill))
    monkeypatch.setattr(os, "unlink", lambda path: signal.raise_signal(kill) or unlink(path))
    before = sorted(os.listdir())
    assert run("convert m n") == (130, "embedkit: interrupted\n") and sorted(os.listdir()) == before
    assert signal.getsignal(kill) == signal.SIG_DFL


def test_under_nohup_a_hangup_is_ignored(run, monkeypatch, hangup):
    hangup(signal.SIG_IGN)
    monkeypatch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGHUP))
    run("convert m n")
    assert ek.load("n").width == 12


def test_samples_from_standard_input(run):
    line = "lookup m /dev/stdin o.npy --separator tab"
    subprocess.run([sys.executable, "-m", "embedkit", *line.split()], input=b"a\n4\n0\n", check=True)
    np.testing.assert_array_equal(np.load("o.npy")[:, :4], T[[4, 0]])


@pytest.mark.parametrize("line", ["convert m n", "lookup m in.parquet o.npy"])
def test_a_terminal_gets_a_progress_bar(run, line):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run([sys.executable, "-m", "embedkit", *line.split()], stderr=terminal, check=True)
    assert b"%|" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
