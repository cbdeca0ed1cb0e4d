"""PyTorch frees a tensor's memory when it moves it, whatever NumPy views there are."""

import pickle

import numpy as np
import pytest
import torch
import torchrec
from reference import T

import embedkit as ek
from embedkit.processors import PositionWeighted, Remap
from embedkit.sharding import ShardedBackend, Worker, plan

VIEWS = {
    "tensor": lambda tensor: tensor,
    "numpy": lambda tensor: tensor.detach().numpy(),
    "slice": lambda tensor: tensor.detach().numpy()[:],
    "strided": lambda tensor: np.lib.stride_tricks.as_strided(tensor.detach().numpy()),
    "buffer": lambda tensor: np.asarray(memoryview(tensor.detach().numpy())),
}
BATCH = ek.Batch.from_lists({"f": [[1, 2]]})


def lies_in(array, tensor):
    return 0 <= array.ctypes.data - tensor.data_ptr() < tensor.nbytes


@pytest.mark.parametrize("view", VIEWS)
def test_a_table_is_not_copied_and_refuses_every_use_once_its_tensor_has_moved(view, tmp_path):
    module = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(T), freeze=False)
    table = ek.Table("t", VIEWS[view](module.weight))
    assert lies_in(table.data, module.weight)
    features = [ek.Feature("f", table)]
    backend = ShardedBackend(plan([table.spec], [Worker("a", "1MB"), Worker("b", "1MB")], strategies=["row_wise"]))
    engine, sharded, copy = ek.Engine(features), ek.Engine(features, backend=backend), table.astype("float32")
    assert engine.lookup(BATCH)[0, 0] == sharded.lookup(BATCH)[0, 0] == 5
    module.share_memory()
    for use in [
        lambda: engine.lookup(BATCH),
        lambda: sharded.lookup(BATCH),
        lambda: ek.embedding_bag(table, [[1]], None),
        lambda: ek.embedding(table, [1]),
        lambda: ek.Engine(features),
        lambda: ek.save(engine, tmp_path / "m"),
        lambda: pickle.dumps(table),
        lambda: table.astype("int8"),
        lambda: table.data,
    ]:
        with pytest.raises(ValueError, match="PyTorch has moved the memory of table 't'"):
            use()
    for usable in (copy, ek.Table("t", module.weight)):
        np.testing.assert_array_equal(ek.embedding(usable, range(5)), T)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_tables_of_other_formats_are_watched_too(format):
    tensor = torch.tensor(T).bfloat16() if format == "bfloat16" else torch.tensor(ek.prepack(T))
    table = ek.Table("t", tensor[1:], format)
    assert ek.embedding(table, [0])[0, 0] == 2
    tensor.share_memory_()
    with pytest.raises(ValueError, match="PyTorch has moved"):
        ek.embedding(table, [0])


def test_a_table_from_dlpack_cannot_be_watched_and_is_refused():
    array = np.from_dlpack(torch.tensor(T))
    with pytest.raises(ValueError, match="table 't' came through DLPack"):
        ek.Table("t", array)
    assert np.array_equal(ek.Table("t", array.copy()).data, T)


def test_a_view_that_is_already_stale_is_refused():
    tensor = torch.zeros(1, 4)
    stale = tensor.numpy()
    engine = ek.Engine([ek.Feature("f", ek.Table("t", T))])
    assert engine.lookup(BATCH, out=stale)[0, 0] == tensor[0, 0] == 5
    tensor.share_memory_()
    for use in [
        lambda: engine.lookup(BATCH, out=stale),
        lambda: ek.embedding(T, [0], out=stale),
        lambda: ek.embedding(stale, [0]),
        lambda: ek.Table("t", stale),
    ]:
        with pytest.raises(ValueError, match="view of memory that PyTorch has since moved"):
            use()


@pytest.mark.parametrize("view", [*VIEWS.values(), np.from_dlpack])
def test_batches_and_processors_keep_nothing_in_a_tensor(view):
    tensors = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]), torch.tensor([1.0, 2, 4])
    ids, offsets, weights = map(view, tensors)
    jagged = torchrec.KeyedJaggedTensor(["f"], tensors[0], offsets=tensors[1], weights=tensors[2])
    batches = [
        ek.Batch(["f"], ids, offsets, weights),
        ek.Batch(["f"], view(tensors[0][None]), None, view(tensors[2][None])),
        ek.Batch.from_lengths(["f"], ids, [1, 2], weights),
        ek.Batch.from_lists({"f": [ids]}, {"f": [weights]}),
        ek.Batch.from_torchrec(jagged),
        BATCH.replace(ids=ids, offsets=offsets, weights=weights),
    ]
    kept = [array for batch in batches for array in (batch.ids, batch.offsets, batch.weights)]
    kept += [array for one in (Remap(ids, ids), PositionWeighted(weights)) for array in one.state().arrays.values()]
    assert not any(lies_in(array, tensor) for array in kept for tensor in tensors)
    assert all((batch.ids.tolist(), batch.weights.tolist()) == ([1, 2, 3], [1, 2, 4]) for batch in batches)


def test_numpy_memory_is_still_used_in_place():
    for ids in (np.arange(4), np.arange(9)[2:6], np.frombuffer(bytes(32), np.int64), np.frombuffer(bytearray(32), int)):
        assert np.shares_memory(ek.Batch(["f"], ids, [0, 4]).ids, ids)


def ids_and_batch(first):
    ids = torch.arange(first, first + 1000)
    return ids, ek.Batch(["a"], ids, torch.tensor([0, 1000]))


def test_a_data_loader_worker_may_return_a_batch_beside_its_tensor():
    loader = torch.utils.data.DataLoader(
        range(4), batch_size=None, collate_fn=ids_and_batch, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    received = [(ids.tolist(), batch.ids.tolist()) for ids, batch in loader]
    assert received == [(list(range(first, first + 1000)),) * 2 for first in range(4)]
