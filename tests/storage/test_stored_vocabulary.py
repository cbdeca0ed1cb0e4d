"""A Remap in a model file: mapped like a table, counted like one, and harmless when damaged."""

import contextlib
import json

import hashing
import numpy as np
import pytest
from models import split_file, with_manifest
from reference import T
from safetensors.numpy import load_file

import embedkit as ek
from embedkit.cli.main import main
from embedkit.processors import Remap

COUNT = 140_000  # so that each array passes the size up to which loading checks it
WORDS = [f"item {i}" for i in range(COUNT)]
SAMPLE = {"k": [*WORDS[::1000], "absent"]}


@pytest.fixture(scope="module")
def model():
    return ek.Engine([ek.Feature("k", ek.Table("t", T), processors=[Remap(WORDS, np.arange(COUNT) % 3)])])


@pytest.fixture
def path(model, tmp_path):
    ek.save(model, tmp_path / "m")
    return tmp_path / "m"


def overwrite(path, name, value):
    header, data = split_file(raw := path.read_bytes())
    start, stop = header[f"processors.0.{name}"]["data_offsets"]
    np.memmap(path, np.int64, "r+", len(raw) - len(data) + start, (stop - start) // 8)[:] = value


@pytest.mark.parametrize("mmap", [True, False])
def test_round_trip(model, path, mmap):
    loaded = ek.load(path, mmap=mmap, verify=True)
    assert loaded.lookup(SAMPLE).tolist() == model.lookup(SAMPLE).tolist()
    assert loaded.features[0].processors[0].ids_of([2]).tolist() == ["item 2"]
    ek.save(loaded, path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_the_hash_table_is_as_documented(path):
    slots = load_file(path)["processors.0.slots"]
    for number in range(0, COUNT, 997):
        bits = id = hashing.of_text(WORDS[number])
        for _ in range(2):
            bits = bits * 0x9E3779B97F4A7C15 % 2**64
            bits ^= bits >> 32
        place = bits % 2**32 * len(slots) >> 32
        while slots[place, 1] >= 0 and slots[place, 0] != id:
            place = (place + 1) % len(slots)
        assert slots[place].tolist() == [id, number % 3]


@pytest.mark.parametrize("name", ["slots", "rows", "text_offsets"])
@pytest.mark.parametrize("value", [0, -1, 2**62, "random"])
def test_damage_cannot_make_a_lookup_stray_or_spin(path, rng, name, value):
    count = load_file(path)[f"processors.0.{name}"].size
    overwrite(path, name, rng.integers(-(2**63), 2**63, count) if value == "random" else value)
    engine = ek.load(path, mmap=True, verify=False)
    assert set(engine.lookup(SAMPLE).ravel()) <= {0, 1, 2, 3}
    with contextlib.suppress(IndexError, ValueError):
        engine.features[0].processors[0].ids_of([0, 1, 2])
    with pytest.raises(ValueError, match=f"'processors.0.{name}' does not match its checksum"):
        ek.load(path, verify=True)


def test_a_damaged_row_is_a_bad_id(path):
    slots = load_file(path)["processors.0.slots"]
    overwrite(path, "slots", np.where(slots == 0, 2**62, slots).ravel())
    with pytest.raises(IndexError, match=str(2**62)):
        ek.load(path, mmap=True, verify=False).lookup(SAMPLE)


@pytest.mark.parametrize("name", ["slots", "text", "text_offsets", "rows", "largest_row"])
def test_an_array_of_another_shape_is_refused(path, name):
    def change(manifest):
        manifest["processors"][0]["arrays"][name] = "tables.t"

    path.write_bytes(with_manifest(path.read_bytes(), change))
    with pytest.raises(ValueError, match="must be"):
        ek.load(path)


def test_inspect_and_plan_count_its_bytes(path, capsys):
    size = sum(array.nbytes for name, array in load_file(path).items() if name.startswith("processors."))
    assert size > 48 * COUNT

    def report(*arguments):
        assert not main([*arguments, "--json"])
        return json.loads(capsys.readouterr().out)

    described = report("inspect", str(path))
    assert described["vocabularies"] == [{"features": ["k"], "bytes": size}] and described["bytes"] == size + T.nbytes
    planned = report("plan", str(path), "--workers", "2", "--memory", "20MB")
    assert planned["vocabulary_bytes"] == size
    assert [worker["memory"] for worker in planned["workers"]] == [20_000_000 - size, 20_000_000]
    assert main(["plan", str(path), "--workers", "2", "--memory", "1MB"])
    assert "the vocabularies alone take" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("kind", [int, str])
def test_loading_takes_little_private_memory(tmp_path, python, kind):
    ids = np.arange(3_000_000) * 7
    remap = Remap(ids if kind is int else list(map(str, ids.tolist())), ids % 5)
    ek.save(ek.Engine([ek.Feature("k", ek.Table("t", T), processors=[remap])]), tmp_path / "m")
    code = f"""
        import re, embedkit as ek
        def private():
            return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = private()
        engine = ek.load("m", mmap=True)
        assert engine.lookup({{"k": [{kind(14)!r}]}})[0, 0] == 5
        print(private() - before)
    """
    assert int(python(code)) < 20e6
