"""Checkpoints in the less common forms that torch.save and safetensors write, or that torch.load reads."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import T
from safetensors.torch import save_model

import embedkit as ek
from embedkit.cli.main import main
from embedkit.interop import from_checkpoint

CONFIG = {"features": {"a": {"table": "t", "pooling": "sum"}}}
STATE = {"other": torch.ones(3), "t.weight": torch.tensor(T)}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(path, config=CONFIG):
    return from_checkpoint(path, config).lookup({"a": range(5)})


def zip_again(path, compression=zipfile.ZIP_STORED, change=lambda name, data: data):
    torch.save(STATE, "original.pt")
    with zipfile.ZipFile("original.pt") as source, zipfile.ZipFile(path, "w", compression) as target:
        for name in source.namelist():
            target.writestr(name, change(name, source.read(name)))
    assert torch.equal(torch.load(path)["t.weight"], STATE["t.weight"])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_file_that_was_zipped_again(compression, capsys):
    zip_again("c.pt", compression)
    Path("c.index.json").write_text(json.dumps({"weight_map": {"t.weight": "c.pt"}}))
    for path in ("c.pt", "c.index.json"):
        np.testing.assert_array_equal(rows(path), T)
    assert main(["inspect", "c.pt"]) == 0 and "F32[5, 4]" in capsys.readouterr().out


def test_a_big_endian_file_is_read_and_left_as_it_was():
    def swapped(name, data):
        if "/data/" in name:
            return np.frombuffer(data, "<f4").astype(">f4").tobytes()
        return b"big" if name.endswith("/byteorder") else data

    zip_again("c.pt", change=swapped)
    before = Path("c.pt").read_bytes()
    with torch.serialization.set_default_mmap_options(torch.serialization.MAP_SHARED):
        np.testing.assert_array_equal(rows("c.pt"), T)
    assert Path("c.pt").read_bytes() == before


def test_a_file_without_checksums():
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, "c.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    np.testing.assert_array_equal(rows("c.pt"), T)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", ["c.pth.tar", "c.bin", "c", "c.safetensors"])
def test_the_name_of_a_file_does_not_matter(name, zipped):
    view = torch.tensor(np.vstack([-T, T]).T.copy()).T[5:]
    torch.save({"t.weight": view}, name, _use_new_zipfile_serialization=zipped)
    np.testing.assert_array_equal(rows(name), T)
    assert main(["inspect", name]) == 0
    with pytest.raises(ValueError, match=r"torch\.save.*embedkit convert"):
        ek.load(name)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("protocol", range(1, 6))
def test_a_pickle_protocol_opens_or_is_named(protocol, zipped):
    torch.save(STATE, "c.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    if protocol in (2, 3):
        np.testing.assert_array_equal(rows("c.pt"), T)
    else:
        with pytest.raises(ValueError, match=f"saved with pickle_protocol=(0 or )?{protocol}"):
            rows("c.pt")


def test_save_model_loses_the_offset_of_a_view():
    whole = torch.nn.Embedding.from_pretrained(torch.tensor(T))
    save_model(torch.nn.ModuleDict({"all": whole, "t": torch.nn.Embedding.from_pretrained(whole.weight[2:])}), "c")
    both = {"features": {name: {"table": name, "pooling": "sum"} for name in ("all", "t")}}
    for config in (CONFIG, both):
        with pytest.raises(ValueError, match=r"dropped 't\.weight'.*'all\.weight'"):
            rows("c", config)
    np.testing.assert_array_equal(rows("c", CONFIG | {"tables": {"t": {"tensor": "all.weight"}}}), T)
