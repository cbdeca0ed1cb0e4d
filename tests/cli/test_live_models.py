"""The commands on a model with a `Vocabulary`, and on its deltas."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embedkit as ek
from embedkit.processors import Vocabulary
from embedkit.training import SGD, Trainer

TEXTS = ["007", "7", "é", "d"]


def train(ids):
    """Step n admits `ids[n]` with the vector [n + 1, n + 1], and writes the delta dN, the model mN and a checkpoint."""
    engine = ek.Engine([ek.Feature("item", ek.Table("items", np.zeros((8, 2))), processors=[Vocabulary(8)])])
    trainer, versions = Trainer(engine, SGD(1), init=0, track_changes=True), []
    for step, item in enumerate(ids):
        trainer.step(trainer.prepare({"item": [item]}), np.full((1, 2), -1.0 - step))
        if versions:
            trainer.save_delta(f"d{step}", versions[-1])
        else:
            ek.save(engine, "m")
            trainer.save("checkpoint")
        ek.save(engine, f"m{step}")
        versions.append(engine.version)
    return versions


@pytest.fixture
def versions(command):
    return train(TEXTS)


def same_bytes(one, other):
    return Path(one).read_bytes() == Path(other).read_bytes()


def test_deltas_give_the_full_export_and_one_that_is_in_is_passed_over(command, versions):
    serving = ek.load("m")
    assert "Applied 1 of 1" in command("apply m d1") and same_bytes("m", "m1")
    report = command("apply m d1 d2 d3 d2 --json")
    assert report == {"output": "m", "since": versions[1], "version": versions[3], "applied": ["d2", "d3"]}
    assert same_bytes("m", "m3")
    file = Path("m").stat().st_ino
    assert "Applied 0 of 1" in command("apply m d3") and Path("m").stat().st_ino == file
    assert serving.lookup({"item": TEXTS})[:, 0].tolist() == [1, 0, 0, 0]


def test_output_leaves_the_model_alone(command, refused, versions):
    command("apply m d1 d2 --output new")
    assert same_bytes("new", "m2") and same_bytes("m", "m0")
    command("apply m3 d1 --output new")
    assert same_bytes("new", "m3")
    assert "also an input" in refused("apply m d1 --output d1")


def test_a_checkpoint_needs_an_output(command, refused, versions):
    assert "--output" in refused("apply checkpoint d1")
    assert "--output" in refused("apply checkpoint d1 --output ./checkpoint")
    command("apply checkpoint d1 --output new")
    assert same_bytes("new", "m1")


def test_a_gap_is_refused_with_both_versions(refused, versions):
    error = refused("apply m d1 d3")
    assert "d3" in error and "missing" in error and versions[1] in error and versions[2] in error


def test_files_that_are_damaged_or_of_the_wrong_kind_change_nothing(refused, versions):
    for name in ("d2", "m0"):
        content = Path(name).read_bytes()
        Path(f"{name}-flipped").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    Path("d2-cut").write_bytes(Path("d2").read_bytes()[:-5])
    ek.save(ek.Engine([ek.Feature("item", ek.Table("items", np.ones((8, 2))))]), "other")
    assert "checksum" in refused("apply m d1 d2-flipped")
    assert "checksum" in refused("inspect d2-flipped")
    assert "checksum" in refused("apply m0-flipped d1")
    assert "d2-cut" in refused("apply m d1 d2-cut")
    assert "absent" in refused("apply m d1 absent")
    assert "another model" in refused("apply other d1")
    assert "delta" in refused("apply m m1") and "delta" in refused("apply d1 m")


def test_inspect_describes_a_delta(command, versions):
    report = command("inspect d2 --json")
    assert (report["since"], report["version"]) == (versions[1], versions[2])
    assert [(table["name"], table["changed"]) for table in report["tables"]] == [("items", 1)]
    assert report["vocabularies"] == [{"features": ["item"], "admitted": 1, "freed": 0}]
    assert versions[2] in command("inspect d2") and versions[2] in command("inspect m2")


@pytest.mark.parametrize("input", ["in.csv", "in.parquet"])
@pytest.mark.parametrize(
    ("ids", "kind"),
    [(TEXTS, pa.string()), ([-3, 7, 2**40, 0], pa.int64()), ([2**64 - 1, 2**63, 2**63 + 1, 5], pa.uint64())],
)
def test_lookup_and_recommend_follow_a_vocabulary(command, input, ids, kind):
    train(ids)
    command("apply m d1 d2")
    pq.write_table(pa.table({"item": pa.array(ids, kind)}), "in.parquet")
    Path("in.csv").write_text("\n".join(map(str, ["item", *ids])), "utf-8")
    assert command(f"lookup m {input} o.npy --json")["features"]["item"]["unknown"] == 1
    assert np.load("o.npy")[:, 0].tolist() == [1, 2, 3, 0]
    assert (
        command(f"recommend m {input} o.parquet --query item --items item --exclude item --json")["zero_queries"] == 1
    )
    found = pq.read_table("o.parquet")
    assert found["items"].type.value_type == kind
    assert found["items"].to_pylist()[:3] == [[ids[2], ids[1]], [ids[2], ids[0]], [ids[1], ids[0]]]
    assert found["scores"].to_pylist() == [[6, 4], [12, 4], [12, 6], []]


def test_a_vocabulary_that_is_still_empty_gives_empty_lists(command):
    ek.save(ek.Engine([ek.Feature("item", ek.Table("items", np.ones((8, 2))), processors=[Vocabulary(8)])]), "m")
    pq.write_table(pa.table({"item": ["a"]}), "in.parquet")
    command("recommend m in.parquet o.parquet --query item --items item --exclude item")
    assert pq.read_table("o.parquet").to_pylist() == [{"items": [], "scores": []}]


# Runs the command again and again, and kills it one write or rename later each time.
KILLED_AT_A_CALL = """
import os, signal, sys
from embedkit.cli.main import main

def count(frame, event, function):
    global calls_left
    if event == "c_call" and function.__name__ in ("write", "truncate", "flush", "fsync", "replace"):
        calls_left -= 1
        if calls_left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

main(["apply", "m0", "d1", "--output", "imported"])  # so that no child has to import anything
old = open("m0", "rb").read()
for calls_left in range(1000):
    with open("m", "wb") as file:
        file.write(old)
    if not (child := os.fork()):
        sys.setprofile(count)
        os._exit(main(["apply", "m", "d1", "d2", "d3"]))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.rename("m", f"left{status}.{calls_left}")
    if status != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(versions):
    subprocess.run([sys.executable, "-c", KILLED_AT_A_CALL], check=True, timeout=120)
    after_kills = {path.read_bytes() for path in Path().glob(f"left{-signal.SIGKILL}.*")}
    assert after_kills == {Path("m0").read_bytes(), Path("m3").read_bytes()}
