"""A test that takes `cupy` runs emulated, and again on a GPU where there is one."""

import subprocess
import sys

import numpy as np
import pytest
from embedkit_cuda import layout

import embedkit as ek
from embedkit.testing import check_backend

TABLE = ek.Table("t", np.repeat(np.arange(1.0, 6)[:, None], 4, axis=1))
FEATURES = [ek.Feature("a", TABLE), ek.Feature("b", TABLE, key="a", pooling="max")]
BATCH, EXPECTED = ek.Batch.from_lists({"a": [[0, 4], []]}), [[6] * 4 + [5] * 4, [0] * 8]


def test_it_conforms(cupy):
    check_backend("cuda")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("start", [1, 4])
def test_a_cupy_out_stays_on_the_device(cupy, dtype, start):
    wide = cupy.asarray(np.full((2, 16), 9, dtype))
    out = wide[:, start : start + 8]
    assert ek.Engine(FEATURES, backend="cuda").lookup(BATCH, out=out) is out
    np.testing.assert_array_equal(wide.get(), np.pad(EXPECTED, [(0, 0), (start, 8 - start)], constant_values=9))


def test_a_bad_cupy_out(cupy):
    engine = ek.Engine(FEATURES, backend="cuda")
    for out, error, message in [
        (cupy.empty((2, 9), np.float32), ValueError, r"shape \(2, 8\)"),
        (cupy.empty((2, 8), np.float64), TypeError, "dtype float32"),
        (cupy.empty((2, 16), np.float32)[:, ::2], ValueError, "contiguous"),
    ]:
        with pytest.raises(error, match=message):
            engine.lookup(BATCH, out=out)


def test_nan_an_empty_table_and_an_upload_in_chunks(cupy, monkeypatch):
    monkeypatch.setattr(layout, "UPLOAD_BYTES", 40)
    values = np.float32([[1, 1], [np.nan, 2], [3, 3], [-4, 4]])
    features = [
        ek.Feature("a", ek.Table("t", values), pooling="max"),
        ek.Feature("b", ek.Table("u", values[:0]), key="a"),
    ]
    engine = ek.Engine(features, backend="cuda", bad_ids="skip")
    result = engine.lookup(ek.Batch.from_lists({"a": [[0, 1, 2], [3]]}))
    np.testing.assert_array_equal(result, [[np.nan, 3, 0, 0], [-4, 4, 0, 0]])
    assert engine.skipped_ids == 4


@pytest.mark.parametrize("format", layout.FORMATS)
@pytest.mark.parametrize("dim", [1028, 4100])
def test_a_row_may_be_wider_than_a_block_of_threads(cupy, format, dim):
    rng = np.random.default_rng(0)
    wide = ek.Table("wide", rng.normal(size=(9, dim))).astype(format)
    features = [FEATURES[0], *(ek.Feature(pooling, wide, key="w", pooling=pooling) for pooling in layout.POOLINGS)]
    batch = ek.Batch.from_lists({"a": [[0], [1], []], "w": [[8, 0, 3, 3, 5, 1], [], [2]]})
    expected = ek.Engine(features).lookup(batch)
    np.testing.assert_allclose(ek.Engine(features, backend="cuda").lookup(batch), expected, atol=1e-5)


@pytest.mark.parametrize("length", [256, 257, 513, 2_000_000])
def test_a_long_bag_does_not_drift(cupy, length):
    row = np.float32([0.7, -0.3, 0.1, 5])
    table = ek.Table("t", [row])
    features = [ek.Feature(pooling, table, key="a", pooling=pooling) for pooling in layout.POOLINGS]
    result = ek.Engine(features, backend="cuda").lookup(ek.Batch(["a"], np.zeros(length, np.int64), [0, length]))
    np.testing.assert_allclose(result[0], np.concatenate([row * length, row, row]), rtol=1e-5)


def test_addresses_pass_four_gigabytes(gpu):
    rows = np.zeros((2**20 + 8, 1024), np.float32)
    rows[-1] = 7
    engine = ek.Engine([ek.Feature("a", ek.Table("t", rows))], backend="cuda")
    assert (engine.lookup(ek.Batch.from_lists({"a": [[len(rows) - 1]]})) == 7).all()


def test_the_current_stream_is_used(gpu):
    engine, out = ek.Engine(FEATURES, backend="cuda"), gpu.empty((2, 8), np.float32)
    with gpu.cuda.Stream(non_blocking=True):
        out.fill(9)
        assert gpu.from_dlpack(engine.lookup(BATCH, out=out)).get().tolist() == EXPECTED


def test_one_launch_and_no_allocation_for_each_batch(emulator):
    engine = ek.Engine(FEATURES, backend="cuda")
    engine.lookup(BATCH)
    emulator.capacity = 0
    assert engine.lookup(BATCH).tolist() == EXPECTED and emulator.launches == 2


def test_a_forked_child_gets_an_error_and_not_a_wait(emulator, monkeypatch):
    engine = ek.Engine(FEATURES, backend="cuda")
    monkeypatch.setattr("os.getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="does not survive a fork"):
        engine.lookup(BATCH)


def test_the_emulator_notices_a_stray_load(emulator, monkeypatch):
    engine = ek.Engine(FEATURES, backend="cuda")
    monkeypatch.setattr(
        emulator, "allocations", {start: end for start, end in emulator.allocations.items() if end - start != 80}
    )
    with pytest.raises(AssertionError, match="outside every allocation"):
        engine.lookup(BATCH)


def test_too_little_memory(emulator):
    engine = ek.Engine(FEATURES, backend="cuda")
    emulator.capacity = 10
    with pytest.raises(MemoryError, match=r"80 bytes for the tables .* 10 of 10 free; try engine\.astype"):
        ek.Engine(FEATURES, backend="cuda")
    with pytest.raises(MemoryError, match="use smaller batches"):
        engine.lookup(BATCH)
    emulator.capacity = 1000
    assert engine.lookup(BATCH).tolist() == EXPECTED


@pytest.mark.parametrize(("status", "message"), [(35, "no NVIDIA driver.*install"), (100, "no GPU.*nvidia-smi")])
def test_no_driver_or_no_gpu(emulator, status, message):
    def fail():
        raise emulator.cuda.runtime.CUDARuntimeError(status)

    emulator.cuda.runtime.getDeviceCount = fail
    with pytest.raises(RuntimeError, match=message):
        ek.Engine(FEATURES, backend="cuda")


def test_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r'pip install "cupy-cuda12x\[ctk\]"'):
        ek.Engine(FEATURES, backend="cuda")


def test_cupy_is_imported_only_for_its_backend():
    code = """if True:
        import os, sys, embedkit as ek
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        features = [ek.Feature("a", ek.Table("t", [[1.0]]))]
        ek.Engine(features)
        print("embedkit_cuda" in sys.modules, "cupy" in sys.modules)
        ek.Engine(features, backend="cuda")
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == "True False\n" and 'backend="cuda"' in result.stderr.splitlines()[-1]


def test_an_updated_engine_serves_beside_the_old_one(cupy):
    old = ek.Engine([ek.Feature("a", TABLE, processors=[ek.processors.Remap(["Heat"])])], backend="cuda")
    new = old.updated("a", ["Up"], np.full((1, 4), 9.0))
    assert [engine.lookup({"a": ["Heat", "Up"]})[:, 0].tolist() for engine in (old, new)] == [[1, 0], [1, 9]]


def test_a_sequence_beside_a_shared_sample(cupy):
    titles = ek.processors.Remap(["Heat", "Alien", "Up"])
    recent = ek.Feature("recent", TABLE, pooling=None, length=3, pad="start", processors=[titles])
    engine = ek.Engine([recent, FEATURES[0]], backend="cuda")
    request, shared = {"recent": [["Up", "Heat"], [], ["Alien"]]}, {"a": [[0, 4]]}
    expected = np.repeat([[0, 3, 1, 6], [0, 0, 0, 6], [0, 0, 2, 6]], 4, axis=1)
    np.testing.assert_array_equal(engine.lookup(request, shared=shared), expected)
    on_device = engine.lookup(request, shared=shared, out=cupy.empty((3, 16), np.float32))
    np.testing.assert_array_equal(on_device.get(), expected)
