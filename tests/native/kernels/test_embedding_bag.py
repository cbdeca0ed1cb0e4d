import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import FLOATS, FORMATS, POOLINGS, T, assert_pooled

import embedkit as ek
from embedkit._native.runtime.caches import last_level_bytes

every_format = pytest.mark.parametrize("format", FORMATS)
every_pooling = pytest.mark.parametrize("pooling", POOLINGS)


@every_format
@every_pooling
def test_every_width(rng, format, pooling):
    for dim in sorted({reference.fit_width(dim, format) for dim in [*range(1, 114), 127, 128, 130, 200, 209, 512]}):
        table = reference.table(rng, 9, dim, format)
        ids, offsets = reference.bags(rng, 9, [0, 1, 2, 7, 0, 40])
        for weights in (None, rng.standard_normal(len(ids), np.float32)):
            result = ek.embedding_bag(table, ids, offsets, pooling=pooling, weights=weights)
            assert_pooled(result, table, ids, offsets, pooling, weights)


@given(
    seed=st.integers(0, 2**32),
    format=st.sampled_from(FORMATS),
    pooling=st.sampled_from(POOLINGS),
    dim=st.integers(1, 140),
    lengths=st.lists(st.integers(0, 5) | st.sampled_from([1, 31, 64, 65, 128, 129, 511, 512, 513, 1100]), max_size=8),
    dtypes=st.tuples(*[st.sampled_from([np.int32, np.int64])] * 2),
    weighted=st.booleans(),
    padding_id=st.sampled_from([None, 0, -1]),
)
def test_any_bags(seed, format, pooling, dim, lengths, dtypes, weighted, padding_id):
    rng = np.random.default_rng(seed)
    table = reference.table(rng, 30, dim, format)
    ids, offsets = reference.bags(rng, 30, lengths)
    if padding_id is not None:
        ids[rng.random(len(ids)) < rng.choice([0.1, 0.999])] = padding_id
    weights = rng.standard_normal(len(ids), np.float32) if weighted else None
    options = {"pooling": pooling, "weights": weights, "padding_id": padding_id}
    result = ek.embedding_bag(table, ids.astype(dtypes[0]), offsets.astype(dtypes[1]), **options)
    assert_pooled(result, table, ids, offsets, **options)


@every_format
@every_pooling
@pytest.mark.parametrize("dim", [4, 64, 136])
def test_same_bits_at_any_thread_count(rng, format, pooling, dim):
    table = reference.table(rng, 100, dim, format)
    ids, offsets = reference.bags(rng, 100, rng.choice([0, 1, 3, 70, 900], 700))
    results = [ek.embedding_bag(table, ids, offsets, pooling=pooling, padding_id=5, threads=n) for n in (1, 2, 7)]
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


@every_format
@every_pooling
@pytest.mark.parametrize("dim", [4, 48, 100, 140])
def test_a_bag_has_the_same_bits_whatever_its_neighbours(rng, format, pooling, dim):
    table = reference.table(rng, 100, dim, format)
    ids, offsets = reference.bags(rng, 100, [1, 1, 0, 2, 3, 1, 7, 65, 513, 1])
    for weights in (None, rng.standard_normal(len(ids), np.float32)):
        together = ek.embedding_bag(table, ids, offsets, pooling=pooling, weights=weights)
        for row, (start, stop) in zip(together, pairwise(offsets), strict=True):
            its_weights = None if weights is None else weights[None, start:stop]
            alone = ek.embedding_bag(table, ids[None, start:stop], None, pooling=pooling, weights=its_weights)
            assert alone.tobytes() == row.tobytes()


@every_pooling
@pytest.mark.parametrize("dim", [4, 64, 140])
@pytest.mark.parametrize("value", [-0.0, -np.inf, np.inf])
def test_negative_zero_and_infinities_survive(pooling, dim, value):
    offsets = reference.offsets_of([1, 2, 7, 600])
    table = np.full((1, dim), value, np.float32)
    result = ek.embedding_bag(table, np.zeros(offsets[-1], int), offsets, pooling=pooling)
    assert result.tobytes() == table.tobytes() * 4


@every_format
@pytest.mark.parametrize("dtype", FLOATS.values())
@pytest.mark.parametrize("dim", [4, 20, 72, 140])
def test_out_is_a_column_block_rounded_once(rng, format, dtype, dim):
    table = reference.table(rng, 20, dim, format)
    ids, offsets = reference.bags(rng, 20, [*rng.integers(0, 5, 150), 1200])
    wide = np.full((151, table.dim + 5), 7, dtype)
    out = wide[::-1, 2:-3]
    assert ek.embedding_bag(table, ids, offsets, pooling="mean", out=out) is out
    assert out.tobytes() == ek.embedding_bag(table, ids, offsets, pooling="mean").astype(dtype).tobytes()
    assert (wide[:, :2] == 7).all() and (wide[:, -3:] == 7).all()


@every_format
@pytest.mark.parametrize(("pooling", "expected"), [("sum", [3, 7, 10]), ("mean", [1.5, 3.5, 5]), ("max", [2, 4, 5])])
def test_two_dimensional_ids_are_equal_bags(format, pooling, expected):
    table = ek.Table("t", np.tile(T, 4)).astype(format)
    result = ek.embedding_bag(table, [[0, 1], [2, 3], [4, 4]], None, pooling=pooling)
    np.testing.assert_allclose(result, [[value] * 16 for value in expected], rtol=0.01 * (format == "int8_compact"))


@pytest.mark.parametrize("position", range(5))
@pytest.mark.parametrize("ones", [8, 139])
def test_max_keeps_nan(position, ones):
    table = np.ones((5, ones + 1), np.float32)
    table[position, -1] = np.nan
    np.testing.assert_array_equal(ek.embedding_bag(table, [range(5)], None, pooling="max"), [[1] * ones + [np.nan]])


@pytest.mark.parametrize("format", ["int8", "int4", "int2"])
@pytest.mark.parametrize("weight", [1e-30, 1e36])
@pytest.mark.parametrize("dim", [64, 140])
def test_extreme_weights_neither_overflow_nor_vanish(rng, format, weight, dim):
    table, weights = reference.table(rng, 4, dim, format), np.full(4, weight, np.float32)
    assert_pooled(ek.embedding_bag(table, range(4), [0, 4], weights=weights), table, range(4), [0, 4], "sum", weights)


@every_format
@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 0), (2, 3, 4)])
def test_embedding_returns_each_row(rng, format, shape):
    table, ids = reference.table(rng, 11, 12, format), rng.integers(0, 11, shape)
    expected = reference.decode(table.data, format).astype(np.float32)[ids]
    np.testing.assert_array_equal(ek.embedding(table, ids), expected, strict=True)


def test_embedding_fills_an_out_that_is_no_matrix():
    out = np.zeros((2, 3, 6), np.float32)[:, :2, 1:5]
    assert ek.embedding(T, [[0, 1], [4, 2]], out=out) is out
    np.testing.assert_array_equal(out, T[[[0, 1], [4, 2]]])


def test_nothing_grows_with_the_data_when_out_is_given(rng):
    table = reference.table(rng, 100, 16, "int8")
    ids, offsets = reference.bags(rng, 100, [4] * 50_000)
    ids, offsets, weights = ids.astype(np.int32), offsets.astype(np.int32), np.ones(len(ids), np.float32)
    values, packed = np.ones((50_000, 16), np.float32), np.empty((50_000, 24), np.uint8)
    engine, batch = ek.Engine([ek.Feature("f", table)]), ek.Batch(["other", "f"], ids, offsets)
    halves = ek.to_bfloat16(values)
    tracemalloc.start()
    for _ in range(20):
        ek.embedding_bag(table, ids, offsets, weights=weights, out=values)
        ek.prepack(values, out=packed)
        ek.unpack(packed, "int8", out=values)
        ek.to_bfloat16(values, out=halves)
        engine.lookup(batch, out=values[:25_000])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30_000


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("dim", "count"), [(4, 10_000_000), (300, 300_000)])
def test_a_very_long_bag_does_not_drift(format, dim, count):
    table, ids = ek.Table("t", np.full((1, dim), 0.7)).astype(format), np.zeros((1, count), np.int32)
    row = ek.embedding(table, [0])
    np.testing.assert_allclose(ek.embedding_bag(table, ids, None, pooling="mean"), row, rtol=2e-5)
    np.testing.assert_allclose(ek.embedding_bag(table, ids, None), row * count, rtol=2e-5)


@pytest.mark.skipif(last_level_bytes() > 2**28, reason="no output of a test's size is streamed on this CPU")
@pytest.mark.parametrize("one_id_each", [True, False])
def test_an_output_beyond_the_cache_has_the_same_bits(rng, one_id_each):
    shapes = [
        ("int4", 32),
        ("bfloat16", 48),
        ("int8", 64),
        ("float32", 20),
        ("float16", 12),
        ("int8", 16),
        ("int2", 320),
    ]
    features = [
        ek.Feature(f"f{i}", reference.table(rng, 9, dim, f, f"t{i}"), key="k") for i, (f, dim) in enumerate(shapes)
    ]
    engine, lengths = ek.Engine(features), [1] * 99 if one_id_each else [*rng.integers(0, 4, 98), 600]
    ids, copies = rng.integers(0, 9, sum(lengths)), last_level_bytes() // (4 * 99 * engine.width) + 1
    small = engine.lookup(ek.Batch.from_lengths(["k"], ids, lengths))
    large = engine.lookup(ek.Batch.from_lengths(["k"], np.tile(ids, copies), np.tile(lengths, copies)))
    assert (large.reshape(copies, *small.shape) == small).all()


@every_format
@pytest.mark.parametrize("dim", [16, 64, 300])
def test_a_large_table_which_is_prefetched_from_further_ahead(rng, format, dim):
    small = reference.table(rng, 50, dim, format)
    large = ek.Table("t", np.tile(small.data, (2**22 // small.nbytes, 1)), format)
    ids, offsets = reference.bags(rng, large.rows, [*rng.integers(0, 30, 60), 700])
    np.testing.assert_array_equal(ek.embedding_bag(large, ids, offsets), ek.embedding_bag(small, ids % 50, offsets))
