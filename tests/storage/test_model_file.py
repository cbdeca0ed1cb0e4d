import os
import re

import fuzz_reader
import numpy as np
import pytest
import reference
import safetensors
from models import (
    BATCH,
    FIRST_COLUMNS,
    LIVE_FIRST_COLUMNS,
    LIVE_REQUEST,
    METADATA,
    RAW_FIRST_COLUMNS,
    RAW_REQUEST,
    small_model,
    small_raw_model,
    with_header,
    with_manifest,
)
from reference import ROOT, T

import embedkit as ek

VERSION_1 = ROOT / "tests/data/version-1.safetensors"


@pytest.fixture
def path(tmp_path):
    ek.save(small_model(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("mmap", [True, False])
def test_a_version_1_file_still_opens_whole(mmap):
    engine = ek.load(VERSION_1, mmap=mmap, verify=True)
    assert engine.lookup(BATCH).tolist() == [np.repeat(FIRST_COLUMNS, 4).tolist(), [0] * 24]
    assert repr(engine) == repr(small_model())
    assert engine.features[1].processors[0] is engine.features[3].processors[0]


@pytest.mark.parametrize("mmap", [True, False])
def test_a_version_2_file_still_opens_whole(mmap):
    engine = ek.load(VERSION_1.with_name("version-2.safetensors"), mmap=mmap, verify=True)
    assert engine.lookup(RAW_REQUEST).tolist() == [np.repeat(RAW_FIRST_COLUMNS, 16).tolist(), [0] * 160]
    assert repr(engine) == repr(small_raw_model()) and engine.metadata == METADATA
    titles, same, binary, ids = (feature.processors[0] for feature in engine.features[:4])
    assert titles is same and (titles.ids_of(1), binary.ids_of(0), ids.ids_of(2)) == ("Amélie", b"\xff", 2**64 - 1)


@pytest.mark.parametrize("mmap", [True, False])
def test_a_version_3_file_its_delta_and_its_checkpoint_still_open_whole(mmap, tmp_path):
    engines = [ek.load(VERSION_1.with_name("version-3.safetensors"), mmap=mmap, verify=True) for _ in range(2)]
    assert engines[0].lookup(LIVE_REQUEST)[0, ::16].tolist() == LIVE_FIRST_COLUMNS["base"]
    trainer = ek.training.Trainer.load(VERSION_1.with_name("version-3-checkpoint.safetensors"))
    trainer.save_delta(tmp_path / "delta", engines[1].version)
    for engine, delta in zip(engines, [VERSION_1.with_name("version-3.delta"), tmp_path / "delta"], strict=True):
        assert engine.apply(delta) and engine.version == trainer.engine.version
        assert engine.lookup(LIVE_REQUEST)[0, ::16].tolist() == LIVE_FIRST_COLUMNS["delta"]
    assert trainer.prepare({"id": [5]}, features=["id"]).ids.tolist() == [1], "its first sighting was kept"


@pytest.mark.parametrize("mmap", [True, False])
def test_round_trip(rng, tmp_path, mmap):
    odd = [
        ek.Table("strided é/.", T[::2, 1:]),
        ek.Table("padding.1", T[:0]),
        ek.Table("__metadata__", np.ones((600_000, 3))),
    ]
    engine = ek.Engine([*reference.mixed_features(rng), *(ek.Feature(table.name, table) for table in odd)])
    ek.save(engine, tmp_path / "m")
    loaded = ek.load(tmp_path / "m", mmap=mmap, verify=True, bad_ids="skip")
    assert repr(loaded.features) == repr(engine.features) and "bad_ids='skip'" in repr(loaded)
    for name, table in loaded.tables.items():
        assert table.data.tobytes() == engine.tables[name].data.tobytes()
        assert table.rows == 0 or table.data.ctypes.data % 64 == 0
        assert table.data.flags.writeable != mmap


def test_the_file_is_valid_safetensors(path):
    tensors = dict(safetensors.deserialize(path.read_bytes()))
    for name, table in small_model().tables.items():
        assert bytes(tensors[f"tables.{name}"]["data"]) == table.data.tobytes()


def test_saving_over_a_loaded_file_harms_no_reader_and_keeps_links_and_modes(path):
    reader, link = ek.load(path), path.with_name("link")
    link.symlink_to(path)
    path.chmod(0o640)
    ek.save(reader, link)
    ek.save(ek.Engine([ek.Feature("other", ek.Table("t", T))]), link)
    assert reader.lookup(BATCH)[0, ::4].tolist() == FIRST_COLUMNS
    assert list(ek.load(path).columns) == ["other"] and link.is_symlink() and path.stat().st_mode & 0o777 == 0o640


def test_a_full_disk_leaves_the_old_file(path, python):
    before = path.read_bytes()
    code = f"""
        import resource, numpy as np, embedkit as ek
        engine = ek.Engine([ek.Feature("f", ek.Table("t", np.ones((9999, 64))))])
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        ek.save(engine, {str(path)!r})
    """
    assert f"File too large: {str(path)!r}" in python(code, fails=True)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


class Unregistered(ek.processors.Truncate):
    def state(self):
        return ek.ProcessorState("nowhere")


class Doubled(ek.processors.Truncate):
    def __call__(self, batch):
        return super().__call__(batch.replace(ids=2 * batch.ids))


class Unwritable(ek.processors.Truncate):
    def state(self):
        return ek.ProcessorState("truncate", {"length": object()})


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda b: b, r"no state\(\) method"),
        (Doubled(1), "its own state"),
        (Unregistered(1), "unknown processor 'nowhere'"),
        (Unwritable(1), "JSON"),
    ],
)
def test_a_processor_that_cannot_be_saved(tmp_path, processor, message):
    with pytest.raises((ValueError, TypeError), match=f"on feature 'f': .*{message}"):
        ek.save(ek.Engine([ek.Feature("f", ek.Table("t", T), processors=[processor])]), tmp_path / "m")
    assert not os.listdir(tmp_path)


def header(change):
    return lambda raw: with_header(raw, change)


def manifest(change):
    return lambda raw: with_manifest(raw, change)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: b"", "not a safetensors file"),
        (lambda raw: b"PK\3\4" + bytes(99), "torch.save"),
        (lambda raw: raw[:100], "truncated"),
        (lambda raw: raw[:-1], "truncated"),
        (lambda raw: raw + b"x", "too long"),
        (lambda raw: (2**40).to_bytes(8, "little") + raw[8:], "past the limit"),
        (lambda raw: (99_999).to_bytes(8, "little") + b'{"a":' + b"[" * 99_994, "not valid JSON"),
        (lambda raw: raw.replace(b'"tables.int4"', b'"tables.int8"'), "repeated"),
        (lambda raw: raw.replace(b"max", b"sum"), "manifest does not match its checksum"),
        (lambda raw: raw.replace(np.float32(0.4375).tobytes(), bytes(4)), "'processors.2.weights' does not match"),
        (header(lambda h: h.pop("__metadata__")), "not an embedkit model"),
        (header(lambda h: h["__metadata__"].update(embedkit_version="5")), "version '5'.*upgrade"),
        (header(lambda h: h["tables.int8"].update(shape=[4, 12])), "disagrees with its 36 bytes"),
        (header(lambda h: h["tables.int8"].update(shape=[12, 3])), "but the manifest says"),
        (header(lambda h: h["tables.float16"].update(dtype="BF16")), "but the manifest says"),
        (header(lambda h: h["tables.int8"].update(data_offsets=[0, 36])), "the one before ends"),
        (manifest(lambda m: m.update(metadata={"a": 1})), "strings to strings"),
        (manifest(lambda m: m["tables"][3].update(rows=4)), "table 'int8' is 4 × 4"),
        (manifest(lambda m: m["features"][0].update(table="x")), "not there"),
        (manifest(lambda m: m["features"][0].update(processors=[-1])), "not there"),
        (manifest(lambda m: m["features"][0].update(name="f1")), "repeats the name"),
        (manifest(lambda m: m["processors"][0].update(name="recent")), "unknown processor 'recent'"),
    ],
)
def test_a_damaged_or_foreign_file(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{message}"):
        ek.load(path)


def test_what_is_not_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(ValueError, match="not a regular file"):
            ek.load(path)
        with pytest.raises(ValueError, match="not a regular file"):
            ek.save(small_model(), path)
    with pytest.raises(FileNotFoundError, match="absent/m'"):
        ek.save(small_model(), tmp_path / "absent/m")


def test_serving_imports_nothing_heavy(tmp_path, python):
    ek.save(small_model().astype("int8"), tmp_path / "m")
    code = """
        import sys, embedkit as ek
        ek.load("m").lookup(ek.Batch.from_lists({"k": [[1]]}))
        print([name for name in ("ml_dtypes", "torch", "pyarrow", "cupy", "dask") if name in sys.modules])
    """
    assert python(code) == "[]"


def test_random_damage_is_refused_or_harmless(tmp_path):
    assert sum(fuzz_reader.try_one(seed, tmp_path / "m") for seed in range(1000)) > 700
    assert sum(fuzz_reader.try_a_delta(seed, tmp_path / "d") for seed in range(400)) > 300


@pytest.mark.parametrize("mmap", [False, True])
def test_a_bfloat16_model_answers_before_ml_dtypes_is_imported(python, tmp_path, mmap):
    ek.save(ek.Engine([ek.Feature("k", ek.Table("t", [[1.0], [2.5]]).astype("bfloat16"))]), tmp_path / "model")
    code = f"""
        import sys, embedkit as ek
        engine = ek.load({str(tmp_path / "model")!r}, mmap={mmap})
        print(engine.lookup({{"k": [[0, 1]]}}).item(), "ml_dtypes" in sys.modules)
        print((data := engine.tables["t"].data).dtype, data.flags.writeable, engine.lookup({{"k": [1]}}).item())
    """
    assert python(code).split() == ["3.5", "False", "bfloat16", str(not mmap), "2.5"]
