import json
import os
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from reference import T
from safetensors.numpy import save_file

import embedkit as ek
from embedkit.cli.main import main

CONFIG = {"features": {"a": {"table": "t", "pooling": "sum"}, "b": {"table": "u", "pooling": "sum"}}}
STATE = {"t.weight": T, "u.weight": T * 10}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.toml").write_text(
        '[features]\na = {table = "t", pooling = "sum"}\nb = {table = "u", pooling = "sum"}'
    )
    (tmp_path / "shards").mkdir()
    for number, name in enumerate(STATE, 1):
        save_file({name: STATE[name]}, f"shards/model-0000{number}-of-00002.safetensors")
    write_index()
    return tmp_path


def write_index(**changes):
    homes = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(STATE, 1)}
    with open(f"shards/{INDEX}", "w") as file:
        json.dump({"metadata": {"total_size": 160}, "weight_map": homes | changes}, file)


def values(engine):
    return engine.lookup({"a": [0], "b": [2]})[0, ::4].tolist()


@pytest.mark.parametrize("source", ["shards", f"shards/{INDEX}", "plain.npz", "packed.npz", "one"])
def test_every_kind_of_file_is_imported_converted_and_listed(source, capsys):
    np.savez("plain.npz", **STATE)
    np.savez_compressed("packed.npz", **{name: np.asfortranarray(rows, ">f4") for name, rows in STATE.items()})
    os.mkdir("one")
    save_file(STATE, "one/model.safetensors")
    assert values(ek.interop.from_checkpoint(source, CONFIG)) == [1, 30]
    assert main(["inspect", source, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tensors"] == [
        {"name": name, "dtype": "F32", "shape": [5, 4], "bytes": 80} for name in STATE
    ]
    assert main(["convert", source, "model", "--config", "c.toml"]) == 0
    assert values(ek.load("model")) == [1, 30]


def test_shards_may_be_links_and_may_lack_an_index():
    os.rename("shards/model-00001-of-00002.safetensors", "blob")
    os.symlink("../blob", "shards/model-00001-of-00002.safetensors")
    assert values(ek.interop.from_checkpoint("shards", CONFIG)) == [1, 30]
    os.remove(f"shards/{INDEX}")
    assert values(ek.interop.from_checkpoint("shards", CONFIG)) == [1, 30]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"u.weight": "../outside"}, "outside the index's folder"),
        ({"u.weight": "{folder}/outside"}, "outside the index's folder"),
        ({"u.weight": "gone"}, "gone: this shard is missing"),
        ({"v.weight": "model-00001-of-00002.safetensors"}, r"lists \['v.weight'\], which its shards lack"),
        ({"v.weight": "twice"}, r"twice: an earlier shard also has \['u.weight'\]"),
        ({"u.weight": "pointer"}, "pointer: .*git-lfs pointer"),
        ({"u.weight": INDEX}, "it is JSON"),
    ],
)
def test_a_bad_index_is_refused(folder, changes, message):
    for path in ("outside", "shards/twice"):
        save_file({"u.weight": T}, path)
    (folder / "shards/pointer").write_bytes(POINTER)
    write_index(**{name: shard.format(folder=folder) for name, shard in changes.items()})
    with pytest.raises(ValueError, match=message):
        ek.interop.from_checkpoint("shards", CONFIG)


def test_a_missing_shard_is_refused_without_an_index():
    os.remove(f"shards/{INDEX}")
    os.rename("shards/model-00002-of-00002.safetensors", "shards/other-00002-of-00002.safetensors")
    for _ in range(2):
        with pytest.raises(ValueError, match="only 1 of 2 shards"):
            ek.interop.from_checkpoint("shards", {"features": {"a": CONFIG["features"]["a"]}})
        Path("shards/other-00002-of-00002.safetensors").unlink(missing_ok=True)


@pytest.mark.parametrize("source", ["part", "part/model-00001-of-00002.safetensors"])
def test_a_tensor_of_a_missing_shard_is_not_taken_for_another(source):
    os.mkdir("part")
    save_file({"teacher.items.weight": np.ones((2, 1), np.float32)}, shard := "part/model-00001-of-00002.safetensors")
    config = {"features": {"a": {"table": "items", "pooling": "sum"}}}
    with pytest.raises(ValueError, match="shards"):
        ek.interop.from_checkpoint(source, config)
    named = config | {"tables": {"items": {"tensor": "teacher.items.weight"}}}
    assert ek.interop.from_checkpoint(shard, named).lookup({"a": [0]}).tolist() == [[1]]


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8"])
def test_big_endian_arrays(dtype):
    state = {name: rows.astype(dtype) for name, rows in STATE.items()}
    np.savez("c.npz", **state)
    assert values(ek.interop.from_checkpoint("c.npz", CONFIG)) == [1, 30]
    assert values(ek.interop.from_checkpoint(state, CONFIG)) == [1, 30]


def test_an_npz_that_claims_more_than_it_holds():
    with zipfile.ZipFile("c.npz", "w") as archive, archive.open("t.weight.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 4)})
    with pytest.raises(ValueError, match="claims more values than it holds"):
        ek.interop.from_checkpoint("c.npz", CONFIG)


def test_a_tar_archive_is_named():
    with tarfile.open("c.tar", "w") as archive:
        archive.add("shards")
    with pytest.raises(ValueError, match="a tar archive; unpack it first"):
        ek.interop.from_checkpoint("c.tar", CONFIG)


def test_convert_does_not_write_over_a_shard(capsys):
    assert main(["convert", "shards", "shards/model-00001-of-00002.safetensors", "--config", "c.toml"]) == 1
    assert "is also an input" in capsys.readouterr().err


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("source", ["ranks", "ranks/shard-00001-model-00001-of-00001.safetensors"])
def test_any_one_ranks_file_is_refused(source, offset):
    os.mkdir("ranks")
    info = json.dumps({name: {"saved_offsets": [offset, 0]} for name in STATE})
    save_file(STATE, "ranks/shard-00001-model-00001-of-00001.safetensors", {"DCP_SHARDING_INFO": info})
    with pytest.raises(ValueError, match=r"parts of tables; consolidate"):
        ek.interop.from_checkpoint(source, CONFIG)


def test_an_index_vouches_for_a_ranks_file_only_if_nothing_is_missing():
    shard, info = "shards/model-00002-of-00002.safetensors", '{"u.weight": {"saved_offsets": [0, 0]}}'
    save_file({"u.weight": T * 10}, shard, {"DCP_SHARDING_INFO": info})
    assert values(ek.interop.from_checkpoint("shards", CONFIG)) == [1, 30]
    save_file({"u.weight": T[:3]}, shard, {"DCP_SHARDING_INFO": info})
    for source in ("shards", shard):
        with pytest.raises(ValueError, match="consolidate"):
            ek.interop.from_checkpoint(source, CONFIG)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("nest", [None, "state_dict", "model", "net"])
def test_a_state_dict_in_memory_is_found_and_copied(prefix, nest):
    state = {f"{prefix}t.weight": T.copy(), f"{prefix}tower._orig_mod.u.weight": T * 10}
    if nest != "net":
        state[f"{prefix}other.t.weight"] = -T
    given = {nest: state, "epoch": 3, "optimizer": {"state": {0: {"sum": T}}}} if nest else state
    engine = ek.interop.from_checkpoint(given, CONFIG | {"tables": {"u": {"tensor": "tower.u.weight"}}})
    state[f"{prefix}t.weight"] += 1
    assert values(engine) == [1, 30]


def test_a_wrapper_around_one_part_does_not_settle_an_ambiguity():
    with pytest.raises(ValueError, match="could be any of"):
        ek.interop.from_checkpoint({"module.t.weight": T, "ema.t.weight": -T, "u.weight": T}, CONFIG)


def test_tied_weights_are_one_table(capsys):
    save_file({"m.t.weight": T}, "tied", {"m.u.weight": "m.t.weight", "format": "pt"})
    with pytest.raises(ValueError, match=r"dropped 'm\.u\.weight'"):
        ek.interop.from_checkpoint("tied", CONFIG)
    engine = ek.interop.from_checkpoint({"t.weight": T, "u.weight": T[:]}, CONFIG)
    assert list(engine.tables) == ["t"] and values(engine) == [1, 3]
    assert main(["inspect", "tied"]) == 0 and "tied to m.t.weight" in capsys.readouterr().out
    assert values(ek.interop.from_checkpoint({"t.weight": T[:3], "u.weight": T[::2]}, CONFIG)) == [1, 5]
    twice = CONFIG | {"tables": {"u": {"tensor": "t.weight"}}}
    assert list(ek.interop.from_checkpoint("tied", twice).tables) == ["t", "u"]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_nothing_is_unpickled(folder):
    np.savez("c.npz", **{"t.weight": np.array([[Trap()]]), "u.weight": T})
    (folder / "c.pkl").write_bytes(pickle.dumps(Trap()))
    for source, message in [("c.npz", "allow_pickle=False"), ("c.pkl", "it is a pickle")]:
        with pytest.raises(ValueError, match=message):
            ek.interop.from_checkpoint(source, CONFIG)
    assert not os.path.exists("sprung")


def test_a_torch_file_without_torch_says_what_is_needed(python):
    with zipfile.ZipFile("c.pt", "w") as archive:
        archive.writestr("c/data.pkl", b"")
    code = (
        'import sys; sys.modules["torch"] = None; import embedkit; embedkit.interop.from_checkpoint("c.pt", "c.toml")'
    )
    assert "c.pt: torch.save wrote it, so it needs PyTorch" in python(code, fails=True)


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (POINTER, "a git-lfs pointer"),
        (b"", "empty"),
        (b"\n<!DOCTYPE html>", "a web page"),
        (b'{"data":{"a": 1}}', "JSON"),
        (b"PAR1" + bytes(20), "a Parquet file"),
        (b"\x1f\x8b" + bytes(20), "compressed"),
    ],
)
@pytest.mark.parametrize("name", ["x.safetensors", "x.pt", "x.npz"])
def test_a_file_that_is_something_else_is_named(folder, capsys, name, contents, words):
    (folder / name).write_bytes(contents)
    for read in (ek.load, lambda path: ek.interop.from_checkpoint(path, CONFIG)):
        with pytest.raises(ValueError, match=f"^{name}: .*it is {words}"):
            read(name)
    assert main(["inspect", name]) == 1 and words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("contents", "words"),
    [(b"", "empty"), (b"# later\n", "no features"), (b"[features]", "no features"), (POINTER, "git-lfs pointer")],
)
def test_a_config_that_is_something_else_is_the_one_blamed(folder, contents, words):
    (folder / "c.toml").write_bytes(contents)
    with pytest.raises(ValueError, match=rf"^c\.toml.*{words}") as error:
        ek.interop.from_checkpoint("shards", "c.toml")
    assert "shards" not in str(error.value)


def test_other_mistaken_sources(folder):
    np.savez("whole.npz", **STATE)
    (folder / "cut.npz").write_bytes((folder / "whole.npz").read_bytes()[:-30])
    (folder / "config.json").write_text("{}")
    os.mkdir("none")
    cases = {"cut.npz": "truncated", "config.json": "not an index", ".": "name one", "none": "no checkpoint"}
    for source, message in cases.items():
        with pytest.raises(ValueError, match=message):
            ek.interop.from_checkpoint(source, CONFIG)
    for source in ("shards", f"shards/{INDEX}", "whole.npz"):
        with pytest.raises(ValueError, match="embedkit convert --config"):
            ek.load(source)


def test_a_pruned_table_needs_its_mapping():
    state = STATE | {"t.index_remappings_array": np.int32([-1, 4, 0])}
    with pytest.raises(ValueError, match=r"table 't' is pruned or remapped by 't\.index_remappings_array'"):
        ek.interop.from_checkpoint(state, CONFIG)
