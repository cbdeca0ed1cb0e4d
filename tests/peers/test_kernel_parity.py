import fbgemm_gpu  # noqa: F401 (registers its operators)
import numpy as np
import pytest
import reference
import torch
import torch.nn.functional as F
from reference import FLOATS, POOLINGS, T

import embedkit as ek
from benchmarks import peers

PREPACK = {"int8": "byte", "int4": "4bit", "int2": "2bit"}


def operator(format, action):
    return getattr(torch.ops.quantized, f"embedding_bag_{PREPACK[format]}_{action}")


@pytest.mark.parametrize("format", PREPACK)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("dim", [4, 12, 64, 100, 264])
def test_prepack_and_unpack_give_the_same_bytes(rng, format, dtype, dim):
    normal = rng.standard_normal((500, dim))
    rows = [
        normal,
        rng.standard_t(3, (500, dim)),
        normal * 1e-6 + 1e-5,
        normal + 300,
        rng.integers(1, 31, (500, dim)) / 2,
    ]
    values = np.vstack([*rows, np.full((1, dim), 0.3)]).astype(dtype)
    theirs = operator(format, "prepack")(torch.from_numpy(values))
    np.testing.assert_array_equal(ek.prepack(values, format), theirs.numpy())
    np.testing.assert_array_equal(ek.unpack(theirs, format), operator(format, "unpack")(theirs).numpy())


@pytest.mark.parametrize("format", ["int4", "int2"])
@pytest.mark.parametrize("dim", [16, 64, 256])
def test_optimize_is_at_least_as_good_on_every_row(rng, format, dim):
    values = np.vstack([rng.standard_normal((500, dim)), rng.standard_t(3, (500, dim))]).astype(np.float32)
    ours, theirs = (
        np.linalg.norm(reference.decode(packed, format) - values, axis=1)
        for packed in (
            ek.prepack(values, format, optimize=True),
            operator(format, "prepack")(torch.tensor(values), True).numpy(),
        )
    )
    assert (ours <= theirs * (1 + 1e-6)).all()


@pytest.mark.parametrize("pooling", POOLINGS)
@pytest.mark.parametrize("padding_id", [None, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_float_lookups(rng, pooling, padding_id, dtype):
    table = torch.tensor(rng.standard_normal((20, 36)), dtype=dtype, requires_grad=True)
    ids, offsets = map(torch.from_numpy, reference.bags(rng, 20, rng.integers(0, 9, 50)))
    theirs = F.embedding_bag(
        ids, table.float(), offsets, mode=pooling, padding_idx=padding_id, include_last_offset=True
    )
    ours = ek.embedding_bag(table, ids, offsets, pooling=pooling, padding_id=padding_id)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)
    np.testing.assert_array_equal(ek.embedding(table, ids), F.embedding(ids, table).float().detach())


@pytest.mark.parametrize("format", ["float32", *PREPACK])
def test_weighted_sums(rng, format):
    table = reference.table(rng, 20, 36, format)
    ids, offsets = reference.bags(rng, 20, rng.integers(0, 9, 50))
    weights = rng.standard_normal(len(ids), np.float32)
    theirs = peers.torch_bag(table)(*map(torch.from_numpy, (ids, offsets, weights)))
    np.testing.assert_allclose(ek.embedding_bag(table, ids, offsets, weights=weights), theirs, atol=1e-5)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
def test_an_engine_matches_fbgemm(rng, pooling, weighted):
    tables = [reference.table(rng, 30, 16 * i, format, format) for i, format in enumerate(peers.TBE_TYPES, 1)]
    int8 = tables[2].data[:, -8:].view(np.float32)
    int8[:] = int8.astype(np.float16)  # all that TBE's rows can hold
    engine = ek.Engine([ek.Feature(table.name, table, pooling=pooling) for table in tables])
    batch = reference.batch_for(rng, engine.features, 40, weighted=weighted)
    theirs = peers.tbe(tables, pooling)(*map(peers.tensor, (batch.ids, batch.offsets, batch.weights)))
    np.testing.assert_allclose(engine.lookup(batch), theirs, atol=1e-5)


@pytest.mark.parametrize("dtype", FLOATS.values())
def test_unary_lookups_match_fbgemm(rng, dtype):
    weights, table_offsets = rng.standard_normal((3, 30, 1)).astype(dtype), np.array([0, 10, 30])
    ids, offsets = reference.bags(rng, 10, rng.integers(0, 9, 40))
    theirs = torch.ops.fbgemm.batched_unary_embeddings(*map(peers.tensor, (weights, table_offsets, offsets, ids)))
    np.testing.assert_array_equal(
        ek.unary_embedding_bag(weights, table_offsets, ids, offsets).astype("f4"), theirs.float()
    )


def test_bfloat16_matches(rng):
    values = torch.tensor(rng.standard_normal(100_000), dtype=torch.float32)
    np.testing.assert_array_equal(ek.to_bfloat16(values).view(np.int16), values.bfloat16().view(torch.int16))
    np.testing.assert_array_equal(ek.from_bfloat16(values.bfloat16()), values.bfloat16().float())


def test_a_tensor_that_is_not_on_the_cpu_is_refused():
    with pytest.raises(TypeError, match=r"tensor\.cpu\(\)"):
        ek.embedding(T, torch.zeros(2, dtype=torch.int64, device="meta"))
